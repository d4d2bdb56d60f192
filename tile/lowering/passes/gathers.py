"""Turns gathers and scatters of whole boxes into loads and stores, which TMA can move.

    gather(x, (row, 128 * j + arange(128)))   ->   load(x, offset=(row, 128 * j), shape=(1, 128))

An int32 index that wraps becomes negative, so it is outside the array either way.

`load` and `store` with a `mask` arrive here too. A mask that is a bound on the positions becomes a
slice of the array. An operand of a product is loaded whole and masked afterwards, whatever the
mask, since that keeps TMA. Any other access stays as it is, and skips the masked elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tile.dtypes import int32, int64
from tile.enums import MemoryOrder
from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Value, Values
from tile.ir.rewrite import rewrite
from tile.ir.types import Shape
from tile.lowering.analysis.dependence import operand_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.passes.affine import Affine, affine
from tile.lowering.passes.bounds import FAR, Bound, emit_bounds
from tile.lowering.program import Specialisation
from tile.ops.arrays import FieldArray, SliceArray
from tile.ops.creation import literal
from tile.ops.memory import Gather, IndexedAccess, Load, Scatter, Store
from tile.ops.pointwise import apply
from tile.ops.views import Permute, Reshape, View
from tile.passes.identities import uniform_literal

_FARTHEST = 1 << 62


def recognise_boxes(function: Function, specialisation: Specialisation) -> None:
    operands = operand_sources(function)
    # The facts are of the function as it stands: a rewritten value is merely unknown to them.
    is_masked = any(
        isinstance(op, Gather | Scatter) and _is_masked(op) for op in function.body.walk()
    )
    facts = Facts(function, specialisation) if is_masked else None
    rewrite(function.body, lambda op: _as_box(op, op in operands, facts))


def _is_masked(op: Gather | Scatter) -> bool:
    mask = uniform_literal(op.mask)
    return not (mask and mask.bits)


class Box(NamedTuple):
    """The indices of an access, as a box of its array."""

    forms: list[Affine]  # the index along each axis of the array
    shape: Shape
    order: list[int]  # the tile's axes, in the order of the array's

    def emit_offsets(self) -> Values:
        return tuple(map(_offset, self.forms))

    def emit_tile(self, tile: Value) -> Value:
        """A tile of the access, in the shape of the box."""
        return emit(Reshape(emit(Permute(tile, tuple(self.order))), self.shape))


def find_box(op: IndexedAccess) -> Box | None:
    """Each index must be the same everywhere, or count along an axis of its own."""
    shape, forms = op.mask.shape, [form for index in op.indices if (form := affine(index))]
    if len(forms) < len(op.indices):
        return None
    if any(form.dtype is int32 for form in forms) and op.array.array_type.index_dtype is not int32:
        return None
    sources = [[axis for axis, slope in enumerate(form.slopes) if slope] for form in forms]
    order = [axis for axes in sources for axis in axes]
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if sorted(order) != long_axes or any(
        sum(map(abs, f.slopes)) > 1 or -1 in f.slopes for f in forms
    ):
        return None
    box = tuple(shape[axes[0]] if axes else 1 for axes in sources)
    return Box(forms, box, order + [axis for axis in range(len(shape)) if axis not in order])


def _as_box(op: Op, feeds_product: bool, facts: Facts | None) -> Sequence[Value] | None:
    if not isinstance(op, Gather | Scatter) or op.mask.tile_type.size == 1:
        return None
    if (found := find_box(op)) is None:
        return None
    forms, box, order = found
    shape, is_short = op.mask.shape, op.array.array_type.index_dtype is int32

    # Raw memory is a vector with no bounds to check, so its masked elements may not exist.
    has_bounds = op.check_bounds or len(box) > 1
    is_masked = _is_masked(op)
    selects = is_masked and feeds_product and has_bounds and op.order is MemoryOrder.WEAK
    array, offsets = op.array, found.emit_offsets()
    if facts and is_masked and not selects:
        if (bounds := emit_bounds(op.mask, forms, is_short, facts)) is None:
            return None
        array, offsets = _within(array, offsets, bounds)

    options = op.check_bounds or is_masked, op.order, op.scope
    if isinstance(op, Scatter):
        return append(Store(array, offsets, found.emit_tile(op.tile), *options)).results
    padding = op.padding
    while isinstance(padding.op, View) and not padding.is_scalar:
        padding = padding.op.x
    if not padding.is_scalar:
        return None
    tile = emit(Load(array, offsets, padding, box, *options))
    tile = emit(Reshape(tile, tuple(shape[axis] for axis in order)))
    tile = emit(Permute(tile, tuple(order.index(axis) for axis in range(len(shape)))))
    return [apply("where", op.mask, tile, op.padding) if selects else tile]


def _offset(form: Affine) -> Value:
    first = form.emit_first()
    if form.dtype is int32:
        return first
    return apply(
        "minimum", apply("maximum", first, literal(-_FARTHEST, int64)), literal(_FARTHEST, int64)
    )


def _within(array: Value, offsets: Values, bounds: list[Bound]) -> tuple[Value, Values]:
    """The part of an array that lies within `bounds`, and the offsets into it."""
    zero, moved = literal(0, int64), list(offsets)
    for axis in sorted({bound.axis for bound in bounds}):
        start, stop = zero, literal(FAR, int64)
        for bound in (each for each in bounds if each.axis == axis):
            if bound.is_upper:
                stop = apply("minimum", stop, bound.limit)
            else:
                start = apply("maximum", start, bound.limit)
        array = _sliced(array, start, stop, axis)
        moved[axis] = moved[axis] if is_zero(start) else apply("sub", moved[axis], start)
    return array, tuple(moved)


def _sliced(array: Value, start: Value, stop: Value, axis: int) -> Value:
    """A field is taken from a slice of its records, so that all fields share that slice."""
    field = array.op
    if isinstance(field, FieldArray) and axis < field.array.array_type.rank:
        return emit(replace(field, array=_sliced(field.array, start, stop, axis)))
    return emit(SliceArray(array, start, stop, axis))
