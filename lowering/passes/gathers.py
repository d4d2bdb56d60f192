"""Turns gathers and scatters of whole boxes into loads and stores, which TMA can move.

    gather(x, (row, 128 * j + arange(128)))   ->   load(x, offset=(row, 128 * j), shape=(1, 128))

An int32 index that wraps becomes negative, so it is outside the array either way.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int32, int64
from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.passes.affine import Affine, affine
from tile.ops.creation import literal
from tile.ops.memory import Gather, Load, Scatter, Store
from tile.ops.pointwise import apply
from tile.ops.views import Permute, Reshape, View
from tile.passes.identities import uniform_literal

_FAR = 1 << 62


def recognise_boxes(function: Function) -> None:
    rewrite(function.body, _as_box)


def _as_box(op: Op) -> Sequence[Value] | None:
    if not isinstance(op, Gather | Scatter) or op.mask.tile_type.size == 1:
        return None
    mask, shape = uniform_literal(op.mask), op.mask.shape
    forms = [form for index in op.indices if (form := affine(index))]
    if not (mask and mask.bits) or len(forms) < len(op.indices):
        return None
    if any(form.dtype is int32 for form in forms) and op.array.array_type.index_dtype is int64:
        return None
    # Each index is the same everywhere, or counts along an axis of its own.
    sources = [[axis for axis, slope in enumerate(form.slopes) if slope] for form in forms]
    order = [axis for axes in sources for axis in axes]
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if sorted(order) != long_axes or any(
        sum(map(abs, f.slopes)) > 1 or -1 in f.slopes for f in forms
    ):
        return None

    box = tuple(shape[axes[0]] if axes else 1 for axes in sources)
    order += [axis for axis in range(len(shape)) if axis not in order]
    options = op.check_bounds, op.order, op.scope
    if isinstance(op, Scatter):
        tile = emit(Reshape(emit(Permute(op.tile, tuple(order))), box))
        return append(Store(op.array, tuple(map(_offset, forms)), tile, *options)).results
    padding = op.padding
    while isinstance(padding.op, View) and not padding.is_scalar:
        padding = padding.op.x
    if not padding.is_scalar:
        return None
    tile = emit(Load(op.array, tuple(map(_offset, forms)), padding, box, *options))
    tile = emit(Reshape(tile, tuple(shape[axis] for axis in order)))
    return [emit(Permute(tile, tuple(order.index(axis) for axis in range(len(shape)))))]


def _offset(form: Affine) -> Value:
    first = form.emit_first()
    if form.dtype is int32:
        return first
    return apply("minimum", apply("maximum", first, literal(-_FAR, int64)), literal(_FAR, int64))
