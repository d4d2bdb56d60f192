"""Emits the loop that stands for reductions of broadcasts. `pairs` chooses which do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tile.dtypes import int32
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import applied_to, clone_region
from tile.ir.types import TileType
from tile.lowering.analysis.free import free_values
from tile.lowering.ops.reductions import COMPONENTS, JoinWays
from tile.lowering.ops.strided import ReadBox, ToStrided
from tile.lowering.passes.boxes import (
    Box,
    Cutter,
    Part,
    Span,
    moves,
    read_box,
    whole,
    with_span,
)
from tile.lowering.passes.building import factors_of
from tile.lowering.passes.extremes import place_after, settled_place
from tile.lowering.target import WARP
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.pointwise import Elementwise, Pointwise, apply
from tile.ops.reductions import Reduce
from tile.ops.views import Reshape, broadcast, reshaped

ENOUGH_THREADS = 4 * WARP
STEPS_PER_TRIP, _WORK_PER_TRIP = (16, 8, 4), 512  # a thread's instructions
_IDEMPOTENT = ("minimum", "maximum", "minimum_or_nan", "maximum_or_nan")
POSITION = Value(TileType(int32))  # stands for the index of a loop that is not yet built


def is_short(op: Op | None) -> bool:
    return isinstance(op, Reduce) and op.tiles[0].shape[op.axis] <= COMPONENTS


def terms_of(op: Reduce) -> Values:
    return factors_of(op) or op.tiles


def _folded(op: Reduce, totals: Values, terms: Sequence[Value]) -> Values:
    """The partial results, which start empty, after boxes of the `terms_of`."""
    if factors_of(op):
        return (apply("fma" if totals else "mul", *terms, *totals),)
    return combined(op, totals, terms) if totals else tuple(terms)


def combined(op: Reduce, totals: Sequence[Value], terms: Sequence[Value]) -> Values:
    """One step of a reduction, on whole tiles."""
    tiles = dict(zip(op.combine.arguments, (*totals, *terms), strict=True))

    def tile_of(scalar: Value) -> Value:
        return broadcast(tiles.get(scalar, scalar), terms[0].shape)

    for step in op.combine.ops:
        operands = list(map(tile_of, step.operands))
        tiles[step.result] = emit(applied_to(step, operands))
    return tuple(map(tile_of, op.combine.yields))


@dataclass
class Member:
    """A reduction that becomes a loop."""

    op: Reduce
    place: Reduce | None  # which finds where its result first stands
    ways: int  # threads share the axis in so many, if the results are too few for them
    inner: list[Part] = field(default_factory=list)
    leaves: list[Part] = field(default_factory=list)

    @property
    def extent(self) -> int:
        return self.op.tiles[0].shape[self.op.axis]

    @property
    def steps(self) -> int:
        """Each way takes so many neighbours."""
        return self.extent // self.ways

    def box(self, start: int, shift: Value) -> Box:
        span = Span(start, self.steps if self.ways > 1 else 1, self.ways, ((1, shift),))
        return with_span(whole(self.op.tiles[0].shape), self.op.axis, span)


class PairCutter(Cutter):
    def __init__(self, function: Function, boxes: dict[Op, Box], origins: dict[Value, int]) -> None:
        super().__init__(boxes)
        self.origins, self.free = origins, free_values(function)
        self.shared: dict[Value, Value] = {}

    def stops_at(self, tile: Value, box: Box) -> bool:
        """What is done before a broadcast is done once, and not by each thread that needs it."""
        is_small = tile.tile_type.size < 2 * self.origins[tile]
        return not moves(box) or (is_small and tile not in self.free)

    def leaf(self, tile: Value, box: Box) -> Value:
        return read_box(self.shared[tile], box) if moves(box) else super().leaf(tile, box)

    def sources(self, tile: Value, box: Box) -> list[Part] | None:
        if isinstance(op := tile.op, Reduce) and is_short(op) and not self.stops_at(tile, box):
            places = range(op.tiles[0].shape[op.axis])
            return [
                (x, with_span(box, op.axis, Span(i, 1, 1))) for i in places for x in terms_of(op)
            ]
        return super().sources(tile, box)

    def assemble(self, tile: Value, box: Box, parts: Sequence[Value]) -> Value:
        if not isinstance(op := tile.op, Reduce):
            return super().assemble(tile, box, parts)
        totals: Values = ()
        for first in range(0, len(parts), count := len(terms_of(op))):
            totals = _folded(op, totals, parts[first : first + count])
        return totals[op.results.index(tile)]


class PairLoop:
    """Emits the loop of a group. Each member has its partial results, and then perhaps a place."""

    def __init__(
        self, pairs: PairCutter, group: list[Member], region: Region, uses: Counter[Value]
    ) -> None:
        self.pairs, self.group = pairs, group
        self.steps, self.ways = group[0].steps, group[0].ways
        self.running = {x.op: found for x in group if (found := self._running(x, region, uses))}

    def _running(
        self, member: Member, region: Region, uses: Counter[Value]
    ) -> tuple[Value, Value] | None:
        """If an extreme only updates an earlier one: that, and the new one. It starts there."""
        op, step, result = member.op, member.op.combine.yields[0].op, member.op.results[0]
        if not op.is_builtin or member.place or self.ways > 1 or not isinstance(step, Elementwise):
            return None
        later = region.ops[region.ops.index(self.group[0].op) :]
        for user in (x for x in later if result in x.operands and uses[result] == 1):
            if isinstance(user, Reshape):
                result = user.result
            elif isinstance(user, Elementwise) and user.attributes == step.attributes:
                earlier = user.inputs[user.inputs[0] is result]
                is_ready = earlier.op not in later and step.function.name in _IDEMPOTENT
                return (earlier, user.result) if is_ready else None
        return None

    def emit(self) -> dict[Value, Value]:
        """Give the values that the loop's results replace."""
        leaves = (tile for x in self.group for tile, box in x.leaves if moves(box))
        self.pairs.shared = {tile: emit(ToStrided(tile)) for tile in dict.fromkeys(leaves)}
        states, stride = list(map(self._initial, self.group)), self._steps_per_trip()
        # A fold that has no identity to trust starts with a trip's worth outside the loop.
        first = 0 if all(states) else min(stride, self.steps)
        last = self.steps - (self.steps - first) % stride
        states = self._steps(states, literal(0, int32), first)
        if first < last:
            states = self._loop(states, first, last, stride)
        states = self._steps(states, literal(last, int32), self.steps - last)
        return {
            old: new
            for member, state in zip(self.group, states, strict=True)
            for old, new in self._results(member, state)
        }

    def _steps_per_trip(self) -> int:
        parts = {x for member in self.group for x in member.inner if isinstance(x[0].op, Pointwise)}
        elements = sum(math.prod(span.length for span in box) for _, box in parts)
        work = elements // (ENOUGH_THREADS * min(self.ways, 2)) + len(self.group)
        fitting = (steps for steps in STEPS_PER_TRIP if steps * work <= _WORK_PER_TRIP)
        return next(fitting, STEPS_PER_TRIP[-1])

    def _initial(self, member: Member) -> Values:
        op, shape = member.op, tuple(span.length for span in member.box(0, POSITION))
        if op in self.running:
            return (reshaped(self.running[op][0], shape),)
        scalars = (*op.identities, *([literal(0, int32)] if member.place else []))
        return tuple(broadcast(x, shape) for x in scalars) if op.is_builtin else ()

    def _steps(self, states: list[Values], shift: Value, count: int) -> list[Values]:
        self.pairs.made, states = {}, list(states)
        for start in range(count):
            for k, member in enumerate(self.group):
                op, box, old = member.op, member.box(start, shift), states[k]
                terms = [self.pairs.part(x, box) for x in terms_of(op)]
                states[k] = new = _folded(op, old[: len(op.tiles)], terms)
                if member.place:
                    states[k] += (place_after(op, old, new[0], box[op.axis].emit_start()),)
        return states

    def _loop(self, states: list[Values], first: int, last: int, stride: int) -> list[Values]:
        def by_member(values: Sequence[Value]) -> list[Values]:
            remaining = iter(values)
            return [tuple(next(remaining) for _ in state) for state in states]

        initial = tuple(x for state in states for x in state)
        with new_region(TileType(int32), *(x.type for x in initial)) as body:
            index, *carried = body.arguments
            body.yields = sum(self._steps(by_member(carried), index, stride), ())
        varying, ops, body.ops = set(body.arguments), body.ops, []
        for op in ops:
            if varying.isdisjoint(op.operands) and not isinstance(op, ReadBox):
                append(op)
            else:
                body.ops.append(op)
                varying.update(op.results)
        start, stop, step = (literal(n, int32) for n in (first, last, stride))
        return by_member(append(For(start, stop, step, initial, body)).results)

    def _results(self, member: Member, state: Values) -> list[tuple[Value, Value]]:
        op = member.op
        if op in self.running:
            updated = self.running[op][1]
            return [(updated, reshaped(state[0], updated.shape))]
        if member.place:
            place = settled_place(op, *state)
            return [(op.results[0], state[0]), (member.place.results[0], place)]
        if self.ways > 1:
            combine = clone_region(op.combine, {})
            state = append(
                JoinWays(state, op.identities, combine, op.axis, True, op.is_builtin)
            ).results
        return list(zip(op.results, state, strict=True))
