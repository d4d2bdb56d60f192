"""What each op needs: its operands, whatever flows into them, and the control around it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from tile.ir.core import Function, Op, Region, Value
from tile.ops.control import Control, For, Loop
from tile.ops.memory import Store
from tile.ops.pointwise import Pointwise
from tile.ops.views import Take, View

_LONGEST_EPILOGUE = 48


class Dependences:
    def __init__(self, function: Function) -> None:
        self.region: dict[Op, Region] = {}
        self.owner: dict[Region, Op] = {}
        self.position: dict[Op, int] = {}
        self._sources: dict[Value, tuple[Op, tuple[Value, ...]]] = {}
        self._index(function.body)

    def _index(self, region: Region) -> None:
        for op in region.ops:
            self.region[op], self.position[op] = region, len(self.position)
            if isinstance(op, Control):
                for holders, sources in op.merges():
                    self._sources.update(dict.fromkeys(holders, (op, sources)))
            if isinstance(op, For):
                self._sources[op.index] = (op, (op.start, op.step))
            for inner in op.regions:
                self.owner[inner] = op
                self._index(inner)

    def enclosing(self, op: Op) -> Iterator[Op]:
        """The ops that contain `op`, innermost first."""
        while owner := self.owner.get(self.region[op]):
            yield owner
            op = owner

    def loops(self, op: Op) -> list[Loop]:
        return [owner for owner in self.enclosing(op) if isinstance(owner, Loop)]

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether `first` may run before `second`, in the same trip of a loop or an earlier one."""
        shares_loop = not set(self.loops(first)).isdisjoint(self.loops(second))
        return shares_loop or self.position[first] < self.position[second]

    def needed_by(self, op: Op) -> set[Op]:
        """The ops that must run for `op` to run with the right operands."""
        return self.needed_for(op.operands, self.enclosing(op))

    def needed_for(
        self, values: Iterable[Value], ops: Iterable[Op] = (), ignores_control: bool = False
    ) -> set[Op]:
        needed: set[Op] = set()
        seen: set[Value] = set()
        pending: list[Value | Op] = [*values, *ops]
        while pending:
            item = pending.pop()
            if isinstance(item, Op) and item not in needed:
                needed.add(item)
                pending += item.steering() if isinstance(item, Control) else item.operands
                pending += () if ignores_control else self.enclosing(item)
            elif isinstance(item, Value) and item not in seen:
                seen.add(item)
                maker, sources = self._sources.get(item, (item.op, ()))
                pending += sources
                if maker and not (ignores_control and isinstance(maker, Control)):
                    pending.append(maker)
        return needed


def all_regions(function: Function) -> list[Region]:
    return [function.body, *(region for op in function.body.walk() for region in op.regions)]


def elementwise_sources(tile: Value) -> list[Op]:
    """The ops that a tile is computed from element by element, with the first that are not so."""
    found: dict[Op, None] = {}
    pending = [tile]
    while pending:
        value = pending.pop()
        if value.op and value.op not in found and not value.is_scalar:
            found[value.op] = None
            pending += value.op.operands if isinstance(value.op, Pointwise | View | Take) else []
    return list(found)


def only_stored(function: Function, uses: Counter[Value]) -> set[Value]:
    """The tiles made element by element just before a store, and for nothing else."""
    found: set[Value] = set()
    for region in all_regions(function):
        needs: Counter[Value] = Counter()  # by the store, and by the ops found so far
        length = 0
        for op in reversed(region.ops):
            if isinstance(op, Store):
                needs, length = Counter([op.tile]), 0
            elif op.regions or op.must_stay() or length > _LONGEST_EPILOGUE:
                needs.clear()
            elif (
                isinstance(op, Pointwise | View)
                and op.result.shape
                and needs[op.result] == uses[op.result]
            ):
                found.add(op.result)
                needs.update(op.operands)
                length += 1
    return found
