"""Starts the next tile on its way to the cache while this one is worked on.

A block reads, computes and writes in turn, which leaves memory idle for much of the time. Each
access guesses that it will next move as far as it last did. A wrong guess changes no result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile.ir.types import Shape
from tile.lowering.cpu.buffers import LINE_BYTES, Buffer
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.vectors import Operand, Vector

_LARGEST_TILE = 1 << 18  # in bytes. A larger one would push itself out of the cache


def next_move(address: Vector, size: int) -> Vector:
    """How far an access of `size` bytes will move, or 0 if it follows no pattern.

    One odd move, as from the end of a row of tiles to the next row, does not break a pattern.
    """
    code = address.code
    if size > _LARGEST_TILE:
        return code.constant(0)
    last_place, last_move, last_pattern = (code.variable(WORD_BYTES) for _ in range(3))
    place = address.convert("ptrtoint", "i64")
    move = place - last_place.load("i64")
    is_regular = move.test("eq", last_move.load("i64")) | move.test("ule", 2 * size)
    guess = is_regular.select(move, last_pattern.load("i64"))
    last_place.store(place)
    last_move.store(move)
    last_pattern.store(is_regular.select(move, 0))
    return guess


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

    def fetch(self, part: Operand = 0, parts: int = 1, level: int = 1) -> None:
        code = self.memory.address.code
        per_row = -(-self.row_bytes // LINE_BYTES)
        count = -(-self.rows * per_row // parts)

        def fetch_line(number: Vector) -> None:
            rest = (code.index(part) * count + number).call("umin", self.rows * per_row - 1)
            address = self.memory.address + rest.apply("urem", per_row) * LINE_BYTES
            rest = rest.apply("udiv", per_row)
            for axis, extent in reversed(list(enumerate(self.shape))):
                if axis != self.axis and extent > 1:
                    address += rest.apply("urem", extent) * self.memory.strides[axis]
                    rest = rest.apply("udiv", extent)
            address.prefetch(level)

        code.loop(count, fetch_line)
