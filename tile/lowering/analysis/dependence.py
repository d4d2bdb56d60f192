"""What each op needs: its operands, whatever flows into them, and the control around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tile.ir.core import Function, Op, Region, Value
from tile.lowering.analysis.engines import products_of
from tile.lowering.ops.grid import BlockLoop
from tile.lowering.ops.pieces import Join, Piece, Piecewise
from tile.ops.control import Control, For, Loop
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Pointwise
from tile.ops.views import Broadcast, Take, View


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
        """Whether `first` may run before `second` in one block, if only in an earlier trip."""
        shared = set(self.loops(first)) & set(self.loops(second))
        shares_loop = any(not isinstance(loop, BlockLoop) for loop in shared)
        owners = set(self.enclosing(first)) & set(self.enclosing(second))
        are_pieces = any(isinstance(owner, Piecewise) for owner in owners)
        return shares_loop or (self.position[first] < self.position[second] and not are_pieces)

    def within(self, op: Op, region: Region) -> Op | None:
        """The op of `region` that is `op`, or that contains it."""
        return next((x for x in (op, *self.enclosing(op)) if self.region[x] is region), None)

    def needed_by(self, op: Op) -> set[Op]:
        """The ops that must run for `op` to run with the right operands."""
        return self.needed_for(op.operands, self.enclosing(op))

    def needed_for(
        self, values: Iterable[Value], ops: Iterable[Op] = (), ignores_control: bool = False
    ) -> set[Op]:
        return self.slice(values, ops, ignores_control)[0]

    def slice(
        self,
        values: Iterable[Value],
        ops: Iterable[Op] = (),
        ignores_control: bool = False,
        given: Iterable[Value] = (),
    ) -> tuple[set[Op], set[Value]]:
        """The ops and values needed to make `values` and run `ops`, if `given` are at hand."""
        needed, seen, at_hand = set[Op](), set[Value](), set(given)
        pending: list[Value | Op] = [*values, *ops]
        while pending:
            item = pending.pop()
            if isinstance(item, Op) and item not in needed:
                needed.add(item)
                pending += item.steering() if isinstance(item, Control) else item.operands
                pending += () if ignores_control else self.enclosing(item)
            elif isinstance(item, Value) and item not in seen:
                seen.add(item)
                maker, sources = self._sources.get(item, (None if item in at_hand else item.op, ()))
                pending += sources
                if maker and not (ignores_control and isinstance(maker, Control)):
                    pending.append(maker)
        return needed, seen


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
            is_elementwise = isinstance(value.op, Pointwise | View | Take | Piece | Join)
            pending += value.op.operands if is_elementwise else []
    return list(found)


def operand_sources(function: Function) -> set[Op]:
    """The `elementwise_sources` of every operand of a product."""
    operands = (x for op in products_of(function) for x in (op.a, op.b))
    return {op for tile in operands for op in elementwise_sources(tile)}


def viewed(tile: Value) -> Value:
    """The tile that this one is a transpose, a reshape or a piece of."""
    while isinstance(tile.op, View | Piece) and not isinstance(tile.op, Broadcast):
        tile = tile.op.x
    return tile


def is_loaded(tile: Value) -> bool:
    """Whether a tile comes from memory with no arithmetic on the way."""
    source = viewed(tile).op
    return (
        all(map(is_loaded, source.pieces))
        if isinstance(source, Join)
        else isinstance(source, Load | Gather)
    )


def users(region: Region) -> dict[Value, list[Op | None]]:
    """The ops that take each value, once for each use. A yield counts as None."""
    found: dict[Value, list[Op | None]] = defaultdict(list)
    for op in region.walk():
        for value in op.operands:
            found[value].append(op)
    for each in (region, *(inner for op in region.walk() for inner in op.regions)):
        for value in each.yields:
            found[value].append(None)
    return found
