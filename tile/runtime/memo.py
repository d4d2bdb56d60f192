"""A cache that many threads can fill at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tile.runtime.forks import delaying_forks

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(Generic[K, V]):
    """Each value is computed once. Threads wait only for the key that they ask for."""

    def __init__(self) -> None:
        self._values: dict[K, V] = {}
        self._locks: dict[K, threading.RLock] = {}

    def find(self, key: K) -> V | None:
        return self._values.get(key)

    def get(self, key: K, compute: Callable[[], V]) -> V:
        try:
            return self._values[key]
        except KeyError:
            pass
        with delaying_forks(), self._locks.setdefault(key, threading.RLock()):
            if key not in self._values:
                self._values[key] = compute()
                del self._locks[key]
        return self._values[key]
