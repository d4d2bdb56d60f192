"""Which of a kernel's counters each launch may draw its blocks from. See `CounterSlot`."""

from __future__ import annotations

import itertools

from tile.lowering.program import COUNTERS, NO_COUNTER
from tile.runtime.driver import Driver


class Counters:
    """Launches on one stream run in turn, so they share a counter.

    A graph may be replayed on any stream, so each captured launch keeps one for good.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._unused = itertools.count()
        self._by_stream: dict[int, int] = {}

    def choose(self, stream: int) -> int:
        if self._driver.is_capturing(stream):
            return self._take()
        identity = self._driver.identify(stream)
        if identity not in self._by_stream and (counter := self._take()) != NO_COUNTER:
            self._by_stream.setdefault(identity, counter)
        return self._by_stream.get(identity, NO_COUNTER)

    def _take(self) -> int:
        counter = next(self._unused)
        return counter if counter < COUNTERS else NO_COUNTER
