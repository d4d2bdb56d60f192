"""Printing and run-time checks."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import Op, Value, Values, op
from tile.ir.types import Type


@op
class Print(Op):
    """Write `texts[0]`, then each tile followed by the next text, once per block.

    `conversions` has a C conversion such as "%8.3f" or "%lld" per tile, which applies to each
    element. Tiles are int32, uint32, int64, uint64 or float64, to match it. The texts are literal.
    """

    tiles: Values
    texts: tuple[str, ...]
    conversions: tuple[str, ...]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class Assert(Op):
    """Stop the launch, with the message, the line and the block, unless a bool scalar is true."""

    condition: Value
    message: str

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class AssumeDivisible(Op):
    """An integer scalar, with the user's promise that `divisor` divides it."""

    x: Value
    divisor: int

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]
