"""Products with weights of four bits, which are unpacked on their way to the tensor cores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    PROCESSORS,
    Shape,
    describe,
    describe_if_given,
    dtype_of,
    require_floats,
    wide_float,
)
from tile.kernels.multiplying import matmul
from tile.kernels.summing import sum_into
from tile.kernels.tiling import count_tiles, power_of_two, tile_index

Layout = tile.ArrayLayout
# The most rows, and for those the columns and the depth of a tile.
TILES = {16: (64, 512), 32: (64, 256), 64: (64, 256), 128: (64, 128), 256: (128, 64)}
FEWEST_TRIPS = 4  # for a part of K to be worth its own block


@dataclass(frozen=True)
class Tiles:
    rows: Shape  # along each axis of `a` but the last
    columns: int
    depth: int
    group: int  # of weights that share a scale


_tiles = lru_cache(maxsize=PLANS)(Tiles)


def weights_of(weights: Any, j: Any, k: Any, tiles: Tiles, dtype: tile.DType) -> Any:
    (packed, scales, zeros), TN, TK = weights, tiles.columns, tiles.depth
    RUN = math.gcd(tiles.group, TK)  # of weights in this tile that are sure to share a scale

    def per_run(x: Any) -> Any:
        if tile.static_eval(RUN in (tiles.group, TK)):
            found = tile.load(x, offset=(j * TN, k * TK // tiles.group), shape=(TN, TK // RUN))
        else:
            groups = (k * TK + RUN * tile.arange(TK // RUN)) // tiles.group
            found = tile.gather(x, (j * TN + tile.arange(TN)[:, None], groups))
        return found.astype(dtype)[:, :, None]

    pairs = tile.load(packed, (j, k), (TN, TK // 2))[:, :, None]
    codes = tile.cat((pairs & 15, pairs >> 4), axis=2).astype(dtype)
    codes = (
        (codes - 8).reshape((TN, -1, RUN))
        if zeros is None
        else codes.reshape((TN, -1, RUN)) - per_run(zeros)
    )
    return (codes * per_run(scales)).reshape((TN, TK))


@tile.kernel
def multiply_packed(a: Any, weights: Any, out: Any, tiles: tile.Constant[Tiles]) -> None:
    """If `out` has one more axis than `a`, that takes the products of equal parts of K."""
    shape, j, splits = (*tiles.rows, tiles.depth), tile.bid(1), out.ndim > a.ndim
    rows = tile_index(a.shape, shape, tile.static_eval(tuple(range(a.ndim - 1))), tile.bid(0))[:-1]
    first, last = 0, tile.cdiv(a.shape[-1], tiles.depth)
    if splits:
        tile.grid_dependency_control_launch_dependents()
        trips = tile.cdiv(last, out.shape[0])
        first, last = tile.bid(2) * trips, min((tile.bid(2) + 1) * trips, last)
    acc = tile.zeros((math.prod(tiles.rows), tiles.columns), tile.static_eval(wide_float(a.dtype)))
    for k in range(first, last):
        x = tile.load(a, (*rows, k), shape).reshape((-1, tiles.depth))
        acc = tile.mma(x, weights_of(weights, j, k, tiles, a.dtype).T, acc)
    acc = acc.astype(out.dtype).reshape((*tiles.rows, tiles.columns))
    tile.store(out, (tile.bid(2), *rows, j) if splits else (*rows, j), acc[None] if splits else acc)


@tile.kernel
def unpack(weights: Any, out: Any, tiles: tile.Constant[Tiles]) -> None:
    j, k = tile.bid(0), tile.bid(1)
    tile.store(out, (j, k), weights_of(weights, j, k, tiles, out.dtype))


def _result_shape(a: Layout, packed: Layout, scales: Layout, zeros: Layout | None) -> Shape:
    require_floats(dtype_of(a), "int4_matmul")
    require_floats(dtype_of(scales), "scales")
    if packed.dtype is not tile.uint8:
        raise TypeError(f"packed must be uint8, with two weights in each, not {packed.dtype}")
    if len(packed.shape) != 2 or a.shape[-1:] != (2 * packed.shape[1],):
        raise ValueError(
            f"a and packed must be (..., K) and (N, K / 2), not {a.shape} and {packed.shape}"
        )
    n, k = packed.shape[0], a.shape[-1]
    if (
        len(scales.shape) != 2
        or scales.shape[0] != n
        or (k and (not scales.shape[1] or k % scales.shape[1]))
    ):
        raise ValueError(
            f"scales has shape {scales.shape}, but must be ({n}, groups), "
            f"with groups that divide K = {k}"
        )
    if zeros and dtype_of(zeros) and zeros.shape != scales.shape:
        raise ValueError(f"zeros has shape {zeros.shape}, but scales has {scales.shape}")
    return *a.shape[:-1], n


def _row_tile(extents: Shape, size: int) -> Shape:
    """Of `size` rows in all, doubled each time along the axis where that saves most tiles."""
    shape, axes = (1,) * len(extents), tuple(range(len(extents)))
    while axes and math.prod(shape) < size:
        doubled = ((*shape[:i], 2 * shape[i], *shape[i + 1 :]) for i in reversed(axes))
        shape = min(doubled, key=lambda each: count_tiles(extents, each, axes))
    return shape


@lru_cache(maxsize=PLANS)
def _plan(
    a: Layout, packed: Layout, scales: Layout, zeros: Layout | None
) -> tuple[Shape, Shape, Tiles]:
    *extents, n = shape = _result_shape(a, packed, scales, zeros)
    size, k = min(max(power_of_two(math.prod(extents)), 16), 256), a.shape[-1]
    if size == 256 and tile.cdiv(math.prod(extents), 256) * tile.cdiv(n, 128) < 0.7 * PROCESSORS:
        size = 128
    size, (columns, depth) = (
        (size, TILES[size]) if a.dtype.itemsize == 2 else (min(size, 64), (32, 32))
    )
    rows = _row_tile(tuple(extents), size)
    grid = count_tiles(extents, rows, tuple(range(len(rows)))), tile.cdiv(n, columns)
    parts = max(min(PROCESSORS // max(math.prod(grid), 1), k // depth // FEWEST_TRIPS), 1)
    return shape, (*grid, parts), _tiles(rows, columns, depth, k // scales.shape[1] if k else 1)


def _described(a: Any, packed: Any, scales: Any, zeros: Any) -> tuple[Any, ...]:
    weights = (
        describe(packed, "packed"),
        describe(scales, "scales"),
        describe_if_given(zeros, "zeros"),
    )
    return describe(a, "a"), *weights


def _empty_weights(like: Any, packed: Any, scales: Any, zeros: Any) -> Any:
    n, pairs = describe(packed, "packed").shape
    return tile.empty_like(like, (n, 2 * pairs))


@tile.differentiable()
@tile.opaque(_empty_weights)
def unpacked(like: Any, packed: Any, scales: Any, zeros: Any) -> Any:
    out = _empty_weights(like, packed, scales, zeros)
    n, k = out.shape
    tiles = _tiles((), 16, 256, k // describe(scales, "scales").shape[1] if k else 1)
    unpack[tile.cdiv(n, tiles.columns), tile.cdiv(k, tiles.depth)](
        (packed, scales, zeros), out, tiles
    )
    return out


def _of_a(gradient: Any, packed: Any, scales: Any, zeros: Any) -> Any:
    weights = unpacked(gradient.detach(), packed, scales, zeros)
    rows = gradient.reshape(math.prod(gradient.shape[:-1]), len(weights))
    return matmul(rows, weights).view(*gradient.shape[:-1], weights.shape[1])


def _result(a: Any, packed: Any, scales: Any, zeros: Any = None) -> Any:
    return tile.empty_like(a, _result_shape(*_described(a, packed, scales, zeros)))


@tile.differentiable(autocast=("a",), a=_of_a)
@tile.opaque(_result)
def int4_matmul(a: Any, packed: Any, scales: Any, zeros: Any = None) -> Any:
    """`a @ w.T`, where each of `w`, (N, K), is `(code - zero) * scale` in the dtype of `a`.

    A byte of `packed`, (N, K / 2), has the codes of two neighbours, the first in its low half.
    `scales` and `zeros` are (N, groups), for equal runs along K. With no `zeros`, each is 8.
    """
    layouts = _described(a, packed, scales, zeros)
    shape, grid, tiles = _plan(*layouts)
    out, weights = tile.empty_like(a, shape), (packed, scales, zeros)
    if grid[2] == 1:
        multiply_packed[grid](a, weights, out, tiles)
        return out
    wide = wide_float(layouts[0].dtype)
    with tile.scratch(a, (grid[2], *shape), wide) as parts:
        multiply_packed[grid](a, weights, parts, tiles)
        sum_into(parts, out, (0,), wide)
    return out
