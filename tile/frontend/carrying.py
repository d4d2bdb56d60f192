"""Finding the types in which a loop carries its variables, by compiling its body again.

`total = 0` enters as an int32. If a trip makes it a float32 tile, it enters the next attempt as
one. A variable that has no one type is unusable on entry, which is fine if no trip reads it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tile.dtypes import Kind
from tile.errors import Location, TileTypeError
from tile.frontend.conforming import Common
from tile.frontend.containers import OF_THE_HOST, Container, Identity, identities_in
from tile.frontend.paths import Exit, Path
from tile.frontend.scopes import Unusable, Variables, here
from tile.frontend.unrolling import unrolling
from tile.frontend.values import Mismatch, have_one_type
from tile.ir.builder import appending_to
from tile.ir.core import Value
from tile.ir.types import TileType
from tile.library.aggregates import leaves, map_leaves, split
from tile.library.records.complex_numbers import as_complex
from tile.library.values import Tile
from tile.ops.creation import Literal
from tile.ops.provisional import origins

_MOST_WIDENINGS = 8  # of one variable; a function that wraps itself in each trip has no end of them


class Findings:
    """What the attempts at one loop have shown."""

    def __init__(self) -> None:
        self.changed: list[str] = []  # the variables that it changes without assigning them
        self._unusable: Variables = {}
        self._later: defaultdict[str, list[Any]] = defaultdict(list)  # values of other types
        self._widenings: defaultdict[str, int] = defaultdict(int)
        self._clashes: dict[str, TileTypeError] = {}  # that made a Python integer unsigned
        self._shared: dict[tuple[str, str], Identity] = {}  # pairs that a trip gives one list

    def on_entry(self, before: Variables, names: Sequence[str]) -> Variables:
        variables = before | self._unusable
        for name in (*names, *self.changed):
            if name not in variables or isinstance(value := variables[name], Unusable):
                continue
            if self._later[name]:
                try:
                    value = Common.of([value, *self._later[name]]).convert(value)
                except Mismatch:  # an outer loop has given it another type since
                    self._later[name].clear()
            if any(isinstance(leaf, complex) for leaf in leaves(value)):
                value = map_leaves(
                    lambda x: as_complex(x)[0] if isinstance(x, complex) else x, value
                )
            variables[name] = value
        for pair, identity in self._shared.items():
            variables |= {x: _also(variables[x], identity) for x in pair if x in variables}
        return variables

    def learn_from_trip(
        self, trip: Path, before: Variables, entry: Variables, carried: Variables, index: Value
    ) -> bool:
        """Say whether another attempt is needed. If not, each end gets the carried types."""
        known = len(self.changed), len(self._unusable), len(self._shared)
        for end in trip.ends(*Exit):
            self.changed += [
                name
                for name, value in entry.items()
                if name not in carried
                and name not in self.changed
                and not isinstance(value, Unusable)
                and end.variables.get(name) is not value
            ]
        is_wider, ends = False, list(trip.ends(Exit.NEXT, Exit.CONTINUE))
        for name, value in carried.items():
            odd = [end for end in ends if not have_one_type(value, end.variables[name])]
            if odd:
                is_wider |= self._reconcile(name, before[name], value, odd, index)
        for name, error in self._clashes.items():
            if (
                ends
                and name in carried
                and all(_only_counts(carried[name], x.variables[name]) for x in ends)
            ):
                raise error  # Python's would not wrap, or might be negative
        for end in ends:
            self._find_shared(end.variables, entry, carried)
        return is_wider or known != (len(self.changed), len(self._unusable), len(self._shared))

    def _reconcile(
        self, name: str, first: Any, carried: Any, ends: list[Path], index: Value
    ) -> bool:
        """Convert a variable at these ends, or say that it must enter in a wider type."""
        values = [end.variables[name] for end in ends]
        if unusable := [each for each in values if isinstance(each, Unusable)]:
            self._unusable[name] = unusable[0]
            return False
        try:
            common = Common.of([first, *self._later[name], *values])
            if self._widenings[name] == _MOST_WIDENINGS:
                raise Mismatch(first, values[0])
        except Mismatch as mismatch:
            self._unusable[name] = _changes_type(mismatch, index)
            return False
        with appending_to([]):
            is_wider = not have_one_type(carried, common.convert(first))
        if is_wider:
            self._later[name] += values
            self._widenings[name] += 1
            return True
        for end, value in zip(ends, values, strict=True):
            with appending_to(end.ops):
                end.variables[name] = common.convert(value)
        return False

    def _find_shared(self, end: Variables, entry: Variables, carried: Variables) -> None:
        for name in carried:
            if not (identities := identities_in(end[name]) - {OF_THE_HOST}):
                continue
            for other in entry.keys() - {name}:
                was_shared = identities_in(entry[name]) & identities_in(entry[other])
                if identities & identities_in(end.get(other)) and not was_shared:
                    self._shared.setdefault((name, other), Identity())

    def learn_from_clash(self, error: TileTypeError, before: Variables, carried: Variables) -> bool:
        """A Python integer that has met an unsigned or a longer one enters in that dtype."""
        for ours, theirs in itertools.permutations(error.clashing, 2):
            if theirs.dtype.kind not in Kind.INTEGER or theirs.dtype is ours.dtype:
                continue
            sources = _carried_into(ours)
            for name, value in carried.items():
                if self._later[name] or not have_one_type(before[name], value):
                    continue
                pairs = zip(leaves(before[name]), leaves(value), strict=True)
                found = [type(start) is int and leaf.value in sources for start, leaf in pairs]
                if any(found):
                    typed, marks = Tile(Value(TileType(theirs.dtype))), iter(found)
                    sample = map_leaves(lambda x: typed if next(marks) else x, before[name])  # noqa: B023
                    try:
                        Common.of([before[name], sample])
                    except Mismatch:
                        return False
                    self._later[name].append(sample)
                    if theirs.dtype.kind is Kind.UNSIGNED:
                        self._clashes[name] = error
                    return True
        return False


def _only_counts(before: Any, after: Any) -> bool:
    """Whether a trip computes a scalar from its old value and constants alone."""
    if not (isinstance(before, Tile) and isinstance(after, Tile)):
        return False
    return all(x is before.value or isinstance(x.op, Literal) for x in origins(after.value))


def _carried_into(value: Value) -> set[Value]:
    """The loops' variables that arithmetic leads from to `value`."""
    found: set[Value] = set()
    pending = [value]
    while pending:
        for origin in origins(pending.pop()):
            if origin not in found and (note := unrolling.get().notes.get(origin)):
                found.add(origin)
                pending += note.sources[:1]
    return found


def _also(value: Any, identity: Identity) -> Any:
    if not identities_in(value) or not (parts := split(value)):
        return value
    result = parts.rebuild([_also(item, identity) for item in parts.items])
    return result.version(result, [identity]) if isinstance(result, Container) else result


def _changes_type(mismatch: Mismatch, index: Value) -> Unusable:
    reason = (
        f"is {mismatch.first} before the loop on line {here().line}, but {mismatch.second} after a "
        "trip"
    )
    if mismatch.is_of_length:
        hint = "Only a short loop of constant length can grow it. Keep a running result, or store."
        return Unusable(reason, hint, (index,))
    return Unusable(
        reason,
        "A loop keeps the dtype and shape of each tile. Start from a value of the final type, "
        "convert with `astype`, or unroll the loop with `tile.static_iter`.",
        (index,) * mismatch.may_unroll,
    )


class _Nest:
    def __init__(self) -> None:
        self.findings: defaultdict[tuple[Location, int], Findings] = defaultdict(Findings)
        self.loops_met = 0


_nest: ContextVar[_Nest | None] = ContextVar("nest", default=None)


@contextmanager
def findings_for_loop() -> Iterator[Iterator[Findings]]:
    """The findings of the loop that is being compiled, once for each attempt.

    Each attempt meets the inner loops in the same order, so they need not find their own again.
    """
    nest = _nest.get() or _Nest()
    token, number = _nest.set(nest), nest.loops_met
    findings = nest.findings[here(), number]

    def attempts() -> Iterator[Findings]:
        while True:
            nest.loops_met = number + 1
            yield findings

    try:
        yield attempts()
    finally:
        _nest.reset(token)
