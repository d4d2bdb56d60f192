"""Decides where a scatter must first choose among the lanes that repeat an index."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import Shape
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.facts import Facts
from tile.lowering.passes.affine import affine
from tile.lowering.program import Specialisation
from tile.ops.memory import Scatter
from tile.ops.pointwise import Cast
from tile.ops.repeats import LastOfRepeats
from tile.ops.views import Broadcast, View, broadcast


def drop_distinct_indices(function: Function) -> None:
    """Lanes cannot collide along an axis that an index counts along, so no choice is made there."""

    def drop(op: Op) -> Sequence[Value] | None:
        return [_last_of_repeats(op.indices, op.mask)] if isinstance(op, LastOfRepeats) else None

    rewrite(function.body, drop)


def keep_packed_fields_whole(function: Function, specialisation: Specialisation) -> None:
    """A misaligned element takes several stores, and the same lane must win them all."""
    if not any(isinstance(op, Scatter) for op in function.body.walk()):
        return
    facts = Facts(function, specialisation)

    def choose(op: Op) -> None:
        if not isinstance(op, Scatter) or pattern(op, facts).alignment == op.array.dtype.itemsize:
            return
        source = op.mask
        while isinstance(source.op, View):
            source = source.op.x
        if not isinstance(source.op, LastOfRepeats):
            op.mask = _last_of_repeats(op.indices, op.mask)

    rewrite(function.body, choose)


def _last_of_repeats(indices: Sequence[Value], mask: Value) -> Value:
    counted = {index: _counted_axes(index) for index in indices}
    apart = {axis for axes in counted.values() for axis in axes}
    shape = tuple(1 if axis in apart else extent for axis, extent in enumerate(mask.shape))
    if set(shape) <= {1}:
        return mask
    rest = [*(index for index in indices if not counted[index]), mask]
    if not apart or not all(_is_stretched_along(tile, apart) for tile in rest):
        return emit(LastOfRepeats(tuple(indices), mask))
    *fewer, small_mask = (_unstretched(tile, shape) for tile in rest)
    return broadcast(emit(LastOfRepeats(tuple(fewer), small_mask)), mask.shape)


def _counted_axes(index: Value) -> list[int]:
    """The axes that an index varies along, if it tells a lane's place along every one of them."""
    while isinstance(index.op, Cast) and index.op.x.dtype is int32 and index.dtype.bitwidth == 64:
        index = index.op.x
    if (form := affine(index)) is None:
        return []
    steps = sorted((abs(slope), axis) for axis, slope in enumerate(form.slopes) if slope)
    reach = 0
    for step, axis in steps:
        if step <= reach:
            return []
        reach += step * (index.shape[axis] - 1)
    return [axis for _, axis in steps] if reach < 1 << 32 else []


def _is_stretched_along(tile: Value, axes: set[int]) -> bool:
    if not isinstance(tile.op, Broadcast):
        return False
    return tile.op.x.is_scalar or all(tile.op.x.shape[axis] == 1 for axis in axes)


def _unstretched(tile: Value, shape: Shape) -> Value:
    assert isinstance(tile.op, Broadcast)
    return broadcast(tile.op.x, shape)
