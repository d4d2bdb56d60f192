"""Loading and storing whole tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

from tile.dtypes import DType, bool_, int32, int64
from tile.enums import EDGE_MODES, MemoryOrder, MemoryScope, PaddingMode
from tile.errors import TileTypeError
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Value, Values
from tile.ir.types import Shape
from tile.library.aggregates import STATIC
from tile.library.builtin import Native, builtin
from tile.library.constants import (
    const_axis,
    const_bool,
    const_ints,
    const_shape,
    describe,
)
from tile.library.memory import options
from tile.library.memory.arrays import Array, check_array, extent, leaf_arrays, narrowed, position
from tile.library.memory.atomics import update_atomically
from tile.library.memory.edges import Edges, continued
from tile.library.memory.indexed import Lanes, lane_mask, run_along
from tile.library.memory.positions import Index, one_per_axis, signed_scalar
from tile.library.promotion import Operand, constant_of
from tile.library.records.operations import where
from tile.library.records.tiles import (
    RecordTile,
    broadcast_leaves,
    extents_of,
    from_leaves,
    to_leaves,
)
from tile.library.registry import registered
from tile.library.values import Tile
from tile.ops.arrays import Extent
from tile.ops.control import If
from tile.ops.creation import literal
from tile.ops.memory import AtomicKind, Gather, Load, Scatter, Store
from tile.ops.pointwise import apply, cast
from tile.ops.views import broadcast, permuted, reshaped
from tile.records.dtypes import RecordType, leaves_of

Order = str | tuple[int, ...]
PaddingModes = PaddingMode | str | tuple[PaddingMode | str, ...]

_FARTHEST = 2**62  # offsets are clamped to this, which is outside every array


@dataclass(frozen=True)
class _Window:
    """A tile's place in an array. `offsets` and `extents` follow the array's own axes."""

    offsets: Values
    extents: Shape
    axes: tuple[int, ...]  # the array's axis for each of the tile's
    is_scalar: bool

    @property
    def shape(self) -> Shape:
        return () if self.is_scalar else tuple(self.extents[axis] for axis in self.axes)

    def to_tile(self, value: Value) -> Value:
        """Put the array's axes in the tile's order. A field's own axes stay last."""
        own = value.shape[len(self.axes) :]
        return reshaped(value, own) if self.is_scalar else _permuted_first(value, self.axes)

    def from_tile(self, value: Value) -> Value:
        if self.is_scalar:
            return reshaped(value, self.extents + value.shape)
        return _permuted_first(value, _inverse(self.axes))

    def offsets_in(self, views: list[Value]) -> list[Values]:
        """The offsets in each view of a leaf, which takes in the whole of the leaf's own axes."""
        zero = literal(0, int64)
        return [self.offsets + (zero,) * (each.array_type.rank - len(self.axes)) for each in views]

    def positions(self) -> Values:
        """For each axis, the int64 index of every element."""
        return tuple(run_along(at, axis, self.extents) for axis, at in enumerate(self.offsets))


@builtin
def load(
    array: Array,
    /,
    index: Index | None = None,
    shape: int | Shape | None = None,
    *,
    offset: Index | None = None,
    order: Order = "C",
    mask: Operand | None = None,
    padding_mode: PaddingModes = PaddingMode.UNDETERMINED,
    padding_value: Operand | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder | str = MemoryOrder.WEAK,
    memory_scope: MemoryScope | str = MemoryScope.NONE,
) -> Tile:
    """Read a tile of `shape`, or one element if that is `()`.

    `index` counts tiles. In its place, `offset` counts elements and may be negative. `order`
    transposes the array first: it is "C", "F" or a permutation. Elements outside the array are
    zero, or as `padding_mode` or the scalar `padding_value` says. So are those where `mask`, which
    broadcasts to `shape`, is false. `check_bounds=False` promises that the others are all inside.

    The modes WRAP, CLAMP, REFLECT and SYMMETRIC continue the array past its edges, as `np.pad` does
    with "wrap", "edge", "reflect" and "symmetric". A tuple gives a mode for each axis of the tile.
    """
    window = _window(check_array(array), index, offset, _tile_shape(shape), order)
    options.check_hints(latency, allow_tma)
    ordering = options.ordering(memory_order, memory_scope, options.LOAD_ORDERS)
    return _load(array, window, mask, padding_mode, padding_value, check_bounds, *ordering)


@builtin
def store(
    array: Array,
    /,
    index: Index | None = None,
    tile: Operand | None = None,
    *,
    offset: Index | None = None,
    order: Order = "C",
    mask: Operand | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder | str = MemoryOrder.WEAK,
    memory_scope: MemoryScope | str = MemoryScope.NONE,
) -> None:
    """Write a tile, or one element if it is a scalar.

    Elements outside the array, or where `mask` is false, are not written. The tile must convert
    to the array's dtype implicitly. The rest is as for `load`.
    """
    if tile is None:
        raise TileTypeError(
            "the `tile` to store is missing", hint="Write `store(array, index, tile)`."
        )
    window = _window(check_array(array), index, offset, extents_of(tile), order)
    options.check_hints(latency, allow_tma)
    ordering = options.ordering(memory_order, memory_scope, options.STORE_ORDERS)
    _store(array, window, mask, tile, check_bounds, *ordering)


@builtin
def in_bounds(
    array: Array,
    /,
    index: Index | None = None,
    shape: int | Shape | None = None,
    *,
    offset: Index | None = None,
    order: Order = "C",
) -> Tile:
    """The mask of the elements that `load`, given the same arguments, finds inside the array."""
    return _inside(array, _window(check_array(array), index, offset, _tile_shape(shape), order))


@builtin
def num_tiles(array: Array, /, axis: int, shape: int | Shape, order: Order = "C") -> Tile:
    """How many tiles of `shape` cover an axis of the array, transposed as for `load`."""
    extents = _full_rank(check_array(array), const_shape(shape))
    axis = const_axis(axis, array.ndim)
    return _count(array, _axes(order, array.ndim)[axis], extents[axis])


@dataclass(frozen=True)
class TiledView(Native):
    """An array seen as a grid of tiles. `Array.tiled_view` makes one."""

    _array: Array
    tile_shape: Shape = field(metadata=STATIC)
    traversal_steps: Shape = field(metadata=STATIC)
    _padding_mode: PaddingModes = field(metadata=STATIC)

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def num_tiles(self, axis: int) -> Tile:
        """How many tiles start inside the array along an axis."""
        axis = const_axis(axis, self._array.ndim)
        return _count(self._array, axis, self.traversal_steps[axis])

    def load(
        self,
        index: Index,
        *,
        mask: Operand | None = None,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> Tile:
        """As `tile.load`, with the view's shape and padding."""
        options.check_hints(latency, allow_tma)
        return _load(self._array, self._window(index), mask, self._padding_mode, None, check_bounds)

    def store(
        self,
        index: Index,
        tile: Operand,
        *,
        mask: Operand | None = None,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> None:
        """As `tile.store`, but the tile is broadcast to the view's shape."""
        options.check_hints(latency, allow_tma)
        _store(self._array, self._window(index), mask, tile, check_bounds)

    def atomic_store_add(self, index: Index, update: Operand, /) -> None:
        """Add to each element of a tile atomically, with relaxed order. The rest are alike."""
        self._update("add", index, update)

    def atomic_store_max(self, index: Index, update: Operand, /) -> None:
        self._update("max", index, update)

    def atomic_store_min(self, index: Index, update: Operand, /) -> None:
        self._update("min", index, update)

    def atomic_store_and(self, index: Index, update: Operand, /) -> None:
        self._update("and", index, update)

    def atomic_store_or(self, index: Index, update: Operand, /) -> None:
        self._update("or", index, update)

    def atomic_store_xor(self, index: Index, update: Operand, /) -> None:
        self._update("xor", index, update)

    def _window(self, index: Index) -> _Window:
        return _window(self._array, index, None, self.tile_shape, "C", self.traversal_steps)

    def _update(self, kind: AtomicKind, index: Index, update: Operand) -> None:
        window = self._window(index)
        positions = tuple(reshaped(each, self.tile_shape) for each in window.positions())
        lanes = Lanes(self._array, positions, broadcast(literal(True, bool_), self.tile_shape))
        update_atomically(kind, lanes, [update], MemoryOrder.RELAXED, MemoryScope.DEVICE)


@registered
def make_tiled_view(array: Array, shape: object, padding_mode: object, steps: object) -> TiledView:
    tile_shape = const_shape(shape, "tile_shape")
    strides = _full_rank(array, tile_shape)
    if steps is not None:
        strides = const_ints(steps, "traversal_steps")
        one_per_axis(strides, array.ndim, "traversal_steps")
        if not all(0 < step <= _FARTHEST for step in strides):
            raise TileTypeError(f"traversal_steps must be from 1 to 2**62, not {strides}")
    modes = options.padding_modes(padding_mode, array.ndim)
    return TiledView(array, tile_shape, strides, modes if array.ndim else modes[0])


def _load(
    array: Array,
    window: _Window,
    mask: Operand | None,
    given_modes: object,
    fill: Operand | None,
    check_bounds: bool,
    order: MemoryOrder = MemoryOrder.WEAK,
    scope: MemoryScope = MemoryScope.NONE,
) -> Tile:
    modes = options.padding_modes(given_modes, array.ndim)
    edges = tuple(modes[i] if modes[i] in EDGE_MODES else None for i in _inverse(window.axes))
    mode = options.constant_mode(modes)
    checked = const_bool(check_bounds, "check_bounds")
    if fill is not None and mode is not PaddingMode.UNDETERMINED:
        raise TileTypeError("give `padding_mode` or `padding_value`, not both")
    if fill is not None and extents_of(fill):
        raise TileTypeError(f"padding_value must be a scalar, not {describe(fill)}")
    is_complex_array = isinstance(array.dtype, RecordType) and array.dtype.is_complex
    if (
        is_complex_array
        and fill is not None
        and not isinstance(fill, RecordTile)
        and (isinstance(fill, complex) or constant_of(fill) != 0)
    ):
        fill = from_leaves(array.dtype, *to_leaves(fill, array.dtype, "the padding"))
    if isinstance(fill, RecordTile):  # a `Load` can pad only with one number
        _, padding = to_leaves(fill, array.dtype, "the padding")
        records = _load(array, window, mask, given_modes, None, check_bounds, order, scope)
        is_read = _inside(array, window, edges) & (True if mask is None else mask)
        return where(is_read, records, from_leaves(array.dtype, (), padding))
    leaves, views = leaves_of(array.dtype), leaf_arrays(array)
    paddings = [
        options.padding_of_mode(
            mode if checked or mask is not None else PaddingMode.ZERO, leaf.dtype
        )
        if fill is None
        else options.padding_of_value(fill, leaf.dtype)
        for leaf in leaves
    ]
    places = window.offsets_in(views)

    # The accesses stand back to back, so that the back end can merge those of a record.
    def load_leaves() -> Values:
        return tuple(
            emit(Load(view, offsets, padding, window.extents + leaf.shape, checked, order, scope))
            for leaf, view, offsets, padding in zip(leaves, views, places, paddings, strict=True)
        )

    def gather_leaves() -> Values:
        lanes = _masked_lanes(array, window, True if mask is None else mask, edges)
        return tuple(
            emit(Gather(view, at, on, broadcast(padding, on.shape), checked, order, scope))
            for view, (at, on), padding in zip(views, lanes, paddings, strict=True)
        )

    if mask is None and checked and any(edges):
        with new_region() as inside:
            inside.yields = load_leaves()
        with new_region() as across_edge:
            across_edge.yields = gather_leaves()
        loaded = append(If(_is_whole(array, window), inside, across_edge)).results
    else:
        loaded = load_leaves() if mask is None else gather_leaves()
    return from_leaves(array.dtype, window.shape, [window.to_tile(value) for value in loaded])


def _store(
    array: Array,
    window: _Window,
    mask: Operand | None,
    tile: object,
    check_bounds: bool,
    order: MemoryOrder = MemoryOrder.WEAK,
    scope: MemoryScope = MemoryScope.NONE,
) -> None:
    checked = const_bool(check_bounds, "check_bounds")
    _, values = to_leaves(tile, array.dtype, "the stored tile")
    tiles = [window.from_tile(each) for each in broadcast_leaves(values, array.dtype, window.shape)]
    views = leaf_arrays(array, for_writing=True)
    if mask is None:
        for view, offsets, value in zip(views, window.offsets_in(views), tiles, strict=True):
            append(Store(view, offsets, value, checked, order, scope))
        return
    for view, lanes, value in zip(views, _masked_lanes(array, window, mask), tiles, strict=True):
        append(Scatter(view, *lanes, value, checked, order, scope))


def _masked_lanes(
    array: Array, window: _Window, mask: Operand, edges: Edges = ()
) -> list[tuple[Values, Value]]:
    """A masked access means a gather or a scatter. The back end finds the tile in it again."""
    active = window.from_tile(lane_mask(mask, window.shape, "the tile's"))
    lines = _lines(array, window, edges)
    return Lanes(array, tuple(broadcast(x, window.extents) for x in lines), active).leaf_lanes()


def _lines(array: Array, window: _Window, edges: Edges) -> Iterator[Value]:
    """The int64 positions that a tile reads along each axis of the array."""
    for axis, start in enumerate(window.offsets):
        shape_along = tuple(n if each == axis else 1 for each, n in enumerate(window.extents))
        if mode := edges and edges[axis]:
            steps = Tile(run_along(literal(0, int32), axis, shape_along))
            is_large = array.geometry.is_large
            yield continued(Tile(start), steps, _length(array, axis), mode, is_large).value
        else:
            yield run_along(start, axis, shape_along)


def _length(array: Array, axis: int) -> Tile:
    return Tile(cast(emit(Extent(array.value, axis)), int64))


def _is_whole(array: Array, window: _Window) -> Value:
    tests = []
    for axis, (start, size) in enumerate(zip(window.offsets, window.extents, strict=True)):
        tests += [Tile(start) >= 0, Tile(start) + size <= _length(array, axis)]
    return reduce(partial(apply, "bitwise_and"), (test.value for test in tests))


def _inside(array: Array, window: _Window, edges: Edges = ()) -> Tile:
    tests = []
    for axis, positions in enumerate(map(Tile, _lines(array, window, edges))):
        length = emit(Extent(array.value, axis))  # a clamped slice is shorter than its `shape`
        inside = (positions >= 0) & (positions < Tile(length))
        tests.append(broadcast(inside.value, window.extents))
    if not tests:
        return Tile(literal(True, bool_))
    return Tile(window.to_tile(reduce(partial(apply, "bitwise_and"), tests)))


def _window(
    array: Array,
    index: Index | None,
    offset: Index | None,
    shape: Shape,
    order: Order,
    steps: Shape | None = None,
) -> _Window:
    if (index is None) == (offset is None):
        raise TileTypeError(
            "give either `index`, counted in tiles, or `offset`, counted in elements"
        )
    extents = _full_rank(array, shape)
    if offset is None:
        what, place, steps = "the index", index, steps or extents
    else:
        what, place, steps = "the offset", offset, (1,) * array.ndim
    scalars = [signed_scalar(each, what) for each in one_per_axis(place, array.ndim, what)]
    offsets = [_scaled(array, scalar, step) for scalar, step in zip(scalars, steps, strict=True)]
    axes = _axes(order, array.ndim)
    inverse = _inverse(axes)
    return _Window(
        tuple(offsets[i] for i in inverse), tuple(extents[i] for i in inverse), axes, not shape
    )


def _scaled(array: Array, index: Tile, step: int) -> Value:
    """`index * step` as an int64 that cannot wrap."""
    value, limit = position(array, index), _FARTHEST // step
    if index.dtype.integers.stop > limit:
        value = apply(
            "maximum", apply("minimum", value, literal(limit, int64)), literal(-limit, int64)
        )
    return value if step == 1 else apply("mul", value, literal(step, int64))


def _count(array: Array, axis: int, step: int) -> Tile:
    length = extent(array, axis)
    count = apply("cdiv", length, literal(min(step, length.dtype.integers[-1]), length.dtype))
    return Tile(count if axis in array.geometry.long_axes else narrowed(count, int32))


def _tile_shape(shape: object) -> Shape:
    if shape is None:
        raise TileTypeError(
            "the tile's `shape` is missing", hint="Write `load(array, index, shape)`."
        )
    return const_shape(shape)


def _full_rank(array: Array, shape: Shape) -> Shape:
    """The extents that a tile has in an array: all 1 for a scalar."""
    if shape and len(shape) != array.ndim:
        raise TileTypeError(
            f"a tile of shape {shape} does not have the rank of {describe(array)}",
            hint="Give the tile one extent per axis of the array, such as (1, n) for a row.",
        )
    return shape or (1,) * array.ndim


def _axes(order: object, rank: int) -> tuple[int, ...]:
    if isinstance(order, str):
        if order not in ("C", "F"):
            raise TileTypeError(f'order must be "C", "F" or a permutation, not {order!r}')
        return tuple(range(rank))[:: 1 if order == "C" else -1]
    given = const_ints(order, "order")
    axes = tuple(const_axis(axis, rank) for axis in given)
    if sorted(axes) != list(range(rank)):
        raise TileTypeError(f"order {given} must name each of the array's {rank} axes once")
    return axes


def _permuted_first(value: Value, axes: tuple[int, ...]) -> Value:
    return permuted(value, (*axes, *range(len(axes), len(value.shape))))


def _inverse(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in range(len(axes)))
