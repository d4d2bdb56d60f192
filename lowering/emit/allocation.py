"""Lays out a block's shared memory: scratch buffers by liveness, then rings in the space left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tile.ir.core import Op
from tile.lowering.emit.hazards import Buffer, Event, lifetimes
from tile.lowering.emit.words import LateConstant
from tile.lowering.emit.writer import Writer
from tile.lowering.layouts.shared import SWIZZLE_PERIOD
from tile.lowering.ops.rings import Ring
from tile.lowering.ops.shared import ToShared
from tile.lowering.schedule.roles import Role
from tile.lowering.target import Target

MAX_SLOTS = 8
MBARRIER_BYTES = 8
_ENOUGH_SLOTS = 4  # with so many, a second block on the multiprocessor gains more than further ones
_RESERVED_PER_BLOCK = 1024
_SMALL_BUFFER_BYTES, _SMALL_BUFFER_MARGIN = 1024, 4


class OutOfSharedMemory(Exception):
    def __init__(self, need: int) -> None:
        super().__init__(need)
        self.need = need


def check_capacity(roles: Sequence[Role], rings: Sequence[Ring], target: Target) -> None:
    """Give up before emitting anything, if the rings and one op's tiles cannot fit."""

    def staged(op: Op) -> int:
        return sum(x.op.layout.bytes for x in set(op.operands) if isinstance(x.op, ToShared))

    need = sum(ring.least_slots * ring.slot_bytes for ring in rings)
    need += max(map(staged, roles[0].function.body.walk()), default=0)
    if need > target.shared_bytes:
        raise OutOfSharedMemory(need)


@dataclass(frozen=True)
class RingStorage:
    data: LateConstant
    slots: LateConstant
    full: Buffer  # an mbarrier per slot
    empty: Buffer


class SharedMemory:
    def __init__(self, writer: Writer, rings: Sequence[Ring], limit: int) -> None:
        self._writer, self._limit = writer, limit
        self._permanent: list[Buffer] = []
        self.rings = {
            ring: RingStorage(
                LateConstant(writer), LateConstant(writer), self._barriers(), self._barriers()
            )
            for ring in rings
        }
        self.slots: dict[Ring, int] = {}

    def _barriers(self) -> Buffer:
        return self.permanent(MAX_SLOTS * MBARRIER_BYTES, MBARRIER_BYTES)

    def scratch(self, size: int, alignment: int) -> Buffer:
        """A buffer that lives from its first touch to its last."""
        if size > self._limit:
            raise OutOfSharedMemory(size)
        return Buffer(size, alignment, LateConstant(self._writer))

    def permanent(self, size: int, alignment: int) -> Buffer:
        self._permanent.append(self.scratch(size, alignment))
        return self._permanent[-1]

    def allocate(self, traces: Sequence[list[Event]], base: str, may_share: bool) -> int:
        """Give everything its address, and return the size in all. There is a trace per role."""
        end, limit = 0, self._limit
        for trace in traces:
            end = _pack(lifetimes(trace), end, base)
        end = _pack(dict.fromkeys(self._permanent, range(1)), end, base)
        end = _round_up(end, SWIZZLE_PERIOD) if self.rings else end

        half = (limit + _RESERVED_PER_BLOCK) // 2 - _RESERVED_PER_BLOCK
        self.slots = self._fit(half - end)
        if not may_share or any(
            ring.in_loop and n < _ENOUGH_SLOTS for ring, n in self.slots.items()
        ):
            self.slots = self._fit(limit - end)
        for ring, storage in self.rings.items():
            storage.data.bind(end, base)
            storage.slots.bind(self.slots[ring])
            end += self.slots[ring] * ring.slot_bytes
        if end > limit:
            raise OutOfSharedMemory(end)
        return end

    def _fit(self, room: int) -> dict[Ring, int]:
        """Give every ring a second slot, those in loops first, and then deepen those by turns."""
        slots = {ring: ring.least_slots for ring in self.rings}
        looped = sorted(
            (ring for ring in self.rings if ring.in_loop), key=lambda ring: -ring.slot_bytes
        )
        wishes = [(ring, depth) for depth in range(2, MAX_SLOTS + 1) for ring in looped]
        wishes[len(looped) : len(looped)] = [(ring, 2) for ring in self.rings if not ring.in_loop]
        for ring, depth in wishes:
            deeper = slots | {ring: max(slots[ring], depth)}
            if sum(n * each.slot_bytes for each, n in deeper.items()) <= room:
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
