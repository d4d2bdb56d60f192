"""Uses the hardware's exponential where the result is about to lose most of its bits anyway."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tile.dtypes import float32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import elementwise_sources
from tile.lowering.passes.building import splat
from tile.ops.matmul import Mma
from tile.ops.pointwise import FUNCTIONS, Cast, Elementwise, apply


def cheapen_exponentials(function: Function) -> None:
    """A float32 `exp` or `exp2` that is narrowed to 16 bits or fewer as an operand of a product.

    Its relative error stays below 2^-16, and results below 2^-126 become zero.
    """
    operands = (x for op in function.body.walk() if isinstance(op, Mma) for x in (op.a, op.b))
    narrowed = {
        factor
        for operand in operands
        for op in elementwise_sources(operand)
        if isinstance(op, Cast) and op.x.dtype is float32 and op.dtype.itemsize <= 2
        for factor in _factors(op.x)
    }

    def cheapen(op: Op) -> Sequence[Value] | None:
        if (
            op not in narrowed
            or not isinstance(op, Elementwise)
            or op.function.name not in ("exp", "exp2")
        ):
            return None
        (x,) = op.inputs
        if op.function.name == "exp":
            x = apply("mul", x, splat(math.log2(math.e), x))
        return [emit(Elementwise(FUNCTIONS["exp2"], (x,), flush_to_zero=True))]

    rewrite(function.body, cheapen)


def _factors(tile: Value, depth: int = 4) -> Iterator[Op | None]:
    """The ops whose relative error is passed on to `tile` no larger."""
    yield tile.op
    if depth and isinstance(tile.op, Elementwise) and tile.op.function.name in ("mul", "where"):
        for operand in tile.op.inputs:
            yield from _factors(operand, depth - 1)
