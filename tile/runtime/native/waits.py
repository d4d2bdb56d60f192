"""What the threads of a launch have said of their `while` loops, and what follows from it."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from tile.ir.core import Op
from tile.lowering.cpu.program import TRIPS_PER_WAIT

# How long all blocks must stay idle, in which another thread may still write what they wait for.
SECONDS_TO_DEADLOCK = 2.0
_SECONDS_OF_POLLING = 0.02  # after which loops that are not idle count as waiting too
_LONGEST_NAP = 0.005


class _Report(NamedTuple):
    loop: Op
    block: int
    idle_trips: int
    idle_since: float
    time: float


class Waits:
    def __init__(self) -> None:
        self._reports: dict[
            int, _Report
        ] = {}  # by thread, since a block was taken on or a thread left
        self._untaken, self._since = -1, 0.0

    def __bool__(self) -> bool:
        return self._untaken >= 0

    def report(self, loop: Op, block: int, idle_trips: int, untaken: int) -> None:
        now, me = time.monotonic(), threading.get_ident()
        if untaken != self._untaken:
            self._untaken = untaken
            self.forget()
        last = self._reports.get(me)
        goes_on = last and last[:3] == (loop, block, idle_trips - TRIPS_PER_WAIT)
        since = last.idle_since if last and goes_on else now
        self._reports[me] = _Report(loop, block, idle_trips, since, now)

    def forget(self) -> None:
        """Something has happened that may end the waits."""
        self._reports, self._since = {}, time.monotonic()

    def threads_needed(self, members: int) -> int:
        """How many more to start. That takes a new report from every member."""
        if len(self._reports) < members:
            return 0
        are_idle = all(each.idle_trips for each in self._reports.values())
        if not are_idle and time.monotonic() < self._since + _SECONDS_OF_POLLING:
            return 0
        self.forget()
        return min(members if are_idle else 1, self._untaken)

    def stuck_for_good(self, members: int) -> list[tuple[int, Op]]:
        """Each block and its loop, if all have been idle together for long enough."""
        reports = self._reports.values()
        if len(reports) < members or self._idle_seconds() <= SECONDS_TO_DEADLOCK:
            return []
        together = min(each.time for each in reports) - max(each.idle_since for each in reports)
        return [(x.block, x.loop) for x in reports] if together > SECONDS_TO_DEADLOCK else []

    def nap(self) -> float:
        """The longer this thread has been idle, the less often it looks."""
        return min(self._idle_seconds() / 4, _LONGEST_NAP)

    def _idle_seconds(self) -> float:
        report = self._reports.get(threading.get_ident())
        return report.time - report.idle_since if report else 0.0
