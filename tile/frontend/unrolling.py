"""Unrolls a short loop where its body needs a constant that only unrolling would give.

Loops are compiled as run-time loops first. An error then names the values that had to be constants.
If they come from constants and loops alone, the kernel is translated again with those unrolled.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from tile.errors import Location
from tile.frontend.scopes import here
from tile.ir.core import Value
from tile.library.constants import needs_constant
from tile.library.values import Tile
from tile.ops.control import If
from tile.ops.creation import Literal
from tile.ops.pointwise import Elementwise, Pointwise

MAX_TRIPS = 128  # that are unrolled unasked
_FEW_TRIPS = 16  # that are unrolled only to make better code

Place = tuple[Location, ...]


@dataclass(frozen=True)
class _Note:
    loop: Place
    sources: Sequence[Value]  # it is a constant in each trip, if these are constants
    trips: int | None


class Unrolling:
    """The loops of one kernel."""

    def __init__(self) -> None:
        self._chosen: set[Place] = set()
        self.notes: dict[Value, _Note] = {}

    def is_chosen(self) -> bool:
        """Whether the loop that is being compiled is to be unrolled."""
        return bool(self._chosen) and tuple(here().chain()) in self._chosen

    def note(self, values: Iterable[Value], sources: Sequence[Value], trips: int | None) -> None:
        """Say that `values` belong to the run-time loop that is being compiled."""
        self.notes |= dict.fromkeys(values, _Note(tuple(here().chain()), sources, trips))

    def choose_for(self, unknowns: Iterable[Value]) -> bool:
        """Choose the loops that keep these from being constants. Say whether there were any."""
        loops = {note.loop for note in self._behind(unknowns, MAX_TRIPS)} - self._chosen
        self._chosen |= loops
        self.notes.clear()
        return bool(loops)

    def prefer_constant(self, index: Tile) -> None:
        """Start again, if a few trips unrolled would make `index` a constant."""
        if {note.loop for note in self._behind([index.value], _FEW_TRIPS)} - self._chosen:
            raise needs_constant(
                "this index must be a constant, or its items of one type", "", index
            )

    def constant_if_negative(self, exponent: Tile) -> None:
        """Start again, if unrolling would give the value of an exponent that may be negative."""
        notes = self._behind([exponent.value], MAX_TRIPS)
        is_counted = any(note.trips for note in notes)
        if is_counted and {x.loop for x in notes} - self._chosen and self._may_fall(exponent.value):
            raise needs_constant("this exponent must be a constant", "", exponent)

    def _may_fall(self, value: Value) -> bool:
        """Whether it is more than sums and products of counters and constants, all from zero up."""
        if isinstance(value.op, Literal):
            return value.op.number < 0
        if note := self.notes.get(value):
            return note.trips is None or any(map(self._may_fall, note.sources))
        if isinstance(value.op, Elementwise) and value.op.function.name in ("add", "mul"):
            return any(map(self._may_fall, value.op.inputs))
        return True

    def _behind(self, values: Iterable[Value], most_trips: int) -> list[_Note]:
        pending, seen, notes = list(values), set(), []
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if note := self.notes.get(value):
                if (note.trips or 0) > most_trips:
                    return []
                notes.append(note)
                pending += note.sources
            elif isinstance(value.op, If):
                arms = next(arms for held, arms in value.op.merges() if value in held)
                pending += [value.op.condition, *arms]
            elif isinstance(value.op, Pointwise | Literal) and value.is_scalar:
                pending += value.op.operands
            else:
                return []
        return notes


unrolling: ContextVar[Unrolling] = ContextVar("unrolling")
