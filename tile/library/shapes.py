"""Changing the shape of a tile and the order of its axes."""

from __future__ import annotations

import math

from tile.errors import TileTypeError
from tile.ir.types import Shape
from tile.library.builtin import builtin
from tile.library.constants import const_axis, const_ints, const_shape
from tile.library.promotion import Operand, as_value, shape_of
from tile.library.values import Tile
from tile.ops.views import broadcast, permuted, reshaped


@builtin
def reshape(x: Operand, /, shape: int | Shape) -> Tile:
    """The same elements, in row-major order, in a new shape. One extent may be -1."""
    value, extents = as_value(x), const_ints(shape, "shape")
    if extents.count(-1) > 1:
        raise TileTypeError(f"only one extent may be -1, but shape is {extents}")
    if -1 in extents:
        others = math.prod(const_shape(tuple(n for n in extents if n != -1)))
        missing, rest = divmod(value.tile_type.size, others)
        if rest:
            raise TileTypeError(f"cannot reshape {value.shape} to {extents}")
        extents = tuple(missing if n == -1 else n for n in extents)
    return Tile(reshaped(value, const_shape(extents)))


@builtin
def expand_dims(x: Operand, /, axis: int) -> Tile:
    """Add an axis of extent 1, which is axis `axis` of the result."""
    shape = shape_of(x)
    axis = const_axis(axis, len(shape) + 1)
    return reshape(x, (*shape[:axis], 1, *shape[axis:]))


@builtin
def broadcast_to(x: Operand, /, shape: int | Shape) -> Tile:
    """Stretch `x` to `shape`, by NumPy's rule."""
    return Tile(broadcast(as_value(x), const_shape(shape)))


@builtin
def permute(x: Operand, /, axes: tuple[int, ...]) -> Tile:
    """Reorder the axes: axis `k` of the result is axis `axes[k]` of `x`."""
    value = as_value(x)
    order = tuple(const_axis(axis, len(value.shape)) for axis in const_ints(axes, "axes"))
    return Tile(permuted(value, order))


@builtin
def transpose(x: Operand, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
    """Swap two axes. For a matrix, both may be left out."""
    rank = len(shape_of(x))
    if rank < 2:
        raise TileTypeError(f"cannot transpose a tile of shape {shape_of(x)}: it needs two axes")
    if axis0 is None and axis1 is None and rank == 2:
        axis0, axis1 = 0, 1
    if axis0 is None or axis1 is None:
        raise TileTypeError(f"give both axis0 and axis1 to transpose a tile of rank {rank}")
    first, second = const_axis(axis0, rank, "axis0"), const_axis(axis1, rank, "axis1")
    swapped = {first: second, second: first}
    return permute(x, tuple(swapped.get(axis, axis) for axis in range(rank)))
