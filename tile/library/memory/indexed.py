"""Reading and writing elements by tiles of indices."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tile.dtypes import Kind, bool_, int32, int64
from tile.enums import PaddingMode
from tile.errors import TileTypeError
from tile.ir.builder import append, emit
from tile.ir.core import Value, Values
from tile.ir.types import Shape
from tile.library.aggregates import STATIC
from tile.library.builtin import Native, builtin
from tile.library.constants import const_bool, const_int, const_shape, describe
from tile.library.memory import options
from tile.library.memory.arrays import Array, check_array, leaf_arrays, position
from tile.library.memory.positions import Index, integer_tile, one_per_axis, signed_scalar
from tile.library.promotion import Operand, as_value, constant_of, convert, dtype_of, shape_of
from tile.library.records.tiles import (
    Conversion,
    across_field,
    broadcast_leaves,
    extents_of,
    from_leaves,
    to_leaves,
    to_leaves_or_fill,
)
from tile.library.values import Tile
from tile.ops.creation import Iota, literal
from tile.ops.memory import Gather, Scatter
from tile.ops.pointwise import apply, cast
from tile.ops.repeats import LastOfRepeats
from tile.ops.views import broadcast, broadcast_shapes, reshaped, stretches
from tile.records.dtypes import leaves_of


@dataclass(frozen=True)
class Lanes:
    """The elements that an access touches. The indices and the mask have one shape."""

    array: Array
    indices: Values
    mask: Value
    check_bounds: bool = True

    def operand(self, x: object, what: str) -> Values:
        """The leaves of `x`, converted implicitly and broadcast to all the lanes."""
        return self._spread(*to_leaves(x, self.array.dtype, what), what)

    def read(self, padding: object, conversion: Conversion = options.padding_of_value) -> Tile:
        dtype = self.array.dtype
        paddings = self._spread(
            *to_leaves_or_fill(padding, dtype, "the padding", conversion), "the padding"
        )
        places = zip(leaf_arrays(self.array), self.leaf_lanes(), paddings, strict=True)
        values = [
            emit(Gather(view, *lanes, fill, self.check_bounds)) for view, lanes, fill in places
        ]
        return from_leaves(dtype, self.mask.shape, values)

    def write(self, value: object) -> None:
        tiles = self.operand(value, "the stored value")
        views = leaf_arrays(self.array, for_writing=True)
        writers = self
        if (
            self.mask.tile_type.size > 1
            and sum(x.tile_type.size for x in tiles) > self.mask.tile_type.size
        ):
            # A record takes several writes, and the same lane must win them all.
            writers = replace(self, mask=emit(LastOfRepeats(self.indices, self.mask)))
        for view, lanes, tile in zip(views, writers.leaf_lanes(), tiles, strict=True):
            append(Scatter(view, *lanes, tile, self.check_bounds))

    def _spread(self, shape: Shape, leaves: Values, what: str) -> Values:
        _check_broadcast(shape, self.mask.shape, what)
        return broadcast_leaves(leaves, self.array.dtype, self.mask.shape)

    def leaf_lanes(self) -> list[tuple[Values, Value]]:
        """The indices and the mask for each leaf, which take in the whole of its own axes."""
        lanes = []
        for leaf in leaves_of(self.array.dtype):
            shape = self.mask.shape + leaf.shape
            own = (
                run_along(literal(0, int32), k, shape)
                for k in range(len(self.mask.shape), len(shape))
            )
            indices = (across_field(index, leaf) for index in self.indices)
            lanes.append(((*indices, *own), across_field(self.mask, leaf)))
        return lanes


def lane_mask(mask: Operand, shape: Shape, owner: str = "the indices'") -> Value:
    if dtype_of(mask) is not bool_:
        raise TileTypeError(f"the mask must have dtype bool_, but is {describe(mask)}")
    _check_broadcast(shape_of(mask), shape, "the mask", owner)
    return broadcast(as_value(mask), shape)


def select_lanes(array: Array, indices: object, mask: Operand | None, check_bounds: bool) -> Lanes:
    entries = one_per_axis(indices, check_array(array).ndim, "`indices`")
    values = [_index(array, axis, entry) for axis, entry in enumerate(entries)]
    shape = broadcast_shapes(*(value.shape for value in values))
    return Lanes(
        array,
        tuple(broadcast(value, shape) for value in values),
        lane_mask(True if mask is None else mask, shape),
        const_bool(check_bounds, "check_bounds"),
    )


@builtin
def gather(
    array: Array,
    indices: Index,
    /,
    *,
    mask: Operand | None = None,
    padding_value: Operand = 0,
    check_bounds: bool = True,
    latency: int | None = None,
) -> Tile:
    """Read the elements at `indices`: an integer tile per axis, which broadcast together.

    Lanes that are masked off or outside the array give `padding_value`. A negative index is
    outside. `check_bounds=False` promises that every lane that is not masked off is inside.
    """
    options.check_hints(latency)
    return select_lanes(array, indices, mask, check_bounds).read(padding_value)


@builtin
def scatter(
    array: Array,
    indices: Index,
    value: Operand,
    /,
    *,
    mask: Operand | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
) -> None:
    """Write `value` to the elements that `gather` would read.

    Of the lanes that repeat an index, one wins, and writes its whole record. Blocks that write
    to the same element race, and may leave fields of different records there.
    """
    options.check_hints(latency)
    select_lanes(array, indices, mask, check_bounds).write(value)


@dataclass(frozen=True)
class Slice(Native):
    """A constant number of elements from a `start`, for `load_advanced_indexing`."""

    start: Tile | int
    length: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", const_int(self.length, "the length of a Slice"))


@builtin
def load_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    /,
    *,
    padding_mode: PaddingMode | str = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    """Read chosen rows: `indices` has a vector for one axis, and a `Slice` for each other."""
    options.check_hints(latency, allow_tma)
    lanes = _advanced_lanes(array, indices)
    return lanes.read(0, lambda _, dtype, what: options.padding_of_mode(padding_mode, dtype))


@builtin
def store_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    tile: Tile,
    /,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> None:
    """Write the tile that `load_advanced_indexing` would read."""
    options.check_hints(latency, allow_tma)
    lanes = _advanced_lanes(array, indices)
    if extents_of(tile) != lanes.mask.shape:
        raise TileTypeError(f"the indices select {lanes.mask.shape}, but this is {describe(tile)}")
    lanes.write(tile)


def run_along(start: Value, axis: int, shape: Shape) -> Value:
    """A tile that counts up from the scalar `start` along one axis."""
    size = shape[axis]
    run = apply("add", broadcast(start, (size,)), cast(emit(Iota(size)), start.dtype))
    return broadcast(_along(run, axis, len(shape)), shape)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return reshaped(vector, (1,) * axis + vector.shape + (1,) * (rank - axis - 1))


def _index(array: Array, axis: int, entry: object) -> Value:
    """An index as int32 if that holds it, else as int64, where a huge uint64 is still outside."""
    index = integer_tile(entry, "an index")
    if axis in array.geometry.long_axes:
        if index.dtype.bitwidth < 64 and constant_of(index) is None:
            raise TileTypeError(
                f"axis {axis} of {describe(array)} is too long for {index.dtype} indices",
                hint="Compute them in int64, as in `tile.int64(tile.bid(0)) * size + ...`.",
            )
        return position(array, index)
    bits = index.dtype.bitwidth + (index.dtype.kind is Kind.UNSIGNED)
    return position(array, index) if bits > 32 or array.geometry.is_large else convert(index, int32)


def _check_broadcast(given: Shape, shape: Shape, what: str, owner: str = "the indices'") -> None:
    if not stretches(given, shape):
        raise TileTypeError(
            f"{what} has shape {given}, which does not broadcast to {owner} {shape}"
        )


def _advanced_lanes(array: Array, indices: object) -> Lanes:
    rank = check_array(array).ndim
    if rank < 2:
        raise TileTypeError("advanced indexing needs at least two axes", hint="Use `tile.gather`.")
    entries = one_per_axis(indices, rank, "`indices`")
    vectors = [entry for entry in entries if not isinstance(entry, Slice)]
    if len(vectors) != 1 or len(shape_of(vectors[0])) != 1:
        raise TileTypeError("`indices` must hold exactly one 1-d tile, and otherwise only Slices")
    positions = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, Slice):
            start = signed_scalar(entry.start, "the start of a Slice")
            # An int32 run that wraps was outside already, unless the array is large.
            is_wide = start.dtype is int64 or array.geometry.is_large
            length = const_shape(entry.length, "the length of a Slice")
            vector = run_along(
                position(array, start) if is_wide else convert(start, int32), 0, length
            )
        else:
            vector = integer_tile(entry, "an index").value
        positions.append(Tile(_along(vector, axis, rank)))
    return select_lanes(array, tuple(positions), None, True)
