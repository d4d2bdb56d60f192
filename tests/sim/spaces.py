"""Loads and stores as a block makes them: find the buffer, check the access, note it for races."""

import numpy as np

from .errors import AccessError, RaceError
from .memory import LOCAL_WINDOW, REGION_BITS, SHARED_WINDOW, Buffer
from .races import READ, WRITE, Access, LazyShadow, Shadow

SHARED_BASE = 1024  # the system keeps the first kilobyte
_EVERY = slice(None)


class Spaces:
    def __init__(self, block, shared_bytes):
        self.block = block
        self.memory = block.launch.memory
        self.shared = Buffer("shared memory", SHARED_BASE, shared_bytes)
        self.local_bytes = block.program.local_bytes
        self.local = Buffer("local memory", 0, self.local_bytes * block.size)
        self._frame = Buffer("the thread's local memory", 0, self.local_bytes)
        self._shadows = {}

    def load(self, space, addresses, size, threads, agents=None, kind=READ, async_proxy=False):
        """A row of `size` bytes for each address."""
        pieces = []
        for buffer, offsets, part in self.locate(space, addresses, size, threads):
            self.note(buffer, kind, offsets, size, threads, agents, part, async_proxy)
            pieces.append((part, buffer.read(offsets, size)))
        if len(pieces) == 1:
            return pieces[0][1]
        rows = np.empty((len(addresses), size), np.uint8)
        for part, piece in pieces:
            rows[part] = piece
        return rows

    def store(self, space, addresses, rows, threads, agents=None, kind=WRITE, async_proxy=False):
        size = rows.shape[1]
        for buffer, offsets, part in self.locate(space, addresses, size, threads):
            new, changes = rows[part], None
            exclusive = buffer is self.shared and kind == WRITE
            if exclusive and agents is None:
                changes = _differ(buffer.read(offsets, size), new)
            self.note(buffer, kind, offsets, size, threads, agents, part, async_proxy, changes)
            buffer.write(offsets, new)
            if exclusive and (lost := _differ(buffer.read(offsets, size), new)).any():
                offset = offsets[lost.argmax()]
                writers = threads[part][offsets == offset]
                raise RaceError(
                    f"race: threads {writers[0]} and {writers[-1]} write different values "
                    f"to offset {offset} of shared memory"
                )
        self.block.launch.note_progress()

    def locate(self, space, addresses, size, threads, alignment=None):
        """Checked (buffer, offsets, which of the addresses) for each buffer that is touched."""
        if space == "shared":
            return [(self.shared, self.shared.offsets(addresses, size, threads, alignment), _EVERY)]
        if space == "local":
            offsets = self._frame.offsets(addresses, size, threads, alignment)
            return [(self.local, offsets + threads * self.local_bytes, _EVERY)]
        regions = addresses >> REGION_BITS
        if np.count_nonzero(regions != regions[0]):
            parts = [regions == region for region in np.unique(regions)]
            return [
                (*self.locate(space, addresses[part], size, threads[part], alignment)[0][:2], part)
                for part in parts
            ]
        window = int(regions[0]) << REGION_BITS
        if window in (SHARED_WINDOW, LOCAL_WINDOW):
            inner = "shared" if window == SHARED_WINDOW else "local"
            if space != "generic":
                raise AccessError(f"out of bounds: a {space} access to a {inner} address")
            return self.locate(inner, addresses - window, size, threads, alignment)
        buffer = self.memory.find(int(addresses[0]))
        return [(buffer, buffer.offsets(addresses, size, threads, alignment), _EVERY)]

    def note(
        self,
        buffer,
        kind,
        offsets,
        size,
        threads,
        agents=None,
        part=_EVERY,
        async_proxy=False,
        changes=None,
    ):
        if buffer is self.local or not buffer.writable:
            return
        if buffer is self.shared and kind != READ:
            self.block.cluster.check_unread(self.block, offsets, size)
        stamps = (threads if agents is None else agents)[part] | self.block.clocks.tick(
            self.block.pc
        )
        access = Access(kind, offsets, size, threads[part], stamps, async_proxy, changes)
        self.shadow(buffer).apply(access)

    def shadow(self, buffer):
        if buffer not in self._shadows:
            kind = Shadow if buffer is self.shared else LazyShadow
            self._shadows[buffer] = kind(self.block, buffer)
        return self._shadows[buffer]


def _differ(a, b):
    if a.shape[1] <= 8:
        word = f"u{a.shape[1]}"
        return (a.view(word) != b.view(word))[:, 0]
    different = a.view(np.uint64) != b.view(np.uint64)
    return different[:, 0] | different[:, 1]
