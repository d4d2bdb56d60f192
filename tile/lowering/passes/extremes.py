"""Finds where an extreme first stands in the same walk that finds the extreme.

`argmin` and `argmax` take two reductions: the extreme, then the least position that equals it.
"""

from __future__ import annotations

from tile.dtypes import Kind, int32
from tile.ir.core import Function, Op, Value, Values
from tile.lowering.passes.affine import affine
from tile.lowering.passes.building import is_plain_call, splat
from tile.ops.pointwise import apply
from tile.ops.reductions import Reduce
from tile.ops.views import Broadcast, broadcast
from tile.passes.identities import uniform_literal

_SKIPS_NAN, _KEEPS_NAN = ("minimum", "maximum"), ("minimum_or_nan", "maximum_or_nan")


def first_places(function: Function) -> dict[Op, Reduce]:
    """By the reduction to an extreme, the one that finds its first place."""
    reductions = (op for op in function.body.walk() if isinstance(op, Reduce) and op.is_builtin)
    return {extreme: op for op in reductions if (extreme := _extreme_placed_by(op))}


def _operands(value: Value, name: str) -> list[Value]:
    return value.op.operands if value.op and is_plain_call(value, name) else []


def _stretched(value: Value) -> Value:
    return value.op.x if isinstance(value.op, Broadcast) else value


def _extreme_placed_by(op: Reduce) -> Reduce | None:
    tile = op.tiles[0]
    if not is_plain_call(op.combine.yields[0], "minimum") or not _operands(tile, "where"):
        return None
    matches, position, otherwise = _operands(tile, "where")
    form, limit = affine(position), uniform_literal(otherwise)
    counts = tuple(int(axis == op.axis) for axis in range(len(tile.shape)))
    if not form or (form.dtype, form.terms, form.slopes) != (int32, (), counts):
        return None
    is_equal, *are_nans = _operands(matches, "bitwise_or") or [matches]
    if not limit or limit.number < tile.shape[op.axis] or not _operands(is_equal, "equal"):
        return None
    x, stretched = _operands(is_equal, "equal")
    best = _stretched(stretched)
    tests = [_stretched(each) for both in are_nans for each in _operands(both, "bitwise_and")]
    wanted = [[x, x], [best, best]] if x.dtype.kind is Kind.FLOAT else []
    if [_operands(test, "not_equal") for test in tests] != wanted or bool(are_nans) > bool(wanted):
        return None
    extreme = best.op
    if not isinstance(extreme, Reduce) or (extreme.tiles, extreme.axis) != ((x,), op.axis):
        return None
    is_extreme = is_plain_call(extreme.combine.yields[0], *_SKIPS_NAN, *_KEEPS_NAN)
    return extreme if is_extreme and extreme.is_builtin else None


def place_after(extreme: Reduce, state: Values, new_best: Value, position: Value) -> Value:
    """`state` holds the extreme before `position`, and its place."""
    best, place = state
    changes = apply("not_equal", new_best, best)
    if is_plain_call(extreme.combine.yields[0], *_KEEPS_NAN):
        changes = apply("bitwise_and", changes, apply("equal", best, best))
    return apply("where", changes, broadcast(position, place.shape), place)


def settled_place(extreme: Reduce, best: Value, place: Value) -> Value:
    """A NaN differs from itself, so in a line of nothing else the place has run on."""
    if best.dtype.kind is Kind.FLOAT and is_plain_call(extreme.combine.yields[0], *_SKIPS_NAN):
        return apply("where", apply("equal", best, best), place, splat(0, place))
    return place
