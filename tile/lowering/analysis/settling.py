"""Whether an element that is done stays as it is while a loop goes on for the others.

One element stands for all, as a scalar. Trips are run on it symbolically, with the simplifier's
identities, so two values are known to be equal if they are the same object.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tile.dtypes import bool_
from tile.ir.core import Op, Region, Value
from tile.ir.rewrite import applied_to
from tile.ir.types import TileType
from tile.lowering.ops.reductions import AnyOwn
from tile.ops.control import If, Repeat
from tile.ops.creation import Literal
from tile.ops.pointwise import FUNCTIONS, Elementwise, Pointwise
from tile.ops.views import Broadcast
from tile.passes.identities import simpler, uniform_literal


def settles(loop: Repeat, vote: AnyOwn, used: Sequence[bool]) -> bool:
    """Whether the `used` results are final, for an element, once its vote is to stop."""
    element = _Element(loop, vote)
    state = [Value(TileType(x.dtype)) for x in loop.carried]
    element.trip(state, goes_on=True)
    element.assume(element.is_busy, False)

    def results(of: list[Value]) -> list[Value]:
        return [x for x, is_used in zip(of, used, strict=True) if is_used]

    again, *stopped = element.trip(state, goes_on=False)
    _, *continued = element.trip(state, goes_on=True)
    _, *stopped_later = element.trip(continued, goes_on=False)
    stays_done = again is element.is_busy is element.truth(False)
    return stays_done and results(stopped) == results(continued) == results(stopped_later)


class _Element:
    is_busy: Value  # its vote in the latest trip

    def __init__(self, loop: Repeat, vote: AnyOwn) -> None:
        self._loop, self._vote = loop, vote
        self._known: dict[Hashable, Value] = {}
        self._assumed: dict[Value, Value] = {}
        self._values: dict[Value, Value] = {}

    def truth(self, value: bool) -> Value:
        return self._add(Literal.of(value, bool_))

    def assume(self, condition: Value, truth: bool) -> None:
        op = condition.op
        if not isinstance(op, Literal):
            self._assumed[condition] = self.truth(truth)
        name = op.function.name if isinstance(op, Elementwise) else ""
        if op and name in ("bitwise_not", "bitwise_and" if truth else "bitwise_or"):
            for part in op.operands:
                self.assume(part, truth != (name == "bitwise_not"))

    def trip(self, state: list[Value], goes_on: bool) -> list[Value]:
        """What the body yields, if the vote of all the elements is `goes_on`."""
        self._values.update(zip(self._loop.carried, state, strict=True))
        self._values[self._vote.result] = self.truth(goes_on)
        return self._run(self._loop.body)

    def _run(self, region: Region) -> list[Value]:
        for op in region.ops:
            operands = [self._of(x) for x in op.operands]
            if op is self._vote:
                self.is_busy = operands[0]
            elif isinstance(op, If):
                arms = zip(op.results, self._run(op.then), self._run(op.otherwise), strict=True)
                for result, *both in arms:
                    choice = Elementwise(FUNCTIONS["where"], (*operands, *both))
                    self._values[result] = self._add(choice)
            elif isinstance(op, Broadcast):
                self._values[op.result] = operands[0]
            elif isinstance(op, Pointwise):
                self._values[op.result] = self._add(applied_to(op, operands))
            else:
                self._values[op.result] = self._unknown((op, *operands), op.result)
        return [self._of(x) for x in region.yields]

    def _of(self, value: Value) -> Value:
        if not isinstance(value.type, TileType):
            return value
        if literal := uniform_literal(value):
            return self._add(applied_to(literal, []))
        found = self._values.get(value) or self._unknown(value, value)
        return self._assumed.get(found, found)

    def _unknown(self, key: Hashable, like: Value) -> Value:
        return self._known.setdefault(key, Value(TileType(like.dtype)))

    def _add(self, op: Op) -> Value:
        key = type(op), *op.operands, *op.attributes.values()
        value = simpler(op, self._add) or self._known.setdefault(key, op.result)
        return self._assumed.get(value, value)
