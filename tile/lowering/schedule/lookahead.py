"""Lets the consumers fill their own rings, some trips ahead, so that no producer is needed.

                                       for k in the first d trips:  fill(k)
    for k:  fill(k)          ->        for k:  if trip k + d exists:  fill(k + d)
            receive;  work;  release           receive;  work;  release

A producer costs warps, and where registers cannot move between roles it takes a full share of
them. A fill waits until every warp has released the slot of the trip before. This file serves
loops with no product, and `multistage.py` the others.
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
from tile.lowering.ops.rings import (
    CONSUMER,
    PRODUCER,
    AcquireMap,
    Commit,
    Filling,
    Publish,
    Reserve,
    Ring,
    SlotCount,
)
from tile.lowering.passes.building import precedes
from tile.ops.control import BlockCount, For, If
from tile.ops.creation import literal
from tile.ops.pointwise import apply, cast
from tile.passes.dead_code import remove_dead_code


class Fill(NamedTuple):
    own: list[Op]  # from a `Reserve` to its `Publish`
    steps: list[Op]  # those, and all else of the trip that they need


Fills = dict[tuple[For, Ring], list[Fill]]


def strides_over_grid(function: Function) -> bool:
    """Whether a loop deals its trips out to the blocks. There are then few of those, which alone
    would keep too few loads in flight."""
    dependences = Dependences(function)
    steps = [op.step for op in dependences.region if isinstance(op, For)]
    needed = dependences.needed_for(steps, ignores_control=True)
    return any(isinstance(op, BlockCount) for op in needed)


def find_fills(function: Function) -> tuple[Fills, bool]:
    """The fills of the rings that can run ahead of their loops, and whether all rings can."""
    dependences = Dependences(function)
    fills: Fills = defaultdict(list)
    stuck: set[Ring] = set()
    for op in dependences.region:
        if isinstance(op, AcquireMap) or (isinstance(op, Reserve) and PRODUCER in op.ring.readers):
            stuck.add(op.ring)
        elif isinstance(op, Reserve) and op.ring.in_loop:
            loop = dependences.owner.get(dependences.region[op])
            if isinstance(loop, For) and (fill := _fill_at(op, loop, dependences)):
                fills[loop, op.ring].append(fill)
            else:
                stuck.add(op.ring)
    for loop, ring in fills:  # the slots must be filled in the order in which they are received
        if any((outer, ring) in fills for outer in dependences.enclosing(loop)):
            stuck.add(ring)
    return {site: own for site, own in fills.items() if site[1] not in stuck}, not stuck


def fill_ahead(function: Function, facts: Facts, rings: Sequence[Ring]) -> bool:
    """Say whether that could be done for all the rings. If not, nothing has changed."""
    fills, are_all = find_fills(function)
    if not are_all:
        return False
    region_of = Dependences(function).region
    for ring in rings:
        ring.writer = CONSUMER
    for (loop, ring), own in fills.items():
        _move_ahead(loop, region_of[loop], ring, own, facts)
    remove_dead_code(function)
    return True


def fill_for(fill: Fill, loop: For, index: Value, facts: Facts) -> list[Op]:
    """A copy of the fill for another trip, which must exist."""
    known = facts[loop.index]
    with appending_to(ops := list[Op](), fill.own[0].loc):
        copies = {loop.index: emit(InRange(cast(index, loop.index.dtype), known.low, known.high))}
    return ops + [clone(op, copies) for op in fill.steps]


def _fill_at(reserve: Reserve, loop: For, dependences: Dependences) -> Fill | None:
    """None unless a fill can be made for any trip, from the index alone."""
    ops = loop.body.ops[loop.body.ops.index(reserve) :]
    end = next(i for i, op in enumerate(ops) if isinstance(op, Publish | Commit))
    own: list[Op] = [op for op in ops[: end + 1] if isinstance(op, Filling)]
    needed, values = dependences.slice((), own, ignores_control=True)
    steps = [op for op in loop.body.ops if op in needed]
    merged = (x for op in loop.body.ops if op.regions for x in op.results)
    is_plain = values.isdisjoint([*loop.carried, *merged]) and loop.index.dtype.bitwidth < 64
    return Fill(own, steps) if is_plain else None


def _move_ahead(loop: For, outside: Region, ring: Ring, fills: list[Fill], facts: Facts) -> None:
    def emit_fill(fill: Fill, index: Value) -> None:
        for op in fill_for(fill, loop, index, facts):
            append(op)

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
        place = ops.index(fill.own[0])
        loop.body.ops = [op for op in (*ops[:place], *ahead, *ops[place:]) if op not in fill.own]
