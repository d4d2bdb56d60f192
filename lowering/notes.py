"""The reasons for the scheduler's decisions, gathered for `explain()`."""

from __future__ import annotations

from tile.ir.core import Op
from tile.lowering.program import Note


class Notes:
    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}

    def add(self, op: Op | None, text: str) -> None:
        """Record a decision about `op`, or about the whole kernel."""
        loc = op.loc if op else None
        self._notes[Note(loc.file, loc.line, text) if loc else Note("", 0, text)] = None

    def all(self) -> tuple[Note, ...]:
        return tuple(self._notes)
