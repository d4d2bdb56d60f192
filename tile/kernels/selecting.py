"""The best `k` along an axis. Each piece of a long row gives its own, and they meet in rounds."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

import tile
from tile.kernels.arrays import FLOATS, PLANS, Shape, describe, dtype_of, is_followed
from tile.kernels.tiling import (
    along,
    coordinates,
    count_tiles,
    grown,
    inner_first,
    other_axes,
    power_of_two,
    row_index,
)

PIECE, LONGEST_ROW, SMALLEST_TILE = 2048, 4096, 256  # in elements
MERGED = 256  # that a block places


class Best(NamedTuple):
    values: Any
    indices: Any


def _worst(dtype: tile.DType, largest: bool) -> Any:
    """Padding that nothing is worse than. Of equals, the earlier wins."""
    if dtype in FLOATS:
        return -math.inf if largest else math.nan
    return dtype.integers[0 if largest else -1]


@tile.kernel
def select(
    x: Any,
    sources: Any,
    values: Any,
    indices: Any,
    SHAPE: tile.Constant[Shape],
    AXIS: tile.Constant[int],
    K: tile.Constant[int],
    LARGEST: tile.Constant[bool],
) -> None:
    """Grid axis 1 has the pieces of a row. `sources` has the indices from the round before."""
    index, padding = (
        row_index(x.shape, SHAPE, (AXIS,), tile.bid(1)),
        tile.static_eval(_worst(x.dtype, LARGEST)),
    )
    best, at = tile.topk(tile.load(x, index, SHAPE, padding_value=padding), K, AXIS, LARGEST)
    at += tile.bid(1) * SHAPE[AXIS]
    if sources is not None:
        at = tile.gather(sources, coordinates(index, SHAPE, AXIS, at))
    tile.store(values, index, best)
    tile.store(indices, index, at)


@tile.kernel
def merge_runs(
    x: Any,
    sources: Any,
    values: Any,
    indices: Any,
    run: int,
    SHAPE: tile.Constant[Shape],
    AXIS: tile.Constant[int],
    LARGEST: tile.Constant[bool],
) -> None:
    """Joins sorted runs in pairs. An element bisects for how many of the other run precede it."""
    index, size = row_index(x.shape, SHAPE, (AXIS,), tile.bid(1)), SHAPE[AXIS]
    own, start = tile.load(x, index, SHAPE), tile.bid(1) * size // run * run
    is_second = start // run % 2 == 1
    other = start - run if is_second else start + run
    low = tile.zeros(SHAPE, tile.int32)
    high, reach = low + max(min(run, x.shape[AXIS] - other), 0), run
    while reach:
        middle = (low + high) // 2
        rival = tile.gather(x, coordinates(index, SHAPE, AXIS, other + middle))
        precedes = ~_beats(own, rival, LARGEST) if is_second else _beats(rival, own, LARGEST)
        precedes &= low < high
        low, high, reach = (
            tile.where(precedes, middle + 1, low),
            tile.where(precedes, high, middle),
            reach // 2,
        )
    place = along(index, SHAPE, AXIS)
    at, is_real = (
        coordinates(index, SHAPE, AXIS, place - start + min(start, other) + low),
        place < x.shape[AXIS],
    )
    tile.scatter(values, at, own, mask=is_real)
    tile.scatter(indices, at, tile.load(sources, index, SHAPE), mask=is_real)


def _beats(a: Any, b: Any, largest: bool) -> Any:
    greater, lesser = (a, b) if largest else (b, a)
    return (greater > lesser) | ((greater != greater) & (lesser == lesser))  # NaN is the greatest


@lru_cache(maxsize=PLANS)
def _tiles(
    extents: Shape, order: Shape, axis: int, piece: int, least: int = SMALLEST_TILE
) -> tuple[Shape, Shape]:
    """The grid and the tile."""
    shape = tuple(piece if i == axis else 1 for i in range(len(extents)))
    across = [i for i in order if i != axis]
    shape = grown(shape, extents, across, least if order[0] == axis else PIECE)
    rows = count_tiles(extents, shape, other_axes(len(shape), (axis,)))
    return (rows, tile.cdiv(extents[axis], piece)), shape


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return *shape[:axis], extent, *shape[axis + 1 :]


def _select(x: Any, sources: Any, out: Best, axis: int, k: int, largest: bool) -> None:
    layout = describe(x, "input")
    length, order = layout.shape[axis], inner_first(layout)
    if length <= LONGEST_ROW and k <= PIECE // 4:
        grid, shape = _tiles(layout.shape, order, axis, power_of_two(length))
        return select[grid](x, sources, *out, shape, axis, k, largest)
    # If a round would leave too many, the pieces are sorted whole.
    kept = k if k <= PIECE // 4 else PIECE
    grid, shape = _tiles(layout.shape, order, axis, PIECE)
    extents = _with_extent(layout.shape, axis, grid[1] * k if kept == k else length)
    with (
        tile.scratch(x, extents, layout.dtype) as values,
        tile.scratch(x, extents, tile.int32) as places,
    ):
        select[grid](x, sources, values, places, shape, axis, kept, largest)
        if k <= PIECE // 4:
            _select(values, places, out, axis, k, largest)
        else:
            _merge(values, places, out, axis, PIECE, largest)


def _merge(x: Any, sources: Any, out: Best, axis: int, run: int, largest: bool) -> None:
    layout = describe(x, "input")
    grid, shape = _tiles(layout.shape, inner_first(layout), axis, MERGED)
    if 2 * run >= layout.shape[axis]:
        return merge_runs[grid](x, sources, *out, run, shape, axis, largest)
    with (
        tile.scratch(x, layout.shape, layout.dtype) as values,
        tile.scratch(x, layout.shape, tile.int32) as places,
    ):
        merge_runs[grid](x, sources, values, places, run, shape, axis, largest)
        _merge(values, places, out, axis, 2 * run, largest)


def _result(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Best:
    layout = describe(input, "input")
    if (dtype := dtype_of(layout)) not in FLOATS and dtype.numpy.kind not in "iu":
        raise TypeError(f"topk takes integers and {', '.join(map(str, FLOATS))}, not {dtype}")
    axis = normalize_axis_index(dim, len(layout.shape))
    if not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    if not 0 <= k <= layout.shape[axis]:
        raise ValueError(f"k is {k}, but there are {layout.shape[axis]} elements along axis {dim}")
    shape = _with_extent(layout.shape, axis, k)
    return Best(tile.empty_like(input, shape), tile.empty_like(input, shape, tile.int64))


def _saving(*args: Any, **options: Any) -> Any:
    """Only the indices, so that the values may be changed in place."""
    best = topk(*args, **options)
    return best, (best.indices.detach(),)


@tile.kernel
def spread(
    values: Any,
    indices: Any,
    out: Any,
    SHAPE: tile.Constant[Shape],
    AXIS: tile.Constant[int],
    K: tile.Constant[int],
) -> None:
    """Zeros, but for `values` at `indices`. A block clears a piece, then looks at K at a time."""
    index = row_index(out.shape, SHAPE, (AXIS,), tile.bid(1))
    tile.store(out, index, tile.zeros(SHAPE, out.dtype))
    few = _with_extent(SHAPE, AXIS, K)
    for step in range(tile.cdiv(values.shape[AXIS], K)):
        at = _with_extent(index, AXIS, step)
        places = tile.load(indices, at, few, padding_value=-1)
        is_own = places // SHAPE[AXIS] == tile.bid(1)
        tile.scatter(
            out, coordinates(index, SHAPE, AXIS, places), tile.load(values, at, few), mask=is_own
        )


def _empty_gradient(values: Any, indices: Any, shape: Shape, axis: int) -> Any:
    return tile.empty_like(values, shape)


@tile.opaque(_empty_gradient)
def topk_backward(values: Any, indices: Any, shape: Shape, axis: int) -> Any:
    out = _empty_gradient(values, indices, shape, axis)
    order, piece = inner_first(describe(out, "out")), min(power_of_two(shape[axis]), LONGEST_ROW)
    grid, tile_shape = _tiles(shape, order, axis, piece, PIECE)
    spread[grid](
        values, indices, out, tile_shape, axis, min(power_of_two(values.shape[axis]), MERGED)
    )
    return out


def _of_input(gradient: Best, saved: Any, shape: Shape, dim: int) -> Any:
    if is_followed(gradient.values, *saved):
        return gradient.values.new_zeros(shape).scatter(dim, saved[0], gradient.values)
    return topk_backward(gradient.values, saved[0], tuple(shape), dim % len(shape))


@tile.differentiable(forward=_saving, input=_of_input)
@tile.opaque(_result)
def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Best:
    """The `k` largest or smallest `values` along `dim`, best first, and their int64 `indices`.

    NaN counts as the greatest, and of equal values the earlier comes first.
    """
    best = _result(input, k, dim)
    if k:
        axis = normalize_axis_index(dim, len(describe(input, "input").shape))
        _select(input, None, best, axis, operator.index(k), bool(largest))
    return best
