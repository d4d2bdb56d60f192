"""Loops that wait for another block. One that waits by a plain load is refused."""

from __future__ import annotations

from tile.errors import TileTypeError
from tile.ir.core import Function, Region
from tile.ops.control import Repeat
from tile.ops.debug import Assert
from tile.ops.memory import Access
from tile.passes.dead_code import needed_by


def check_polling(function: Function) -> None:
    for loop in function.body.walk():
        if not isinstance(loop, Repeat) or any(op.must_stay() for op in loop.body.walk()):
            continue
        needed = needed_by(Function(function.name, loop.body), loop.steering())
        reads = [op for op in loop.body.walk() if isinstance(op, Access) and op in needed]
        if reads and needed.isdisjoint(loop.carried):
            raise TileTypeError(
                "this loop waits for a plain load to change, which it need never do",
                reads[0].loc,
                hint='Load with `memory_order="ACQUIRE", memory_scope="DEVICE"`.',
            )


def steering_positions(loop: Repeat) -> list[int]:
    """Which carried values can affect memory or the loop's end. A count of its trips cannot."""
    seeds = [op for op in loop.walk() if isinstance(op, Access | Assert)]
    live = needed_by(Function("loop", Region(ops=[loop])), [loop, *seeds])
    return [position for position, value in enumerate(loop.carried) if value in live]
