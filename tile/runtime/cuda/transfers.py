"""Large copies between host and GPU, through two buffers of pinned memory.

The GPU moves one buffer while several threads fill or drain the other. One thread alone, which is
what the driver would use, spends most of its time on page faults.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tile.interop.view import host_bytes
from tile.runtime.driver import Consumer

PIECE_BYTES = 16 << 20
THREADS = min(8, os.cpu_count() or 1)

# Queues a copy of (target, source, size), and returns a function that waits for it.
Transfer = Callable[[int, int, int], Callable[[], object]]


class PinnedBuffers:
    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._buffers = [allocate(PIECE_BYTES) for _ in range(2)]
        self._waits: list[Callable[[], object]] = [lambda: None] * 2
        self._threads = ThreadPoolExecutor(THREADS, "tile-copy")
        self._lock = threading.Lock()

    def _share(self, size: int, work: Callable[[int, int], object]) -> None:
        """Each thread gets a start and a length, in whole words."""
        share = -(-size // (8 * THREADS)) * 8
        starts = range(0, size, share)
        list(self._threads.map(lambda start: work(start, min(share, size - start)), starts))

    def _move(self, target: int, source: int, size: int) -> None:
        self._share(size, lambda at, length: ctypes.memmove(target + at, source + at, length))

    def upload(self, target: int, source: int, size: int, transfer: Transfer) -> None:
        with self._lock:
            for turn, start, length in _pieces(size, PIECE_BYTES):
                self._waits[turn]()
                self._move(self._buffers[turn], source + start, length)
                self._waits[turn] = transfer(target + start, self._buffers[turn], length)

    def download(self, target: int, source: int, size: int, transfer: Transfer) -> None:
        def drain(start: int, length: int, place: int) -> None:
            ctypes.memmove(target + start, place, length)

        self._receive([source], size, transfer, drain)

    def read(
        self, sources: Sequence[int], size: int, transfer: Transfer, consume: Consumer
    ) -> None:
        """As `Driver.read`."""

        def drain(start: int, length: int, *places: int) -> None:
            consume(start, *(host_bytes(place, place + length) for place in places))

        self._receive(sources, size, transfer, drain)

    def _receive(
        self, sources: Sequence[int], size: int, transfer: Transfer, drain: Callable[..., None]
    ) -> None:
        """Each buffer holds a piece of every source."""
        room = PIECE_BYTES // len(sources) // 8 * 8

        def request(turn: int, start: int, length: int) -> None:
            self._waits[turn]()
            for index, source in enumerate(sources):
                place = self._buffers[turn] + index * room
                self._waits[turn] = transfer(place, source + start, length)

        def drain_share(turn: int, start: int, at: int, length: int) -> None:
            places = (self._buffers[turn] + index * room + at for index in range(len(sources)))
            drain(start + at, length, *places)

        pieces = _pieces(size, room)
        with self._lock:
            request(*pieces[0])
            for index, (turn, start, length) in enumerate(pieces, 1):
                if index < len(pieces):
                    request(*pieces[index])
                self._waits[turn]()
                self._share(length, partial(drain_share, turn, start))


def _pieces(size: int, most: int) -> list[tuple[int, int, int]]:
    """The buffer, start and length of each."""
    starts = range(0, size, most)
    return [(index % 2, start, min(most, size - start)) for index, start in enumerate(starts)]
