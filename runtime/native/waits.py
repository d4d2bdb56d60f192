"""What the threads of a launch have said of their `while` loops, and what follows from it."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from tile.ir.core import Op
from tile.lowering.cpu.program import TRIPS_PER_WAIT

# How long all blocks must stay idle, in which another thread may still write what they wait for.
SECONDS_TO_DEADLOCK = 2.0
_SECONDS_OF_POLLING = 0.02  # after which loops that are not idle count as waiting too
_LONGEST_NAP = 0.01


class _Report(NamedTuple):
    loop: Op
    block: int
    idle_trips: int
    idle_since: float
    time: float


class Waits:
    def __init__(self) -> None:
        self._reports: dict[int, _Report] = {}  # by thread, since a block was last taken on
        self._untaken, self._since = -1, 0.0

    def __bool__(self) -> bool:
        return self._untaken >= 0

    def report(self, loop: Op, block: int, idle_trips: int, untaken: int) -> None:
        now, me = time.monotonic(), threading.get_ident()
        if untaken != self._untaken:
            self._reports, self._untaken, self._since = {}, untaken, now
        last = self._reports.get(me)
        goes_on = last and last[:3] == (loop, block, idle_trips - TRIPS_PER_WAIT)
        since = last.idle_since if last and goes_on else now
        self._reports[me] = _Report(loop, block, idle_trips, since, now)

    def needs_a_thread(self, members: Collection[int]) -> bool:
        """Whether all are waiting. They must then say so again before the next is needed."""
        if not all(member in self._reports for member in members):
            return False
        are_idle = all(self._reports[member].idle_trips for member in members)
        if not are_idle and time.monotonic() < self._since + _SECONDS_OF_POLLING:
            return False
        self._reports, self._since = {}, time.monotonic()
        return True

    def stuck_for_good(self, members: Collection[int]) -> list[tuple[int, Op]]:
        """Each block and its loop, if all have been idle together for long enough."""
        reports = [self._reports[member] for member in members if member in self._reports]
        together = min(each.time for each in reports) - max(each.idle_since for each in reports)
        is_for_good = len(reports) == len(members) and together > SECONDS_TO_DEADLOCK
        return [(each.block, each.loop) for each in reports] if is_for_good else []

    def nap(self) -> float:
        """The longer this thread has been idle, the less often it looks."""
        report = self._reports.get(threading.get_ident())
        return min((report.time - report.idle_since) / 4, _LONGEST_NAP) if report else 0.0
