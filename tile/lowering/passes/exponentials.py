"""Cheapens exponentials whose results are about to lose most of their bits anyway."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tile.dtypes import DType, Kind, float32
from tile.enums import RoundingMode
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import operand_sources
from tile.lowering.analysis.free import free_values
from tile.lowering.ops.scaling import LARGEST_FUSED_OFFSET, Rescale, ScaledDifference
from tile.lowering.passes.building import all_of, is_call, splat
from tile.ops.memory import Access
from tile.ops.pointwise import FUNCTIONS, Cast, Elementwise, apply
from tile.ops.reductions import Reduce
from tile.ops.views import Broadcast, broadcast
from tile.passes.dead_code import needed_by
from tile.passes.identities import uniform_literal

_LOG2_E = math.log2(math.e)
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-60, 2.0**60


def cheapen_exponentials(function: Function) -> None:
    """An `exp` or `exp2` that is narrowed to 16 bits or fewer for a product needs only an `ex2`.

    Of a difference of tiles, as softmax takes it, it is a bare `ex2`, so results below 2^-126
    become zero. Elsewhere all the results may be that small, so it is the square of one.
    In a difference of scaled scores and a number for each row, the scale joins the subtraction:

        s = mask(scores * c)                s = mask(scores)
        top = max(s)              ->        top = max(s) * c                  (exact, as c > 0)
        p = exp2(s - top)                   p = exp2(scaled_difference(s, c, top))

    A run-time `c` that is not an ordinary positive number is applied first, and 1 stands for it.
    """
    cheap = {
        factor.op
        for op in operand_sources(function)
        if isinstance(op, Cast) and op.x.dtype is float32 and _is_short_float(op.dtype)
        for factor in _factors(op.x)
        if isinstance(factor.op, Elementwise) and is_call(factor, "exp", "exp2")
        if factor.op.rounding is not RoundingMode.FULL
    }
    scaled = _scaled_scores(function, cheap) if cheap else set()
    parted: dict[Value, tuple[Value, Value]] = {}

    def cheapen(op: Op) -> Sequence[Value] | None:
        if parted.keys() & op.operands and isinstance(op, Reduce):
            scores, scale = parted[op.tiles[0]]
            top = emit(clone(op, {op.tiles[0]: scores}))
            return [apply("mul", top, broadcast(scale, top.shape))]
        if scaled.intersection(op.results):
            parted[op.result] = _without_scale(op.result)
        if op not in cheap:
            return None
        x, base = op.operands[0], _base(op)
        terms = x.op.operands if x.op and is_call(x, "sub", "add") else []
        may_flush = _flushes(op) or (bool(terms) and not any(map(_is_uniform, terms)))
        base = base if may_flush else base / 2
        if terms and terms[0] in parted:
            offset = terms[1] if is_call(x, "sub") else apply("negative", terms[1])
            x = _difference(*parted[terms[0]], offset, base)
        else:
            x = apply("mul", x, splat(base, x))
        return [_ex2(x) if may_flush else _squared_ex2(x)]

    rewrite(function.body, cheapen)


def shorten_exponentials(function: Function) -> None:
    """Where it reaches only floats of 16 bits or fewer:  exp(x)  ->  ex2(x * log2(e) / 2)^2

    That is three instructions for eight, and its relative error is below 2^-16.
    """
    ops = list(function.body.walk())
    if not any(is_call(x, "exp") for op in ops for x in op.results):
        return
    effects = [op for op in ops if op.must_stay()]
    wide = [x for x in effects if not (isinstance(x, Access) and _is_short_float(x.array.dtype))]
    exact = needed_by(function, wide)

    def shorten(op: Op) -> Sequence[Value] | None:
        if not (isinstance(op, Elementwise) and is_call(op.result, "exp")):
            return None
        if op.result.dtype is not float32 or op.rounding is not None or op in exact:
            return None
        return [_squared_ex2(apply("mul", op.inputs[0], splat(_LOG2_E / 2, op.result)))]

    rewrite(function.body, shorten)


def _is_short_float(dtype: DType) -> bool:
    return dtype.itemsize <= 2 and dtype.kind in Kind.ANY_FLOAT


def _base(exponential: Op) -> float:
    return _LOG2_E if is_call(exponential.result, "exp") else 1.0


def _flushes(exponential: Op) -> bool:
    return isinstance(exponential, Elementwise) and exponential.flush_to_zero


def _is_uniform(tile: Value) -> bool:
    return isinstance(tile.op, Broadcast) and tile.op.x.is_scalar


def _squared_ex2(x: Value) -> Value:
    """`exp2(2 * x)`. The squaring keeps the subnormal results, which `ex2` would flush."""
    root = _ex2(x)
    return apply("mul", root, root)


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


def _scaled_scores(function: Function, exponentials: Collection[Op]) -> set[Value]:
    """The scaled tiles that only maxima and the differences under `exponentials` use."""
    uses, free = use_counts(function.body), free_values(function)
    differences = [
        x.op.operands
        for x in (op.operands[0] for op in exponentials)
        if x.op and is_call(x, "sub", "add") and uses[x] == 1
    ]
    known = Counter(tile for tile, offset in differences if isinstance(offset.op, Broadcast))
    reductions = (op for op in function.body.walk() if isinstance(op, Reduce))
    known.update(op.tiles[0] for op in reductions if op.tiles[0] in known and _is_maximum(op))

    def is_scaled(tile: Value) -> bool:
        while (kept := _unmasked(tile)) and uses[kept] == 1:
            tile = kept
        parts = _scaling(tile)
        return parts is not None and parts[0] not in free

    return {tile for tile, count in known.items() if count == uses[tile] and is_scaled(tile)}


def _unmasked(tile: Value) -> Value | None:
    """What a mask lets through, if it fills with -inf, which a positive scale leaves alone."""
    arms = tile.op.operands[1:] if tile.op and is_call(tile, "where") else []
    pairs = zip(arms, arms[::-1], strict=True)
    return next((kept for kept, fill in pairs if _number(fill) == -math.inf), None)


def _scaling(tile: Value) -> tuple[Value, Value] | None:
    """The tile and the scalar whose product this is, unless that is an unsuitable constant."""
    op = tile.op
    if not (isinstance(op, Elementwise) and is_call(tile, "mul")) or op.flush_to_zero:
        return None
    for x, factor in (op.inputs, op.inputs[::-1]):
        if isinstance(factor.op, Broadcast) and factor.op.x.is_scalar:
            is_ordinary = _LEAST_SCALE < _number(factor) < _LARGEST_SCALE
            return (x, factor.op.x) if is_ordinary or not uniform_literal(factor) else None
    return None


def _without_scale(tile: Value) -> tuple[Value, Value]:
    """A tile and an ordinary positive scalar, whose rounded product is exactly `tile`."""
    masks: list[tuple[Op, Value]] = []
    while tile.op and (kept := _unmasked(tile)):
        masks.append((tile.op, kept))
        tile = kept
    parts = _scaling(tile)
    assert parts is not None
    scores, scale = parts
    if not uniform_literal(scale):
        limits = (("greater", _LEAST_SCALE), ("less", _LARGEST_SCALE))
        is_ordinary = all_of([apply(test, scale, splat(limit, scale)) for test, limit in limits])
        one = splat(1, scale)
        first = apply("where", is_ordinary, one, scale)
        scores = emit(Rescale(scores, broadcast(first, scores.shape)))
        scale = apply("where", is_ordinary, scale, one)
    for mask, kept in reversed(masks):
        scores = emit(clone(mask, {kept: scores}))
    return scores, scale


def _difference(scores: Value, scale: Value, offset: Value, base: float) -> Value:
    source, factor = scores, broadcast(scale, scores.shape)
    while kept := _unmasked(source):
        source = kept
    if base == 1 and is_call(source, "tanh") and _number(scale) <= LARGEST_FUSED_OFFSET:
        return apply("fma", scores, factor, apply("negative", offset))  # the product is small
    return emit(ScaledDifference(scores, factor, offset, base))
