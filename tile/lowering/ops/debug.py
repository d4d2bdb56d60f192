"""Printing, once extents have been padded."""

from __future__ import annotations

from tile.ir.core import op
from tile.ir.types import Shape
from tile.ops.debug import Print


@op
class PaddedPrint(Print):
    """Prints only the first `shapes` of its tiles."""

    shapes: tuple[Shape, ...]
