"""Accesses that only concern the cache."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import op
from tile.ir.types import Type
from tile.ops.memory import Load


@op
class Prefetch(Load):
    """A hint that this tile will soon be loaded."""

    def result_types(self) -> Sequence[Type]:
        return []

    def must_stay(self) -> bool:
        return True
