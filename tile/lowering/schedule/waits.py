"""Puts each region in its chosen order, and makes the products asynchronous.

One walk keeps the queue of products in flight, which gives every wait its count. Products that
only add to a carried sum stay in flight into the next trip, and their slots are released there:

    for k:  slot = receive                 for k:  slot = receive
            acc = product(.., acc)   ->            acc = start(.., acc)
            release(slot)                          await(pending=1);  release(the slot before)
                                           acc = await(acc, pending=0);  release(the last slot)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tile.dtypes import int32
from tile.ir.builder import append, appending_to, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.notes import Notes
from tile.lowering.ops.products import (
    AsPending,
    Await,
    PassTurn,
    Product,
    StartProduct,
    TakeTurn,
    is_asynchronous,
)
from tile.lowering.ops.rings import NO_SLOT, Receive, Release, Reserve
from tile.lowering.passes.building import append_retyped
from tile.lowering.schedule.graph import Graph, is_fence
from tile.lowering.schedule.ordering import Machine, Timeline, Wait, order_ops
from tile.lowering.schedule.stages import Turns
from tile.ops.control import Loop
from tile.ops.creation import literal


def place_waits(
    function: Function, machine: Machine, turns: Mapping[Region, Turns], notes: Notes
) -> float:
    """Give the most registers that tiles take in a thread."""
    owners = {region: op for op in function.body.walk() for region in op.regions}
    plans: dict[Region, tuple[Graph, Timeline]] = {}
    for region, kept in machine.model.regions(function.body):
        if any(map(is_asynchronous, region.ops)):
            owner = owners.get(region)
            graph = Graph(region, owner if isinstance(owner, Loop) else None, machine.most_held)
            plans[region] = graph, order_ops(graph, kept, machine)

    replaced: dict[Value, Value] = {}
    streams: dict[Op, tuple[list[int], list[Release]]] = {}
    for region, (graph, timeline) in plans.items():
        _Walk(graph, timeline, replaced).write()
        if region in turns:
            _take_turn(region, turns[region])
        if timeline.in_flight:
            sums = [place for place, chain in graph.sums.items() if chain[0] in timeline.in_flight]
            streams[owners[region]] = sums, timeline.deferred
    rewrite(function.body, lambda _: None, replaced)

    def stream(op: Op) -> Sequence[Value] | None:
        if op not in streams or not isinstance(op, Loop):
            return None
        notes.add(op, "products stay in flight from one trip to the next")
        return _stream(op, *streams[op])

    rewrite(function.body, stream)
    return max((timeline.registers for _, timeline in plans.values()), default=0)


class _Walk:
    """Writes a region's steps as ops. `replaced` gets the finished value of each product."""

    def __init__(self, graph: Graph, timeline: Timeline, replaced: dict[Value, Value]) -> None:
        self.graph, self.timeline, self.replaced = graph, timeline, replaced
        self.queue: list[Op] = []
        self.pending: dict[Value, Value] = {}  # the results that nothing has taken yet

    def write(self) -> None:
        region = self.graph.region
        region.ops = []
        with appending_to(region.ops) as cursor:
            for step in self.timeline.steps:
                if isinstance(step, Wait):
                    cursor.loc = step.product.loc
                    self.wait(step)
                elif isinstance(step, Product) and is_asynchronous(step):
                    cursor.loc = step.loc
                    self.start(step)
                else:
                    append(step)
        self.replaced.update(self.pending)

    def start(self, op: Product) -> None:
        acc = self.pending.pop(op.acc, op.acc)
        self.pending[op.result] = emit(StartProduct(op.a, op.b, acc, op.engine, op.layout))
        self.queue.append(op)

    def wait(self, step: Wait) -> None:
        count = self.queue.index(step.product) + 1
        ended, self.queue = self.queue[:count], self.queue[count:]
        results = [op.result for op in ended if op.result in self.pending]
        values = tuple(map(self.pending.pop, results))
        done = append(Await(values, len(self.queue), step.follows_work))
        self.replaced.update(zip(results, done.results, strict=True))


def _take_turn(region: Region, kind: Turns) -> None:
    """Whoever has the turn must not wait for a slot, which the others may have yet to release."""
    ops = region.ops
    first = next(i for i, op in enumerate(ops) if is_asynchronous(op))
    ends = (Receive, Reserve, Await) if kind is Turns.ISSUE else (Receive, Reserve)
    later = range(first, len(ops))
    end = next((i for i in later if isinstance(ops[i], ends) or is_fence(ops[i])), len(ops))
    if kind is Turns.ISSUE:
        end = max(i for i in range(first, end) if is_asynchronous(ops[i])) + 1
    ops[first:end] = [TakeTurn(), *ops[first:end], PassTurn()]


def _stream(loop: Loop, sums: list[int], deferred: list[Release]) -> Sequence[Value]:
    """Emit a loop that carries these sums in flight, and the slots that their products read."""
    body, count = loop.body, len(loop.initial)
    for place in sums:
        loop.carried[place].type = loop.updated[place].type
    initial = [emit(AsPending(x)) if i in sums else x for i, x in enumerate(loop.initial)]
    previous = tuple(Value(op.slot.type, name="slot") for op in deferred)
    loop.initial = (*initial, *(literal(NO_SLOT, int32) for _ in deferred))
    body.arguments += previous
    body.yields += tuple(op.slot for op in deferred)

    def release(slots: Sequence[Value]) -> None:
        for op, slot in zip(deferred, slots, strict=True):
            append(replace(op, slot=slot, may_be_none=True))

    if deferred:
        after_first = next(i for i, op in enumerate(body.ops) if is_asynchronous(op)) + 1
        inserted: list[Op] = []
        with appending_to(inserted):
            append(Await((), pending=1))
            release(previous)
        body.ops[after_first:after_first] = inserted

    carried = append_retyped(loop)
    results = carried[:count]
    finished = append(Await(tuple(results[place] for place in sums), pending=0))
    release(carried[count:])
    for place, value in zip(sums, finished.results, strict=True):
        results[place] = value
    return results
