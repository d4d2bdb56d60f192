"""Objects that are kept alive until the GPU has finished with them."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tile.runtime.driver import DriverError

POLL_SECONDS = 0.1
BATCH_SECONDS = 1e-3  # launches this close together may be let go together


class _Batch(NamedTuple):
    is_finished: Callable[[], bool]
    owners: list[Any]
    renew: Callable[[], bool] | None  # has `is_finished` cover the work that has been added
    closes: float


class Holding:
    """A thread lets go of what no later launch does, and ends when nothing is left."""

    def __init__(self, activate: Callable[[], AbstractContextManager[None]]) -> None:
        self._activate = activate
        self._queues: dict[Hashable, deque[_Batch]] = {}
        self._lock = threading.RLock()
        self._is_watched = False

    def add(
        self,
        key: Hashable,
        is_finished: Callable[[], bool],
        owners: list[Any],
        renew: Callable[[], bool] | None = None,
    ) -> None:
        """What has one `key` finishes in the order in which it is added."""
        batch = _Batch(is_finished, owners, renew, time.monotonic() + BATCH_SECONDS)
        with self._lock:
            _close(self._queues.get(key))
            self._queues.setdefault(key, deque()).append(batch)
            finished = self._take_finished(key, keep=renew is not None)
            if self._queues and not self._is_watched:
                self._is_watched, myself = True, weakref.ref(self)
                threading.Thread(None, _watch, "tile-holding", (myself,), daemon=True).start()
        del finished  # outside the lock, since it may run any finaliser

    def extend(self, key: Hashable, owners: Iterable[Any]) -> bool:
        """Add to the last batch of that key, if it is still open. That is much quicker."""
        with self._lock:
            if queue := self._queues.get(key):
                _, held, renew, closes = queue[-1]
                if renew and time.monotonic() < closes and renew():
                    held += owners
                    return True
        return False

    def _take_finished(self, key: Hashable, keep: int = 0) -> list[Any]:
        queue, finished = self._queues.get(key), []
        while queue and len(queue) > keep and queue[0].is_finished():
            finished.append(queue.popleft())
        if not queue:
            self._queues.pop(key, None)
        return finished

    def close(self) -> None:
        """Have no batch wait for work that is queued later."""
        with self._lock:
            for queue in list(self._queues.values()):
                _close(queue)

    def let_go(self) -> None:
        with self._lock:
            finished = [self._take_finished(key) for key in list(self._queues)]
        del finished

    def _poll(self) -> bool:
        """Whether to go on."""
        try:
            with self._activate():
                self.let_go()
        except DriverError:
            return False  # after a fault, which the user's own next call reports
        with self._lock:
            self._is_watched = bool(self._queues)
            return self._is_watched


def _close(queue: deque[_Batch] | None) -> None:
    if queue and queue[-1].renew:
        queue[-1].is_finished()  # which fixes a mark that was put off


def _watch(reference: weakref.ref[Holding]) -> None:
    goes_on = True
    while goes_on:
        time.sleep(POLL_SECONDS)
        holding = reference()
        goes_on = holding is not None and holding._poll()
        del holding
