"""The threads of one launch.

The caller starts alone, and a short launch ends before this module hears of it. A longer one pauses
now and then. That is when it takes on helpers, and when Python can handle a signal.
"""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from tile.ir.core import Op
from tile.lowering.cpu.program import State
from tile.runtime.cpu.executor import Triple, deadlock
from tile.runtime.native.threads import pool, start_thread, thread_limit
from tile.runtime.native.waits import Waits

STOP = -1
_ALLOWANCE = 50_000_000  # of work between pauses: some tens of milliseconds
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
        self._changed = threading.Condition(threading.Lock())

    def block(self, number: int) -> Triple:
        width, height, _ = self.grid
        return number % width, number // width % height, number // (width * height)

    def _untaken(self) -> int:
        return max(math.prod(self.grid) - int(self._state[State.TAKEN]), 0)

    def pause(self) -> int:
        if threading.get_ident() == self._caller:
            self._recruit()
        elif not self._waits:
            self._give_way()
        return STOP if self._is_stopped else _ALLOWANCE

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
            while len(pool.busy) >= self._limit and not (self._is_finishing or self._is_stopped):
                time.sleep(_NAP_SECONDS)
            pool.busy.add(threading.get_ident())

    def _help_if_room(self) -> None:
        if len(pool.busy) < self._limit:
            self._help()

    def _help(self) -> None:
        me = threading.get_ident()
        with self._changed:
            if not self._members:  # the launch is over, and its state is gone
                return
            self._members.add(me)
        pool.busy.add(me)
        try:
            self.attempt(self._join)
        finally:
            pool.busy.discard(me)
            self._leave(me)

    def _leave(self, member: int) -> None:
        with self._changed:
            self._members.discard(member)
            self._changed.notify()

    def wait(self, loop: Op, block: int, idle_trips: int) -> int:
        """If every thread waits, another must start the blocks that are left."""
        with self._changed:
            members, untaken = set(self._members), self._untaken()
            self._waits.report(loop, block, idle_trips, untaken)
            if untaken and self._waits.needs_a_thread(members) and not start_thread(self._help):
                return self.stop(RuntimeError("too many blocks wait for later ones to start"))
            if not untaken and (stuck := self._waits.stuck_for_good(members)):
                return self.stop(deadlock([(self.block(number), op) for number, op in stuck]))
        if idle_trips or len(members) > max(self._limit, 1):
            time.sleep(self._waits.nap())
        return STOP if self._is_stopped else 0

    def attempt(self, work: Callable[..., None], *arguments: Any) -> int:
        """An error ends the launch, and its caller raises it."""
        try:
            work(*arguments)
        except Exception as error:
            return self.stop(error)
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
        with self._changed:
            while self._members:
                self._changed.wait()

    def close(self) -> None:
        self._state[State.IS_OPEN] = False
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()
