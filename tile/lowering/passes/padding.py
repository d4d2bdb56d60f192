"""Rounds awkward extents up to ones that threads can share, without changing any result.

An extent `r * 2^k` keeps its odd factor in registers, so 96 or 192 cost nothing, but 1000 would
leave most lanes idle. It becomes 1024. The added elements hold anything at all; this pass hides
them from every op that could let them out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tile.dtypes import bool_, int32, int64
from tile.ir.builder import append, appending_to, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import Shape, TileType
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.engines import products_of
from tile.lowering.analysis.free import free_values
from tile.lowering.layouts.digits import binary_part
from tile.lowering.layouts.products import depth
from tile.lowering.notes import Notes
from tile.lowering.ops.debug import PaddedPrint
from tile.lowering.ops.strided import ReadBox
from tile.lowering.passes.building import coordinates, splat
from tile.lowering.target import WARP
from tile.ops.arrays import SliceArray
from tile.ops.creation import Iota, literal
from tile.ops.debug import Print
from tile.ops.matmul import Mma
from tile.ops.memory import Access, IndexedAccess, Load, Store
from tile.ops.pointwise import apply
from tile.ops.reductions import Fold, Scan
from tile.ops.repeats import LastOfRepeats
from tile.ops.scattering import ScatterInto
from tile.ops.views import Broadcast, Reshape, Take

_MOST_ODD_ELEMENTS = 81
_NOTABLE_WASTE = 1.25
_ROWS_IN_LANES = 8


@dataclass(frozen=True)
class Padding:
    """How one kernel's extents are rounded up. Equal extents must stay equal."""

    largest_odd: int
    keeps_components: bool = False  # such as the 9 or 19 directions of a lattice
    steps: Mapping[int, int] = field(default_factory=dict)  # extents, rounded for tensor cores

    def extent(self, extent: int) -> int:
        extent = self.steps.get(extent, extent)
        odd = extent // binary_part(extent)
        if self.keeps_components and odd == extent < WARP:
            return extent
        if odd <= self.largest_odd and (odd <= 7 or binary_part(extent) >= 8):
            return extent
        # A long extent is rounded to an eighth of the next power of two, and wastes less.
        unit = 1 << (extent.bit_length() - (3 if extent > 256 and self.largest_odd >= 7 else 0))
        return -(-extent // unit) * unit

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.extent, shape))


def _tiles(function: Function) -> Iterator[Value]:
    for each in function.body.walk():
        values = (*each.results, *(x for region in each.regions for x in region.arguments))
        yield from (value for value in values if isinstance(value.type, TileType))


def choose_padding(function: Function) -> Padding:
    """The least that leaves no tile with too many odd factors for a thread's registers."""
    shapes = {tile.shape for tile in _tiles(function)}
    fills_lanes = binary_part(max(map(math.prod, shapes), default=1)) >= WARP
    has_components = fills_lanes and not products_of(function)
    steps = _whole_steps(function)
    for padding in (
        Padding(15, has_components, steps),
        *(Padding(n, False, steps) for n in (15, 7, 3)),
    ):
        sizes = (math.prod(padding.shape(shape)) for shape in shapes)
        if all(size // binary_part(size) <= _MOST_ODD_ELEMENTS for size in sizes):
            return padding
    return Padding(1)


def _whole_steps(function: Function) -> dict[int, int]:
    """Tensor cores need whole steps of the inner size, as a head of 72 has not. And they spread
    eight rows or columns over the lanes, which a group of 7 heads cannot be."""
    rounded: dict[int, int] = {}
    for op in (x for x in products_of(function) if x.a.dtype.itemsize <= 2):
        k, step = op.a.shape[-1], depth(op.a.dtype.itemsize)
        units = [(n, _ROWS_IN_LANES) for n in op.acc.shape[-2:] if n != binary_part(n)]
        for extent, unit in [*units, (k, step)] if k > step else units:
            rounded[extent] = -(-rounded.get(extent, extent) // unit) * unit
    return rounded


def pad_extents(function: Function, notes: Notes) -> None:
    padding, true_shapes = choose_padding(function), dict[Value, Shape]()
    for tile in _tiles(function):
        if (shape := padding.shape(tile.shape)) != tile.shape:
            true_shapes[tile], tile.type = tile.shape, TileType(tile.dtype, shape)
    if true_shapes:
        _report(function, true_shapes, padding, notes)
        rewrite(function.body, _Padder(function, true_shapes).hide_padding)


def _report(
    function: Function, true_shapes: dict[Value, Shape], padding: Padding, notes: Notes
) -> None:
    """Name each shape where it is first made, unless its tiles are small beside the largest."""
    largest, free = max(x.tile_type.size for x in _tiles(function)), free_values(function)
    first: dict[Shape, Value] = {}
    for tile, shape in true_shapes.items():
        if tile.op and tile not in free and 4 * tile.tile_type.size >= largest:
            first.setdefault(shape, tile)
    for shape, tile in first.items():
        waste, cure = tile.tile_type.size / math.prod(shape), ""
        if waste >= _NOTABLE_WASTE and isinstance(tile.op, Access):  # the user wrote its shape
            below = tuple(next(n for n in range(x, 0, -1) if padding.extent(n) == n) for x in shape)
            cure = f"If the shape is yours to choose, {below} and {tile.shape} need no padding."
        text = f"a tile of {shape} is padded to {tile.shape}, which is {waste:.2f} times as large"
        notes.add(tile.op, text, cure)


class _Padder:
    def __init__(self, function: Function, true_shapes: dict[Value, Shape]) -> None:
        self._true_shapes, self._regions = true_shapes, Dependences(function).region

    def true_shape(self, value: Value) -> Shape:
        return self._true_shapes.get(value, value.shape)

    def hide_padding(self, op: Op) -> Sequence[Value] | None:
        if not any(value in self._true_shapes for value in (*op.operands, *op.results)):
            return None
        match op:
            case Iota():
                op.size = op.result.shape[0]
            case Broadcast() | ReadBox():
                op.shape = op.result.shape
            case Load():
                op.shape, op.check_bounds = op.result.shape, True
            case Store():
                self._clip(op)
            case IndexedAccess() | LastOfRepeats():
                op.mask = self._masked(
                    op.mask, range(len(op.mask.shape)), literal(False, op.mask.dtype)
                )
            case Fold() if not op.is_builtin:
                self._skip_padding(op)
            case Fold():
                pairs = zip(op.tiles, op.identities, strict=True)
                op.tiles = tuple(
                    self._masked(tile, [op.axis], identity) for tile, identity in pairs
                )
            case Mma():
                rank = len(op.a.shape)
                op.a, op.b = self._zeroed(op.a, rank - 1, op), self._zeroed(op.b, rank - 2, op)
            case Reshape():
                return self._reshape(op)
            case Take():
                last = splat(math.prod(self.true_shape(op.x)) - 1, op.index)
                index = apply("minimum", apply("maximum", op.index, splat(0, op.index)), last)
                op.index = self._padded_index(index, op.x)
            case ScatterInto():
                skipped = literal(-1, int32)
                index = self._masked(op.index, range(len(op.index.shape)), skipped)
                is_added = apply("greater_equal", index, splat(0, index))
                op.index = apply("where", is_added, self._padded_index(index, op.base), index)
            case Print():
                shapes = tuple(map(self.true_shape, op.tiles))
                return append(PaddedPrint(op.tiles, op.texts, op.conversions, shapes)).results
        return None

    def _masked(self, tile: Value, axes: Sequence[int], filler: Value) -> Value:
        true_shape = self.true_shape(tile)
        for axis in axes:
            if true_shape[axis] != tile.shape[axis]:
                position = coordinates(tile.shape, axis)
                is_real = apply("less", position, splat(true_shape[axis], position))
                tile = apply("where", is_real, tile, emit(Broadcast(filler, tile.shape)))
        return tile

    def _zeroed(self, operand: Value, axis: int, product: Op) -> Value:
        """Before the product's loop, if the operand does not change in it."""
        region = self._regions.get(operand.op or product, self._regions[product])
        with appending_to(region.ops):
            return self._masked(operand, [axis], literal(0, operand.dtype))

    def _skip_padding(self, op: Fold) -> None:
        """Fold a flag along with the tiles, which says whether a partial result is of anything."""
        first, count = op.tiles[0], len(op.tiles)
        extent = self.true_shape(first)[op.axis]
        if extent == first.shape[op.axis] or (isinstance(op, Scan) and not op.reverse):
            return
        position = coordinates(first.shape, op.axis)
        op.tiles += (apply("less", position, splat(extent, position)),)
        op.identities += (literal(False, bool_),)
        op.results += (Value(TileType(bool_, op.results[0].shape), op),)
        combine, has_earlier, has_later = op.combine, Value(TileType(bool_)), Value(TileType(bool_))
        earlier, later = combine.arguments[:count], combine.arguments[count:]
        combine.arguments = (*earlier, has_earlier, *later, has_later)
        with appending_to(combine.ops):
            chosen = [
                apply("where", has_later, apply("where", has_earlier, both, b), a)
                for a, b, both in zip(earlier, later, combine.yields, strict=True)
            ]
            combine.yields = (*chosen, apply("bitwise_or", has_earlier, has_later))

    def _clip(self, op: Store) -> None:
        """End the array where the tile really ends."""
        for axis, extent in enumerate(self.true_shape(op.tile)):
            if extent != op.tile.shape[axis]:
                end = apply("add", op.offsets[axis], literal(extent, int64))
                op.array = emit(SliceArray(op.array, literal(0, int64), end, axis))
        op.check_bounds = True

    def _reshape(self, op: Reshape) -> Sequence[Value] | None:
        old, new = self.true_shape(op.x), self.true_shape(op.result)
        op.shape = op.result.shape
        if _padded_axes(old, op.x.shape) == _padded_axes(new, op.shape):
            return None
        flat = emit(Broadcast(literal(0, int32), op.shape))
        for axis, extent in enumerate(new):
            flat = apply(
                "add", apply("mul", flat, splat(extent, flat)), coordinates(op.shape, axis)
            )
        result = emit(Take(op.x, self._padded_index(flat, op.x)))
        self._true_shapes[result] = new
        return [result]

    def _padded_index(self, flat: Value, x: Value) -> Value:
        """From a flat index into a tile's true shape, to one into its padded shape."""
        index = flat
        for axis, (true, extent) in enumerate(zip(self.true_shape(x), x.shape, strict=True)):
            if axis and true != extent:
                rows = apply("floordiv", flat, splat(math.prod(self.true_shape(x)[axis:]), flat))
                gap = (extent - true) * math.prod(x.shape[axis + 1 :])
                index = apply("add", index, apply("mul", rows, splat(gap, flat)))
        return index


def _padded_axes(true: Shape, padded: Shape) -> list[tuple[int, int]]:
    """Each padded extent with the elements after it. A reshape that keeps these moves nothing."""
    return [(n, math.prod(true[i + 1 :])) for i, n in enumerate(true) if padded[i] != n]
