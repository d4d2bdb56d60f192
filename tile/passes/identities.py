"""Local rewrites that change no result. Each gives a simpler value or op for an op, or None."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tile.dtypes import DType, Kind
from tile.ir.core import Op, Value
from tile.ir.rewrite import applied_to
from tile.ir.types import Shape
from tile.ops.creation import Iota, Literal
from tile.ops.pointwise import Bitcast, Cast, Elementwise, Pointwise, folded, may_skip_rounding
from tile.ops.tables import Lookup, Table
from tile.ops.views import Broadcast, Permute, Reshape, Take, View

# Simplifies a new op, puts it before the current one, and gives its result.
Add = Callable[[Op], Value]

_ALL_ONES = -1


def uniform_literal(value: Value) -> Literal | None:
    """The literal that every element of `value` equals."""
    source = value.op.x.op if isinstance(value.op, Broadcast) else value.op
    return source if isinstance(source, Literal) else None


def _holds(value: Value, number: float | None) -> bool:
    literal = uniform_literal(value)
    if literal is None or number is None:
        return False
    if number == _ALL_ONES and value.dtype.kind is not Kind.SIGNED:
        number = value.dtype.integers[-1]
    return literal.bits == Literal.of(number, value.dtype).bits


def simpler(op: Op, add: Add) -> Value | None:
    """A value equal to the result of `op`, whose operands are already simplified."""
    match op:
        case View():
            return _simpler_view(op, add)
        case Pointwise():
            constant = folded(op)
            if constant is not None:
                return add(Literal.of(constant, op.result.dtype))
            return _by_algebra(op, add) or _before_broadcast(op, add)
        case Iota(size=1):
            return add(Broadcast(add(Literal(0, op.result.dtype)), (1,)))
        case Take(x=Value(op=Broadcast(x=scalar))) if scalar.is_scalar:
            return add(Broadcast(scalar, op.result.shape))
    return None


def _long_extents(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent > 1]


def _simpler_view(op: View, add: Add) -> Value | None:
    """Shorten chains of views. Broadcasts go last, so that other ops work on less."""
    x, shape = op.x, op.result.shape
    if isinstance(op, Permute):
        return _simpler_permute(op, add)
    if shape == x.shape:
        return x
    match op, x.op:
        case Broadcast(), Broadcast(x=source):
            return add(Broadcast(source, shape))
        case Reshape(), Reshape(x=source):
            return add(Reshape(source, shape))
        case Reshape(), _ if x.is_scalar:
            return add(Broadcast(x, shape))
        case Reshape(), Broadcast(x=source) if source.is_scalar:
            return add(Broadcast(source, shape))
        case Reshape(), Broadcast(x=source) if _long_extents(shape) == _long_extents(x.shape):
            kept = iter(old for old, new in zip(source.shape, x.shape, strict=True) if new > 1)
            small = tuple(next(kept) if extent > 1 else 1 for extent in shape)
            return add(Broadcast(add(Reshape(source, small)), shape))
    return None


def _simpler_permute(op: Permute, add: Add) -> Value | None:
    x, shape = op.x, op.result.shape
    moved = [axis for axis in op.axes if x.shape[axis] > 1]
    match x.op:
        case Permute(x=source, axes=first):
            return add(Permute(source, tuple(first[axis] for axis in op.axes)))
        case _ if moved == sorted(moved):
            return add(Reshape(x, shape))
        case Broadcast(x=source):
            return add(
                Broadcast(source if source.is_scalar else add(Permute(source, op.axes)), shape)
            )
    return None


def _holds_every(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if narrow.kind in Kind.ANY_FLOAT:
        return narrow.kind is wide.kind is Kind.FLOAT and wide.bitwidth > narrow.bitwidth
    values = narrow.integers
    return wide.kind in Kind.INTEGER and values[0] in wide.integers and values[-1] in wide.integers


def _computed(op: Lookup, add: Add) -> Value | None:
    """A table that NumPy's `zeros`, `full` or `arange` made needs no memory."""
    items, dtype = op.table.items, op.table.dtype
    if op.table.data == items[:1].tobytes() * items.size:
        return add(Broadcast(add(Literal.of(items[0], dtype)), op.result.shape))
    is_whole = isinstance(op.index.op, Iota) and op.index.op.size <= items.size
    if is_whole and dtype.kind in Kind.INTEGER and np.array_equal(items, np.arange(items.size)):
        return add(Cast(op.index, dtype))
    return None


def _by_algebra(op: Pointwise, add: Add) -> Value | None:
    match op:
        case Cast(x=x, dtype=dtype) if x.dtype is dtype:
            return None if may_skip_rounding(x) else x
        case Bitcast(x=x, dtype=dtype) if x.dtype is dtype:
            return x
        case Cast(x=Value(op=Cast(x=source)) as x) if _holds_every(x.dtype, source.dtype):
            return add(Cast(source, op.dtype, op.rounding))
        case Lookup():
            return _computed(op, add)
        case Cast(x=Value(op=Lookup(index, table))) if op.dtype.itemsize < table.dtype.itemsize:
            with np.errstate(all="ignore"):
                return add(Lookup(index, Table(op.evaluate(table.items), op.dtype)))
        case Bitcast(x=Value(op=Bitcast(x=source))):
            return add(Bitcast(source, op.dtype))
        case Elementwise(inputs=(condition, yes, no)) if op.function.name == "where":
            if yes is no or _holds(condition, True):
                return yes
            return no if _holds(condition, False) else None
        case Elementwise(inputs=(Value(op=Elementwise(function=inner, inputs=(source,))),)):
            return source if op.function is inner and inner.undoes_itself else None
        case Elementwise(inputs=(x, y), rounding=None, flush_to_zero=False):
            swapped = _by_constant(op, y, x) if op.function.commutes else None
            return _by_constant(op, x, y) or swapped
    return None


def _by_constant(op: Elementwise, x: Value, constant: Value) -> Value | None:
    if _holds(constant, op.function.neutral):
        return x
    is_absorbed = x.dtype.kind not in Kind.ANY_FLOAT and _holds(constant, op.function.absorbing)
    return constant if is_absorbed else None


def _before_broadcast(op: Pointwise, add: Add) -> Value | None:
    """f(broadcast(a), broadcast(b))  ->  broadcast(f(a, b))"""
    sources = {x: x.op.x for x in op.operands if isinstance(x.op, Broadcast)}
    if not all(x in sources for x in op.operands):
        return None
    shape = np.broadcast_shapes(*(source.shape for source in sources.values()))
    if shape == op.result.shape:
        return None
    smaller = applied_to(op, [add(Broadcast(sources[x], shape)) for x in op.operands])
    return add(Broadcast(add(smaller), op.result.shape))
