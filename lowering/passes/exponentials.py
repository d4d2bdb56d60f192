"""Cheapens exponentials whose results are about to lose most of their bits anyway."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tile.dtypes import Kind, float32
from tile.enums import RoundingMode
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.lowering.analysis.dependence import elementwise_sources
from tile.lowering.analysis.free import is_zero
from tile.lowering.passes.building import is_call, splat
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.pointwise import FUNCTIONS, Cast, Elementwise, apply
from tile.ops.reductions import Reduce
from tile.passes.identities import uniform_literal


def cheapen_exponentials(function: Function) -> None:
    """An `exp` or `exp2` that is narrowed to 16 bits or fewer for a product becomes a bare `ex2`.

    Its relative error stays below 2^-16, and results below 2^-126 become zero. If it is taken of
    a scaled product less something, the scale joins that subtraction:

        s = mma(q, k, 0) * c                  s = mma(q, k, 0)
        top = max(s)                  ->      top = max(s) * c              (exact, as c > 0)
        p = exp2(s - top)                     p = exp2(fma(s, c, -top))
    """
    operands = (x for op in function.body.walk() if isinstance(op, Mma) for x in (op.a, op.b))
    cheap = {
        factor.op
        for operand in operands
        for op in elementwise_sources(operand)
        if isinstance(op, Cast) and op.x.dtype is float32 and op.dtype.itemsize <= 2
        for factor in _factors(op.x)
        if isinstance(factor.op, Elementwise) and is_call(factor, "exp", "exp2")
        if factor.op.rounding is not RoundingMode.FULL
    }
    differences = (op.operands[0].op for op in cheap if op and is_call(op.operands[0], "sub"))
    scaled = {op.operands[0] for op in differences if op and _scale(op.operands[0])}

    def cheapen(op: Op) -> Sequence[Value] | None:
        if isinstance(op, Reduce) and op.tiles[0] in scaled and _is_maximum(op):
            top = emit(clone(op, {op.tiles[0]: _unscaled(op.tiles[0])}))
            return [apply("mul", top, splat(_scale(op.tiles[0]), top))]
        if op not in cheap:
            return None
        x, base = op.operands[0], math.log2(math.e) if is_call(op.result, "exp") else 1.0
        if x.op and is_call(x, "sub") and x.op.operands[0] in scaled:
            scores, offset = x.op.operands
            offset = apply("mul", offset, splat(-base, x))
            x = apply("fma", _unscaled(scores), splat(_scale(scores) * base, x), offset)
        else:
            x = apply("mul", x, splat(base, x))
        return [_ex2(x)]

    rewrite(function.body, cheapen)


def shorten_exponentials(function: Function) -> None:
    """In a kernel that writes only floats of 16 bits or fewer:  exp(x)  ->  ex2(x * log2(e) / 2)^2

    That is three instructions for eight, and its relative error is below 2^-16. The squaring
    keeps the subnormal results, which `ex2` would flush.
    """
    effects = [op for op in function.body.walk() if op.must_stay()]
    written = {op.array.dtype if isinstance(op, Access) else float32 for op in effects}
    if not all(
        dtype.itemsize <= 2 and dtype.kind in Kind.FLOAT | Kind.RESTRICTED for dtype in written
    ):
        return

    def shorten(op: Op) -> Sequence[Value] | None:
        if not (isinstance(op, Elementwise) and is_call(op.result, "exp")):
            return None
        if op.result.dtype is not float32 or op.rounding is not None:
            return None
        root = _ex2(apply("mul", op.inputs[0], splat(math.log2(math.e) / 2, op.result)))
        return [apply("mul", root, root)]

    rewrite(function.body, shorten)


def _ex2(x: Value) -> Value:
    return emit(Elementwise(FUNCTIONS["exp2"], (x,), flush_to_zero=True))


def _factors(tile: Value, depth: int = 4) -> Iterator[Value]:
    """The tiles whose relative error is passed on to `tile` no larger."""
    yield tile
    if depth and tile.op and is_call(tile, "mul", "where"):
        for operand in tile.op.operands:
            yield from _factors(operand, depth - 1)


def _is_maximum(op: Reduce) -> bool:
    (result, *others), arguments = op.combine.yields, op.combine.arguments
    return (
        not others
        and is_call(result, "maximum")
        and set(op.combine.ops[-1].operands) == set(arguments)
    )


def _number(tile: Value) -> float:
    literal = uniform_literal(tile)
    return float(literal.array) if literal else math.nan


def _scale(tile: Value) -> float:
    """The positive constant by which a product, or a `tanh`, was scaled before any mask; or 0.

    Masks must fill with -inf. A fill such as -1e30 would leave a huge remainder in the `fma`.
    """
    inputs = tile.op.operands if tile.op else []
    if is_call(tile, "where"):
        pairs = (inputs[1:], inputs[:0:-1])
        return max((_scale(kept) for kept, fill in pairs if _number(fill) == -math.inf), default=0)
    for x, factor in (inputs, inputs[::-1]) if is_call(tile, "mul") else ():
        is_modest = is_call(x, "tanh") or (isinstance(x.op, Mma) and is_zero(x.op.acc))
        if is_modest and 2**-60 < _number(factor) < 2**60:
            return _number(factor)
    return 0


def _unscaled(tile: Value) -> Value:
    """A tile that has a `_scale`, without it."""
    assert tile.op is not None
    if is_call(tile, "where"):
        mask, *arms = tile.op.operands
        return apply("where", mask, *(_unscaled(arm) if _scale(arm) else arm for arm in arms))
    return next(x for x in tile.op.operands if math.isnan(_number(x)))
