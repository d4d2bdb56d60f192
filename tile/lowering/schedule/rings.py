"""Moves loads into rings, for a producer to fill ahead of time.

    a = load(A, ...)               slot = reserve(ring);  copy A and B into it;  publish(slot)
    b = load(B, ...)        ->     slot = receive(ring)
    acc = product(a, b, acc)       acc = product(from_shared(its A), from_shared(its B), acc)

Operands always move. So does any other load in a loop of products, or in their epilogue, if there
is room. With no products, the loads of innermost loops move. Both sides still stand in one
function here; `roles.py` parts them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import inputs
from tile.lowering.analysis.dependence import Dependences, elementwise_sources, users, viewed
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.notes import SMALLER_TILES, Notes, Obstacle
from tile.lowering.ops.pieces import Piece, Piecewise
from tile.lowering.ops.products import Product
from tile.lowering.ops.reductions import AnyOwn
from tile.lowering.ops.rings import (
    AcquireMap,
    Copier,
    CopyBoxes,
    Publish,
    Receive,
    Reserve,
    Ring,
    SlotTile,
)
from tile.lowering.ops.shared import FromShared
from tile.lowering.schedule.budget import Budget
from tile.lowering.schedule.handoffs import Handoffs, NeedFinder, Needs
from tile.lowering.schedule.members import (
    SMALL_BYTES,
    Member,
    Read,
    absorb_rounding,
    plan_member,
)
from tile.lowering.target import WARPGROUP, Feature, Target
from tile.ops.control import Loop
from tile.ops.memory import Gather, Load
from tile.ops.views import View
from tile.passes.dead_code import remove_dead_code

_LEAST_BYTES = 256  # outside a loop, less is not worth a slot
_LARGE_ELEMENTS = 128 * 128  # a result of this size is stored in pieces
_NOT_A_PIECE = Obstacle(
    "it lies outside the loops of products, and is needed whole",
    "Use it only after the loop, in elementwise ops on the way to one store of the result.",
)


class Use(Enum):
    OPERAND = "an operand of a product, or most of what one is computed from"
    SIDE = "anything else that a loop of products reads"
    EPILOGUE = "a piece of what joins a result on its way out"
    STREAM = "what a loop reads, in a kernel with no products"


_REQUIRED = Use.OPERAND, Use.STREAM  # the others get a ring only if there is room


@dataclass(eq=False)
class _Group:
    """Members that fill one slot together."""

    use: Use
    in_loop: bool
    members: list[Member] = field(default_factory=list)
    products: set[Op] = field(default_factory=set)

    @property
    def reads(self) -> list[Read]:
        return [part.read for member in self.members for part in member.parts]

    @property
    def copiers(self) -> frozenset[Copier]:
        return frozenset(part.copier for member in self.members for part in member.parts)

    @property
    def alignment(self) -> int:
        return max(member.type.layout.alignment for member in self.members)

    def offsets(self) -> list[int]:
        """Of each member, and then of the next slot."""
        layouts, offsets, end = [member.type.layout for member in self.members], [], 0
        for size, alignment in [*((x.bytes, x.alignment) for x in layouts), (0, self.alignment)]:
            offsets.append(-(-end // alignment) * alignment)
            end = offsets[-1] + size
        return offsets

    @property
    def slot_bytes(self) -> int:
        return self.offsets()[-1]


@dataclass(frozen=True)
class Pipelines:
    rings: list[Ring]
    received: dict[Value, Value]  # the producer's copies of what the consumers send it
    thread_bytes: int  # the most that the producer's threads copy into one slot
    is_asynchronous: bool = True  # no copy passes through registers, and so makes its thread wait

    def copying_warps(self, warps: int) -> int:
        return min(warps, WARPGROUP) if self.thread_bytes > SMALL_BYTES else 1


def form_rings(
    function: Function,
    facts: Facts,
    target: Target,
    budget: Budget,
    notes: Notes,
    takes_epilogues: bool,
) -> Pipelines:
    planner = _Planner(function, facts, target, notes)
    groups = [x for x in planner.groups() if takes_epilogues or x.use is not Use.EPILOGUE]
    ring_of = _RingMaker(planner, budget, notes).assign(groups)
    handoffs = Handoffs(planner.dependences, facts)
    for group in ring_of:
        planner.gather(group)
        for read in group.reads:
            handoffs.add(read, planner.needs[read], notes)
    messages = handoffs.insert(planner.dependences.region)

    firsts = {min(group.reads, key=planner.place): group for group in ring_of}
    tiles: dict[Op | None, Value] = {}

    def stage(op: Op) -> Sequence[Value] | None:
        if group := firsts.get(op):  # type: ignore[call-overload]
            tiles.update(_emit_fill(group, ring_of[group], facts, notes))
        return [emit(FromShared(tiles[op]))] if op in tiles else None

    rewrite(function.body, stage)
    if ring_of:
        remove_dead_code(function)
        _acquire_maps(function)
    thread_bytes = (sum(member.thread_bytes for member in group.members) for group in ring_of)
    is_asynchronous = not any(Copier.PLAIN in group.copiers for group in ring_of)
    rings = [*dict.fromkeys(ring_of.values()), *messages]
    return Pipelines(rings, handoffs.received, max(thread_bytes, default=0), is_asynchronous)


def _acquire_maps(function: Function) -> None:
    """Once for each item of a list that is chosen, not for each copy from it."""
    region_of = Dependences(function).region
    for op in region_of:
        if isinstance(op, CopyBoxes) and (item := op.array.op):
            ops = region_of[item].ops
            ops.insert(ops.index(item) + 1, AcquireMap(op.array, op.ring, op.tensor_map))


def _emit_fill(group: _Group, ring: Ring, facts: Facts, notes: Notes) -> dict[Op | None, Value]:
    """Give the tile in the slot that stands for each member."""
    places = list(zip(group.members, group.offsets(), strict=False))
    slot = emit(Reserve(ring, sum(member.tma_bytes for member in group.members)))
    for member, offset in sorted(places, key=lambda place: place[0].thread_bytes):
        member.emit_copies(slot, ring, offset, facts, notes)  # TMA first, as it takes no time
    append(Publish(slot, ring))
    slot = emit(Receive(ring))
    return {x.tile.op: emit(SlotTile(slot, ring, offset, x.type)) for x, offset in places}


class _Planner:
    """Finds the reads that can run ahead, and those that can share a slot."""

    def __init__(self, function: Function, facts: Facts, target: Target, notes: Notes) -> None:
        self.facts, self.target = facts, target
        self.dependences, self.users = Dependences(function), users(function.body)
        self.feeds: dict[Op, set[Op]] = {}
        for product in self.dependences.region:
            for operand in (product.a, product.b) if isinstance(product, Product) else ():
                sources = elementwise_sources(operand)
                # What joins another product's result, such as a bias, is no operand.
                for read in () if any(isinstance(op, Product) for op in sources) else sources:
                    self.feeds.setdefault(read, set()).add(product)
        self.multiplies = any(isinstance(op, Product) for op in self.dependences.region)
        self.uses = {op: use for op in self.dependences.region if (use := self._use(op))}
        for op in self.dependences.region:
            is_left = type(op) is Load and op not in self.uses
            if is_left and self.multiplies and op.result.tile_type.size >= _LARGE_ELEMENTS:
                notes.decline(op, "load is not pipelined", _NOT_A_PIECE)
        self.needs: dict[Op, Needs] = {}
        finder = NeedFinder(self.dependences, facts)
        found = {read: finder.needs(read) for read in self.uses if isinstance(read, Read)}
        operands = (needs for read, needs in found.items() if self.uses[read] in _REQUIRED)
        waited = {x for needs in operands if isinstance(needs, Needs) for x in needs.waits}
        if not target.has(Feature.MBARRIER):  # so there is no producer to wait
            waited.clear()
        for read, needs in found.items():
            # A wait for a lesser input alone would hold up the operands behind it.
            if isinstance(needs, Needs) and not waited.issuperset(needs.waits):
                needs = Obstacle(
                    "it follows a write that may overlap it, an acquire, or a result that it needs",
                    "Load it before those, or from an array that the kernel does not write.",
                )
            if isinstance(needs, Obstacle):
                notes.decline(read, "load is not pipelined", needs)
            else:
                self.needs[read] = needs
        for op in {op for needs in self.needs.values() for op in needs.sources}:
            self.needs.pop(op, None)  # the producer needs it in its own registers

    def place(self, op: Op) -> int:
        return self.dependences.region[op].ops.index(op)

    def _use(self, op: Op) -> Use | None:
        if type(op) not in (Load, Gather):
            return None
        loops, size = self.dependences.loops(op), tile_bytes(op.result)
        if not self.multiplies:
            is_inner = loops and not any(isinstance(x, Loop | AnyOwn) for x in loops[0].body.walk())
            return Use.STREAM if is_inner and op.result.shape else None
        is_with_products = any(isinstance(x, Product) for x in (loops[0].walk() if loops else ()))
        is_innermost = is_with_products and any(
            isinstance(x, Product) and self.dependences.loops(x) == loops for x in loops[0].walk()
        )
        if op in self.feeds and (size > SMALL_BYTES or self._is_operand(op.result)):
            return Use.OPERAND if size >= _LEAST_BYTES or is_innermost else None
        if is_innermost:
            return Use.SIDE
        is_piece = any(isinstance(x, Piecewise) for x in self.dependences.enclosing(op))
        return Use.EPILOGUE if is_piece else None

    def _is_operand(self, tile: Value) -> bool:
        """Whether it is one, or an eighth of one at least, as packed weights are."""
        assert tile.op is not None
        operands = (x for op in self.feeds[tile.op] for x in op.operands[:2])
        own = (x for x in operands if tile.op in elementwise_sources(x))
        return any(tile_bytes(tile) * 8 >= tile_bytes(x) for x in own)

    def groups(self) -> list[_Group]:
        groups: list[_Group] = []
        movable = set(self.needs)

        def can_join(read: Op, first: Op) -> bool:
            return read in movable and self._can_join(read, first)

        for read in self.needs:
            if read not in movable or not isinstance(read, Read):
                continue
            member = plan_member(read, can_join, self.users, self.facts, self.target)
            absorb_rounding(member, self.users)
            reads = [part.read for part in member.parts]
            movable.difference_update(reads)
            products = {op for x in reads for op in self.feeds.get(x, ())}
            group = next((x for x in groups if self._belongs(reads, member, products, x)), None)
            if group is None:
                groups.append(group := _Group(self.uses[read], bool(self.dependences.loops(read))))
            group.members.append(member)
            group.products |= products
        return groups

    def _belongs(self, reads: list[Read], member: Member, products: set[Op], group: _Group) -> bool:
        if self.uses[reads[0]] is not group.use or group.use is Use.EPILOGUE:
            return False
        if group.use is Use.OPERAND:
            suits = not products.isdisjoint(group.products)
        elif group.use is Use.STREAM:
            suits = True
        else:
            suits = group.slot_bytes + tile_bytes(member.tile) <= SMALL_BYTES
        return suits and all(self._can_join(x, group.reads[0]) for x in reads)

    def _hoisted(self, read: Op, first: Op) -> Iterator[Op]:
        """The ops after `first` that a later read needs."""
        ops = self.dependences.region[first].ops
        needed = set(read.operands)
        for op in reversed(ops[self.place(first) : self.place(read)]):
            if not needed.isdisjoint(op.results):
                needed.update(inputs(op))
                yield op

    def _can_join(self, read: Op, first: Op) -> bool:
        """Whether a read can be made where an earlier one is."""
        region = self.dependences.region[first]
        if self.dependences.region[read] is not region or self.place(read) < self.place(first):
            return False
        between = region.ops[self.place(first) : self.place(read)]
        hoisted = [x for op in self._hoisted(read, first) for x in op.walk()]
        return not any(x.must_stay() for op in between for x in op.walk()) and not any(
            x in self.needs or not set(self.needs[read].handed).isdisjoint(x.results)
            for x in hoisted
        )

    def gather(self, group: _Group) -> None:
        """Compute the addresses of all the reads before the first."""
        first = min(group.reads, key=self.place)
        ops, early = self.dependences.region[first].ops, set[Op]()
        for read in group.reads:
            early.update(self._hoisted(read, first))
        start = self.place(first)
        ops[start:] = sorted(ops[start:], key=lambda op: op not in early)

    def end(self, group: _Group) -> int:
        """The position of the last op that may read a group's slot."""
        region, pending = self.dependences.region[group.reads[0]], [x.tile for x in group.members]
        last: list[Op] = [*group.reads]
        while pending:
            for user in self.users[pending.pop()]:
                if user and (outer := self.dependences.within(user, region)):
                    last += outer.walk()
                pending += user.results if isinstance(user, View | Piece) else ()
        return max(self.dependences.position[op] for op in last)

    def is_step(self, group: _Group) -> bool:
        """Whether a group has all that its products load, as a step of an unrolled loop does."""
        region, reads = self.dependences.region[group.reads[0]], set(group.reads)
        operands = (x for op in group.products for x in op.operands[:2])
        is_local = all(self.dependences.region[op] is region for op in group.products)
        return is_local and all(reads.intersection(elementwise_sources(x)) for x in operands)


class _RingMaker:
    """Gives each group a ring, as far as the budget goes. Groups that never meet can share one."""

    def __init__(self, planner: _Planner, budget: Budget, notes: Notes) -> None:
        self._planner, self._budget, self._notes = planner, budget, notes
        self._ring_of: dict[_Group, Ring] = {}
        self._numbers = count()

    def assign(self, groups: list[_Group]) -> dict[_Group, Ring]:
        operands = [group for group in groups if group.use in _REQUIRED]
        for group in operands:
            self._ring_of[group] = self._shared_ring(group) or self._new_ring(group)
        self._drop_what_starves_loops()
        self._drop_what_cannot_fit()
        for ring in set(self._ring_of.values()):
            self._budget.take(self._budget.wanted_slots(ring.in_loop) * ring.slot_bytes)
        for group in groups if self._ring_of else ():
            if group.use not in _REQUIRED:
                self._add_optional(group)
        return self._ring_of

    def _drop_what_starves_loops(self) -> None:
        """What is read once, into registers, is not worth the second slots of a loop."""
        ring_of, budget = self._ring_of, self._budget
        for group, ring in sorted(ring_of.items(), key=lambda each: -each[1].slot_bytes):
            rings = set(ring_of.values())
            need = sum(budget.wanted_slots(x.in_loop) * x.slot_bytes for x in rings)
            if need <= budget.room or not any(x.in_loop for x in rings):
                return
            direct = {viewed(x) for op in group.products for x in op.operands[:2]}
            if not ring.in_loop and direct.isdisjoint(viewed(x.tile) for x in group.members):
                del ring_of[group]
                self._decline(group)

    def _drop_what_cannot_fit(self) -> None:
        """Tiles that pass through registers can at least take turns in the same bytes."""
        while sum(ring.slot_bytes for ring in set(self._ring_of.values())) > max(
            self._budget.room, 0
        ):
            largest = max(self._ring_of.values(), key=lambda ring: ring.slot_bytes)
            if largest.in_loop and (self._budget.stages or 1) > 1:
                return  # and the kernel is refused, with its need
            for group in [x for x, ring in self._ring_of.items() if ring is largest]:
                del self._ring_of[group]
                self._decline(group)

    def _add_optional(self, group: _Group) -> None:
        is_cheap = Copier.TMA in group.copiers or group.slot_bytes <= SMALL_BYTES
        if group.use is Use.EPILOGUE and not is_cheap and not self._shared_ring(group):
            for part in (part for member in group.members for part in member.parts):
                assert part.why_not_tma
                self._notes.decline(part.read, "load is not pipelined", part.why_not_tma)
            return
        if ring := self._shared_ring(group):
            self._ring_of[group] = ring
        elif self._budget.offer(self._budget.wanted_slots(True) * group.slot_bytes):
            self._ring_of[group] = self._new_ring(group)
        else:
            self._decline(group)

    def _decline(self, group: _Group) -> None:
        for read in group.reads:
            text = f"load is not pipelined: there is no room for slots of {group.slot_bytes} bytes"
            self._notes.add(read, text, SMALLER_TILES)

    def _new_ring(self, group: _Group) -> Ring:
        name = f"ring {next(self._numbers)}"
        in_loop = group.in_loop or group.use is Use.EPILOGUE
        return Ring(name, group.slot_bytes, group.alignment, group.copiers, in_loop=in_loop)

    def _shared_ring(self, group: _Group) -> Ring | None:
        planner, position = self._planner, self._planner.dependences.position
        start = min(position[read] for read in group.reads)
        for earlier, ring in reversed(self._ring_of.items()):
            has_room = ring.slot_bytes // 8 < group.slot_bytes <= ring.slot_bytes
            if not (
                has_room and group.copiers <= ring.copiers and group.alignment <= ring.alignment
            ):
                continue
            if group.use is Use.OPERAND:
                suits = planner.is_step(earlier) and planner.is_step(group)
            else:
                suits = group.use is not Use.SIDE and ring.in_loop
            others = (other for other, own in self._ring_of.items() if own is ring)
            if suits and all(
                planner.end(x) < start or planner.end(group) < position[x.reads[0]] for x in others
            ):
                ring.in_loop = True
                return ring
        return None
