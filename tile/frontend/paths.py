"""Turning `break`, `continue` and `return` into structured branches.

Statements are compiled onto a tree of paths whose branches are left open. While only one leaf
goes on to the next statement, that statement is compiled into it, however deep it lies:

    if c: continue          if c: pass
    rest              ->    else: rest

When several leaves go on, the smallest tree that holds them is joined into `If` ops. If it also
held leaves that jump, the `If`s yield flags, and the tree is opened again on those flags.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tile.frontend.merging import ANYTHING, Branch
from tile.frontend.scopes import ForClosures, Unusable, Variables, names_used_by_functions
from tile.ir.builder import appending_to
from tile.ir.core import Op, Value

RESULT = "<result>"  # the variable that holds what a function returns


class Exit(Enum):
    """Where control goes at the end of a path."""

    NEXT = auto()
    CONTINUE = auto()
    BREAK = auto()
    RETURN = auto()


@dataclass
class Arrival:
    """All the paths that take one exit, as one."""

    taken: Any  # a bool, or a bool scalar
    variables: Variables


class Path:
    """Straight-line code that ends in an exit, or in a fork."""

    def __init__(self, ops: list[Op], variables: Variables, exit: Exit = Exit.NEXT) -> None:
        self.ops = ops
        self.variables = variables
        self.exit = exit
        self._fork: tuple[Branch, Path, Path] | None = None

    def fork(self, condition: Value, then: Path | None = None) -> tuple[Path, Path]:
        """End in a branch, and return its arms. The first may have been compiled already."""
        branch = Branch(condition)
        then = then or Path([], dict(self.variables))
        otherwise = Path([], dict(self.variables))
        branch.arms[0].ops, branch.arms[1].ops = then.ops, otherwise.ops
        self._fork = branch, then, otherwise
        return then, otherwise

    def ends(self, *exits: Exit) -> Iterator[Path]:
        """The leaves that take one of `exits`."""
        if self._fork:
            for arm in self._fork[1:]:
                yield from arm.ends(*exits)
        elif self.exit in exits:
            yield self

    def onward(self) -> Path | None:
        """The one leaf where the next statement goes, or None if it cannot be reached."""
        path = self
        while path._fork:
            arms = [arm for arm in path._fork[1:] if any(arm.ends(Exit.NEXT))]
            if not arms:
                return None
            if len(arms) == 1:
                path = arms[0]
            else:
                path.reopen(path.join())
        return path if path.exit is Exit.NEXT else None

    def join(self) -> dict[Exit, Arrival]:
        """Close every fork. What comes back is valid at the end of `ops`."""
        if not self._fork:
            return {self.exit: Arrival(True, self.variables)}
        (branch, then, otherwise), self._fork = self._fork, None
        first, second = then.join(), otherwise.join()
        with appending_to(self.ops, branch.loc):
            arrivals = {
                exit: _merge(branch, first.get(exit), second.get(exit))
                for exit in Exit
                if exit in first or exit in second
            }
            branch.emit()
        return arrivals

    def join_as(self, exit: Exit) -> Variables:
        """Join all the leaves as if they took one exit, and return their variables."""
        for end in self.ends(*Exit):
            end.exit = exit
        return self.join()[exit].variables

    def reopen(self, arrivals: dict[Exit, Arrival]) -> None:
        """Undo `join`, but with a single leaf for each exit."""
        path = self
        *others, last = arrivals
        for exit in others:
            leaf, path = path.fork(arrivals[exit].taken.value)
            leaf.exit, leaf.variables = exit, arrivals[exit].variables
        path.exit, path.variables = last, arrivals[last].variables


def _merge(branch: Branch, first: Arrival | None, second: Arrival | None) -> Arrival:
    unset = Unusable(
        f"is set on only one side of the condition on line {branch.loc.line}",
        "Give it a value before the `if`, or in both branches.",
        (branch.condition,),
    )

    def value(arrival: Arrival | None, name: str) -> Any:
        return arrival.variables.get(name, unset) if arrival else ANYTHING

    names = dict.fromkeys(name for each in (first, second) if each for name in each.variables)
    taken = branch.merge(first.taken if first else False, second.taken if second else False)
    variables = {name: branch.merge(value(first, name), value(second, name)) for name in names}
    for own, other in ((first, second), (second, first)) if first and second else ():
        if lone := own.variables.keys() - other.variables.keys():
            made = tuple(
                x for name, x in own.variables.items() if other.variables.get(name) is not x
            )
            for name in sorted(lone & names_used_by_functions(made)):
                kept = own.variables[name]
                kept = kept if isinstance(kept, ForClosures) else ForClosures(kept, unset.reason)
                variables[name] = branch.merge(
                    *((kept, ANYTHING) if own is first else (ANYTHING, kept))
                )
    return Arrival(taken, variables)
