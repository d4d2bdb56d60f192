"""Rewrites a loop so that the ops of its second stage run one trip late.

    for j:                       first(0)
        first(j)        ->       for j after 0:  second(j - 1);  first(j)
        second(j)                second(the last)

That is the same sequence of ops, cut at another place, so it is right for any loop. What it gains
is a body in which the two stages do not depend on each other, and can be interleaved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tile.ir.builder import append, appending_to, new_region
from tile.ir.core import Op, Region, Value, Values
from tile.ir.rewrite import append_clones
from tile.ir.uses import inputs
from tile.lowering.ops.pieces import Piece
from tile.lowering.ops.rings import SlotTile
from tile.lowering.ops.shared import SharedView
from tile.lowering.passes.building import next_index, precedes
from tile.ops.control import For, If, Loop, Repeat
from tile.ops.creation import Literal
from tile.ops.pointwise import apply
from tile.ops.views import View

Copies = dict[Value, Value]


@dataclass(frozen=True)
class Expansion:
    ops: list[Op]  # that stand for the old loop
    results: Values
    prologue: Region  # which goes on to the loop and the epilogue
    loop: Loop
    copies: list[Copies]


class Stages:
    """A loop's ops in two stages. The second must hold all that has to follow any of its ops."""

    def __init__(self, loop: Loop, late: set[Op], free: set[Value]) -> None:
        self.loop, ops = loop, loop.body.ops
        self.first = [op for op in ops if op not in late]
        # What costs nothing is made again, since carrying it would give it registers.
        needed, self.second = set[Value](), list[Op]()
        for op in reversed(ops):
            is_cheap = isinstance(op, View | Piece | SlotTile | SharedView | Literal)
            is_cheap |= not free.isdisjoint(op.results)
            if op in late or (is_cheap and not needed.isdisjoint(op.results)):
                self.second.insert(0, op)
                needed.update(inputs(op))
        made = {x for op in self.second for x in op.results}
        own = [*loop.body.arguments, *(x for op in self.first for x in op.results)]
        self.crossing = [x for x in own if x in needed and x not in made]
        pairs = list(zip(loop.carried, loop.updated, strict=True))
        self._early = {x: updated for x, updated in pairs if updated.op not in late}
        self._late = {x: updated for x, updated in pairs if updated.op in late}

    def expand(self) -> Expansion:
        loop, ops = self.loop, list[Op]()
        start = (loop.start,) if isinstance(loop, For) else ()
        self._copies: list[Copies] = []
        with appending_to(ops, loop.loc):
            with new_region() as prologue:
                first = dict(zip(loop.body.arguments, (*start, *loop.initial), strict=True))
                again, state = self._run_first(first)
                with new_region(*(x.type for x in (*start, *state))) as body:
                    copies = self._run_second(body.arguments[len(start) :])
                    copies.update(
                        zip(loop.body.arguments[: len(start)], body.arguments, strict=False)
                    )
                    goes_on, updated = self._run_first(copies)
                    body.yields = (*goes_on, *updated)
                steady, state = self._emit_steady(again, state, body)
                final = self._run_second(state)
                prologue.yields = tuple(final[x] for x in loop.carried)
            if isinstance(loop, For):
                enters = precedes(loop.start, loop.stop, loop.step)
                results = append(If(enters, prologue, Region(yields=loop.initial))).results
            else:
                ops += prologue.ops
                results = prologue.yields
        return Expansion(ops, results, prologue, steady, self._copies)

    def _run_first(self, copies: Copies) -> tuple[Values, Values]:
        """Give a `Repeat`'s condition, and what the trip hands on."""
        self._copy(self.first, copies)
        condition = self.loop.steering() if isinstance(self.loop, Repeat) else ()
        handed = (*self.crossing, *self._early.values())
        return _through(copies, condition), _through(copies, handed)

    def _run_second(self, state: Values) -> Copies:
        """Finish the trip that handed on `state`, and give the carried values after it."""
        copies = dict(zip(self.crossing, state, strict=False))
        self._copy(self.second, copies)
        carried = dict(zip(self._early, state[len(self.crossing) :], strict=True))
        return carried | {x: copies[updated] for x, updated in self._late.items()}

    def _copy(self, ops: Iterable[Op], copies: Copies) -> None:
        self._copies.append(copies)
        append_clones(ops, copies)

    def _emit_steady(self, again: Values, state: Values, body: Region) -> tuple[Loop, Values]:
        loop = self.loop
        if isinstance(loop, For):
            second, exists = next_index(loop.start, loop.stop, loop.step)
            is_unit = isinstance(loop.step.op, Literal) and abs(loop.step.op.number) == 1
            stop = loop.stop if is_unit else apply("where", exists, loop.stop, second)
            steady: Loop = append(For(second, stop, loop.step, state, body))
            return steady, steady.results
        with new_region() as entered:
            steady = append(Repeat(state, body))
            entered.yields = steady.results
        return steady, append(If(again[0], entered, Region(yields=state))).results


def _through(copies: Copies, values: Sequence[Value]) -> Values:
    return tuple(copies.get(x, x) for x in values)
