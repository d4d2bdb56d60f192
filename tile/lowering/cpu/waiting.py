"""Notices the `while` loops that wait for another block, and tells the runtime.

There are few threads, so the block that is waited for may not have started. A trip is *idle* if it
begins as the last one did and reads the same. If all blocks stay idle, none can ever end.
"""

from __future__ import annotations

from tile.enums import MemoryOrder
from tile.ir.core import Function, Region
from tile.lowering.cpu.context import Context
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.program import TRIPS_PER_WAIT, WORD_BYTES, Event
from tile.lowering.cpu.vectors import Vector
from tile.ops.control import Repeat
from tile.ops.memory import Access
from tile.passes.polling import steering_positions

_TRIPS_PER_BUSY_WAIT = 1 << 16  # of a loop whose reads change, as those of a work queue do
_MIXER = 0x9E3779B97F4A7C15


def polls(region: Region) -> bool:
    """Whether a region has a read that other blocks' writes must reach."""
    return any(op.order is not MemoryOrder.WEAK for op in _reads(region))


def may_wait(function: Function) -> bool:
    return any(isinstance(op, Repeat) and polls(op.body) for op in function.body.walk())


def _reads(region: Region) -> list[Access]:
    return [op for op in region.walk() if isinstance(op, Access) and op.reads]


def observe(x: Vector, context: Context) -> None:
    """Add one element that was read from memory to the digest of the present trip."""
    if context.digest:
        mixed = (context.digest.load("i64") ^ x.view().resized("i64")) * _MIXER
        context.digest.store(mixed ^ mixed.apply("lshr", 32))


class Watch:
    """Made before a loop. `begin_trip` and `end_trip` go around its body."""

    def __init__(self, loop: Repeat, context: Context) -> None:
        self._loop, self._context, self._polls = loop, context, polls(loop.body)
        self._steering = {loop.carried[k]: loop.updated[k] for k in steering_positions(loop)}
        self._sees_all = not any(map(is_tile, self._steering)) and all(
            context.is_aligned(op) if op.order is not MemoryOrder.WEAK else not is_tile(op.result)
            for op in _reads(loop.body)
        )
        code, self._outer = context.code, context.digest
        self._digest, self._last, self._trips, self._idle_trips = (
            code.stack(WORD_BYTES) for _ in range(4)
        )
        for variable in (self._last, self._trips, self._idle_trips):
            variable.store(code.constant(0))

    def begin_trip(self) -> None:
        if self._sees_all or self._polls or self._outer:
            self._context.digest = self._digest
            self._digest.store(self._context.code.constant(1))

    def end_trip(self) -> None:
        context, code = self._context, self._context.code
        if not context.digest:
            return
        digest, context.digest = self._digest.load("i64"), self._outer
        observe(digest, context)
        reads_the_same = digest.test("eq", self._last.load("i64"))
        self._last.store(digest)
        idle_trips = self._count_idle_trips(reads_the_same) if self._sees_all else code.constant(0)
        trips = self._trips.load("i64") + 1 if self._polls else idle_trips
        self._trips.store(trips)
        mask = reads_the_same.select(code.constant(TRIPS_PER_WAIT - 1), _TRIPS_PER_BUSY_WAIT - 1)
        numbers = context.numbers[self._loop], context.block_number, idle_trips
        is_due = (trips & mask).test("eq", mask)
        code.when(is_due, lambda: [context.events.tell(Event.WAIT, *numbers)], lambda: [trips])

    def _count_idle_trips(self, reads_the_same: Vector) -> Vector:
        held = self._context.registers
        pairs = (zip(held[x], held[y], strict=True) for x, y in self._steering.items())
        unchanged = (_is_same(old, new) for words in pairs for old, new in words)
        is_idle = self._context.code.every(reads_the_same, *unchanged)
        self._idle_trips.store(count := is_idle.select(self._idle_trips.load("i64") + 1, 0))
        return count


def _is_same(old: Vector, new: Vector) -> Vector:
    return old.view().test("eq", new.view()) if old.is_float else old.test("eq", new)
