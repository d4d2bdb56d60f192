"""Lays out a block's shared memory: scratch buffers by liveness, then rings in the space left."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tile.ir.core import Op
from tile.lowering.emit.hazards import Buffer, Event, lifetimes
from tile.lowering.emit.words import LateConstant, Word
from tile.lowering.emit.writer import Writer
from tile.lowering.layouts.shared import BANK_BYTES, SWIZZLE_PERIOD
from tile.lowering.ops.rings import Ring
from tile.lowering.ops.shared import ToShared
from tile.lowering.program import MAX_SLOTS
from tile.lowering.schedule.plan import Plan
from tile.lowering.target import WARPGROUP, Target

MBARRIER_BYTES = 8
_SMALL_BUFFER_BYTES, _SMALL_BUFFER_MARGIN = 1024, 4


class OutOfSharedMemory(Exception):
    def __init__(self, need: int, scratch_bytes: int, users: Mapping[Op, int]) -> None:
        super().__init__(need)
        self.need, self.scratch_bytes, self.users = need, scratch_bytes, users


def check_capacity(plan: Plan, target: Target) -> None:
    """Give up before emitting anything, if the rings and one op's tiles cannot fit."""

    def staged(op: Op) -> int:
        return sum(x.op.layout.bytes for x in set(op.operands) if isinstance(x.op, ToShared))

    scratch = max(map(staged, plan.roles[0].function.body.walk()), default=0)
    need = scratch + sum(ring.least_slots * ring.slot_bytes for ring in plan.rings)
    if need > target.shared_bytes_of(plan.blocks_per_sm or 1):
        raise OutOfSharedMemory(need, scratch, {})


@dataclass(frozen=True)
class RingStorage:
    data: LateConstant
    slots: LateConstant
    lap: LateConstant  # the slots, rounded up to a power of two
    full: Buffer  # an mbarrier per slot
    empty: Buffer


class SharedMemory:
    def __init__(self, writer: Writer, plan: Plan, target: Target) -> None:
        self._writer, self._plan, self._target = writer, plan, target
        self._limit = target.shared_bytes_of(plan.blocks_per_sm or 1)
        self._permanent: list[Buffer] = []
        self._over_rings: list[Buffer] = []
        self.scratch_bytes = 0
        self.user: Op | None = None  # that is being emitted
        self._users: dict[Op, int] = {}  # with the largest buffer of each, for a refusal to list
        self.rings = {
            ring: RingStorage(
                LateConstant(writer),
                LateConstant(writer),
                LateConstant(writer),
                self._barriers(ring),
                self._barriers(ring),
            )
            for ring in plan.rings
        }

    def _barriers(self, ring: Ring) -> Buffer:
        return self.permanent(0 if ring.is_lockstep else MAX_SLOTS * MBARRIER_BYTES, MBARRIER_BYTES)

    def scratch(self, size: int, alignment: int) -> Buffer:
        """A buffer that lives from its first touch to its last."""
        if self.user:
            self._users[self.user] = max(size, self._users.get(self.user, 0))
        if size > self._limit:
            raise OutOfSharedMemory(size, size, self._users)
        return Buffer(size, alignment, LateConstant(self._writer))

    def permanent(self, size: int, alignment: int) -> Buffer:
        self._permanent.append(self.scratch(size, alignment))
        return self._permanent[-1]

    def over_rings(self, size: int) -> LateConstant:
        """The address of bytes that are used only after the rings, and until the block ends."""
        self._over_rings.append(self.scratch(size, BANK_BYTES))
        return self._over_rings[-1].address

    def allocate(self, traces: Sequence[list[Event]], base: str, team: Word) -> int:
        """Give everything its address, and return the size in all. There is a trace per role.

        Each team of consumers has a copy of their scratch buffers. `team` must be at hand on entry.
        """
        own_base, teams = f"%{self._writer.fresh()}", self._plan.roles[0].teams
        self._writer.entry.append(team_bases := list[str]())
        end = _pack(lifetimes(traces[0]), 0, own_base)
        end = _round_up(end, SWIZZLE_PERIOD if teams > 1 else 1)
        team_bases.append(f"{own_base}.offset = mul {team}, {end}")
        team_bases.append(f"{own_base} = add i32 {base}, {own_base}.offset")
        end *= teams
        for trace in traces[1:]:
            end = _pack(lifetimes(trace), end, base)
        self.scratch_bytes = end
        end = _pack(dict.fromkeys(self._permanent, range(1)), end, base)
        # The rings that need least alignment go first, into the gap that the others would leave.
        rings = sorted(self.rings, key=lambda ring: ring.alignment)

        def offsets(slots: dict[Ring, int]) -> list[int]:
            starts = [end]
            for ring in rings:
                starts[-1] = _round_up(starts[-1], ring.alignment)
                starts.append(starts[-1] + slots[ring] * ring.slot_bytes)
            return starts

        slots = self._choose_slots(lambda slots: offsets(slots)[-1])
        *starts, total = offsets(slots)
        for ring, start in zip(rings, starts, strict=True):
            ring.slots = slots[ring]
            self.rings[ring].data.bind(start, base)
            self.rings[ring].slots.bind(ring.slots)
            self.rings[ring].lap.bind(1 << (ring.slots - 1).bit_length())
        total = max(total, _pack(dict.fromkeys(self._over_rings, range(1)), end, base))
        if total > self._limit:
            raise OutOfSharedMemory(total, self.scratch_bytes, self._users)
        if blocks := self._plan.demands.blocks_per_sm:  # so that no more than those fit
            total = max(total, self._target.shared_bytes_of(blocks + 1) + SWIZZLE_PERIOD)
        return min(total, self._limit)

    def _choose_slots(self, size: Callable[[dict[Ring, int]], int]) -> dict[Ring, int]:
        """A small block leaves room for a second one, if its rings are deep enough even so."""
        if self._plan.roles[0].launched_warps <= WARPGROUP and not self._plan.demands.blocks_per_sm:
            half = self._target.shared_bytes_of(2)
            slots, enough = self._deepen(size, half), self._target.costs.enough_slots
            if size(slots) <= half and all(n >= enough for x, n in slots.items() if x.in_loop):
                return slots
        return self._deepen(size, self._limit)

    def _deepen(self, size: Callable[[dict[Ring, int]], int], limit: int) -> dict[Ring, int]:
        """Give every ring a slot beyond those that its readers hold, the rings in loops first.
        Then deepen those by turns."""
        slots, stages = {ring: ring.least_slots for ring in self.rings}, self._plan.demands.stages
        looped = sorted((x for x in self.rings if x.in_loop), key=lambda ring: -ring.slot_bytes)
        if stages:
            slots, looped = slots | dict.fromkeys(looped, stages), []
        wishes = [(ring, 2) for ring in looped]
        wishes += [(ring, ring.least_slots + 1) for ring in looped]
        wishes += [(ring, 2) for ring in self.rings if not ring.in_loop]
        wishes += [(ring, depth) for depth in range(3, MAX_SLOTS + 1) for ring in looped]
        for ring, depth in wishes:
            deeper = slots | {ring: max(slots[ring], depth)}
            if depth <= ring.most_slots and size(deeper) <= limit:
                slots = deeper
        return slots


def _round_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _pack(spans: dict[Buffer, range], start: int, base: str) -> int:
    """Place the largest first, each at the lowest offset free of those that live at its time."""
    placed: list[Buffer] = []
    for buffer in sorted(spans, key=lambda each: each.size, reverse=True):
        # Reusing the bytes of a buffer that has only just died would take another barrier.
        margin = _SMALL_BUFFER_MARGIN if buffer.size <= _SMALL_BUFFER_BYTES else 0
        mine = range(spans[buffer].start - margin, spans[buffer].stop + margin)
        rivals = [b for b in placed if spans[b].start < mine.stop and mine.start < spans[b].stop]
        buffer.offset = _round_up(start, buffer.alignment)
        for rival in sorted(rivals, key=lambda each: each.offset):
            if buffer.overlaps(rival):
                buffer.offset = _round_up(rival.offset + rival.size, buffer.alignment)
        buffer.address.bind(buffer.offset, base)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=start)
