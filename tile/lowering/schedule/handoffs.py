"""Makes the producer wait for the consumers, where it may not simply run ahead.

A copy must follow the block's own writes to that memory, and any acquire. And its address may need
what only the consumers have, such as an atomic's result. In each case the consumers send a message
through a ring of their own, and the producer waits for it at the same place in the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tile.enums import ACQUIRES
from tile.ir.builder import append, appending_to, emit
from tile.ir.core import Op, Region, Value
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.shared import dense
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Piecewise
from tile.lowering.ops.products import Product
from tile.lowering.ops.rings import (
    CONSUMER,
    PRODUCER,
    Copier,
    Publish,
    ReadMessage,
    Receive,
    Reserve,
    Ring,
    Settle,
    SlotTile,
    WriteSlot,
)
from tile.lowering.ops.shared import SharedType
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.schedule.members import SMALL_BYTES, Read
from tile.ops.memory import Access
from tile.ops.reductions import Fold
from tile.ops.scattering import ScatterInto
from tile.ops.views import Take


@dataclass
class Needs:
    """What the producer must have before it can copy."""

    ops: set[Op] = field(default_factory=set)  # to run itself
    handed: list[Value] = field(default_factory=list)  # to be sent
    blockers: list[Access] = field(default_factory=list)  # to wait for

    @property
    def sources(self) -> set[Op]:
        """The ops whose results the producer takes in its own registers."""
        return self.ops | {x.op for x in self.handed if x.op}

    @property
    def waits(self) -> list[Value | Access]:
        return [*self.handed, *self.blockers]


def only_consumers_run(op: Op, facts: Facts) -> bool:
    """It needs their registers, or is an access that another role could not repeat."""
    if isinstance(op, Access):
        return op.must_stay() or bool(facts.groups(op.array) & facts.written)
    if isinstance(op, Fold | Take):
        return tile_bytes(op.operands[0]) > SMALL_BYTES
    return isinstance(op, Product | ScatterInto)


class NeedFinder:
    def __init__(self, dependences: Dependences, facts: Facts) -> None:
        self._dependences, self._facts = dependences, facts
        self._accesses = [op for op in dependences.region if isinstance(op, Access)]
        self._is_foreign: dict[Op, bool] = {}

    def needs(self, read: Read) -> Needs | Obstacle:
        if read.must_stay():
            return Obstacle("it has a memory order", "Order it by a separate atomic.")
        dependences, roots = self._dependences, list(self._dependences.enclosing(read))
        everything = dependences.needed_for(read.operands, roots)
        foreign = [x for op in everything if self._is_handed_over(op) for x in op.results]
        ops, values = dependences.slice(read.operands, roots, given=foreign)
        handed = sorted(values.intersection(foreign), key=self._place)
        if sum(map(tile_bytes, handed)) > SMALL_BYTES:
            cure = "Reduce that to the few indices that are needed."
            return Obstacle("where it reads depends on a large tile that the block computes", cure)
        # The reads that the producer makes for its addresses must be in order too.
        reads = [read, *(op for op in ops if isinstance(op, Access))]
        blockers = [op for op in self._accesses if any(self._blocks(op, x) for x in reads)]
        return Needs(ops, handed, blockers)

    def _place(self, value: Value) -> tuple[int, int]:
        assert value.op is not None
        return self._dependences.position[value.op], value.op.results.index(value)

    def _blocks(self, op: Access, read: Access) -> bool:
        aliases = op.writes and self._facts.groups(op.array) & self._facts.groups(read.array)
        return bool(aliases or op.order in ACQUIRES) and self._dependences.may_precede(op, read)

    def _is_handed_over(self, op: Op) -> bool:
        """Only the consumers run it, or it reduces something that only they have."""
        if op not in self._is_foreign:
            is_foreign = only_consumers_run(op, self._facts)
            if not is_foreign and isinstance(op, Fold | Take):
                sources = self._dependences.needed_for(op.operands, ignores_control=True)
                is_foreign = any(
                    isinstance(x, Product | Access) and self._is_handed_over(x) for x in sources
                )
            self._is_foreign[op] = is_foreign
        return self._is_foreign[op]


class Handoffs:
    """The messages to the producer, each sent just after an op."""

    def __init__(self, dependences: Dependences, facts: Facts) -> None:
        self._dependences, self._facts = dependences, facts
        self._values: dict[Op, dict[Value, None]] = defaultdict(dict)
        self._groups: dict[Op, frozenset[int]] = {}
        self.received: dict[Value, Value] = {}  # what the producer has in place of a value

    def add(self, read: Read, needs: Needs, notes: Notes) -> None:
        for value in needs.handed:
            assert value.op is not None
            self._values[value.op][value] = None
            self._explain(read, value.op, "for its address or its condition", notes)
        for blocker in needs.blockers:
            site = self._site(blocker, read)
            self._values[site] |= {}
            self._groups[site] = self._groups.get(site, frozenset()) | self._facts.groups(
                read.array
            )
            cause = "an acquire" if blocker.order in ACQUIRES else "a write that may overlap it"
            self._explain(read, blocker, f"for {cause}", notes)

    def _site(self, blocker: Op, read: Op) -> Op:
        """The blocker, or the outermost branch or loop around it that does not hold the read.

        The pieces of a store have no order among themselves, so one message follows them all.
        """
        around = {x for x in self._dependences.enclosing(read) if not isinstance(x, Piecewise)}
        return [blocker, *(x for x in self._dependences.enclosing(blocker) if x not in around)][-1]

    def _explain(self, read: Op, op: Op, cause: str, notes: Notes) -> None:
        loops, line = self._dependences.loops(read), op.loc.line if op.loc else 0
        cure = ""
        if loops and loops[0] in self._dependences.loops(op):
            cure = (
                f"That is in every trip. Move line {line} out of the loop, so that loads run ahead."
            )
        notes.add(read, f"load waits {cause}, on line {line}", cure)

    def sites(self) -> Iterable[Op]:
        return self._values.keys()

    def insert(self, regions: dict[Op, Region]) -> list[Ring]:
        rings: list[Ring] = []
        for site, values in self._values.items():
            ops: list[Op] = []
            with appending_to(ops, site.loc):
                rings.append(
                    self._emit(f"message {len(rings)}", list(values), self._groups.get(site))
                )
            own = regions[site].ops
            own[own.index(site) + 1 : own.index(site) + 1] = ops
        return rings

    def _emit(self, name: str, values: list[Value], groups: frozenset[int] | None) -> Ring:
        types = [SharedType(x.dtype, dense(x.shape, x.dtype.itemsize)) for x in values]
        offsets = [0]
        for type in types:
            offsets.append(offsets[-1] + -(-type.layout.bytes // VECTOR_BYTES) * VECTOR_BYTES)
        copiers = frozenset([Copier.PLAIN])
        ring = Ring(name, offsets[-1], VECTOR_BYTES, copiers, CONSUMER, (PRODUCER,))
        members = list(zip(values, offsets, types, strict=False))

        slot = emit(Reserve(ring))
        for value, offset, type in members:
            append(WriteSlot(value, emit(SlotTile(slot, ring, offset, type)), ring))
        if groups is not None:
            append(Settle(ring, groups))
        append(Publish(slot, ring))
        slot = emit(Receive(ring))
        for value, offset, type in members:
            self.received[value] = emit(ReadMessage(emit(SlotTile(slot, ring, offset, type)), ring))
        return ring
