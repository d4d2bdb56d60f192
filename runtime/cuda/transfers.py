"""Large copies between host and GPU, through two buffers of pinned memory.

The GPU moves one buffer while several threads fill or drain the other. One thread alone, which is
what the driver would use, spends most of its time on page faults.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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

    def _move(self, target: int, source: int, size: int) -> None:
        share = -(-size // THREADS)

        def move(start: int) -> None:
            ctypes.memmove(target + start, source + start, min(share, size - start))

        list(self._threads.map(move, range(0, size, share)))

    def upload(self, target: int, source: int, size: int, transfer: Transfer) -> None:
        with self._lock:
            for turn, start, length in _pieces(size):
                self._waits[turn]()
                self._move(self._buffers[turn], source + start, length)
                self._waits[turn] = transfer(target + start, self._buffers[turn], length)

    def download(self, target: int, source: int, size: int, transfer: Transfer) -> None:
        def request(turn: int, start: int, length: int) -> None:
            self._waits[turn]()
            self._waits[turn] = transfer(self._buffers[turn], source + start, length)

        pieces = _pieces(size)
        with self._lock:
            request(*pieces[0])
            for index, (turn, start, length) in enumerate(pieces, 1):
                if index < len(pieces):
                    request(*pieces[index])
                self._waits[turn]()
                self._move(target + start, self._buffers[turn], length)


def _pieces(size: int) -> list[tuple[int, int, int]]:
    """The buffer, start and length of each."""
    starts = range(0, size, PIECE_BYTES)
    return [
        (index % 2, start, min(PIECE_BYTES, size - start)) for index, start in enumerate(starts)
    ]
