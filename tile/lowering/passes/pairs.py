"""Turns a reduction of broadcasts into a loop along its axis, so that no tile of pairs is built.

    min(a[:, :, None] + b[None], 1)   ->   for k:  best = minimum(best, a[:, k, None] + b[None, k])

The small tiles that vary along the axis lie in shared memory, and each thread keeps its own
results in registers. Reductions that share work share a loop.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tile.dtypes import Kind, int32
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import applied_to, clone_region, rewrite
from tile.ir.types import TileType
from tile.ir.uses import inputs, use_counts
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.sizes import tile_elements
from tile.lowering.layouts.digits import binary_part
from tile.lowering.notes import Notes
from tile.lowering.ops.reductions import COMPONENTS, JoinWays
from tile.lowering.ops.strided import ReadBox, ToStrided
from tile.lowering.passes.boxes import (
    Box,
    Cutter,
    Part,
    Span,
    moves,
    read_box,
    taken_boxes,
    whole,
    with_span,
)
from tile.lowering.passes.building import is_plain_call
from tile.lowering.passes.extremes import first_places, place_after, settled_place
from tile.lowering.passes.squares import shorten_squares
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP, Target
from tile.ops.control import Control, For
from tile.ops.creation import Iota, literal
from tile.ops.memory import Access
from tile.ops.pointwise import Elementwise, Pointwise, apply
from tile.ops.reductions import Reduce
from tile.ops.views import Reshape, TakeBox, View, broadcast, reshaped
from tile.passes.simplify import simplify

_LEAST_ELEMENTS, _LEAST_REUSE = 1024, 8
_ENOUGH_THREADS, _ENOUGH_RESULTS = 4 * WARP, 32 * WARP
_MOST_WAYS, _LONG_WAY = 8, 8  # steps
_STEPS_PER_TRIP, _WORK_PER_TRIP = (16, 8, 4), 512  # a thread's instructions
_IDEMPOTENT = ("minimum", "maximum", "minimum_or_nan", "maximum_or_nan")
_POSITION = Value(TileType(int32))  # stands for the index of a loop that is not yet built


def fuse_pairs(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    origins = _origins(function)
    candidates = [
        op
        for op in function.body.walk()
        if isinstance(op, Reduce) and (tile := op.tiles[0]).shape[op.axis] > COMPONENTS
        if tile.tile_type.size >= _LEAST_ELEMENTS
        if tile.tile_type.size >= _LEAST_REUSE * max(map(origins.__getitem__, op.tiles))
    ]
    if not candidates:
        return
    pairs = _Pairs(function, taken_boxes(function, Facts(function, specialisation)), origins)
    members = pairs.choose(function, candidates, target.shared_bytes // 2)
    replaced: dict[Value, Value] = {}
    uses = use_counts(function.body)
    for region in all_regions(function):
        for group in _grouped(region, members):
            notes.add(group[0].op, "this reduction runs as a loop, and its operand is never built")
            place = region.ops.index(group[0].op)
            with appending_to(loop := list[Op](), group[0].op.loc):
                replaced |= _Loop(pairs, group, region, uses).emit()
            region.ops[place:place] = loop
    if members:
        rewrite(function.body, lambda _: None, replaced)
        simplify(function)
        shorten_squares(function)


def _is_short(op: Op | None) -> bool:
    return isinstance(op, Reduce) and op.tiles[0].shape[op.axis] <= COMPONENTS


def _origins(function: Function) -> dict[Value, int]:
    """For each tile, the size of the largest that it is computed from element by element."""
    origins = {x: tile_elements(x) for each in all_regions(function) for x in each.arguments}
    for op in function.body.walk():
        origins.update({result: tile_elements(result) for result in op.results})
        if isinstance(op, Pointwise | View | Iota | TakeBox) or _is_short(op):
            largest = max(map(origins.__getitem__, op.operands), default=1)
            shrinks = (
                max(1, tile_elements(op.operands[0]) // origins[op.results[0]])
                if op.operands
                else 1
            )
            origins.update({x: min(origins[x], -(-largest // shrinks)) for x in op.results})
    return origins


@dataclass
class _Member:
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


class _Pairs(Cutter):
    def __init__(self, function: Function, boxes: dict[Op, Box], origins: dict[Value, int]) -> None:
        super().__init__(boxes)
        self.origins, self.free = origins, free_values(function)
        self.shared: dict[Value, Value] = {}
        self.looped = {x for op in function.body.walk() if isinstance(op, For) for x in op.body.ops}

    def stops_at(self, tile: Value, box: Box) -> bool:
        """What is done before a broadcast is done once, and not by each thread that needs it."""
        is_small = tile.tile_type.size < 2 * self.origins[tile]
        return not moves(box) or (is_small and tile not in self.free)

    def leaf(self, tile: Value, box: Box) -> Value:
        return read_box(self.shared[tile], box) if moves(box) else super().leaf(tile, box)

    def sources(self, tile: Value, box: Box) -> list[Part] | None:
        if isinstance(op := tile.op, Reduce) and _is_short(op) and not self.stops_at(tile, box):
            places = range(op.tiles[0].shape[op.axis])
            return [(x, with_span(box, op.axis, Span(i, 1, 1))) for i in places for x in _terms(op)]
        return super().sources(tile, box)

    def assemble(self, tile: Value, box: Box, parts: Sequence[Value]) -> Value:
        if not isinstance(op := tile.op, Reduce):
            return super().assemble(tile, box, parts)
        totals: Values = ()
        for first in range(0, len(parts), count := len(_terms(op))):
            totals = _folded(op, totals, parts[first : first + count])
        return totals[op.results.index(tile)]

    def choose(self, function: Function, candidates: list[Reduce], room: int) -> dict[Op, _Member]:
        """Those that are small enough, and whose tiles of pairs nothing else needs."""
        places = first_places(function)
        members = {op: x for op in candidates if (x := self._member(op, places.get(op), room))}
        while True:
            following = {x.place for x in members.values()}
            needed = {x for region in all_regions(function) for x in region.yields}
            for op in reversed(list(function.body.walk())):
                if op in following:
                    continue
                if op in members:
                    needed.update(tile for tile, _ in members[op].leaves)
                elif op.must_stay() or isinstance(op, Control) or needed & {*op.results}:
                    needed.update(op.operands)
            needed = {x for x in needed - self.free if not isinstance(x.op, View)}
            kept = {
                op: member
                for op, member in members.items()
                if needed.isdisjoint(tile for tile, _ in member.inner)
            }
            if len(kept) == len(members):
                return {op: member for op, member in kept.items() if op not in following}
            members = kept

    def _member(self, op: Reduce, place: Reduce | None, room: int) -> _Member | None:
        results = math.prod(extent for extent in op.results[0].shape if extent > COMPONENTS)
        member = _Member(op, place, 1)
        wanted = _ENOUGH_THREADS // results if results < WARP or not place else 1
        if op in self.looped and _is_sum(op):  # its ways are joined only after the outer loop
            wanted = max(
                wanted, min(_ENOUGH_RESULTS // results, member.extent // _LONG_WAY, _MOST_WAYS)
            )
        if op.commutes and (wanted := min(wanted, member.extent // _STEPS_PER_TRIP[-1])) > 1:
            member = _Member(
                op, None, min(1 << (wanted.bit_length() - 1), binary_part(member.extent))
            )
        box = member.box(0, _POSITION)
        member.inner, member.leaves = self.reach([(x, box) for x in _terms(op)])
        member.inner += [(x, box) for x in op.tiles if _factors(op)]
        shared = {tile for tile, box in member.leaves if moves(box)}
        is_small = all(2 * x.tile_type.size <= op.tiles[0].tile_type.size for x in shared)
        fits = sum(x.tile_type.size * x.dtype.itemsize for x in shared) <= room
        return member if is_small and fits and results * member.ways >= WARP // 2 else None


def _is_sum(op: Reduce) -> bool:
    is_of_floats = op.tiles[0].dtype.kind is Kind.FLOAT and len(op.tiles) == 1
    return op.is_builtin and is_of_floats and is_plain_call(op.combine.yields[0], "add")


def _factors(op: Reduce) -> Values:
    """Those of the products that a sum of floats adds up."""
    tile = op.tiles[0]
    return tuple(tile.op.operands) if tile.op and _is_sum(op) and is_plain_call(tile, "mul") else ()


def _terms(op: Reduce) -> Values:
    return _factors(op) or op.tiles


def _folded(op: Reduce, totals: Values, terms: Sequence[Value]) -> Values:
    """The partial results, which start empty, after boxes of the `_terms`."""
    if _factors(op):
        return (apply("fma" if totals else "mul", *terms, *totals),)
    if not totals:
        return tuple(terms)
    tiles = dict(zip(op.combine.arguments, (*totals, *terms), strict=True))

    def tile_of(scalar: Value) -> Value:
        return broadcast(tiles.get(scalar, scalar), terms[0].shape)

    for step in op.combine.ops:
        operands = list(map(tile_of, step.operands))
        tiles[step.result] = emit(applied_to(step, operands))
    return tuple(map(tile_of, op.combine.yields))


def _grouped(region: Region, members: dict[Op, _Member]) -> list[list[_Member]]:
    """Bring the reductions that share work side by side, if none needs another's result."""
    groups: list[list[_Member]] = []
    for member in [members[op] for op in region.ops if op in members]:
        work = {part for part in member.inner if not isinstance(part[0].op, View | Iota)}
        for group in reversed(groups):
            is_alike = (group[0].extent, group[0].ways) == (member.extent, member.ways)
            shares = any(not work.isdisjoint(each.inner) for each in group)
            if is_alike and shares and _sink(region, group, member.op, members):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def _sink(region: Region, group: list[_Member], to: Op, members: dict[Op, _Member]) -> bool:
    """Move a group to just before an op, and what uses its results to just after."""
    own: list[Op] = [each.op for each in group]
    first, last = region.ops.index(own[0]), region.ops.index(to)
    results, before, after = {x for op in own for x in op.results}, list[Op](), list[Op]()
    for op in region.ops[first + len(own) : last + 1]:
        if results.isdisjoint(inputs(op)):
            before.append(op)
        elif op in members or any(x.must_stay() or isinstance(x, Access) for x in op.walk()):
            return False
        else:
            after.append(op)
            results.update(op.results)
    region.ops[first : last + 1] = [*before[:-1], *own, to, *after]
    return True


class _Loop:
    """Emits the loop of a group. Each member has its partial results, and then perhaps a place."""

    def __init__(
        self, pairs: _Pairs, group: list[_Member], region: Region, uses: Counter[Value]
    ) -> None:
        self.pairs, self.group = pairs, group
        self.extent, self.ways = group[0].steps, group[0].ways
        self.running = {x.op: found for x in group if (found := self._running(x, region, uses))}

    def _running(
        self, member: _Member, region: Region, uses: Counter[Value]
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
        first = 0 if all(states) else min(stride, self.extent)
        last = self.extent - (self.extent - first) % stride
        states = self._steps(states, literal(0, int32), first)
        if first < last:
            states = self._loop(states, first, last, stride)
        states = self._steps(states, literal(last, int32), self.extent - last)
        return {
            old: new
            for member, state in zip(self.group, states, strict=True)
            for old, new in self._results(member, state)
        }

    def _steps_per_trip(self) -> int:
        parts = {x for member in self.group for x in member.inner if isinstance(x[0].op, Pointwise)}
        elements = sum(math.prod(span.length for span in box) for _, box in parts)
        work = elements // (_ENOUGH_THREADS * min(self.ways, 2)) + len(self.group)
        fitting = (steps for steps in _STEPS_PER_TRIP if steps * work <= _WORK_PER_TRIP)
        return next(fitting, _STEPS_PER_TRIP[-1])

    def _initial(self, member: _Member) -> Values:
        op, shape = member.op, tuple(span.length for span in member.box(0, _POSITION))
        if op in self.running:
            return (reshaped(self.running[op][0], shape),)
        scalars = (*op.identities, *([literal(0, int32)] if member.place else []))
        return tuple(broadcast(x, shape) for x in scalars) if op.is_builtin else ()

    def _steps(self, states: list[Values], shift: Value, count: int) -> list[Values]:
        self.pairs.made, states = {}, list(states)
        for start in range(count):
            for k, member in enumerate(self.group):
                op, box, old = member.op, member.box(start, shift), states[k]
                terms = [self.pairs.part(x, box) for x in _terms(op)]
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

    def _results(self, member: _Member, state: Values) -> list[tuple[Value, Value]]:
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
