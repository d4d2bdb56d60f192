"""Shadow memory: who last wrote and read each byte, checked against the block's clocks."""

from typing import NamedTuple

import numpy as np

from .clocks import AGENT_MASK, ATOMIC, TIME_SHIFT
from .errors import RaceError

READ, WRITE, ATOMIC_READ, ATOMIC_WRITE = "reads", "writes", "atomically reads", "atomically writes"
_LARGEST_WATCHED = 1 << 24  # bytes of one global allocation


class Access(NamedTuple):
    """One instruction's accesses: `size` bytes at each offset, on behalf of a thread each."""

    kind: str
    offsets: np.ndarray
    size: int
    threads: np.ndarray
    stamps: np.ndarray
    async_proxy: bool = False
    changes: np.ndarray | None = None  # writes of the value that is there already do no harm


class Shadow:
    """The shadow of one buffer. Its cells are as wide as the narrowest access so far."""

    def __init__(self, block, buffer, cell=16, writes_may_collide=False):
        self.block, self.clocks, self.buffer = block, block.clocks, buffer
        self.cell = cell
        self.writes_may_collide = writes_may_collide
        # Readers have a slot each: warps, then warpgroups' wgmmas, then one for bulk copies.
        clocks = self.clocks
        slots = clocks.warps + clocks.mbarrier - clocks.wgmma + 1
        self._slot_of = np.full(clocks.agents, slots - 1)
        self._slot_of[: clocks.threads] = np.arange(clocks.threads) >> 5
        self._slot_of[clocks.any_lane : clocks.all_lanes] = np.arange(clocks.warps)
        self._slot_of[clocks.wgmma : clocks.mbarrier] = np.arange(clocks.warps, slots - 1)
        cells = len(buffer.bytes) // cell
        self._writes = np.zeros(cells, np.int64)
        self._reads = np.zeros((cells, slots), np.int64)
        self._was_read = np.zeros(cells, bool)

    def apply(self, access, check=True):
        cells, threads, stamps = self._spread(access)
        if check:
            self._check_writes(access, cells, threads)
        if access.kind == READ:
            self._note_reads(cells, threads, stamps)
        elif access.kind != ATOMIC_READ:
            read = self._was_read.take(cells).nonzero()[0]
            if len(read):
                if check:
                    self._check_reads(access, cells[read], threads[read])
                self._reads[cells[read]] = 0
                self._was_read[cells] = False
            self._writes[cells] = stamps | ATOMIC if access.kind == ATOMIC_WRITE else stamps

    def last_writes(self, offsets, size):
        """The stamps of the writes that left these bytes."""
        return self._writes[self._cells(offsets, size)].ravel()

    def last_reads(self, offsets, size):
        return self._reads[self._cells(offsets, size)].ravel()

    def _cells(self, offsets, size):
        return (offsets[:, None] + np.arange(0, size, self.cell)) // self.cell

    def _spread(self, access):
        if access.size < self.cell:
            parts, self.cell = self.cell // access.size, access.size
            self._writes, self._reads, self._was_read = (
                state.repeat(parts, axis=0) for state in (self._writes, self._reads, self._was_read)
            )
        cells, parts = access.offsets // self.cell, access.size // self.cell
        if parts == 1:
            return cells, access.threads, access.stamps
        cells = (cells[:, None] + np.arange(parts)).ravel()
        return cells, access.threads.repeat(parts), access.stamps.repeat(parts)

    def _check_writes(self, access, cells, threads):
        if access.kind == WRITE and self.writes_may_collide:
            return
        earlier = self._writes.take(cells)
        late = self.clocks.unordered(threads, earlier, access.async_proxy)
        if len(late) and access.kind in (ATOMIC_READ, ATOMIC_WRITE):
            late = late[earlier[late] & ATOMIC == 0]
        if len(late) and access.changes is not None:
            by_thread = earlier[late] & AGENT_MASK < self.clocks.threads
            late = late[access.changes[late // (access.size // self.cell)] | ~by_thread]
        if len(late):
            i = late[0]
            self._report(access, cells[i], threads[i], earlier[i], "written")

    def _check_reads(self, access, cells, threads):
        earlier = self._reads.take(cells, axis=0).ravel()
        used = (earlier != 0).nonzero()[0]
        rows = used // self._reads.shape[1]
        late = self.clocks.unordered(threads[rows], earlier[used], access.async_proxy)
        if len(late):
            row = rows[late[0]]
            self._report(access, cells[row], threads[row], earlier[used[late[0]]], "read")

    def _note_reads(self, cells, threads, stamps):
        reads, clocks = self._reads.reshape(-1), self.clocks
        places = cells * self._reads.shape[1] + self._slot_of.take(stamps & AGENT_MASK)
        self._was_read[cells] = True
        if stamps[0] & AGENT_MASK >= clocks.threads:
            reads[places] = stamps
            return
        # A warp has one slot. When several lanes' reads are open, it stands for all its lanes.
        shared = clocks.unordered(threads, reads.take(places))
        reads[places] = stamps
        for lanes in (shared, (reads.take(places) != stamps).nonzero()[0]):
            if len(lanes):
                reads[places[lanes]] = stamps[0] & ~AGENT_MASK | clocks.all_lanes + (
                    threads[lanes] >> 5
                )

    def _report(self, access, cell, thread, stamp, verb):
        agent = int(stamp & AGENT_MASK)
        if not len(self.clocks.unordered(np.array([thread]), np.array([stamp]))):
            missing = "no fence.proxy.async lies between them"
        elif self.clocks.is_asynchronous(agent):
            missing = "this thread is not ordered after a wait for that operation"
        else:
            missing = "no barrier orders them"
        earlier = self.block.program.describe(self.clocks.history[stamp >> TIME_SHIFT])
        raise RaceError(
            f"race: thread {thread} {access.kind} offset {cell * self.cell} of {self.buffer.name}, "
            f"{verb} by {self.clocks.name(agent)}, and {missing}\n  earlier: {earlier}"
        )


class LazyShadow:
    """The shadow of a global buffer: only a log, until the block mixes two kinds of access.

    Unordered plain writes are legal here, since a scatter may repeat an index.
    """

    def __init__(self, block, buffer):
        self.block, self.buffer = block, buffer
        self._log = []
        self._shadow = None

    def apply(self, access):
        if self._shadow is None:
            if self.buffer.size > _LARGEST_WATCHED:
                return
            if not self._log or {access.kind, self._log[0].kind} in _HARMLESS:
                self._log.append(access)
                return
            cell = min(16, *(logged.size for logged in [*self._log, access]))
            self._shadow = Shadow(self.block, self.buffer, cell, writes_may_collide=True)
            for logged in self._log:
                self._shadow.apply(logged, check=False)
        self._shadow.apply(access)


_HARMLESS = ({READ}, {WRITE}, {ATOMIC_READ}, {ATOMIC_WRITE}, {ATOMIC_READ, ATOMIC_WRITE})
