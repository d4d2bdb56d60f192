"""Chooses which ops of a loop run one trip late, so that the units' work overlaps.

A candidate delays one op that is dear, a product or a special function, with all that needs it.
Each is expanded, ordered and timed, and the shortest period that fits the registers wins. For
attention that delays the second product, and also the exponential if that unit is the limit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from tile.ir.builder import append
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.notes import SMALLER_TILES, Notes, Obstacle
from tile.lowering.ops.products import is_asynchronous
from tile.lowering.ops.rings import Receive, SlotTile
from tile.lowering.ops.shared import SharedType, SharedView
from tile.lowering.schedule.costs import cycles, is_special
from tile.lowering.schedule.expansion import Expansion, Stages
from tile.lowering.schedule.graph import Graph
from tile.lowering.schedule.ordering import Machine, Timeline, order_ops
from tile.lowering.target import REGISTER_FILE
from tile.ops.control import If, Loop

_MOST_CANDIDATES = 6
_LEAST_GAIN = 0.97  # a second stage triples the code
_NO_OVERLAP = "trips do not overlap each other"
_BRANCHED = Obstacle(
    "products lie under a branch, and the trips that skip it have work too",
    "Choose indices or operands in the branch, and end it before the products.",
)
_NESTED = Obstacle("other products lie in an inner loop", "Unroll that with `static_iter`.")
_LATE_EXIT = Obstacle(
    "whether the loop goes on depends on the end of a trip",
    "Let that depend only on counters, on inputs and on the first product.",
)


class Turns(Enum):
    """What a warpgroup does alone, while the others wait for their turn."""

    ISSUE = "issuing the products that lead the region"
    WHOLE = "all of the region, up to its loop"


class _Candidate(NamedTuple):
    expansion: Expansion
    timeline: Timeline
    seed: Op


def choose_stages(function: Function, machine: Machine, notes: Notes) -> dict[Region, Turns]:
    """Expand the loops that gain by it, and give the regions in which warpgroups take turns."""
    kept, turns = dict(machine.model.regions(function.body)), dict[Region, Turns]()

    def stage(loop: Op) -> Sequence[Value] | None:
        if not isinstance(loop, Loop):
            return None
        if not any(map(is_asynchronous, loop.body.ops)):
            if _has_branched_products(loop.body):
                notes.decline(loop, _NO_OVERLAP, _BRANCHED)
            return None
        best = _best_candidate(loop, kept[loop.body], machine, notes)
        if best is None:
            return None
        notes.add(
            best.seed, "this and what needs it run one trip late, beside the next trip's work"
        )
        if machine.warpgroups > 1:
            region, kind = _turns(best, machine)
            turns[region] = kind
        for op in best.expansion.ops:
            append(op)
        return best.expansion.results

    rewrite(function.body, stage)
    return turns


def _has_branched_products(region: Region) -> bool:
    arms = [arm for op in region.ops if isinstance(op, If) for arm in op.regions]
    return any(any(map(is_asynchronous, arm.ops)) or _has_branched_products(arm) for arm in arms)


def _turns(candidate: _Candidate, machine: Machine) -> tuple[Region, Turns]:
    """Turns put one warpgroup's vector work under another's products. But where that work is the
    limit and all lies in one stage, a lone partner cannot keep its unit busy during the wait for
    a turn. One turn on the first trip then sets the two apart, and they stay so."""
    busy = candidate.timeline.busy
    is_vector_bound = busy.special > busy.tensor * machine.costs.special_share_for_turns
    if is_vector_bound and machine.warpgroups == 2 and is_asynchronous(candidate.seed):
        return candidate.expansion.prologue, Turns.WHOLE
    return candidate.expansion.loop.body, Turns.ISSUE


def _best_candidate(
    loop: Loop, kept: frozenset[Value], machine: Machine, notes: Notes
) -> _Candidate | None:
    graph = Graph(loop.body, loop, machine.most_held)
    plain = order_ops(graph, kept, machine)
    if not plain.busy.arithmetic:
        return None  # there is nothing to overlap the products with
    best, period = None, plain.period(machine) * _LEAST_GAIN
    obstacle = Obstacle("nothing would gain by running a trip late")
    if any(x.op in graph.descendants(graph.products[1:][-1:]) for x in loop.steering()):
        obstacle = _LATE_EXIT
    staged: list[Graph] = []
    if any(is_asynchronous(inner) for op in graph.fences for inner in op.walk()):
        obstacle = _BRANCHED if _has_branched_products(loop.body) else _NESTED
    else:
        for seed, stages in _stagings(loop, machine):
            expansion = stages.expand()
            for copies in expansion.copies:
                machine.model.weightless.update(
                    [
                        new
                        for old, new in copies.items()
                        if old in machine.model.weightless and old.op
                    ]
                )
            steady = expansion.loop
            staged.append(Graph(steady.body, steady, machine.most_held))
            timeline = order_ops(staged[-1], kept, machine)
            if timeline.period(machine) < period and not timeline.excess(machine):
                best, period = _Candidate(expansion, timeline, seed), timeline.period(machine)
    roomy = replace(machine, registers=REGISTER_FILE)
    if not best and any(order_ops(x, kept, roomy).period(roomy) < period for x in staged):
        obstacle = Obstacle("the tiles of two trips would not fit the registers", SMALLER_TILES)
    if best is None:
        notes.decline(loop, _NO_OVERLAP, obstacle)
    return best


def _stagings(loop: Loop, machine: Machine) -> Iterator[tuple[Op, Stages]]:
    # The graph of one trip by itself, in which nothing is put off for the sake of the next.
    graph = Graph(loop.body, None, machine.most_held)
    dear = [op for op in graph.ops if is_special(op) and is_matrix(op.result)]
    for seed in [*reversed(graph.products), *reversed(dear)][:_MOST_CANDIDATES]:
        late = _with_slots(graph, graph.descendants([seed]))
        stages = Stages(loop, late, machine.model.weightless)
        is_exit_late = any(x.op in late for x in loop.steering())
        # Neither a buffer nor a product's own registers can serve two trips at once.
        is_pinned = any(
            isinstance(x.type, SharedType) or (is_asynchronous(x.op) and x not in loop.updated)
            for x in stages.crossing
        )
        has_work = any(any(cycles(op, machine.model, machine.costs)) for op in stages.first)
        if has_work and not is_exit_late and not is_pinned:
            yield seed, stages


def _with_slots(graph: Graph, late: set[Op]) -> set[Op]:
    """A slot that only the second stage reads is received there too."""
    followers: dict[Op, set[Op]] = {op: set() for op in graph.ops}
    for op in graph.ops:
        for earlier in graph.after[op]:
            followers[earlier].add(op)
    for op in reversed(graph.ops):
        if isinstance(op, Receive | SlotTile | SharedView) and followers[op] <= late:
            late.add(op)
    return late
