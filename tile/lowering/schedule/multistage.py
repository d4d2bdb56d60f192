"""The pipeline of products that have no producer: the warps that multiply also copy.

    for k:  fill(k)                      fill(0);  fill(1)
            receive;  multiply    ->     for k:  receive;  fill(k + 2) while multiplying
            release                              release

Unless TMA fills a ring, its warps go in lockstep: to receive is to wait for one's own copies, and
then for the other warps. That barrier also frees whatever was released before it, so a slot is
filled again just after the first `Receive` that follows its `Release`. Two rings that take turns,
as keys and values do, then overlap their copies even with one slot each.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tile.dtypes import int64
from tile.ir.builder import append, appending_to, new_region
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import inputs
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.ops.products import Product
from tile.lowering.ops.rings import (
    CONSUMER,
    Commit,
    Copier,
    Copy,
    CopyTile,
    Publish,
    Receive,
    Release,
    Reserve,
    Ring,
    RingOp,
    SlotTile,
)
from tile.lowering.ops.shared import SharedView, ToShared
from tile.lowering.passes.building import precedes
from tile.lowering.program import MAX_SLOTS
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.lookahead import Fill, Fills, fill_for
from tile.lowering.schedule.mixing import receive_before_arithmetic
from tile.lowering.schedule.slots import is_addressing
from tile.lowering.target import WARPGROUP, Target
from tile.ops.control import For, If, Loop
from tile.ops.creation import literal
from tile.ops.pointwise import apply, cast
from tile.passes.dead_code import remove_dead_code

_PADDING = 1024  # between rings, which the budget does not foresee


def keep_in_step(function: Function, rings: Sequence[Ring]) -> None:
    """Let the consumers fill all the rings, each where it is needed."""
    for ring in rings:
        ring.writer, ring.is_lockstep = CONSUMER, Copier.TMA not in ring.copiers

    def commit(op: Op) -> Sequence[Value] | None:
        is_commit = isinstance(op, Publish) and op.ring.is_lockstep
        return append(Commit(op.ring)).results if isinstance(op, Publish) and is_commit else None

    rewrite(function.body, commit)


def run_ahead(function: Function, facts: Facts, fills: Fills) -> None:
    """Move the fills of loops ahead, as far as their rings' slots allow."""
    loops: dict[For, dict[Ring, list[Fill]]] = defaultdict(dict)
    for (loop, ring), own in fills.items():
        loops[loop][ring] = own
    for region in reversed(list(all_regions(function))):
        for loop in [op for op in region.ops if isinstance(op, For) and op in loops]:
            place = region.ops.index(loop)
            region.ops[place:place] = _Pipeline(loop, loops[loop], facts).move_fills()
        if not any(region is loop.body for loop in loops):
            _receive_late(region)
    remove_dead_code(function)
    _count_pending(function.body, defaultdict(deque), 0)


def choose_slots(
    function: Function, rings: Sequence[Ring], budget: Budget, warps: int, target: Target
) -> None:
    """Waits count the copies in flight, so the depth of a ring cannot be left until last."""
    looped = sorted((ring for ring in rings if ring.in_loop), key=lambda ring: -ring.slot_bytes)
    slots = dict.fromkeys(rings, 1) | dict.fromkeys(looped, budget.stages or 1)
    if not budget.stages:
        room = budget.room + sum(ring.slot_bytes for ring in looped)
        room -= _PADDING + _staged_bytes(function, budget)
        inner = [ring for ring in looped if not _surrounds_others(ring, function)]
        trip_bytes = sum(ring.slot_bytes for ring in inner)
        beside_another = room + _PADDING - (budget.limit - target.shared_bytes_of(2))
        if warps <= WARPGROUP and beside_another >= (trip_bytes if len(inner) == 1 else 0):
            room = min(room, beside_another)
        depths = range(2, MAX_SLOTS + 1)
        wishes = [x for n in depths for x in inner if n <= _useful_slots(x, trip_bytes, target)]
        for ring in (*wishes, *(ring for ring in looped if ring not in inner)):
            if ring.slot_bytes <= room:
                slots[ring], room = slots[ring] + 1, room - ring.slot_bytes
    for ring in rings:
        ring.least_slots = ring.most_slots = slots[ring]


def _surrounds_others(ring: Ring, function: Function) -> bool:
    """Whether each of its slots serves for a whole inner loop, which has rings of its own."""
    regions = (x for x in all_regions(function) if any(_receives(op, ring) for op in x.ops))
    return all(
        any(
            isinstance(op, Loop) and any(isinstance(x, Receive) for x in op.walk())
            for op in region.ops
        )
        for region in regions
    )


def _receives(op: Op, ring: Ring) -> bool:
    return isinstance(op, Receive) and op.ring is ring


def _staged_bytes(function: Function, budget: Budget) -> int:
    """Of the operands that pass through registers in a loop, unless those are set aside."""
    bodies = (op.body.ops for op in function.body.walk() if isinstance(op, For))
    sizes = (op.layout.bytes for ops in bodies for op in ops if isinstance(op, ToShared))
    return 0 if budget.scratch_bytes else max(sizes, default=0)


def _useful_slots(ring: Ring, trip_bytes: int, target: Target) -> int:
    if Copier.PLAIN in ring.copiers:  # such a copy is over within its trip
        return 2
    return max(target.costs.enough_slots, target.costs.deep_ring_bytes // trip_bytes)


def _receive_late(region: Region) -> None:
    """Move each `Receive` down to the first op that reads its slot."""
    for receive in [op for op in region.ops if isinstance(op, Receive)]:
        start = region.ops.index(receive)
        moved: list[Op] = [receive]
        passed, values = list[Op](), {receive.result}
        for op in region.ops[start + 1 :]:
            if any(x.must_stay() and not isinstance(x, RingOp) for x in op.walk()):
                break  # it may overwrite what is still being copied
            if values.isdisjoint(inputs(op)):
                passed.append(op)
            elif isinstance(op, SlotTile | SharedView):
                moved.append(op)
                values.add(op.result)
            else:
                break
        region.ops[start : start + len(moved) + len(passed)] = passed + moved


class _Site(NamedTuple):
    """Where in each trip a fill is made, and for which trip, counted from that one."""

    position: int
    fill: Fill
    distance: int


class _Pipeline:
    def __init__(self, loop: For, fills: dict[Ring, list[Fill]], facts: Facts) -> None:
        self._loop, self._fills, self._facts = loop, fills, facts

    def move_fills(self) -> list[Op]:
        """Give the ops that must come before the loop."""
        loop, body = self._loop, self._loop.body
        _receive_late(body)
        own = {op for fills in self._fills.values() for fill in fills for op in fill.own}
        order = {
            fill.own[0]: body.ops.index(fill.own[0]) for x in self._fills.values() for fill in x
        }
        body.ops = [op for op in body.ops if op not in own]
        receive_before_arithmetic(body.ops)
        sites = [site for ring in self._fills for site in self._sites(ring)]

        early = [(trip, site.fill) for site in sites for trip in range(site.distance)]
        with appending_to(prologue := list[Op](), loop.loc):
            for trip, fill in sorted(early, key=lambda each: (each[0], order[each[1].own[0]])):
                self._emit_branch(fill, *self._trip(loop.start, trip))

        inserted: dict[int, list[Op]] = defaultdict(list)
        for site in sites:
            self._insert(site, inserted)
        ops = [*body.ops, None]
        body.ops = [x for i, op in enumerate(ops) for x in (*inserted[i], op) if x is not None]
        return prologue

    def _sites(self, ring: Ring) -> list[_Site]:
        """One for each use of the ring in a trip: the fill of the slot that it has released."""
        ops, fills, sites = self._loop.body.ops, self._fills[ring], list[_Site]()
        receives = [i for i, op in enumerate(ops) if isinstance(op, Receive)]
        releases = [i for i, op in enumerate(ops) if isinstance(op, Release) and op.ring is ring]
        for use, release in enumerate(releases):
            later = use + ring.least_slots
            if not ring.is_lockstep and ring.least_slots > 2:
                # The slot before has long been released, so no warp waits for another.
                position, later = release + 1, later - 1
            else:
                position = next((i for i in receives if i > release), receives[0])
                later -= len(fills) if position < release else 0
                waits = list(takewhile(_only_waits, ops[position:]))
                is_own = any(_receives(op, ring) for op in waits)
                position += 0 if is_own and ring.least_slots == 1 else len(waits)
            distance, which = divmod(later, len(fills))
            sites.append(_Site(position, fills[which], distance))
        return sites

    def _insert(self, site: _Site, inserted: dict[int, list[Op]]) -> None:
        """If a product comes next, the copies go among its instructions, and so need no branch."""
        loop, (position, fill, distance) = self._loop, site
        rest = takewhile(
            lambda op: not (op.regions or isinstance(op, Receive)), loop.body.ops[position:]
        )
        product = next((op for op in rest if isinstance(op, Product)), None)
        copies = [op for op in fill.own if isinstance(op, Copy)]
        with appending_to(inserted[position], fill.own[0].loc):
            index, exists = self._trip(loop.index, distance)
            if not (
                product
                and copies[0].ring.is_lockstep
                and all(isinstance(x, CopyTile) for x in copies)
            ):
                self._emit_branch(fill, index, exists)
                return
            index = apply("where", exists, index, cast(loop.index, int64))
            *ops, commit = fill_for(fill, loop, index, self._facts)
            for op in ops:
                if isinstance(op, Reserve | CopyTile):
                    op.when = (exists,)
                append(op)
        inserted[loop.body.ops.index(product) + 1].append(commit)

    def _trip(self, origin: Value, distance: int) -> tuple[Value, Value]:
        """The index so many trips on, and whether the loop gets there."""
        stop, step = cast(self._loop.stop, int64), cast(self._loop.step, int64)
        index = apply("add", cast(origin, int64), apply("mul", step, literal(distance, int64)))
        return index, precedes(index, stop, step)

    def _emit_branch(self, fill: Fill, index: Value, exists: Value) -> None:
        """A trip that does not exist commits an empty group, so that the waits can count."""
        with new_region() as arm:
            for op in fill_for(fill, self._loop, index, self._facts):
                append(op)
        commits = [arm.ops.pop()] if isinstance(arm.ops[-1], Commit) else []
        for op in If(exists, arm, Region()), *commits:
            append(op)


def _only_waits(op: Op) -> bool:
    return isinstance(op, Receive) or is_addressing(op)


def _count_pending(region: Region, groups: dict[Ring, deque[int]], count: int) -> int:
    """Tell each `Receive` how many groups are surely committed after its own.

    `groups` has the numbers of those not yet received, and `count` is the next number.
    """
    for op in region.ops:
        if isinstance(op, Commit):
            groups[op.ring].append(count)
            count += 1
        elif isinstance(op, Receive) and op.ring.is_lockstep:
            later = count - 1 - groups[op.ring].popleft()
            op.pending = later if op.pending is None else min(op.pending, later)
        for inner in op.regions:
            own, reached = defaultdict(deque, {x: deque(n) for x, n in groups.items()}), count
            repeats = isinstance(op, For) and any(isinstance(x, Commit) for x in inner.ops)
            for _ in range(MAX_SLOTS + 1 if repeats else 1):
                reached = _count_pending(inner, own, reached)
            for receive in (x for x in inner.ops if isinstance(x, Receive)):
                groups[receive.ring].clear()  # what is left is empty
    return count
