"""Lets the consumers fill their own rings, some trips ahead, so that no producer is needed.

                                       for k in the first d trips:  fill(k)
    for k:  fill(k)          ->        for k:  receive;  work;  release
            receive;  work;  release           if trip k + d exists:  fill(k + d)

A producer costs warps, and where registers cannot move between roles it takes a full share of
them. A fill waits until every warp has released the slot of the trip before. Beside products it
comes last in the trip, when that has long happened, if the ring is deep enough for that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tile.dtypes import int32, int64
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import clone
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.products import Product
from tile.lowering.ops.rings import (
    CONSUMER,
    PRODUCER,
    AcquireMap,
    Filling,
    Publish,
    Reserve,
    Ring,
    SlotCount,
)
from tile.lowering.passes.building import precedes
from tile.lowering.schedule.budget import Budget
from tile.ops.control import BlockCount, For, If
from tile.ops.creation import literal
from tile.ops.pointwise import apply, cast
from tile.passes.dead_code import remove_dead_code


class _Fill(NamedTuple):
    own: list[Op]  # from a `Reserve` to its `Publish`
    steps: list[Op]  # those, and all else of the trip that they need


def strides_over_grid(function: Function) -> bool:
    """Whether a loop deals its trips out to the blocks. There are then few of those, which alone
    would keep too few loads in flight."""
    dependences = Dependences(function)
    steps = [op.step for op in dependences.region if isinstance(op, For)]
    needed = dependences.needed_for(steps, ignores_control=True)
    return any(isinstance(op, BlockCount) for op in needed)


def fill_ahead(function: Function, facts: Facts, rings: Sequence[Ring], budget: Budget) -> bool:
    """Say whether that could be done for all the rings. If not, nothing has changed."""
    dependences = Dependences(function)
    has_lists = any(isinstance(op, AcquireMap) for op in dependences.region)
    if has_lists or any(PRODUCER in ring.readers for ring in rings):
        return False
    sites: dict[tuple[For, Ring], list[_Fill]] = defaultdict(list)
    for op in dependences.region:
        if isinstance(op, Reserve) and op.ring.writer == PRODUCER and op.ring.in_loop:
            loop = dependences.owner.get(dependences.region[op])
            if not isinstance(loop, For) or not (fill := _fill_at(op, loop, dependences)):
                return False
            sites[loop, op.ring].append(fill)
    if any(
        ring is other and outer in dependences.enclosing(loop)
        for loop, ring in sites
        for outer, other in sites
    ):
        return False  # the slots would not be filled in the order in which they are received

    multiplies = any(isinstance(op, Product) for op in dependences.region)
    looped = {ring for _, ring in sites}
    has_third = (
        budget.stages > 2 if budget.stages else budget.room >= sum(x.slot_bytes for x in looped)
    )
    for ring in rings:
        ring.writer = CONSUMER
    for (loop, ring), fills in sites.items():
        is_late = has_third and multiplies and len(fills) == 1
        ring.least_slots = max(ring.least_slots, 1 + is_late)
        _move_ahead(loop, dependences.region[loop], ring, fills, is_late, facts)
    remove_dead_code(function)
    return True


def _fill_at(reserve: Reserve, loop: For, dependences: Dependences) -> _Fill | None:
    """None unless a fill can be made for any trip, from the index alone."""
    ops = loop.body.ops[loop.body.ops.index(reserve) :]
    end = next(i for i, op in enumerate(ops) if isinstance(op, Publish))
    own: list[Op] = [op for op in ops[: end + 1] if isinstance(op, Filling)]
    needed, values = dependences.slice((), own, ignores_control=True)
    steps = [op for op in loop.body.ops if op in needed]
    merged = (x for op in loop.body.ops if op.regions for x in op.results)
    is_plain = values.isdisjoint([*loop.carried, *merged]) and loop.index.dtype.bitwidth < 64
    return _Fill(own, steps) if is_plain else None


def _move_ahead(
    loop: For, outside: Region, ring: Ring, fills: list[_Fill], is_late: bool, facts: Facts
) -> None:
    def emit_fill(fill: _Fill, index: Value) -> None:
        known = facts[loop.index]
        copies = {loop.index: emit(InRange(cast(index, loop.index.dtype), known.low, known.high))}
        for op in fill.steps:
            append(clone(op, copies))

    before: list[Op] = []
    with appending_to(before, loop.loc):
        start, stop, step = (cast(bound, int64) for bound in loop.steering())
        spare = apply("sub", emit(SlotCount(ring)), literal(1, int32))
        trips = apply("floordiv", spare, literal(len(fills), int32))
        distance = apply("mul", cast(trips, int64), step)
        reach = apply("add", start, distance)
        with new_region(start.type) as first_trips:
            for fill in fills:
                emit_fill(fill, first_trips.arguments[0])
        end = apply("where", precedes(reach, stop, step), reach, stop)
        append(For(start, end, step, (), first_trips))
    place = outside.ops.index(loop)
    outside.ops[place:place] = before

    for fill in fills:
        ahead: list[Op] = []
        with appending_to(ahead, fill.own[0].loc):
            index = apply("add", cast(loop.index, int64), distance)
            with new_region() as body:
                emit_fill(fill, index)
            append(If(precedes(index, stop, step), body, Region()))
        ops = loop.body.ops
        place = len(ops) if is_late else ops.index(fill.own[0])
        loop.body.ops = [op for op in (*ops[:place], *ahead, *ops[place:]) if op not in fill.own]
