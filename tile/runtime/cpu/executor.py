"""The interpreter: runs a kernel's IR with NumPy. It is the reference for both back ends.

Blocks run one after another, in the order of their indices. One that seems to wait for another is
set aside, and those set aside take turns at the end.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tile.dtypes import float32
from tile.errors import TileDeadlockError, TileError
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType
from tile.ops.control import For, If, Repeat
from tile.ops.memory import Access, Atomic
from tile.runtime.cpu.outline import Outline

Triple = tuple[int, int, int]

_TRIPS_PER_TURN = 16  # of a loop that polls, but is not seen to repeat itself
_SECONDS_FOR_THREADS = 1.0  # in which another thread may still write what all blocks wait for
_atomics = threading.Lock()  # against the launches of other threads


class Wait(NamedTuple):
    """Why a block gives up its turn."""

    block: Triple
    loop: Repeat
    is_stuck: bool  # all it did in this turn was to repeat its last one exactly


Turns = Generator[Wait, None, Sequence[Any]]


class Block:
    """One running block: the `Execution` that each op's `reference` sees."""

    outline = Outline(Region())

    def __init__(self, block: Triple, grid: Triple) -> None:
        self.block = block
        self.grid = grid
        self.values: dict[Value, Any] = {}
        self._reads: list[list[int]] = []  # hashes, for each loop that may be repeating itself

    def __getitem__(self, value: Value) -> Any:
        return self.values[value]

    def step(self, op: Op) -> Sequence[Any]:
        if isinstance(op, Atomic):
            with _atomics:
                return op.reference(self)
        return op.reference(self)

    def wait(self, reason: Wait) -> Iterator[Wait]:
        """Other blocks run while this yields."""
        yield reason

    def call(self, region: Region, *arguments: Any) -> Sequence[Any]:
        """For a region that cannot wait."""
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            self._run(op)
        return self.leave(region)

    def turns(self, region: Region, *arguments: Any) -> Turns:
        """Like `call`, for any region."""
        if self.outline.may_wait.isdisjoint(region.ops):
            return self.call(region, *arguments)
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            if isinstance(op, Repeat):
                self._finish(op, (yield from self._repeat(op)))
            elif isinstance(op, If | For) and op in self.outline.may_wait:
                self._finish(op, (yield from self._steer(op)))
            else:
                self._run(op)
        return self.leave(region)

    def _run(self, op: Op) -> None:
        try:
            results = self.step(op)
        except TileError as error:
            error.loc = error.loc or op.loc
            raise
        if self._reads and isinstance(op, Access) and op.reads:
            for reads in self._reads:
                reads += (hash(np.asarray(each).tobytes()) for each in results)
        self._finish(op, results)

    def _finish(self, op: Op, results: Sequence[Any]) -> None:
        self.values.update(zip(op.results, results, strict=True))
        for value in self.outline.dead_after.get(op, ()):
            del self.values[value]

    def leave(self, region: Region) -> Sequence[Any]:
        yielded = [self.values[value] for value in region.yields]
        for value in self.outline.dead_after.get(region, ()):
            del self.values[value]
        return yielded

    def _steer(self, op: If | For) -> Turns:
        if isinstance(op, If):
            return (yield from self.turns(op.arm(self)))
        carried: Sequence[Any] = [self[value] for value in op.initial]
        for index in op.indices(self):
            carried = yield from self.turns(op.body, index, *carried)
        return carried

    def _repeat(self, loop: Repeat) -> Turns:
        """A trip that starts as the last one did, and reads the same, also writes the same."""
        steering, polls = self.outline.steering(loop), loop in self.outline.polls
        carried: Sequence[Any] = [self[value] for value in loop.initial]
        is_watched, last_reads, trips = False, None, 0
        while True:
            before = carried
            if is_watched:
                self._reads.append([])
            again, *carried = yield from self.turns(loop.body, *before)
            reads = self._reads.pop() if is_watched else None
            if not again:
                return carried
            trips += 1
            is_watched = all(_is_same(loop.carried[i], before[i], carried[i]) for i in steering)
            if is_watched and reads is not None:
                yield from self.wait(Wait(self.block, loop, reads == last_reads))
            elif polls and trips % _TRIPS_PER_TURN == 0:
                yield from self.wait(Wait(self.block, loop, False))
            last_reads = reads if is_watched else None


def _is_same(value: Value, first: Any, second: Any) -> bool:
    if isinstance(value.type, TileType):
        return bool(np.asarray(first).tobytes() == np.asarray(second).tobytes())
    return first is second


def execute(
    function: Function,
    grid: Sequence[int],
    arguments: Sequence[Any],
    start: Callable[[Triple, Triple], Block] = Block,
) -> None:
    """Run every block of the grid. An argument is a NumPy array, a list of them or a scalar."""
    width, height, depth = (*grid, 1, 1, 1)[:3]
    outline, waiting = Outline(function.body), []
    with np.errstate(all="ignore"):
        inputs = [
            np.array(argument, each.dtype.numpy) if isinstance(each.type, TileType) else argument
            for each, argument in zip(function.parameters, arguments, strict=True)
        ]
        for z, y, x in product(range(depth), range(height), range(width)):
            block = start((x, y, z), (width, height, depth))
            block.outline = outline
            if next(turns := block.turns(function.body, *inputs), None):
                waiting.append(turns)
        _take_turns(waiting)


def _take_turns(waiting: list[Turns]) -> None:
    stuck_since, stuck_rounds = time.monotonic(), 0
    while waiting:
        waits = [next(turns, None) for turns in waiting]
        stuck = [wait for wait in waits if wait and wait.is_stuck]
        if len(stuck) < len(waits):
            # Turn about, so that a chain of waits in either direction needs few rounds.
            waiting = [turns for turns, wait in zip(waiting, waits, strict=True) if wait][::-1]
            stuck_since, stuck_rounds = time.monotonic(), 0
            continue
        # Two such rounds make the same writes in the same order, and so would every later one.
        stuck_rounds += 1
        if stuck_rounds >= 2:
            is_alone = threading.active_count() == 1
            if is_alone or time.monotonic() > stuck_since + _SECONDS_FOR_THREADS:
                raise deadlock([(wait.block, wait.loop) for wait in stuck])
            time.sleep(0.001)


def deadlock(waits: Sequence[tuple[Triple, Op]]) -> TileDeadlockError:
    """The error for blocks, each with the loop that it is stuck in."""
    block, loop = min(waits, key=lambda wait: wait[0][::-1])
    others = len(waits) - 1
    verb = "waits" if others == 1 else "wait"
    rest = f"{others} more {verb} too, and the rest" if others else "all others"
    hint = "Check the value that it waits for, and that it reads it again on each trip."
    if any(each.type == TileType(float32) for each in loop.results):
        hint += " A float32 stops changing once its step is below 2^-24 of it: use float64."
    return TileDeadlockError(
        f"block {block} can never leave this loop: nothing that it depends on changes any "
        f"more, since {rest} have finished",
        loop.loc,
        hint=hint,
    )
