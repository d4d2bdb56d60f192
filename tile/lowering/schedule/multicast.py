"""Groups neighbouring blocks, so that a tile which several load leaves the L2 cache only once.

They are a cluster, and go round a ring in step. Those that share a tile each have TMA write some
of its boxes to them all. A slot is empty only once the consumers of the whole cluster have
released it, or some could get a lap ahead of others. Blocks past the grid's edge repeat the last.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tile.enums import MemoryOrder
from tile.ir.core import Function, Op
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import span
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.grid import Resume, Suspend
from tile.lowering.ops.memory import BulkStore
from tile.lowering.ops.rings import PRODUCER, Copier, CopyBoxes, Receive, Ring, RingOp, StoreBoxes
from tile.lowering.ops.shared import shared_layout
from tile.lowering.schedule.distribution import GRID_AXES, Distribution, copied_bytes
from tile.lowering.schedule.tensor_maps import box_digits, box_shape
from tile.ops.control import BlockId, LaunchDependents
from tile.ops.memory import Access, Store

_LEAST_BOX_BYTES = 2048  # and a multiple of the swizzle's period
_NOTHING_IN_COMMON = Obstacle(
    "neighbouring blocks load no tile in common that comes by TMA and goes straight to `wgmma`"
)


def group_neighbours(
    function: Function,
    facts: Facts,
    distribution: Distribution,
    wanted: int | tuple[int, ...],
    notes: Notes,
) -> tuple[int, ...]:
    """Mark the common copies, and give the group's extents, if there is to be one.

    A number of blocks goes along the grid axis where it saves most.
    """
    dependences = Dependences(function)
    copies = [op for op in dependences.region if isinstance(op, CopyBoxes) and _suits(op.ring)]
    common = [[x for x in copies if axis not in _own_axes(x, dependences)] for axis in GRID_AXES]
    used = {op.axis for op in dependences.region if isinstance(op, BlockId)}
    savings = [sum(map(copied_bytes, common[axis])) if axis in used else 0 for axis in GRID_AXES]
    if isinstance(wanted, int):
        wanted = *(1,) * savings.index(max(savings)), wanted
    extents = tuple((*wanted, 1, 1, 1)[axis] if savings[axis] else 1 for axis in GRID_AXES)
    blocks = math.prod(extents)
    obstacle = _obstacle(dependences, facts, distribution) if blocks > 1 else _NOTHING_IN_COMMON
    if obstacle:
        notes.decline(None, "loads are not multicast", obstacle)
        return ()
    for axis in (axis for axis in GRID_AXES if extents[axis] > 1):
        for op in common[axis]:
            op.common_axes, op.ring.blocks = (*op.common_axes, axis), blocks
            notes.add(op, f"load is multicast to {extents[axis]} blocks along grid axis {axis}")
    for op in (op for op in copies if op.common_axes and op.tensor_map.clipped_axis is None):
        _cut_boxes(op, math.prod(extents[axis] for axis in op.common_axes))
    return extents


def _cut_boxes(copy: CopyBoxes, sharers: int) -> None:
    """A tile comes sooner if each of the blocks that share it fetches a part."""
    layout = shared_layout(copy.destination)
    digits = box_digits(layout)
    while span(digits) * sharers > math.prod(layout.shape):
        if (
            digits[-1].axis == layout.minor_axis
            or span(digits[:-1]) * layout.itemsize % _LEAST_BOX_BYTES
        ):
            break
        digits = digits[:-1]
    box = box_shape(digits, len(layout.shape))
    copy.tensor_map = replace(copy.tensor_map, box=tuple(box[x] for x in copy.tensor_map.axes))


def _suits(ring: Ring) -> bool:
    """A block's proxy fence would not cover the reads of another's threads."""
    is_plain = ring.copiers == {Copier.TMA} and ring.writer == PRODUCER
    return is_plain and ring.in_loop and not ring.is_read_by_threads


def _own_axes(copy: CopyBoxes, dependences: Dependences) -> set[int]:
    """Those that decide what is copied, or whether any slot of its ring is used."""
    users = (op for op in dependences.region if isinstance(op, RingOp) and op.ring is copy.ring)
    control = [outer for op in users for outer in dependences.enclosing(op)]
    needed = dependences.needed_for(copy.operands, control)
    if any(isinstance(op, Receive) for op in needed):  # a ring hides where a value came from
        return set(GRID_AXES)
    return {op.axis for op in needed if isinstance(op, BlockId)}


def _obstacle(
    dependences: Dependences, facts: Facts, distribution: Distribution
) -> Obstacle | None:
    if distribution.is_uneven or distribution.may_wait:
        return Obstacle("blocks differ in their work, or wait for each other")
    ops = dependences.region
    stores = [op for op in ops if isinstance(op, Store | StoreBoxes)]
    written = {group for op in stores for group in facts.groups(op.array)}
    reads = (op for op in ops if isinstance(op, Access) and op.reads)
    if any(written & facts.groups(op.array) for op in reads) or not all(map(_can_repeat, ops)):
        return Obstacle(
            "a block could not safely be done twice",
            "Use only plain stores, to arrays that the kernel does not read.",
        )
    return None


def _can_repeat(op: Op) -> bool:
    if isinstance(op, BulkStore | StoreBoxes):
        return op.reduction is None
    if isinstance(op, Store):
        return op.order is MemoryOrder.WEAK
    return not op.must_stay() or isinstance(op, RingOp | LaunchDependents | Suspend | Resume)
