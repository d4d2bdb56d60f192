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
from tile.lowering.schedule.ops import CopyGathered, CopyTile
from tile.ops.control import BlockId, Repeat
from tile.ops.creation import literal
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, apply

GRID_AXES = range(3)


@dataclass(frozen=True)
class Order:
    axes: tuple[int, ...]  # the fastest first
    band: int = 0  # walk only so far along the first axis before a step along the second
    is_uneven: bool = False  # the work of a block varies along the first axis

    def emit_ids(
        self, position: Value, counts: Sequence[Value], total: Value, resident: Value
    ) -> list[Value]:
        """The user's block at a position. Launched block `b` visits `b`, `b + resident`, ..."""
        if not self.is_uneven:
            return self._decode(position, counts)
        ids, axis = self._decode(_paired(position, total, resident), counts), self.axes[0]
        ids[axis] = _from_both_ends(ids[axis], counts[axis])
        return ids

    def _decode(self, position: Value, counts: Sequence[Value]) -> list[Value]:
        rest, *extents = (emit(Cast(value, uint32)) for value in (position, *counts))
        ids: dict[int, Value] = {}
        *plain, slowest = self.axes
        if self.band:
            (down, across), plain = plain, []
            plane = apply("mul", extents[down], extents[across])
            rest, within = apply("floordiv", rest, plane), apply("mod", rest, plane)
            full_height = apply("minimum", literal(self.band, uint32), extents[down])
            per_band = apply("mul", full_height, extents[across])
            top = apply("mul", apply("floordiv", within, per_band), full_height)
            height = apply("minimum", apply("sub", extents[down], top), full_height)
            in_band = apply("mod", within, per_band)
            ids[down] = apply("add", top, apply("mod", in_band, height))
            ids[across] = apply("floordiv", in_band, height)
        for axis in plain:
            rest, ids[axis] = (
                apply("floordiv", rest, extents[axis]),
                apply("mod", rest, extents[axis]),
            )
        ids[slowest] = rest
        return [emit(Cast(ids[axis], int32)) for axis in GRID_AXES]


def choose_order(function: Function, notes: Notes) -> Order:
    """Blocks that load the same tiles should run together, so that the cache serves them.

    If that holds along two axes, those that run together should cover as many bytes along each.
    """
    dependences = Dependences(function)
    if any(_may_wait_for_blocks(op) for op in function.body.walk()):
        notes.add(None, "blocks run in the grid's own order, as they may wait for each other")
        return Order(tuple(GRID_AXES))

    def grid_axes(values: Sequence[Value]) -> set[int]:
        needed = dependences.needed_for(values, ignores_control=True)
        return {op.axis for op in needed if isinstance(op, BlockId)}

    def starting_with(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*axes, *GRID_AXES]))

    copies = [op for op in function.body.walk() if isinstance(op, CopyTile | CopyGathered)]
    loads = [
        (grid_axes(op.operands), math.prod(op.ring.members[op.member].layout.shape))
        for op in copies
    ]
    traffic = [sum(size for axes, size in loads if axis in axes) for axis in GRID_AXES]
    shared = [axis for axis in GRID_AXES if 0 < traffic[axis] < sum(size for _, size in loads)]
    if len(shared) > 1:
        band = 16 if traffic[shared[0]] <= traffic[shared[1]] else 8
        notes.add(None, f"blocks run in bands of {band} along grid axis {shared[0]}")
        return Order(starting_with(shared), band)
    bounds = [x for op in copies for loop in dependences.loops(op)[:1] for x in loop.steering()]
    if uneven := sorted(grid_axes(bounds)):
        notes.add(None, f"trip counts vary along grid axis {uneven[0]}: its two ends are paired")
        return Order(starting_with(uneven[:1] + shared), is_uneven=True)
    return Order(starting_with(shared))


def _may_wait_for_blocks(op: Op) -> bool:
    """A block that spins until an earlier one is done would hang, if that were queued behind it."""
    return isinstance(op, Repeat) and any(
        isinstance(inner, Access) and inner.order is not MemoryOrder.WEAK for inner in op.walk()
    )


def _paired(position: Value, total: Value, resident: Value) -> Value:
    """Reorder the walk so that a launched block takes neighbouring positions, two by two.

    In a round of two waves, the first `pairs` blocks have two positions and the rest one. Every
    other full round is dealt backwards, which evens out what pairing leaves uneven.
    """
    zero, one = literal(0, int32), literal(1, int32)
    wave, block = apply("floordiv", position, resident), apply("mod", position, resident)
    is_second = apply("bitwise_and", wave, one)
    start = apply("mul", apply("sub", wave, is_second), resident)
    pairs = apply("maximum", apply("sub", apply("sub", total, start), resident), zero)
    is_odd_round = apply("not_equal", apply("bitwise_and", wave, literal(2, int32)), zero)
    is_backwards = apply("bitwise_and", is_odd_round, apply("greater_equal", pairs, resident))
    block = apply("where", is_backwards, apply("sub", apply("sub", resident, one), block), block)
    skipped = apply("add", apply("minimum", block, pairs), is_second)
    return apply("add", apply("add", start, block), skipped)


def _from_both_ends(index: Value, count: Value) -> Value:
    """0, 1, 2, 3, ... become last, first, last but one, second, ...: each two are as much work."""
    one = literal(1, int32)
    half = apply("bitwise_rshift", index, one)
    mirrored = apply("sub", apply("sub", count, one), half)
    return apply("where", apply("equal", apply("bitwise_and", index, one), one), half, mirrored)
