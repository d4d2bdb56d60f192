"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import Op, Value, op
from tile.ir.types import Type


@op
class Mma(Op):
    """`a @ b + acc`. The three have one rank; a batch axis of `a` or `b` may have extent 1.

    `acc` is float32, float64 or int32: a float16 accumulator is widened around the op.
    """

    a: Value
    b: Value
    acc: Value
    fast_accumulation: bool = False

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]
