"""Carries what the launcher promised about the arguments to every value of a kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from tile.dtypes import DType, Kind
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import ArrayType, TileType
from tile.lowering.analysis import integers
from tile.lowering.analysis.integers import Integers, Runs, exactly, limits, opaque, unknown
from tile.lowering.layouts.digits import binary_part
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.pieces import Piece
from tile.lowering.program import VECTOR_BYTES, ArrayFacts, ScalarFacts, Specialisation
from tile.ops.arrays import EmptyArray, Extent, FieldArray, ListItem, RawArray, SliceArray, Stride
from tile.ops.control import BlockCount, BlockId, Control, For
from tile.ops.creation import Iota, Literal
from tile.ops.debug import AssumeDivisible
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, Elementwise, Pointwise
from tile.ops.views import Broadcast, Permute, Reshape
from tile.passes.origins import array_origins

_INT32_MAX = 2**31 - 1
REGULAR_EXTENTS = 1 << 30  # a regular array's are less
LARGEST_BLOCK_ID = _INT32_MAX - 1
_COUNTABLE = Kind.INTEGER | Kind.BOOL


class Facts:
    """Ranges, divisors and runs of integers; alignment and aliasing of arrays."""

    def __init__(self, function: Function, specialisation: Specialisation) -> None:
        self._integers: dict[Value, Integers] = {}
        self._arrays: dict[Value, ArrayFacts] = {}
        self._origins = array_origins(function)
        self._parameters = function.parameters
        for parameter, known in zip(function.parameters, specialisation.arguments, strict=True):
            if isinstance(known, ArrayFacts):
                self._arrays[parameter] = known
            else:
                self._integers[parameter] = _scalar_argument(parameter, known)
        self._visit(function.body)
        accesses = (op for op in function.body.walk() if isinstance(op, Access) and op.writes)
        self.written = frozenset(group for op in accesses for group in self.groups(op.array))

    def __getitem__(self, tile: Value) -> Integers:
        return self._integers.get(tile) or unknown(tile.dtype, len(tile.shape))

    def array(self, array: Value) -> ArrayFacts:
        return self._arrays[array]

    def groups(self, array: Value) -> frozenset[int]:
        """The alias groups that an array may belong to."""
        return frozenset(
            self._arrays[self._parameters[i]].alias_group for i in self._origins[array]
        )

    def parameter(self, array: Value) -> int | None:
        """An array's position among the parameters, if it is one of them."""
        return self._parameters.index(array) if array in self._parameters else None

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, Control):
                self._settle(op)
            elif len(op.results) != 1:
                continue
            elif isinstance((result := op.results[0]).type, ArrayType):
                self._arrays[result] = self._array_result(op)
            elif known := self._tile_result(op):
                self._integers[result] = known.within(result.dtype)

    def _settle(self, op: Control) -> None:
        """Visit the regions until the facts about merged values stop changing."""
        if isinstance(op, For):
            self._integers[op.index] = self._loop_index(op)
        merges = list(op.merges())
        for holders, sources in merges:
            if len(holders) > 1:
                # An inner loop goes on from its last visit, or each level would double the work.
                is_known = holders[0] in self._integers or holders[0] in self._arrays
                self._merge(holders, holders[:is_known] + sources[:1], widens=False)
        changed = True
        while changed:
            for region in op.regions:
                self._visit(region)
            # A loop's carried value joins its own earlier facts, so that they only ever weaken.
            updates = [self._merge(held, held[:-1] + sources) for held, sources in merges]
            changed = any(updates) and len(op.regions) == 1

    def _merge(
        self, holders: tuple[Value, ...], sources: tuple[Value, ...], widens: bool = True
    ) -> bool:
        first = holders[0]
        if isinstance(first.type, TileType):
            joined = self[sources[0]]
            for source in sources[1:]:
                joined = joined.join(self[source])
            if widens and first in sources:  # at once, or a counter would take 2^31 rounds
                low, high = limits(first.dtype)
                old = self[first]
                low = old.low if joined.low == old.low else low
                joined = replace(
                    joined, low=low, high=old.high if joined.high == old.high else high
                )
            changed = joined != self._integers.get(first)
            self._integers.update(dict.fromkeys(holders, joined))
            return changed
        real = [source for source in sources if not isinstance(source.op, EmptyArray)] or sources
        array = _join_arrays([self._arrays[source] for source in real])
        changed = array != self._arrays.get(first)
        self._arrays.update(dict.fromkeys(holders, array))
        return changed

    def _loop_index(self, loop: For) -> Integers:
        start, stop, step = (self[bound] for bound in loop.steering())
        low = start.low if step.low >= 0 else min(start.low, stop.low)
        high = start.high if step.high <= 0 else max(stop.high - 1, start.high)
        return Integers(low, high, min(start.divisor, step.divisor))

    def _array_result(self, op: Op) -> ArrayFacts:
        match op:
            case SliceArray(array, start, stop, axis):
                known = self._arrays[array]
                skipped = self[start].divisor * known.stride_divisors[axis]
                extents = list(known.extent_divisors)
                extents[axis] = min(extents[axis], self[start].divisor, self[stop].divisor)
                base = min(known.base_divisor, skipped)
                return replace(
                    known, base_divisor=base, extent_divisors=tuple(extents), is_regular=False
                )
            case RawArray(array):
                known, itemsize = self._arrays[array], array.dtype.itemsize
                return ArrayFacts(
                    known.base_divisor, (itemsize,), (1,), 0, False, known.alias_group
                )
            case FieldArray():
                return _field(self._arrays[op.array], op)
            case ListItem(array):
                return self._arrays[array]
        everything = (VECTOR_BYTES,) * op.result.array_type.rank
        return ArrayFacts(VECTOR_BYTES, everything, everything, None, False, 0)

    def _tile_result(self, op: Op) -> Integers | None:
        match op:
            case Pointwise():  # the commonest first
                return self._pointwise(op)
            case Literal(_, dtype) if dtype.kind in _COUNTABLE:
                return exactly(int(op.number))
            case Iota(size):
                start = integers.MAX_DIVISOR if size == binary_part(size) else binary_part(size)
                return Integers(0, size - 1, 1, (Runs(binary_part(size), 1, start),))
            case BlockId():
                return Integers(0, LARGEST_BLOCK_ID)
            case BlockCount():
                return Integers(1, _INT32_MAX)
            case Extent(array, axis):
                known = self._arrays[array]
                high = REGULAR_EXTENTS - 1 if known.is_regular else limits(op.result.dtype)[1]
                has_elements = known.is_regular and not isinstance(array.op, ListItem)
                return Integers(int(has_elements), high, known.extent_divisors[axis])
            case Stride(array, axis):
                known = self._arrays[array]
                if axis == known.contiguous_axis:
                    return exactly(array.dtype.itemsize)
                return replace(self[op.result], divisor=known.stride_divisors[axis])
            case InRange(x, low, high):
                return replace(self[x], low=low, high=high)
            case Piece(x, _, shape):
                pairs = zip(self[x].runs, shape, strict=True)
                return replace(self[x], runs=tuple(_shortened(*pair) for pair in pairs))
            case AssumeDivisible(x, divisor):
                return replace(self[x], divisor=max(self[x].divisor, exactly(divisor).divisor))
            case Broadcast(x, shape):
                old, old_shape = self[x], x.shape or (1,) * len(shape)
                runs = tuple(
                    old.runs[axis]
                    if n == old_shape[axis] > 1
                    else Runs(1, binary_part(n), old.divisor)
                    for axis, n in enumerate(shape)
                )
                return replace(old, runs=runs)
            case Permute(x, axes):
                return replace(self[x], runs=tuple(self[x].runs[axis] for axis in axes))
            case Reshape(x, shape):
                return _reshaped(self[x], x.shape, shape)
        return None

    def _pointwise(self, op: Pointwise) -> Integers:
        operands = op.operands
        name = op.function.name if isinstance(op, Elementwise) else "cast" * isinstance(op, Cast)
        dtypes = tuple([value.type.dtype for value in (*operands, *op.results)])
        return _computed(name, dtypes, *map(self.__getitem__, operands))


@lru_cache(maxsize=8192)  # each pass asks again, mostly of the same ops
def _computed(name: str, dtypes: tuple[DType, ...], *inputs: Integers) -> Integers:
    """`dtypes` are those of the operands, and then the result's."""
    if all(dtype.kind in _COUNTABLE for dtype in dtypes):
        if name == "cast" and dtypes[1].kind in Kind.INTEGER:
            return integers.convert(inputs[0], *dtypes)
        rule = integers.RULES.get(name)
        if rule and (known := rule(*inputs)):
            return known
    return opaque(inputs, *limits(dtypes[-1]))


def _scalar_argument(parameter: Value, known: ScalarFacts) -> Integers:
    if parameter.dtype.kind not in Kind.INTEGER:
        return unknown(parameter.dtype, 0)
    low, high = limits(parameter.dtype)
    return (
        exactly(1)
        if known.is_one
        else Integers(1 if known.is_positive else low, high, known.divisor)
    )


def _reshaped(old: Integers, source: tuple[int, ...], target: tuple[int, ...]) -> Integers:
    """An axis inherits the runs of the old axis whose neighbours were just as far apart."""
    by_stride = {math.prod(source[i + 1 :]): old.runs[i] for i, n in enumerate(source) if n > 1}
    runs = []
    for axis, extent in enumerate(target):
        run = by_stride.get(math.prod(target[axis + 1 :]), Runs(start=old.divisor))
        runs.append(_shortened(run, extent))
    return replace(old, runs=tuple(runs))


def _shortened(run: Runs, extent: int) -> Runs:
    rising = min(run.rising, binary_part(extent))
    return Runs(rising, min(run.equal, binary_part(extent)), run.start_of(rising))


def _join_arrays(arrays: list[ArrayFacts]) -> ArrayFacts:
    axes = {array.contiguous_axis for array in arrays}
    return ArrayFacts(
        base_divisor=min(array.base_divisor for array in arrays),
        stride_divisors=tuple(map(min, zip(*(a.stride_divisors for a in arrays), strict=True))),
        extent_divisors=tuple(map(min, zip(*(a.extent_divisors for a in arrays), strict=True))),
        contiguous_axis=axes.pop() if len(axes) == 1 else None,
        is_regular=False,
        alias_group=0,  # `Facts.groups` knows better
    )


def _field(records: ArrayFacts, op: FieldArray) -> ArrayFacts:
    rank, itemsize = len(records.stride_divisors), op.dtype.itemsize
    contiguous = records.contiguous_axis if itemsize == op.array.dtype.itemsize else None
    if itemsize in op.strides:
        contiguous = rank + max(i for i, stride in enumerate(op.strides) if stride == itemsize)
    return replace(
        records,
        base_divisor=math.gcd(records.base_divisor, op.offset),
        stride_divisors=records.stride_divisors
        + tuple(math.gcd(n, VECTOR_BYTES) for n in op.strides),
        extent_divisors=records.extent_divisors
        + tuple(math.gcd(n, VECTOR_BYTES) for n in op.extents),
        contiguous_axis=contiguous,
        is_regular=False,
    )
