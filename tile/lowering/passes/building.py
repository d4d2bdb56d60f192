"""Small pieces of IR that several passes need."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tile.dtypes import Kind, int64
from tile.enums import RoundingMode
from tile.ir.builder import append, emit
from tile.ir.core import Value, Values
from tile.ir.rewrite import clone
from tile.ir.types import Shape
from tile.ops.arrays import Extent
from tile.ops.control import Loop
from tile.ops.creation import Iota, Literal, literal
from tile.ops.pointwise import Cast, Elementwise, apply
from tile.ops.reductions import Reduce
from tile.ops.views import Broadcast, Reshape

_DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)


def splat(number: float, like: Value) -> Value:
    """A tile of one number, with the type of `like`."""
    scalar = literal(number, like.dtype)
    return emit(Broadcast(scalar, like.shape)) if like.shape else scalar


def coordinates(shape: Shape, axis: int) -> Value:
    """The int32 tile of each element's coordinate along an axis."""
    line = tuple(extent if each == axis else 1 for each, extent in enumerate(shape))
    return emit(Broadcast(emit(Reshape(emit(Iota(shape[axis])), line)), shape))


def is_call(value: Value, *names: str) -> bool:
    """Whether a value is the result of one of these elementwise functions, rounded as usual."""
    op = value.op
    return (
        isinstance(op, Elementwise) and op.function.name in names and op.rounding not in _DIRECTED
    )


def is_plain_call(value: Value, *names: str) -> bool:
    """The same, and with no option at all."""
    op = value.op
    return isinstance(op, Elementwise) and is_call(value, *names) and not op.flush_to_zero


def is_sum(op: Reduce) -> bool:
    is_of_floats = op.tiles[0].dtype.kind is Kind.FLOAT and len(op.tiles) == 1
    return op.is_builtin and is_of_floats and is_plain_call(op.combine.yields[0], "add")


def factors_of(op: Reduce) -> Values:
    """Those of the products that a sum of floats adds up."""
    tile = op.tiles[0]
    return tuple(tile.op.operands) if tile.op and is_sum(op) and is_plain_call(tile, "mul") else ()


def all_of(conditions: Sequence[Value]) -> Value:
    return reduce(lambda a, b: apply("bitwise_and", a, b), conditions)


def lies_within(array: Value, axis: int, offset: Value, size: int) -> Value:
    """Whether `size` elements from `offset` on are all inside an array's axis."""
    extent = emit(Extent(array, axis))
    extent = extent if extent.dtype is int64 else emit(Cast(extent, int64))
    end = apply("add", offset, literal(size, int64))
    return all_of(
        [apply("greater_equal", offset, literal(0, int64)), apply("less_equal", end, extent)]
    )


def precedes(first: Value, second: Value, step: Value) -> Value:
    """Whether steps lead from one index towards another, so that such a range has trips."""
    if isinstance(step.op, Literal) and step.op.number:
        return apply("less" if step.op.number > 0 else "greater", first, second)
    zero = literal(0, step.dtype)
    falls = all_of([apply("less", step, zero), apply("greater", first, second)])
    return apply("where", apply("greater", step, zero), apply("less", first, second), falls)


def next_index(index: Value, stop: Value, step: Value) -> tuple[Value, Value]:
    """The index after one that is in a range, and whether that is in the range too."""
    following = apply("add", index, step)
    exists = precedes(following, stop, step)
    if not (isinstance(step.op, Literal) and abs(step.op.number) == 1):  # it may wrap
        exists = all_of([exists, precedes(index, following, step)])
    return following, exists


def append_retyped(loop: Loop) -> list[Value]:
    """Emit a loop whose carried values have been changed in place, and give its new results."""
    twin = append(clone(loop, {}))
    twin.results = tuple(Value(type, twin) for type in twin.result_types())
    return list(twin.results)
