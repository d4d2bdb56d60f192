"""Run-time loops, and the variables that they carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tile.dtypes import int32
from tile.errors import TileTypeError
from tile.frontend.carrying import findings_for_loop
from tile.frontend.containers import (
    standing_for,
)
from tile.frontend.merging import ANYTHING, Exports, adopt
from tile.frontend.paths import RESULT, Arrival, Exit, Path
from tile.frontend.ranges import Range
from tile.frontend.scopes import Unusable, Variables, here, running_frames
from tile.frontend.unrolling import unrolling
from tile.frontend.values import (
    blank,
    have_one_type,
    is_constant,
    is_same_constant,
    paired_leaves,
    proxy_for,
    type_of,
    value_of,
)
from tile.ir.builder import appending_to
from tile.ir.core import Region, Value
from tile.ir.types import TileType
from tile.library.aggregates import leaves, map_leaves
from tile.library.builtin import Proxy
from tile.library.elementwise.comparisons import where
from tile.library.values import Tile
from tile.ops.control import For, Repeat
from tile.ops.creation import Literal

_AGAIN = "<again>"
_RETURNED = "<returned>"
_GOING_ROUND = Exit.NEXT, Exit.CONTINUE


def compile_for(
    path: Path, names: Sequence[str], bounds: Range, body: Callable[[Path, Tile], None]
) -> None:
    """Compile a loop over a range at the end of `path`. `names` are those that it assigns."""
    index = Tile(Value(bounds.start.value.type))
    trips = None if bounds.constant() is None else int(bounds.length())
    unrolling.get().note([index.value], [x.value for x in leaves(bounds)], trips)
    loop = _compile_trip(path, names, index.value, lambda trip: body(trip, index))
    if any(loop.trip.ends(Exit.BREAK, Exit.RETURN)):
        loop.count_by_hand(index, bounds)
        loop.emit_repeat()
    else:
        loop.emit_for(index, bounds)


def compile_while(path: Path, names: Sequence[str], body: Callable[[Path], None]) -> None:
    """Compile a loop that runs until its body breaks or returns."""
    trip_number = Value(TileType(int32))  # only to stand for the loop
    unrolling.get().note([trip_number], [], None)
    loop = _compile_trip(path, names, trip_number, body)
    if not any(loop.trip.ends(Exit.BREAK, Exit.RETURN)):
        raise TileTypeError("this loop can never end", hint="Add a condition, or a `break`.")
    loop.emit_repeat()


def _compile_trip(
    path: Path, names: Sequence[str], index: Value, body: Callable[[Path], None]
) -> _Loop:
    """Compile the body until each variable leaves a trip with the type that it entered with."""
    before = path.variables
    outer = [frame.variables for frame in running_frames() if frame.variables is not before]
    with findings_for_loop() as attempts:
        for findings in attempts:
            lost = _count_unusable(outer)
            path.variables = findings.on_entry(before, names)
            loop = _Loop(path, [*names, *(x for x in findings.changed if x not in names)], index)
            try:
                body(loop.trip)
            except TileTypeError as error:
                if not findings.learn_from_clash(error, before, loop.carried):
                    raise
            else:
                entry = path.variables
                has_learnt = findings.learn_from_trip(loop.trip, before, entry, loop.carried, index)
                if not has_learnt and lost == _count_unusable(outer):
                    return loop
    raise AssertionError("there is no end of attempts")


def _count_unusable(scopes: list[Variables]) -> int:
    """A trip that changes a list of another function must not have read it by that one's name."""
    return sum(isinstance(value, Unusable) for each in scopes for value in each.values())


class _Loop:
    def __init__(self, path: Path, names: Sequence[str], index: Value) -> None:
        self.path = path
        self.names, self.index = names, index
        self.line = here().line
        # By the body's arguments: what they start as, what a trip makes of them, and the results.
        self.initial: dict[Value, Value] = {}
        self.updated: dict[Value, Value] = {}
        self.results: dict[Value, Value] = {}
        self.carried = {
            name: map_leaves(partial(self._carry, name=name), path.variables[name])
            for name in names
            if name in path.variables and not isinstance(path.variables[name], Unusable)
        }
        self.trip = Path([], path.variables | self.carried)
        self._final: Variables = {}
        for argument, initial in self.initial.items():
            unrolling.get().note([argument, self.results[argument]], [initial, index], None)

    def emit_for(self, index: Tile, bounds: Range) -> None:
        for end in self.trip.ends(*_GOING_ROUND):
            end.variables = {name: end.variables[name] for name in self.carried}
        final = self.trip.join_as(Exit.CONTINUE)
        self._update(final)
        body = Region((index.value, *self.initial), self.trip.ops, self._yields())
        start, stop, step = bounds.start.value, bounds.stop.value, bounds.step.value
        loop = For(start, stop, step, tuple(self.initial.values()), body)
        adopt(loop, list(self.results.values()))
        changed = (name for name in self.names if not self._keeps_its_constant(name, final))
        self.path.variables = self.path.variables | {name: self._result(name) for name in changed}

    def count_by_hand(self, index: Tile, bounds: Range) -> None:
        """Make each trip test and advance the index itself, as a `For` cannot be left early."""

        def precedes(first: Tile, second: Tile) -> Tile:
            return where(bounds.step > 0, first < second, (bounds.step < 0) & (first > second))

        self._add_slot(index.value, bounds.start.value)
        in_range = self._carry(precedes(bounds.start, bounds.stop), "in_range")
        body, self.trip = self.trip, Path([], self.path.variables | self.carried)
        with appending_to(self.trip.ops):
            following = index + bounds.step
            exists, step = precedes(following, bounds.stop), bounds.step.value.op
            if not (isinstance(step, Literal) and abs(step.number) == 1):  # it may wrap
                exists &= precedes(index, following)
            self.updated[index.value], self.updated[in_range.value] = following.value, exists.value
        _, finished = self.trip.fork(in_range.value, body)
        finished.exit = Exit.BREAK

    def emit_repeat(self) -> None:
        breaks = list(self.trip.ends(Exit.BREAK))
        returns = any(self.trip.ends(Exit.RETURN))
        apart = [name for name in self.names if not self._leaves_in_its_slot(name, breaks)]
        for end in self.trip.ends(*Exit):
            end.variables = self._at_end_of_trip(end, apart)
        final = self.trip.join_as(Exit.CONTINUE)
        self._update(final)
        with appending_to(self.trip.ops):
            again = value_of(final[_AGAIN])

        exports = Exports(Region(tuple(self.initial), self.trip.ops), self._export)
        after = {name: self._result(name) for name in self.names}
        broken = {name: exports.outside(final[f"<{name}>"]) for name in apart if breaks}
        returned, result = exports.outside(final[_RETURNED]), exports.outside(final[RESULT])
        body = Region(tuple(self.initial), self.trip.ops, (again, *self._yields()))
        adopt(Repeat(tuple(self.initial.values()), body), list(self.results.values()))

        arrivals = {}
        if returns:
            arrivals[Exit.RETURN] = Arrival(
                returned, self.path.variables | after | {RESULT: result}
            )
        if breaks:
            arrivals[Exit.NEXT] = Arrival(ANYTHING, self.path.variables | after | broken)
        self.path.reopen(arrivals)

    def _leaves_in_its_slot(self, name: str, breaks: list[Path]) -> bool:
        """Whether its carried value is its value after the loop, which is no constant."""
        if name not in self.carried or any(self._change_of_type(name, end) for end in breaks):
            return False
        return not all(is_constant(end.variables[name]) for end in breaks)

    def _keeps_its_constant(self, name: str, final: Variables) -> bool:
        if name not in self.carried:
            return False
        pairs = paired_leaves(self.path.variables[name], final[name])
        return all(is_same_constant(before, after) for before, after in pairs)

    def _at_end_of_trip(self, end: Path, apart: list[str]) -> Variables:
        """The same set of variables for every exit, so that all can be joined into one."""
        goes_round, breaks = end.exit in _GOING_ROUND, end.exit is Exit.BREAK
        variables = {
            name: end.variables[name] if goes_round or not self._change_of_type(name, end) else same
            for name, same in self.carried.items()
        }
        for name in apart:
            variables[f"<{name}>"] = end.variables.get(name, self._unset()) if breaks else ANYTHING
        variables[_AGAIN] = goes_round
        variables[_RETURNED] = ANYTHING if goes_round else not breaks
        variables[RESULT] = end.variables[RESULT] if end.exit is Exit.RETURN else ANYTHING
        return variables

    def _change_of_type(self, name: str, end: Path) -> bool:
        return not have_one_type(self.carried[name], end.variables[name])

    def _carry(self, leaf: Any, name: str) -> Any:
        type = type_of(leaf)
        if type is None:
            return leaf
        slot = self._add_slot(Value(type, name=name), value_of(leaf))
        return proxy_for(slot, leaf)

    def _export(self, value: Value) -> Value:
        slot = self._add_slot(Value(value.type, name=value.name), blank(value.type))
        self.updated[slot] = value
        return self.results[slot]

    def _add_slot(self, argument: Value, initial: Value) -> Value:
        self.initial[argument] = initial
        self.results[argument] = Value(argument.type, name=argument.name)
        return argument

    def _update(self, final: Variables) -> None:
        self._final = final
        with appending_to(self.trip.ops):
            for name, carried in self.carried.items():
                for argument, leaf in paired_leaves(carried, final[name]):
                    self.updated[argument.value] = value_of(leaf)

    def _yields(self) -> tuple[Value, ...]:
        return tuple(self.updated[argument] for argument in self.initial)

    def _result(self, name: str) -> Any:
        def result(leaf: Any) -> Any:
            return proxy_for(self.results[leaf.value], leaf) if isinstance(leaf, Proxy) else leaf

        if name in self.carried:
            return standing_for(map_leaves(result, self.carried[name]), [self._final[name]])
        return self.path.variables.get(name, self._unset())

    def _unset(self) -> Unusable:
        return Unusable(
            f"is set only inside the loop on line {self.line}, which may make no trips",
            "Give it a value before the loop.",
            (self.index,),
        )
