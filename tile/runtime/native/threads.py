"""The threads that help with launches. All launches of a process share one limit."""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable
from queue import SimpleQueue

from tile.runtime.host.rounding import round_by_default
from tile.runtime.settings import settings


def thread_limit() -> int:
    """How many threads may run blocks at once."""
    if chosen := settings.get().threads:
        return chosen
    if text := os.environ.get("TILE_NUM_THREADS"):
        if not text.isdecimal() or not int(text):
            raise ValueError(f"TILE_NUM_THREADS must be a positive number, not {text!r}")
        return int(text)
    # Dask, joblib and batch systems set this for processes that share a machine.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if shared.isdecimal() and int(shared):
        return int(shared)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """A forked process has none of its parent's threads."""
        self.busy: set[int] = set()  # the threads that are running blocks, the callers' too
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size = 0

    def offer(self, task: Callable[[], None], copies: int) -> None:
        for _ in range(copies):
            self._tasks.put(task)
        while self._size < copies and start_thread(self._serve):
            self._size += 1

    def _serve(self) -> None:
        round_by_default()
        while True:
            self._tasks.get()()


def start_thread(task: Callable[[], None]) -> bool:
    """False if the system has no more threads to give, or Python is shutting down."""
    try:
        _thread.start_new_thread(task, ())  # Ctrl-C can break the handshake of a `Thread`
    except RuntimeError:
        return False
    return True


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.clear)
