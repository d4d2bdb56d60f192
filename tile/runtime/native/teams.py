"""The threads of one launch.

The caller starts alone, and a short launch ends before this module hears of it. A longer one pauses
now and then. That is when it takes on helpers, and when Python can handle a signal.
"""

from __future__ import annotations

import ctypes
import math
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from tile.errors import TileError
from tile.ir.core import Op
from tile.lowering.cpu.program import FIRST_PAUSE, State
from tile.runtime.cpu.executor import Triple, deadlock
from tile.runtime.native.threads import pool, start_thread, thread_limit
from tile.runtime.native.waits import Waits

STOP = -1
_FIRST_ALLOWANCE = 10_000_000
_SECONDS_PER_PAUSE = 0.05
_SHARES_PER_THREAD = 4
_NAP_SECONDS = 1e-3


class Team:
    def __init__(self, state: int, join: Callable[[], None], is_serial: bool) -> None:
        self._state = (ctypes.c_int64 * len(State)).from_address(state)
        width, height, depth = (ctypes.c_int64 * 3).from_address(self._state[State.WORDS])
        self.grid: Triple = width, height, depth
        self._join, self._is_serial, self._caller = join, is_serial, threading.get_ident()
        self._limit = 0
        self._members = {self._caller}
        self._is_finishing = self._is_stopped = False
        self._errors: list[BaseException] = []
        self._waits = Waits()
        self._paces: dict[int, tuple[float, int]] = {}  # each thread's last pause and allowance
        # Bare locks, since Ctrl-C can leave a `Condition` held.
        self._lock, self._until_all_leave = threading.Lock(), threading.Lock()
        self._until_all_leave.acquire()

    def block(self, number: int) -> Triple:
        width, height, _ = self.grid
        return number % width, number // width % height, number // (width * height)

    def _untaken(self) -> int:
        return max(math.prod(self.grid) - int(self._state[State.TAKEN]), 0)

    def pause(self) -> int:
        if threading.get_ident() == self._caller:
            self._recruit()
        else:
            self._give_way()
        return STOP if self._is_stopped else self._next_allowance()

    def _next_allowance(self) -> int:
        """The compiler only guesses what work takes, so each thread's pace corrects that."""
        me, now, allowance = threading.get_ident(), time.monotonic(), _FIRST_ALLOWANCE
        if last := self._paces.get(me):
            growth = min(_SECONDS_PER_PAUSE / max(now - last[0], 1e-6), 64)
            allowance = max(int(last[1] * growth), FIRST_PAUSE)
        self._paces[me] = now, allowance
        return allowance

    def _recruit(self) -> None:
        self._limit = self._limit or thread_limit()
        pool.busy.add(self._caller)
        self._state[State.SHARES] = _SHARES_PER_THREAD * self._limit
        if not self._is_serial:
            pool.offer(self._help_if_room, min(self._limit - len(pool.busy), self._untaken()))

    def _give_way(self) -> None:
        """A helper stands aside while the launches of other threads need its core."""
        if len(pool.busy) > self._limit:
            pool.busy.discard(threading.get_ident())
            while len(pool.busy) >= self._limit and not self._is_needed():
                time.sleep(_NAP_SECONDS)
            pool.busy.add(threading.get_ident())

    def _is_needed(self) -> bool:
        """Whether the launch cannot go on, or end, without its helpers."""
        return self._is_finishing or self._is_stopped or bool(self._waits)

    def _help_if_room(self) -> None:
        if len(pool.busy) < self._limit:
            self._help()

    def _help(self) -> None:
        me = threading.get_ident()
        with self._lock:
            if not self._members:  # the launch is over, and its state is gone
                return
            self._members.add(me)
            self._count_helpers()
        pool.busy.add(me)
        try:
            self.attempt(self._join)
        finally:
            pool.busy.discard(me)
            self._leave(me)

    def _leave(self, member: int) -> None:
        with self._lock:
            self._members.discard(member)
            self._count_helpers()
            self._waits.forget()
            if not self._members and member != self._caller:
                self._until_all_leave.release()

    def _count_helpers(self) -> None:
        self._state[State.HELPERS] = len(self._members) - (self._caller in self._members)

    def wait(self, loop: Op, block: int, idle_trips: int) -> int:
        """If every thread waits, another must start the blocks that are left."""
        with self._lock:
            members, untaken = len(self._members), self._untaken()
            self._waits.report(loop, block, idle_trips, untaken)
            needed = self._waits.threads_needed(members) if untaken else 0
            if not all(start_thread(self._help) for _ in range(needed)):
                return self.stop(RuntimeError("too many blocks wait for later ones to start"))
            if not untaken and (stuck := self._waits.stuck_for_good(members)):
                return self.stop(deadlock([(self.block(number), op) for number, op in stuck]))
        if idle_trips or members > max(self._limit, 1):
            time.sleep(self._waits.nap())
        return STOP if self._is_stopped else 0

    def attempt(self, work: Callable[..., None], *arguments: Any) -> int:
        """An error ends the launch, and its caller raises it."""
        try:
            work(*arguments)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they see memory that will be freed
            return self.stop(error.with_traceback(None) if isinstance(error, TileError) else error)
        return STOP if self._is_stopped else 0

    def stop(self, error: BaseException | None = None) -> int:
        self._errors += [error] if error else []
        self._is_stopped = True
        self._state[State.TAKEN] = math.prod(self.grid)
        return STOP

    def finish(self, has_failed: bool) -> None:
        """Wait for the helpers. After an interruption this is called again, and stops them."""
        pool.busy.discard(self._caller)
        self._is_finishing = True
        if has_failed:
            self.stop()
        self._leave(self._caller)
        with self._lock:
            has_helpers = bool(self._members)
        if has_helpers:
            self._until_all_leave.acquire()

    def close(self) -> None:
        self._state[State.IS_OPEN] = False
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()
