"""Splits off the trips of a loop in which a mask lets everything through.

    x = where(row >= column, x, -inf)   ->   if min(row) < max(column):
                                                 x = where(row >= column, x, -inf)

The test is on scalars, so only the tiles that the mask really cuts pay for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from tile.dtypes import int32, int64
from tile.ir.builder import emit, new_region
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.free import free_values, is_zero
from tile.lowering.analysis.integers import limits
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.passes.affine import affine
from tile.lowering.passes.building import all_of, is_call
from tile.ops.control import If, Loop
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.pointwise import Elementwise, apply
from tile.ops.views import View
from tile.passes.identities import uniform_literal

_LEAST_ELEMENTS, _DEEPEST = 2048, 4
_NEGATIONS = {"less": "greater_equal", "less_equal": "greater"}
_NEGATIONS |= {second: first for first, second in _NEGATIONS.items()}
_EVERY_TRIP = "the mask is applied even to tiles that it does not cut"
_NO_TEST = Obstacle(
    "no test on scalars shows which those are",
    "Compare int32 positions with `<`, `<=`, `>` or `>=`, or put the mask under an `if`.",
)
_ADDED = Obstacle("it is added", "Write it as `where(mask, x, -inf)`.")


def guard_masks(function: Function, notes: Notes) -> None:
    """Only the results of products in loops are looked at.

    Elsewhere memory hides the cost of a mask, and a guard would hide a load from its product.
    """
    dependences, free = Dependences(function), free_values(function)
    loops = (op for op in function.body.walk() if isinstance(op, Loop))
    hot = {
        op
        for loop in loops
        if any(isinstance(x, Mma) for x in loop.body.ops)
        for op in loop.body.ops
        if len(op.results) == 1 and (is_call(op.result, "where") or _adds_mask(op, free))
        if any(isinstance(x, Mma) for x in dependences.needed_for(op.results, ignores_control=True))
    }

    def guard(op: Op) -> Sequence[Value] | None:
        if op not in hot:
            return None
        if not (isinstance(op, Elementwise) and is_call(op.result, "where")):
            notes.decline(op, _EVERY_TRIP, _ADDED)
            return None
        mask, yes, no = op.inputs
        if (yes in free) == (no in free) or mask.tile_type.size < _LEAST_ELEMENTS:
            return None
        passes_when = no in free
        tile, fill = (yes, no) if passes_when else (no, yes)

        @cache  # a mask may use another many times over
        def is_everywhere(part: Value, wanted: bool) -> Value | None:
            return _is_everywhere(part, wanted, is_everywhere)

        parts = [(part, is_everywhere(part, passes_when)) for part in _parts(mask, passes_when)]
        if any(is_idle is None and part in free for part, is_idle in parts):
            notes.decline(op, _EVERY_TRIP, _NO_TEST)
        if all(is_idle is None for _, is_idle in parts):
            return None
        for part, is_idle in sorted(parts, key=lambda each: each[0] in free):
            arms = (tile, fill) if passes_when else (fill, tile)
            if is_idle is None:
                tile = apply("where", part, *arms)
                continue
            with new_region() as masked:
                masked.yields = (apply("where", part, *arms),)
            tile = emit(If(is_idle, Region(yields=(tile,)), masked))
        return [tile]

    rewrite(function.body, guard)


def _adds_mask(op: Op, free: set[Value]) -> bool:
    """As in `x + where(mask, 0, -inf)`, which a product may have taken as its accumulator."""
    terms = (op.acc,) if isinstance(op, Mma) else op.operands if is_call(op.result, "add") else ()
    masks = [x.op for x in terms if x in free and x.op and is_call(x, "where")]
    return any(
        mask.result.tile_type.size >= _LEAST_ELEMENTS and any(map(is_zero, mask.operands[1:]))
        for mask in masks
    )


def _parts(mask: Value, passes_when: bool) -> list[Value]:
    """Masks that an element passes all of, if it passes `mask`. Each can be skipped by itself."""
    parts, pending, seen = [], [mask], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if part.op and is_call(part, "bitwise_and" if passes_when else "bitwise_or"):
            pending += reversed(part.op.operands)
        else:
            parts.append(part)
    return parts


def _is_everywhere(
    mask: Value, wanted: bool, is_everywhere: Callable[[Value, bool], Value | None]
) -> Value | None:
    """A scalar that is true only if every element of `mask` is `wanted`."""
    if mask.is_scalar:
        return mask if wanted else apply("bitwise_not", mask)
    match mask.op:
        case View() as view:
            return is_everywhere(view.x, wanted)
        case Elementwise(function, (x,)) if function.name == "bitwise_not":
            return is_everywhere(x, not wanted)
        case Elementwise(function, (a, b)) if function.name in ("bitwise_and", "bitwise_or"):
            first, second = is_everywhere(a, wanted), is_everywhere(b, wanted)
            needs_both = (function.name == "bitwise_and") == wanted
            return (
                first
                and second
                and apply("bitwise_and" if needs_both else "bitwise_or", first, second)
            )
        case Elementwise(function, (a, b)) if function.name in _NEGATIONS and a.dtype is int32:
            return _always(function.name if wanted else _NEGATIONS[function.name], a, b)
    return None


def _always(comparison: str, a: Value, b: Value) -> Value | None:
    left, right = affine(a), affine(b)
    if left is None or right is None:
        return _by_bounds(comparison, a, b)
    firsts = left.emit_first(), right.emit_first()
    lowest, highest = (left + right.scaled(-1)).reach(a.shape)
    worst = apply(
        "add", firsts[0], literal(highest if comparison.startswith("less") else lowest, int64)
    )
    holds = apply(comparison, worst, firsts[1])
    for first, form in zip(firsts, (left, right), strict=True):  # and neither side may wrap
        for test, limit, reach in zip(
            ("greater_equal", "less_equal"), limits(int32), form.reach(a.shape), strict=True
        ):
            if reach:
                holds = apply(
                    "bitwise_and", holds, apply(test, first, literal(limit - reach, int64))
                )
    return holds


def _by_bounds(comparison: str, a: Value, b: Value) -> Value | None:
    exact: list[Value] = []
    if not ((left := _bounds(a, exact)) and (right := _bounds(b, exact))):
        return None
    is_less = comparison.startswith("less")
    return all_of([apply(comparison, left[is_less], right[not is_less]), *exact])


def _bounds(tile: Value, exact: list[Value], depth: int = 0) -> tuple[Value, Value] | None:
    """The least and greatest of an int32 tile, as int64. `exact` gets the tests that none wraps."""
    if form := affine(tile):
        first = form.emit_first()
        low, high = (apply("add", first, literal(n, int64)) for n in form.reach(tile.shape))
    elif isinstance(tile.op, View):
        return _bounds(tile.op.x, exact, depth)
    elif depth < _DEEPEST and is_call(tile, "add", "sub", "floordiv", "bitwise_rshift"):
        assert isinstance(tile.op, Elementwise)
        name, (x, y) = tile.op.function.name, tile.op.inputs
        divisor = uniform_literal(y)
        if name not in ("add", "sub") and not (divisor and 0 < divisor.number < 1 << 31):
            return None
        if name == "bitwise_rshift" and divisor and divisor.number >= int32.bitwidth:
            return None
        left, right = (_bounds(each, exact, depth + 1) for each in (x, y))
        if not (left and right):
            return None
        low, high = map(partial(apply, name), left, right[::-1] if name == "sub" else right)
    else:
        return None
    for test, bound, limit in zip(
        ("greater_equal", "less_equal"), (low, high), limits(int32), strict=True
    ):
        exact.append(apply(test, bound, literal(limit, int64)))
    return low, high
