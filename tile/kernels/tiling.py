"""Cutting an array of any rank into tiles, and finding a block's own."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import PLANS, Shape

# In elements.
LONGEST_ROW = 16384  # that a block holds whole
ROW_PIECE = 8192  # of a longer row
SMALLEST_TILE = 2048  # short rows are taken several at a time
CONTIGUOUS_RUN = 64  # kept together in memory, when the rows run across it


def power_of_two(n: int) -> int:
    """The least that is at least `n`. Tiles are rounded up to it, so that few are compiled."""
    return 1 << max(n - 1, 0).bit_length()


def inner_first(layout: tile.ArrayLayout) -> Shape:
    """The axes, from the one whose elements lie closest together."""
    shape, strides = layout.shape, layout.strides
    return tuple(sorted(range(len(shape)), key=lambda i: (shape[i] == 1, abs(strides[i]))))


def grown(shape: Shape, extents: Shape, axes: Iterable[int], size: int) -> Shape:
    """`shape`, stretched along each of `axes` in turn, up to `extents` and to `size` elements."""
    result = list(shape)
    for axis in axes:
        room = max(1, size // math.prod(result))
        result[axis] = min(power_of_two(extents[axis]), result[axis] * room)
    return tuple(result)


@lru_cache(maxsize=PLANS)
def row_tiles(layout: tile.ArrayLayout, axes: Shape) -> tuple[Shape, int, int]:
    """The tile for a reduction along `axes`, and how many lie across the rows and along them."""
    shape = _row_tile(tuple(map(power_of_two, layout.shape)), inner_first(layout), axes)
    counts = [1, 1]
    for axis, extent in enumerate(layout.shape):
        counts[axis in axes] *= -(-extent // shape[axis])
    return shape, counts[0], counts[1]


@lru_cache(maxsize=PLANS)
def _row_tile(extents: Shape, order: Shape, axes: Shape) -> Shape:
    across = [axis for axis in order[:1] if axis not in axes]
    shape = grown((1,) * len(order), extents, across, CONTIGUOUS_RUN)
    whole = math.prod(shape) * math.prod(extents[axis] for axis in axes)
    along = [axis for axis in order if axis in axes]
    shape = grown(shape, extents, along, whole if whole <= LONGEST_ROW else ROW_PIECE)
    return grown(shape, extents, order, SMALLEST_TILE)


def other_axes(rank: int, axes: Shape) -> Shape:
    return tuple(axis for axis in range(rank) if axis not in axes)


# The rest runs in kernels, and on the host too.


def count_tiles(extents: Any, shape: Shape, axes: Shape) -> Any:
    """How many tiles of `shape` cover `extents` along `axes`."""
    if not len(axes):
        return 1
    return tile.cdiv(extents[axes[0]], shape[axes[0]]) * count_tiles(extents, shape, axes[1:])


def unravel(position: Any, counts: Any) -> Any:
    """The index of the item at `position`, in row-major order, of a grid of `counts` items."""
    if len(counts) <= 1:
        return (position,)[: len(counts)]
    return (*unravel(position // counts[-1], counts[:-1]), position % counts[-1])


def tile_index(extents: Any, shape: Shape, axes: Shape, position: Any) -> Any:
    """The index of one of the tiles that `count_tiles` counts. It is 0 along the other axes."""
    along = unravel(
        position, tuple(tile.cdiv(extents[i], shape[i]) for i in tile.static_iter(axes))
    )
    return tuple(
        along[tile.static_eval(axes.index(i))] if tile.static_eval(i in axes) else 0
        for i in tile.static_iter(range(len(shape)))
    )


def row_index(extents: Any, shape: Shape, axes: Shape, step: Any) -> Any:
    """The index of piece `step` of this block's rows, which run along `axes`."""
    first = tile_index(extents, shape, tile.static_eval(other_axes(len(shape), axes)), tile.bid(0))
    moved = tile_index(extents, shape, axes, step)
    return tuple(first[i] + moved[i] for i in tile.static_iter(range(len(shape))))


def along(index: Any, shape: Shape, axis: int) -> Any:
    """The positions along one axis of the elements of the tile at `index`."""
    steps = tile.arange(shape[axis]).reshape((-1,) + (1,) * (len(shape) - axis - 1))
    return index[axis] * shape[axis] + steps


def coordinates(index: Any, shape: Shape, axis: int, positions: Any) -> Any:
    """For a gather: those of the tile at `index`, but with `positions` along one axis."""
    axes = tile.static_eval(tuple(range(len(shape))))
    return tuple(positions if i == axis else along(index, shape, i) for i in axes)
