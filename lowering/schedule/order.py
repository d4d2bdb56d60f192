"""The order in which a persistent kernel walks the user's grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tile.dtypes import int32, uint32
from tile.enums import MemoryOrder
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.notes import Notes
from tile.lowering.ops.rings import CopyGathered, CopyTile
from tile.ops.control import BlockId, For, If, Repeat
from tile.ops.creation import literal
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, apply

GRID_AXES = range(3)
_WAVES_PER_GROUP = 2  # more would even out the end better, but overflow the cache


@dataclass(frozen=True)
class Order:
    axes: tuple[int, ...]  # the fastest first
    band: int = 0  # walk only so far along the first axis before a step along the second
    trend: int = 0  # 1 if the work of a block grows along the first axis, and -1 if it shrinks
    is_uneven: bool = False  # so positions are drawn from a counter, not dealt out in advance
    may_wait: bool = False  # for other blocks, so a launched block must take only one

    def emit_ids(
        self, position: Value, counts: Sequence[Value], total: Value, resident: Value
    ) -> list[Value]:
        """The user's block at a position in the walk. The arguments are uint32."""
        first, second, third = (counts[axis] for axis in self.axes)
        if self.trend:
            # In groups of whole lines along the first axis, each from its longest blocks down.
            # Backwards, so that the last group is a full one.
            lines = apply("cdiv", apply("mul", resident, literal(_WAVES_PER_GROUP, uint32)), first)
            position = _mirrored(position, total)
            line, along = _banded(position, apply("mul", second, third), first, lines)
            along = along if self.trend > 0 else _mirrored(along, first)
            ids = (along, *reversed(_divmod(line, second)))
        else:
            plane, within = _divmod(position, apply("mul", first, second))
            if self.band:
                ids = (*_banded(within, first, second, literal(self.band, uint32)), plane)
            else:
                ids = (*reversed(_divmod(within, first)), plane)
        return [emit(Cast(ids[self.axes.index(axis)], int32)) for axis in GRID_AXES]


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    return apply("floordiv", a, b), apply("mod", a, b)


def _mirrored(index: Value, count: Value) -> Value:
    return apply("sub", apply("sub", count, literal(1, uint32)), index)


def _banded(position: Value, rows: Value, columns: Value, band: Value) -> tuple[Value, Value]:
    """The row and column at a position, going down each column of a band of rows in turn."""
    full_height = apply("minimum", band, rows)
    bands_above, within = _divmod(position, apply("mul", full_height, columns))
    top = apply("mul", bands_above, full_height)
    column, row = _divmod(within, apply("minimum", apply("sub", rows, top), full_height))
    return apply("add", top, row), column


def choose_order(function: Function, notes: Notes) -> Order:
    """Blocks that load the same tiles should run together, so that the cache serves them.

    If that holds along two axes, those that run together should cover as many bytes along each.
    """
    dependences = Dependences(function)
    if any(_may_wait_for_blocks(op) for op in function.body.walk()):
        notes.add(None, "blocks run in the grid's own order, as they may wait for each other")
        return Order(tuple(GRID_AXES), may_wait=True)

    copies = [op for op in function.body.walk() if isinstance(op, CopyTile | CopyGathered)]
    loops = [loop for op in copies for loop in dependences.loops(op)[:1]]
    branches = [x for op in copies for x in dependences.enclosing(op) if isinstance(x, If)]
    steering = [value for op in (*loops, *branches) for value in op.steering()]
    is_uneven = any(isinstance(op, BlockId) for op in dependences.needed_for(steering))
    if is_uneven:
        notes.add(None, "blocks differ in their work, so each is drawn from a counter")

    loads = [
        (_grid_axes(op.operands, dependences), math.prod(op.ring.members[op.member].layout.shape))
        for op in copies
    ]
    traffic = [sum(size for axes, size in loads if axis in axes) for axis in GRID_AXES]
    shared = [axis for axis in GRID_AXES if 0 < traffic[axis] < sum(size for _, size in loads)]
    if len(shared) > 1:
        band = 16 if traffic[shared[0]] <= traffic[shared[1]] else 8
        notes.add(None, f"blocks run in bands of {band} along grid axis {shared[0]}")
        return Order(_starting_with(shared), band, is_uneven=is_uneven)
    for loop in loops:
        if isinstance(loop, For) and (trend := _trend(loop, dependences)):
            axis, sign = trend
            notes.add(None, f"trip counts vary along grid axis {axis}: the longest blocks go first")
            return Order(_starting_with([axis, *shared]), trend=sign, is_uneven=True)
    return Order(_starting_with(shared), is_uneven=is_uneven)


def _trend(loop: For, dependences: Dependences) -> tuple[int, int] | None:
    """A guess at the axis along which a loop's trips grow (1) or shrink (-1)."""
    for bound, sign in ((loop.stop, 1), (loop.start, -1)):
        axes = _grid_axes([bound], dependences)
        if axes and not any(isinstance(op, Access) for op in dependences.needed_for([bound])):
            return min(axes), sign
    return None


def _grid_axes(values: Sequence[Value], dependences: Dependences) -> set[int]:
    needed = dependences.needed_for(values, ignores_control=True)
    return {op.axis for op in needed if isinstance(op, BlockId)}


def _starting_with(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*axes, *GRID_AXES]))


def _may_wait_for_blocks(op: Op) -> bool:
    """A block that spins until an earlier one is done would hang, if that were queued behind it."""
    return isinstance(op, Repeat) and any(
        isinstance(inner, Access) and inner.order is not MemoryOrder.WEAK for inner in op.walk()
    )
