"""Runs a block in several passes when its accumulators would not fit in the registers.

    acc = zeros(256, 256)                for half in range(2):
    a = load(A, (i, k), (256, 64))  ->       acc = zeros(128, 256)
    ...                                      a = load(A, (i + 128 * half, k), (128, 64))

An axis of the largest product, or sum, is followed through the kernel, and only the stretch that it
reaches is repeated. It can be halved if the halves share no memory that is written, and if no op
combines elements along it, other than for an atomic that goes on combining them in the same way.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tile.dtypes import int32, int64
from tile.enums import ACQUIRES, RELEASES, MemoryScope
from tile.ir.builder import append, appending_to, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import clone, clone_function, rewrite
from tile.ir.types import Shape, TileType
from tile.ir.uses import inputs
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.analysis.dependence import Dependences, users
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values, is_zero
from tile.lowering.analysis.registers import fits_registers
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Join
from tile.lowering.passes.building import is_call
from tile.lowering.passes.product_pieces import split_deep_products, split_passing_results
from tile.lowering.program import Specialisation
from tile.lowering.target import Target
from tile.ops.arrays import FieldArray
from tile.ops.control import Control, For, Loop
from tile.ops.creation import Iota, literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Atomic, IndexedAccess, Load, Store
from tile.ops.pointwise import Cast, Pointwise, apply
from tile.ops.reductions import Fold, Reduce
from tile.ops.views import Broadcast, Permute, Reshape, View
from tile.passes.dead_code import remove_dead_code

Axes = dict[Value, int]  # tiles that are cut together, each with the axis that is cut
_UPDATES = {"add": "add", "maximum": "max", "minimum": "min"}
_LEAST_ELEMENTS = 4096  # halving smaller tiles doubles the passes, and frees next to nothing
_SHARED_WRITES = "one half may touch what the other writes"


class _Indivisible(Exception):
    """Its message is the reason."""


def _line(op: Op) -> str:
    return f"line {op.loc.line}" if op.loc else "the kernel"


def split_oversized(
    function: Function,
    specialisation: Specialisation,
    target: Target,
    notes: Notes,
    may_crowd: bool = False,
) -> None:
    while not fits_registers(function, target, may_crowd):
        for split in (split_passing_results, split_deep_products):  # which repeat no loads
            attempt, own_notes = clone_function(function), notes.copy()
            if split(attempt, target, own_notes) and fits_registers(attempt, target, may_crowd):
                function.body = attempt.body
                notes.extend(own_notes)
                return
        if not _sums(function):
            return
        rows, columns = _largest_sum(function).shape[-2:]
        reasons: dict[str, None] = {}
        # The longer axis first, unless half the rows would no longer suit `wgmma`.
        for axis in (-2, -1) if rows >= columns and rows % 128 != 64 else (-1, -2):
            attempt = clone_function(function)
            tile = _largest_sum(attempt)
            try:
                _Splitter(attempt, Facts(attempt, specialisation)).halve(tile, axis)
            except _Indivisible as reason:
                reasons[str(reason)] = None
                continue
            notes.add(tile.op, f"too large for the registers: done in passes of {tile.shape}")
            function.body = attempt.body
            break
        else:
            obstacle = Obstacle(", and ".join(reasons))  # if it does spill, that has a cure
            notes.decline(tile.op, "it crowds the registers, and cannot be split", obstacle)
            return


def _sums(function: Function) -> list[Value]:
    """The results of products; or with no products, the matrices that loops carry."""
    kind = Mma if products_of(function) else Loop
    makers = (op for op in function.body.walk() if isinstance(op, kind))
    tiles = (x for op in makers for x in op.results if isinstance(x.type, TileType))
    return [x for x in tiles if len(x.shape) > 1]


def _largest_sum(function: Function) -> Value:
    return max(_sums(function), key=lambda x: x.tile_type.size)


def _halved(shape: Shape, axis: int) -> Shape:
    return tuple(extent // 2 if each == axis else extent for each, extent in enumerate(shape))


def _matching_axis(source: Shape, axis: int, target: Shape) -> int:
    """The axis of a reshaped tile whose halves are those of `axis`."""
    for each, extent in enumerate(target):
        if extent % 2 == 0 and math.prod(target[each:]) == math.prod(source[axis:]):
            return each
    raise _Indivisible("a reshape mixes an axis with others")


def _atomic_kind(op: Op) -> str | None:
    """The atomic update that combines as this op does."""
    if not isinstance(op, Reduce) or not op.is_builtin or len(op.tiles) > 1:
        return None
    return next(
        (kind for name, kind in _UPDATES.items() if is_call(op.combine.yields[0], name)), None
    )


def _cut_together(op: Op, value: Value, axis: int) -> Axes:
    """The tiles of `op` that must be cut if `value`, which is one of them, is cut along `axis`."""
    tiles = [x for x in (*op.operands, *op.results) if isinstance(x.type, TileType) and x.shape]
    match op:
        case Pointwise() | IndexedAccess() | Load() | Store() | Iota():
            return dict.fromkeys(tiles, axis)
        case Fold() | Join() if axis != op.axis:
            return dict.fromkeys(tiles, axis)
        case Broadcast(x):
            return dict.fromkeys(tiles if x.shape and x.shape[axis] > 1 else op.results, axis)
        case Permute(x, axes):
            return (
                {x: axis, op.result: axes.index(axis)}
                if value is x
                else {x: axes[axis], value: axis}
            )
        case Reshape(x):
            return {each: _matching_axis(value.shape, axis, each.shape) for each in (x, op.result)}
        case Mma(a, b, acc) if axis >= len(acc.shape) - 2:
            kept, other = (a, b) if axis == len(acc.shape) - 2 else (b, a)
            if value is not other and len({a, b, acc}) == 3:
                return dict.fromkeys((kept, acc, op.result), axis)
    raise _Indivisible(f"{_line(op)} needs all of an axis")


class _Splitter:
    def __init__(self, function: Function, facts: Facts) -> None:
        self.function, self.facts = function, facts
        self.free = free_values(function)
        self.half = Value(TileType(int32), name="half")
        self.axes: Axes = {}
        self.cuts: dict[Op, Axes] = {}
        self.partial: set[Op] = set()  # the ops that combine a half, and those on from there
        self.users = users(function.body)

    def halve(self, start: Value, axis: int) -> None:
        if start.shape[axis] % 2:
            raise _Indivisible("an extent is odd")
        self.follow(start, axis % len(start.shape))
        if all(x.tile_type.size < _LEAST_ELEMENTS for x in self.axes):
            raise _Indivisible("other tiles take the room")
        if any(op.result in self.axes for op in self.partial):
            raise _Indivisible("a tile meets its own transpose")
        region, first, end = self.stretch()
        self.check_memory(region.ops[first:end])
        for value, cut in self.axes.items():
            value.type = replace(value.tile_type, shape=_halved(value.shape, cut))
        body = Region((self.half,), region.ops[first:end])
        rewrite(body, self.cut)
        with appending_to(passes := list[Op]()):
            append(For(literal(0, int32), literal(2, int32), literal(1, int32), (), body))
        region.ops[first:end] = passes
        remove_dead_code(self.function)

    def stretch(self) -> tuple[Region, int, int]:
        """The ops to repeat. What they compute from earlier values alone is moved before them."""
        dependences = Dependences(self.function)
        reached = {*self.cuts, *self.partial, *(x.op for x in self.axes if x.op)}
        some = next(iter(reached))
        for region in (dependences.region[op] for op in (some, *dependences.enclosing(some))):
            tops = {dependences.within(op, region) for op in reached}
            places = [place for place, op in enumerate(region.ops) if op in tops]
            if None in tops:
                continue
            first, made, moved, rest = places[0], set[Value](), list[Op](), list[Op]()
            for place, op in enumerate(region.ops[first:], first):
                if place > places[-1] and made.isdisjoint(
                    x for later in region.ops[place:] for x in inputs(later)
                ):
                    break
                is_pure = not (op.regions or op.must_stay() or isinstance(op, Access))
                if is_pure and op not in tops and made.isdisjoint(op.operands):
                    moved.append(op)
                else:
                    rest.append(op)
                    made.update(op.results)
            if made.isdisjoint(region.yields):
                end = first + len(moved) + len(rest)
                region.ops[first:end] = moved + rest
                return region, end - len(rest), end
        raise AssertionError("a kernel's body yields nothing")

    def follow(self, start: Value, axis: int) -> None:
        """Find every tile that is cut. Free tiles may serve other axes too, so they are copied."""
        merged: dict[Value, list[Value]] = defaultdict(list)
        for op in self.function.body.walk():
            for holders, sources in op.merges() if isinstance(op, Control) else ():
                for value in holders + sources:
                    merged[value] += holders + sources

        pending = [(start, axis)]
        while pending:
            value, axis = pending.pop()
            if value in self.free or self.axes.get(value) == axis:
                continue
            if value in self.axes:
                raise _Indivisible("a tile meets its own transpose")
            self.axes[value] = axis
            pending += [(other, axis) for other in merged[value]]
            for op in filter(None, [*self.users[value], value.op]):
                if not isinstance(op, Control):
                    self.cuts[op] = self.combined(op, value, axis) or _cut_together(op, value, axis)
                    pending += self.cuts[op].items()

    def combined(self, op: Op, value: Value, axis: int) -> Axes | None:
        """If `op` combines along the axis, and only an atomic of the same kind sees the result:
        the tiles to cut. Each half then makes its own update."""
        kind: str | None
        if isinstance(op, Mma) and value is not op.result and is_zero(op.acc) and op.a is not op.b:
            cut, kind = {op.a: len(op.a.shape) - 1, op.b: len(op.b.shape) - 2}, "add"
        elif isinstance(op, Reduce) and value is not op.result:
            cut, kind = {op.tiles[0]: op.axis}, _atomic_kind(op)
        else:
            return None
        if cut.get(value) != axis or not kind:
            return None
        chain: list[Op] = [op]
        while len(takers := self.users[chain[-1].result]) == 1 and (user := takers[0]):
            chain.append(user)
            if self.update_kind(user) == kind and user.operands[-1] is chain[-2].result:
                if self.may_signal(user):
                    return None
                self.partial.update(chain)
                return cut
            if not isinstance(user, View) and _atomic_kind(user) != kind:
                break
        return None

    def may_signal(self, op: Op) -> bool:
        """Whether someone may take an atomic's first update to mean that all the work is done."""
        if not isinstance(op, Atomic) or op.order not in RELEASES:
            return False
        accesses = (x for x in self.function.body.walk() if isinstance(x, Access))
        others = (x for x in accesses if self.facts.groups(x.array) & self.facts.groups(op.array))
        return op.scope is MemoryScope.SYS or not all(map(self.update_kind, others))

    def update_kind(self, op: Op) -> str | None:
        """Of an atomic whose order among others of its kind cannot be seen."""
        if not isinstance(op, Atomic) or self.users[op.result] or op.kind not in _UPDATES.values():
            return None
        return None if op.order in ACQUIRES else op.kind

    def check_memory(self, stretch: list[Op]) -> None:
        """Each effect must be halved, and what one half writes the other may not touch."""
        ops = [inner for op in stretch for inner in op.walk()]
        for op in ops:
            if op.must_stay() and op not in self.cuts and op not in self.partial:
                raise _Indivisible(f"{_line(op)} would run twice")
        looped = [inner for op in ops if isinstance(op, Loop) for inner in op.walk()]
        varying = {x for op in looped for x in op.results}
        varying.update(x for op in looped if isinstance(op, Loop) for x in op.carried)
        for group in self.facts.written:
            accesses = [
                x for x in ops if isinstance(x, Access) and group in self.facts.groups(x.array)
            ]
            kinds = set(map(self.update_kind, accesses))
            is_lone = len(accesses) == 1 and accesses[0] not in looped
            if is_lone or (len(kinds) < 2 and None not in kinds):
                continue
            places = {place for access in accesses for place in self.aligned_cut(access)}
            # A view that each trip makes anew may start anywhere in its array.
            if len(places) != 1 or accesses[0].array in varying:
                raise _Indivisible(_SHARED_WRITES)

    def aligned_cut(self, op: Access) -> Iterator[tuple[Value, int, int]]:
        if not isinstance(op, Load | Store) or op not in self.cuts:
            raise _Indivisible(_SHARED_WRITES)
        for tile, axis in self.cuts[op].items():
            if self.facts[op.offsets[axis]].divisor % tile.shape[axis]:
                raise _Indivisible(_SHARED_WRITES)
            field = op.array.op if isinstance(op.array.op, FieldArray) else None
            is_of_records = field and axis < field.array.array_type.rank
            yield field.array if field and is_of_records else op.array, axis, tile.shape[axis]

    def shift(self, half_extent: int) -> Value:
        return apply("mul", self.half, literal(half_extent, int32))

    def cut(self, op: Op) -> None:
        if isinstance(op, Control):
            self.cut_merges(op)
        elif op in self.cuts:
            self.adapt(op, self.cuts[op])

    def cut_merges(self, op: Control) -> None:
        def adapted(values: tuple[Value, ...]) -> tuple[Value, ...]:
            holders = (None,) * (len(values) - len(op.results)) + op.results
            pairs = zip(values, holders, strict=True)
            return tuple(self.half_of(x, self.axes[h]) if h in self.axes else x for x, h in pairs)

        if isinstance(op, Loop):
            op.initial = adapted(op.initial)
        for region in op.regions:
            with appending_to(region.ops):
                region.yields = adapted(region.yields)

    def adapt(self, op: Op, cuts: Axes) -> None:
        op.map_operands(lambda x: self.half_of(x, cuts[x]) if x in cuts else x)
        if isinstance(op, Load | Broadcast | Reshape):
            op.shape = op.result.shape
        if isinstance(op, Load | Store):
            (axis,), offsets = set(cuts.values()), list(op.offsets)
            shift = self.shift(access_shape(op)[axis])
            offsets[axis] = apply("add", offsets[axis], emit(Cast(shift, int64)))
            op.offsets = tuple(offsets)

    def half_of(self, value: Value, axis: int) -> Value:
        """This pass's half of a tile: the tile itself by now, unless it is free."""
        if value not in self.free or value.op is None:
            return value
        shape = _halved(value.shape, axis)
        if isinstance(value.op, Iota):
            return apply("add", emit(Iota(*shape)), emit(Broadcast(self.shift(*shape), shape)))
        twin = clone(value.op, {})
        twin.result.type = replace(value.tile_type, shape=shape)
        self.adapt(twin, _cut_together(value.op, value, axis))
        return emit(twin)
