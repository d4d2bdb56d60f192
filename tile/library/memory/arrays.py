"""Arrays as kernels see them: their extents and strides, their slices, and lists of them."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import mul
from typing import TYPE_CHECKING

from tile.dtypes import DType, int32, int64
from tile.enums import PaddingMode
from tile.errors import TileTypeError, TileUnsupportedFeatureError
from tile.ir.builder import append, emit
from tile.ir.core import Value
from tile.library.builtin import Proxy, builtin
from tile.library.constants import const_axis, describe, known
from tile.library.elementwise.comparisons import where
from tile.library.memory.positions import signed_scalar
from tile.library.promotion import convert
from tile.library.registry import operations
from tile.library.values import Tile
from tile.ops.arrays import Extent, FieldArray, ListItem, ListLength, SliceArray, Stride
from tile.ops.creation import literal
from tile.ops.debug import Assert
from tile.ops.pointwise import apply, cast
from tile.ops.provisional import Position, ProvisionalCast, emit_provisional, settled
from tile.records.dtypes import Field, RecordType, overlapping_fields

if TYPE_CHECKING:
    from tile.library.memory.raw import RawArrayMemory
    from tile.library.memory.tiled import TiledView

LOAD_FIRST = "An array is memory. Read a tile from it with `tile.load` or `tile.gather`."


@dataclass(frozen=True)
class Geometry:
    """What a kernel knows of an array's axes at compile time."""

    extents: dict[int, int] = field(default_factory=dict)
    strides: dict[int, int] = field(default_factory=dict)  # in elements
    long_axes: frozenset[int] = frozenset()  # int32 cannot index all of one
    is_large: bool = False  # int32 cannot number the elements of some array of the kernel
    stride_divisor: int = 0  # of all its strides, in bytes


class _Memory(Proxy):
    __iter__ = None

    def __init__(self, value: Value, geometry: Geometry) -> None:
        self.value = value
        self.geometry = geometry


class Array(_Memory):
    """A view of global memory, as a kernel sees an array argument."""

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.array_type.rank

    @property
    def shape(self) -> tuple[Tile, ...]:
        """The extents, as scalars. They are constants only where annotated static."""
        return tuple(Tile(extent(self, axis)) for axis in range(self.ndim))

    @property
    def size(self) -> Tile:
        """The number of elements, as a scalar."""
        return reduce(mul, self.shape) if self.ndim else Tile(literal(1, int32))

    @property
    def strides(self) -> tuple[Tile, ...]:
        """The strides in elements, as scalars. They are constants only where annotated static."""
        if self.geometry.stride_divisor % self.dtype.itemsize:
            raise TileTypeError(
                f"the strides of {describe(self)} are not whole numbers of elements",
                hint="Index it by axis, with `tile.load` or `tile.gather`, or align the records.",
            )
        return tuple(Tile(self._stride(axis)) for axis in range(self.ndim))

    def _stride(self, axis: int) -> Value:
        dtype = self.value.array_type.index_dtype
        if axis in self.geometry.strides:
            return literal(self.geometry.strides[axis], dtype)
        itemsize = literal(self.dtype.itemsize, int64)
        return narrowed(apply("floordiv", emit(Stride(self.value, axis)), itemsize), dtype)

    def slice(self, axis: int, start: Tile | int, stop: Tile | int) -> Array:
        """A view of elements `start` to `stop` of an axis. Run-time bounds are clamped to it."""
        axis = const_axis(axis, self.ndim)
        bounds = signed_scalar(start, "start"), signed_scalar(stop, "stop")
        first, last = map(known, bounds)
        if any(isinstance(bound, int) and bound < 0 for bound in (first, last)):
            raise TileTypeError("the bounds of an array's slice cannot be negative")
        extents = dict(self.geometry.extents)
        whole = extents.pop(axis, None)
        if isinstance(first, int) and isinstance(last, int):
            if last < first:
                raise TileTypeError(f"the slice stops at {last}, before its start at {first}")
            index_dtype = self.value.array_type.index_dtype
            extents[axis] = len(
                range(index_dtype.integers[-1] if whole is None else whole)[first:last]
            )
        long_axes = self.geometry.long_axes
        if bounds[1].dtype is not int64:
            long_axes -= {axis}
        view = SliceArray(self.value, position(self, bounds[0]), position(self, bounds[1]), axis)
        return Array(emit(view), replace(self.geometry, extents=extents, long_axes=long_axes))

    def __getitem__(self, name: str) -> Array:
        """A view of one field of an array of records. The field's own axes come last."""
        if not isinstance(self.dtype, RecordType) or not isinstance(name, str):
            raise TileTypeError(f"{describe(self)} cannot be indexed", hint=LOAD_FIRST)
        part = self.dtype.field(name)
        extents = self.geometry.extents | dict(enumerate(part.shape, self.ndim))
        divisor = math.gcd(self.geometry.stride_divisor, *part.strides)
        geometry = replace(self.geometry, extents=extents, strides={}, stride_divisor=divisor)
        return Array(_field_array(self, part), geometry)

    def tiled_view(
        self,
        tile_shape: int | tuple[int, ...],
        *,
        padding_mode: PaddingMode | str | tuple[PaddingMode | str, ...] = PaddingMode.UNDETERMINED,
        traversal_steps: int | tuple[int, ...] | None = None,
    ) -> TiledView:
        """The array as a grid of tiles, where tile `i` starts at element `i * step`.

        The steps default to the tile's shape. Others make tiles that overlap or leave gaps.
        """
        view = operations.make_tiled_view(self, tile_shape, padding_mode, traversal_steps)
        return typing.cast("TiledView", view)

    def get_raw_memory(self) -> RawArrayMemory:
        """The memory from the array's first element on, with no strides and no bounds checks."""
        return typing.cast("RawArrayMemory", operations.raw_memory_of(self))

    @property
    def foreign_pointer(self) -> Tile:
        raise TileUnsupportedFeatureError("foreign pointers are not supported")

    @staticmethod
    @builtin
    def from_foreign(pointer: Tile, shape: object, strides: object) -> Array:
        raise TileUnsupportedFeatureError("foreign pointers are not supported")

    def __repr__(self) -> str:
        return f"<{self.ndim}-d {getattr(self.dtype, 'label', self.dtype)} array>"


class ArrayList(_Memory):
    """A list of arrays. It has a run-time `len`, and takes a run-time index.

    A negative index counts from the end. One outside the list gives an array with no elements.
    """

    def __getitem__(self, index: Tile | int) -> Array:
        place = Tile(convert(signed_scalar(index, "an index into a list"), int64))
        length = list_length(self)
        place = where(place < 0, place + length, place)
        item = Array(emit(ListItem(self.value, place.value)), self.geometry)
        if not item.ndim:  # it has no extent that could be 0
            exists = (place >= 0) & (place < length)
            append(Assert(exists.value, "the index is outside this list of 0-d arrays"))
        return item

    def __repr__(self) -> str:
        return f"<list of {self.value.dtype} arrays>"


def rebound(value: Value, first: _Memory, second: _Memory | None = None) -> Proxy:
    """A proxy for `value`, which is one of these two. With one alone it may be any of its type."""
    ours, theirs = first.geometry, second.geometry if second else Geometry()
    extents = dict(ours.extents.items() & theirs.extents.items())
    strides = dict(ours.strides.items() & theirs.strides.items())
    divisor = math.gcd(ours.stride_divisor, theirs.stride_divisor)
    long_axes = ours.long_axes | theirs.long_axes
    return type(first)(value, Geometry(extents, strides, long_axes, ours.is_large, divisor))


def position(array: Array, index: Tile) -> Value:
    """An index into an array as an int64. Beside a large array, its arithmetic has not wrapped."""
    if index.dtype.bitwidth == 64 or known(index) is not index:
        return convert(index, int64)
    value = convert(index, int32) if index.dtype.bitwidth < 32 else index.value
    return emit(Position(value, int64)) if array.geometry.is_large else cast(settled(value), int64)


def narrowed(count: Value, dtype: DType) -> Value:
    """An int64 count as an array's index dtype, until it meets a wider one."""
    return count if count.dtype is dtype else emit_provisional(ProvisionalCast(count, dtype))


def list_length(arrays: ArrayList) -> Tile:
    return Tile(emit(ListLength(arrays.value)))


def extent(array: Array, axis: int) -> Value:
    if axis in array.geometry.extents:
        return literal(array.geometry.extents[axis], array.value.array_type.index_dtype)
    return emit(Extent(array.value, axis))


def check_array(array: object) -> Array:
    if not isinstance(array, Array):
        is_tile = isinstance(array, Tile)
        hint = "To take a part of a tile, index it or use `tile.extract`." if is_tile else ""
        raise TileTypeError(
            f"the first argument must be an array, not {describe(array)}", hint=hint
        )
    return array


def leaf_arrays(array: Array, *, for_writing: bool = False) -> list[Value]:
    """A view of each leaf of an array of records, or else the array itself."""
    if not isinstance(array.dtype, RecordType):
        return [array.value]
    if for_writing and (names := overlapping_fields(array.dtype)):
        raise TileTypeError(
            f"cannot store whole records, since the fields `{names[0]}` and `{names[1]}` overlap",
            hint=f'Store to one of them, through a view such as `array["{names[0]}"]`.',
        )
    return [_field_array(array, leaf) for leaf in array.dtype.leaves]


def _field_array(array: Array, part: Field) -> Value:
    layout = part.dtype, part.offset, part.shape, part.strides
    return emit(FieldArray(array.value, *layout, part.time_unit))
