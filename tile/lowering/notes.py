"""The reasons for the scheduler's decisions, gathered for `explain()`."""

from __future__ import annotations

import math
from typing import NamedTuple

from tile.ir.core import Op
from tile.lowering.layouts.registers import Layout
from tile.lowering.program import Note, Owners

ALIGN_ROWS = (
    "Make the array contiguous along an axis of the tile, and make its address, the length of its "
    "rows and its other strides multiples of 16 bytes."
)
ALIGN_OFFSET = (
    "Make the tile's offset a multiple of 16 bytes. If it is one, say so with "
    "`tile.assume_divisible_by`."
)
SMALLER_TILES = "Use smaller tiles."


class Obstacle(NamedTuple):
    """Why a faster path is closed, and what would open it."""

    reason: str
    cure: str = ""


class Notes:
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, op: Op | None, text: str, advice: str = "", layout: Layout | None = None) -> None:
        """Record a decision about `op`, or about the whole kernel."""
        file, line = (op.loc.file, op.loc.line) if op and op.loc else ("", 0)
        owners = None
        if layout and math.prod(layout.shape) > 1:
            owners = Owners(layout.shape, tuple((d.axis, d.step, d.radix) for d in layout.thread))
        self._notes[Note(file, line, text, advice, owners)] = None

    def decline(self, op: Op | None, what: str, obstacle: Obstacle) -> None:
        self.add(op, f"{what}: {obstacle.reason}", obstacle.cure)

    def copy(self) -> Notes:
        twin = Notes()
        twin.extend(self)
        return twin

    def extend(self, other: Notes) -> None:
        self._notes.update(other._notes)

    def all(self) -> tuple[Note, ...]:
        return tuple(self._notes)
