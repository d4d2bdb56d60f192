"""Ops that only tell the facts pass something."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import Op, Value, op
from tile.ir.types import Type


@op
class InRange(Op):
    """An integer scalar that lies from `low` to `high`, though its way here does not show it."""

    x: Value
    low: int
    high: int

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]
