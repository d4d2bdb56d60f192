"""Starts the next tile on its way to the cache while this one is worked on.

A block reads, computes and writes in turn, which leaves memory idle for much of the time. Each
access guesses its next move from its earlier ones. A wrong guess changes no result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile.ir.types import Shape
from tile.lowering.cpu.buffers import LINE_BYTES, Buffer
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.vectors import Vector

# In bytes. The hardware looks far enough for less, and more would push itself out of the cache.
_WORTH_PREFETCHING = range(1 << 9, (1 << 18) + 1)
_HISTORY_WORDS = 5


def next_move(address: Vector, size: int) -> Vector:
    """How far an access of `size` bytes will move, or 0 if it follows no pattern."""
    code = address.code
    if size not in _WORTH_PREFETCHING:
        return code.constant(0)
    return code.call_outlined(
        _guess, code.variable(_HISTORY_WORDS * WORD_BYTES), address, code.constant(size)
    )


def _guess(history: Vector, address: Vector, size: Vector) -> Vector:
    """An access takes equal steps along a row of tiles, and after so many jumps to the next row."""
    variables = [history + word * WORD_BYTES for word in range(_HISTORY_WORDS)]
    last_place, step, steps, jump, steps_per_row = (each.load("i64") for each in variables)
    place = address.convert("ptrtoint", "i64")
    move = place - last_place
    is_step = move.test("eq", step)
    is_jump = ~is_step & (steps > 0)
    step = is_jump.select(step, move)
    jump, steps_per_row = is_jump.select(move, jump), is_jump.select(steps, steps_per_row)
    steps = is_step.select(steps + 1, 0)
    for variable, value in zip(variables, (place, step, steps, jump, steps_per_row), strict=True):
        variable.store(value)
    is_regular = is_step | is_jump | move.test("ule", size * 2)
    return (is_step & steps.test("eq", steps_per_row)).select(jump, is_regular.select(step, 0))


@dataclass(frozen=True)
class Forecast:
    """The memory that a tile is expected to come from next, as rows along `axis`."""

    memory: Buffer
    shape: Shape
    axis: int

    @property
    def row_bytes(self) -> int:
        return self.shape[self.axis] * self.memory.dtype.itemsize

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis]

    def fetch(self, part: Vector, parts: int) -> None:
        code = self.memory.address.code
        per_row = -(-self.row_bytes // LINE_BYTES)
        count = -(-self.rows * per_row // parts)

        def fetch_line(number: Vector) -> None:
            rest = (part * count + number).call("umin", self.rows * per_row - 1)
            address = self.memory.address + rest.apply("urem", per_row) * LINE_BYTES
            rest = rest.apply("udiv", per_row)
            for axis, extent in reversed(list(enumerate(self.shape))):
                if axis != self.axis and extent > 1:
                    address += rest.apply("urem", extent) * self.memory.strides[axis]
                    rest = rest.apply("udiv", extent)
            address.prefetch(level=2)

        code.loop(count, fetch_line)
