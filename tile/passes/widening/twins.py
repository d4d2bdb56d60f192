"""Giving values twins: the same computations in a wider dtype, through branches and loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from tile.dtypes import DType, Kind
from tile.ir.builder import append, appending_to, emit
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.types import TileType
from tile.ops.control import Control, For, Loop
from tile.ops.creation import literal
from tile.ops.pointwise import Cast, cast
from tile.ops.provisional import (
    IntegerPromotion,
    ProvisionalCast,
    ProvisionalLiteral,
    PythonInt,
    PythonPower,
    in_dtype,
)
from tile.ops.reductions import Fold
from tile.ops.views import Take

Edges = Mapping[Value, Collection[Value]]


def sources_of(
    function: Function, dtypes: Collection[DType], has_twin: Callable[[Op], bool]
) -> dict[Value, list[Value]]:
    """Each tile of `dtypes` that can have a twin, with those that it would be computed from."""

    def is_narrow(value: Value) -> bool:
        return isinstance(value.type, TileType) and value.dtype in dtypes

    sources: dict[Value, list[Value]] = {}
    for op in function.body.walk():
        for holders, inputs in _flows(op, has_twin):
            for holder in filter(is_narrow, holders):
                sources[holder] = list(filter(is_narrow, inputs))
    return sources


def _flows(op: Op, has_twin: Callable[[Op], bool]) -> Iterator[tuple[Values, Values]]:
    """Values that get twins together, and those that flow into them."""
    if isinstance(op, Control):
        for holders, inputs in op.merges():
            yield holders, holders + inputs
    elif isinstance(op, Fold):
        for holders, (tile, step, _) in op.lanes():
            yield holders, (*holders, tile, step)
    elif isinstance(op, ProvisionalCast | ProvisionalLiteral):
        yield op.results, ()
    elif has_twin(op):
        yield op.results, (op.x,) if isinstance(op, Take) else tuple(op.operands)


def reversed_edges(edges: Edges) -> Edges:
    reverse = defaultdict(list)
    for value, others in edges.items():
        for other in others:
            reverse[other].append(value)
    return reverse


def reached(
    starts: Iterable[Value], edges: Edges, through: Callable[[Value], bool] = lambda _: True
) -> set[Value]:
    """What the edges lead to from `starts`, those included, by values that pass a test."""
    found: set[Value] = set()
    pending = list(starts)
    while pending:
        if (value := pending.pop()) not in found and through(value):
            found.add(value)
            pending += edges.get(value, ())
    return found


class Twins:
    """Computes the `wanted` values in `dtype` too. Any other value that they use is converted.

    The `takers` are ops that get twins for their `narrow` operands. Their results keep their types.
    """

    def __init__(
        self, narrow: Collection[DType], dtype: DType, wanted: set[Value], takers: Collection[Op]
    ) -> None:
        self.narrow, self.dtype, self.wanted, self.takers = narrow, dtype, wanted, takers
        self.twins: dict[Value, Value] = {}
        self.served: set[Op | None] = set()  # the ops that do the takers' work in `dtype`

    def add_to(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        with appending_to(region.ops) as cursor:
            for op in ops:
                cursor.loc = op.loc
                if isinstance(op, Control):
                    self._control(op)
                elif isinstance(op, Fold):
                    self._fold(op)
                else:
                    self._plain(op)

    def _twin(self, value: Value) -> Value:
        if value.dtype not in self.narrow:
            return value
        if value in self.twins:
            return self.twins[value]
        return cast(value, self.dtype)

    def _fresh(self, values: Iterable[Value], op: Op | None = None) -> Values:
        """Twins for values that an op or a region defines."""
        fresh = {
            each: Value(replace(each.type, dtype=self.dtype), op, each.name) for each in values
        }
        self.twins.update(fresh)
        return tuple(fresh.values())

    def _plain(self, op: Op) -> None:
        if self.wanted.intersection(op.results):
            self.twins[op.result] = twin = self._widened(op)
            if op in self.takers:  # it becomes the low bits of its twin
                self.served.add(twin.op)
                low_bits = Cast(twin, op.result.dtype)
                low_bits.results, op.result.op = op.results, low_bits
                op = low_bits
        elif op in self.takers:
            op.map_operands(self._twin)
            self.served.add(op)
        append(op)

    def _widened(self, op: Op) -> Value:
        if isinstance(op, ProvisionalLiteral):
            return literal(op.exact, self.dtype)
        if isinstance(op, PythonPower):
            return op.exact
        if isinstance(op, PythonInt | IntegerPromotion):
            return self._twin(op.x)
        if isinstance(op, Take):
            return emit(replace(op, x=self._twin(op.x)))
        return emit(in_dtype(op, [self._twin(each) for each in op.operands], self.dtype))

    def _control(self, op: Control) -> None:
        slots = [k for k, result in enumerate(op.results) if result in self.wanted]
        if isinstance(op, For) and op.index in self.wanted:
            self._widen_index(op)
        if isinstance(op, Loop):
            op.body.arguments += self._fresh(op.carried[k] for k in slots)
            op.initial += tuple(self._twin(op.initial[k]) for k in slots)
        self._extend(op, slots)

    def _widen_index(self, loop: For) -> None:
        index = loop.index
        loop.start, loop.stop, loop.step = map(self._twin, loop.steering())
        loop.body.arguments = self._fresh([index]) + loop.body.arguments[1:]
        low_bits = Cast(loop.index, index.dtype)
        low_bits.results, low_bits.loc, index.op = (index,), loop.loc, low_bits
        self.wanted.remove(index)
        loop.body.ops.insert(0, low_bits)

    def _fold(self, op: Fold) -> None:
        slots = [k for k, result in enumerate(op.results) if result in self.wanted]
        count, combine = len(op.tiles), op.combine
        identities = tuple(self._identity(op, k) for k in slots)
        earlier, later = combine.arguments[:count], combine.arguments[count:]
        combine.arguments = (
            *(earlier + self._fresh(earlier[k] for k in slots)),
            *(later + self._fresh(later[k] for k in slots)),
        )
        op.tiles += tuple(self._twin(op.tiles[k]) for k in slots)
        op.identities += identities
        self._extend(op, slots)

    def _identity(self, op: Fold, lane: int) -> Value:
        end = {"maximum": 0, "minimum": -1}.get(op.step(lane))
        if end is not None and self.dtype.kind in Kind.INTEGER:
            return literal(self.dtype.integers[end], self.dtype)
        return self._twin(op.identities[lane])

    def _extend(self, op: Op, slots: list[int]) -> None:
        """Go through the regions of an op, and give it a twin for the results in `slots`."""
        count = len(op.results)
        for region in op.regions:
            self.add_to(region)
            with appending_to(region.ops):
                region.yields += tuple(self._twin(region.yields[k - count]) for k in slots)
        op.results += self._fresh((op.results[k] for k in slots), op)
        append(op)
