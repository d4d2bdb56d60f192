"""Orders a region's ops so that the tensor cores have work while the warps have theirs.

Once the order of the products is given, the rest follows: issue each as soon as it can be, and
before waiting for one, do whatever needs no wait. A few orders of the products are timed against
the target's costs, and the best that fits the registers is kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tile.ir.core import Op, Value
from tile.ir.uses import inputs
from tile.lowering.analysis.registers import Pressure, RegisterModel, is_matrix
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.ops.products import Complete, Product
from tile.lowering.ops.rings import PRODUCER, Receive, Release, Reserve, SlotTile
from tile.lowering.ops.shared import FromShared, SharedView
from tile.lowering.schedule.costs import Cycles, cycles, total
from tile.lowering.schedule.graph import Graph
from tile.lowering.schedule.members import SMALL_BYTES
from tile.lowering.target import Costs
from tile.ops.pointwise import Pointwise

_MOST_PERMUTED = 6  # products; more keep the order of the source
_SMALL = 8  # registers that an op may take, and still run ahead of one that waits


@dataclass(frozen=True)
class Machine:
    """What a role's ops are ordered for."""

    costs: Costs
    model: RegisterModel
    warpgroups: int
    registers: int  # that a thread has for tiles
    most_held: int  # slots of one ring


class Wait(NamedTuple):
    """For a product, and so for all those issued before it."""

    product: Op
    follows_work: bool  # that is meant to overlap it


@dataclass
class Timeline:
    steps: list[Op | Wait] = field(default_factory=list)
    deferred: list[Release] = field(default_factory=list)  # to the next trip
    in_flight: list[Op] = field(default_factory=list)  # at the end
    busy: Cycles = field(default_factory=Cycles)
    length: float = 0  # in cycles, for a warpgroup that has the units to itself
    registers: float = 0

    def excess(self, machine: Machine) -> float:
        return max(self.registers - machine.registers, 0)

    def period(self, machine: Machine) -> float:
        """The cycles from one trip to the next. The busiest unit bounds that, and so does one
        warpgroup's own length. Where the two are close, the warpgroups hold each other up."""
        bounds, power = (max(self.busy) * machine.warpgroups, self.length), machine.costs.sharing
        return float(sum(bound**power for bound in bounds) ** (1 / power))


def order_ops(graph: Graph, kept: frozenset[Value], machine: Machine) -> Timeline:
    """`kept` are the tiles from outside the region that take registers all through it."""
    problem = _Problem(graph, Pressure(machine.model, graph.region, kept), machine)

    def score(timeline: Timeline) -> tuple[float, float]:
        return timeline.excess(machine), timeline.length

    order = problem.topological(graph.products)
    best, tried = _Run(problem).finish(order), {tuple(order)}
    is_improving = 1 < len(order) <= _MOST_PERMUTED and bool(problem.busy.arithmetic)
    while is_improving:
        is_improving = False
        for other in _moves(order):
            if tuple(other) not in tried and problem.topological(other) == other:
                tried.add(tuple(other))
                if score(timeline := _Run(problem).finish(other)) < score(best):
                    best, order, is_improving = timeline, other, True
    return best


def _moves(order: list[Op]) -> Iterator[list[Op]]:
    for source, op in enumerate(order):
        rest = order[:source] + order[source + 1 :]
        yield from ([*rest[:place], op, *rest[place:]] for place in range(len(order)))


class _Problem:
    """What all the orders that are tried have in common."""

    def __init__(self, graph: Graph, pressure: Pressure, machine: Machine) -> None:
        self.graph, self.pressure, self.machine = graph, pressure, machine
        self.cycles = {op: cycles(op, machine.model, machine.costs) for op in graph.ops}
        self.busy = total(list(self.cycles.values()))
        self.inputs = {op: list(inputs(op)) for op in graph.ops}
        self.needs = {op: graph.ancestors([op]) for op in graph.products}
        waiting = [op for op in graph.ops if isinstance(op, Release) and graph.awaits[op]]
        deferrable = [op for op in waiting if graph.awaits[op] & graph.streaming]
        optional = {op for op in graph.descendants(deferrable) if isinstance(op, Release)}
        self.obligatory = graph.ancestors([op for op in graph.ops if op not in optional])

    def topological(self, products: list[Op]) -> list[Op]:
        """The products in this order, but each after those that it needs."""
        order: dict[Op, None] = {}
        for op in products:
            needed = (x for x in products if x in self.needs[op] and x not in order)
            order.update(dict.fromkeys(sorted(needed, key=lambda x: len(self.needs[x]))))
        return list(order)


class _Run:
    """One order of the products, played through."""

    def __init__(self, problem: _Problem) -> None:
        self.problem, self.graph, self.machine = problem, problem.graph, problem.machine
        self.pressure, self.timeline = problem.pressure.copy(), Timeline(busy=problem.busy)
        self.remaining = dict.fromkeys(self.graph.ops)
        self.ends: dict[Op, float] = {}  # of the products in flight, in the order of issue
        self.now = self.tensor_free = 0.0
        self.arithmetic = self.special = 0.0  # since the last issue or wait; the units overlap

    def finish(self, order: list[Op]) -> Timeline:
        for product in order:
            self.reach(self.problem.needs[product] - {product}, self.graph.awaits[product])
            self.make_room(product)
            self.receive_small_inputs()
            self.read_small_inputs(product)
            self.issue(product)
        self.reach(self.problem.obligatory, set(self.graph.products) - self.graph.streaming)
        self.run_ready(set())
        self.advance()
        timeline = self.timeline
        timeline.deferred = [op for op in self.remaining if isinstance(op, Release)]
        timeline.in_flight, timeline.length = list(self.ends), max(self.now, self.tensor_free)
        return timeline

    def reach(self, wanted: set[Op], ended: set[Op]) -> None:
        """Run the ops `wanted`, and wait for the products that are to have `ended`."""
        while True:
            self.run_ready(wanted)
            waiting = [op for op in self.remaining if op in wanted]
            needed = ended.union(*(self.graph.awaits[op] for op in waiting))
            if not (awaited := [op for op in self.ends if op in needed]):
                if not waiting:
                    return
                self.run(next(filter(self.is_ready, waiting)))
            elif not self.fill():
                self.wait(awaited[0])

    def receive_small_inputs(self) -> None:
        """They come with the operands, and ptxas handles a wait badly if products are in flight."""
        for op in list(self.remaining):
            ring = op.ring if isinstance(op, Receive) else None
            if (
                ring
                and ring.writer == PRODUCER
                and ring.slot_bytes <= SMALL_BYTES
                and self.is_ready(op)
            ):
                self.run(op)

    def read_small_inputs(self, product: Op) -> None:
        """Those that will join a result in flight. They would queue behind the next product."""
        users = [op for op in self.remaining if not self.graph.awaits[op].isdisjoint(self.ends)]
        needed = self.graph.ancestors(users)
        for op in [op for op in self.remaining if op in needed]:
            if isinstance(op, FromShared) and tile_bytes(op.result) <= SMALL_BYTES:
                steps = [*filter(self.graph.ancestors([op]).__contains__, self.remaining)]
                growth = self.pressure.made_by(op) + self.pressure.made_by(product)
                is_free = all(isinstance(x, SlotTile | SharedView) for x in steps[:-1])
                if is_free and self.pressure.live + growth <= self.machine.registers:
                    for step in steps:
                        self.run(step)

    def make_room(self, product: Op) -> None:
        def is_crowded() -> bool:
            assert isinstance(product, Product)
            growth = self.pressure.made_by(product) - self.pressure.freed_by([product.acc])
            return growth > 0 and self.pressure.live + growth > self.machine.registers

        start = len(self.timeline.steps)
        while is_crowded():
            passing = [op for op in self.ends if op not in self.graph.streaming]
            if not self.fill():
                if not passing:
                    break
                self.wait(passing[0])
        made = [
            x for op in self.timeline.steps[start:] if isinstance(op, Pointwise) for x in op.results
        ]
        if tiles := tuple(x for x in made if is_matrix(x) and self.pressure.is_live(x)):
            self.timeline.steps.append(Complete(tiles))

    def is_ready(self, op: Op) -> bool:
        return (
            op not in self.problem.needs
            and self.remaining.keys().isdisjoint(self.graph.after[op])
            and self.ends.keys().isdisjoint(self.graph.awaits[op])
        )

    def is_light(self, op: Op) -> bool:
        """Whether an op may overtake one that waits: it neither blocks nor crowds the registers."""
        if isinstance(op, Receive | Reserve) or op in self.graph.fences:
            return False
        growth = self.pressure.made_by(op)
        return (
            growth <= _SMALL or growth - self.pressure.freed_by(self.problem.inputs[op]) <= _SMALL
        )

    def run_ready(self, wanted: set[Op]) -> None:
        """In the order of the source. Releases are always wanted."""
        is_held_up = False
        for op in list(self.remaining):
            if op in wanted or isinstance(op, Release):
                if self.is_ready(op) and (not is_held_up or self.is_light(op)):
                    self.run(op)
                elif not isinstance(op, Release):
                    is_held_up = True

    def fill(self) -> bool:
        """Run what no one waits for yet."""
        count = len(self.remaining)
        for op in list(self.remaining):
            if self.is_ready(op) and self.is_light(op):
                self.run(op)
        return len(self.remaining) < count

    def run(self, op: Op) -> None:
        del self.remaining[op]
        self.timeline.steps.append(op)
        self.pressure.define(op)
        self.pressure.use(self.problem.inputs[op])
        _, arithmetic, special = self.problem.cycles[op]
        self.arithmetic, self.special = self.arithmetic + arithmetic, self.special + special

    def advance(self) -> bool:
        """Let the time of the ops since the last issue or wait pass. Say if there was any."""
        elapsed, self.arithmetic, self.special = max(self.arithmetic, self.special), 0, 0
        self.now += elapsed
        self.timeline.registers = max(self.timeline.registers, self.pressure.live)
        return elapsed > _SMALL

    def issue(self, product: Op) -> None:
        assert isinstance(product, Product)
        del self.remaining[product]
        self.timeline.steps.append(product)
        self.pressure.define(product)
        self.pressure.use([product.acc])
        self.advance()
        self.tensor_free = max(self.now, self.tensor_free) + self.problem.cycles[product].tensor
        self.ends[product] = self.tensor_free + self.machine.costs.product_latency

    def wait(self, product: Op) -> None:
        steps, follows_work = self.timeline.steps, self.advance()
        if steps and isinstance(last := steps[-1], Wait):  # this one covers it
            follows_work = last.follows_work
            steps.pop()
        steps.append(Wait(product, follows_work))
        self.now = max(self.now, self.ends[product])
        while product in self.ends:
            oldest = next(iter(self.ends))
            assert isinstance(oldest, Product)
            del self.ends[oldest]
            self.pressure.use([oldest.a, oldest.b])
