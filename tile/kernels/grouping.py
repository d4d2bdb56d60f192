"""Products of groups of rows with a matrix each, as in a mixture of experts."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    PROCESSORS,
    Shape,
    chosen_dtype,
    describe,
    dtype_of,
    require_floats,
    wide_float,
)
from tile.kernels.segments import (
    check_ends,
    check_rising,
    find_segment,
    first_number,
    span,
    spoil_unless_rising,
    tile_numbers,
)

Layout = tile.ArrayLayout
Tiles = tile.Constant[tuple[int, int, int]]


@tile.kernel
def multiply_groups(
    a: Any, b: Any, ends: Any, out: Any, TILES: Tiles, TRANSPOSED: tile.Constant[bool]
) -> None:
    """`out[rows] = a[rows] @ b[group]`, or TRANSPOSED with `b` in groups. The rest gets zeros."""
    (TM, TN, TK), axis, j = TILES, int(TRANSPOSED), tile.bid(1)
    a, b, order, b_order = (b, a, "F", (0, 2, 1)) if TRANSPOSED else (a, b, "C", "C")
    group = find_segment(ends, tile.bid(0), TM)
    start, end = span(ends, group, a.shape[axis])
    i = tile.bid(0) - first_number(start, group, TM)
    if start + i * TM >= end:
        return
    acc = tile.zeros((TM, TN), tile.static_eval(wide_float(a.dtype)))
    for k in range(tile.cdiv(a.shape[1 - axis], TK) if group < b.shape[0] else 0):
        # Rows of the next group give sums that are not stored.
        x = tile.load(a, offset=(start + i * TM, k * TK), shape=(TM, TK), order=order)
        acc = tile.mma(x, tile.load(b, (group, k, j), (1, TK, TN), order=b_order)[0], acc)
    tile.store(out.slice(axis, start, end), (i, j), acc.astype(out.dtype), order=order)


@tile.kernel
def sum_groups(a: Any, b: Any, ends: Any, out: Any, TILES: Tiles) -> None:
    """`out[group] = a[:, rows] @ b[rows]`."""
    (TM, TN, TK), i, j, group = TILES, tile.bid(0), tile.bid(1), tile.bid(2)
    start, end = span(ends, group, b.shape[0])
    left, right = a.slice(1, start, end), b.slice(0, start, end)
    acc = tile.zeros((TM, TN), tile.static_eval(wide_float(a.dtype)))
    for k in range(tile.cdiv(right.shape[0], TK)):
        acc = tile.mma(tile.load(left, (i, k), (TM, TK)), tile.load(right, (k, j), (TK, TN)), acc)
    tile.store(out, (group, i, j), acc.astype(out.dtype)[None])


def _result_shape(a: Layout, b: Layout, ends: Layout) -> Shape:
    require_floats(dtype_of(a), "grouped_matmul")
    if a.dtype is not b.dtype:
        raise TypeError(f"mat_a and mat_b must have one dtype, not {a.dtype} and {b.dtype}")
    check_ends(ends, "offs")
    ranks, (groups,) = (len(a.shape), len(b.shape)), ends.shape
    if ranks not in ((2, 3), (3, 2), (2, 2)):
        problem = "one must have 2 axes, and the other 2 or 3"
    elif a.shape[-1] != b.shape[-2]:
        problem = f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ"
    elif (*a.shape[:-2], *b.shape[:-2], groups)[0] != groups:
        problem = f"offs has {groups} groups"
    else:
        return *((groups,) if ranks == (2, 2) else ()), a.shape[-2], b.shape[-1]
    raise ValueError(f"cannot multiply groups of shapes {a.shape} and {b.shape}: {problem}")


def _tiles(groups: int, rows: int, columns: int, itemsize: int) -> tuple[int, int, int]:
    """For groups of about so many rows."""
    if itemsize > 2:
        return 16 if rows <= 16 else 64, 64, 128 // itemsize
    if rows <= 12:
        return 16, 64, 128
    if rows <= 48:
        return 64, 128, 128
    fills_card = groups * tile.cdiv(rows, 128) * tile.cdiv(columns, 256) >= PROCESSORS
    return 128, 256 if fills_card and -columns % 256 < max(columns // 8, 128) else 128, 64


@lru_cache(maxsize=PLANS)
def _plan(a: Layout, b: Layout, ends: Layout) -> tuple[Shape, int, Any, Shape, tuple[Any, ...]]:
    """The result's shape, the grouped extent, and the kernel with its grid and constants."""
    shape, (groups,), itemsize = _result_shape(a, b, ends), ends.shape, a.dtype.itemsize
    if len(shape) == 3:
        tiles = _tiles(groups, *shape[1:], itemsize)
        grid = tile.cdiv(shape[1], tiles[0]), tile.cdiv(shape[2], tiles[1]), groups
        return shape, b.shape[0], sum_groups, grid, (tiles,)
    transposed = len(a.shape) == 3
    rows, columns = shape[::-1] if transposed else shape
    tiles = _tiles(groups, rows // max(groups, 1), columns, itemsize)
    blocks = tile_numbers(rows, groups, tiles[0]), tile.cdiv(columns, tiles[1])
    return shape, rows, multiply_groups, blocks, (tiles, transposed)


def _described(mat_a: Any, mat_b: Any, offs: Any) -> tuple[Layout, Layout, Layout]:
    return describe(mat_a, "mat_a"), describe(mat_b, "mat_b"), describe(offs, "offs")


def _empty(like: Any, shape: Shape, dtype: Any) -> Any:
    if dtype is not None:
        require_floats(dtype := chosen_dtype(dtype), "out_dtype")
    return tile.empty_like(like, shape, dtype)


def _result(mat_a: Any, mat_b: Any, offs: Any, *, out_dtype: Any = None) -> Any:
    return _empty(mat_a, _result_shape(*_described(mat_a, mat_b, offs)), out_dtype)


def _of_a(gradient: Any, mat_b: Any, offs: Any) -> Any:
    return grouped_matmul(gradient.to(mat_b.dtype), mat_b.mT, offs)


def _of_b(gradient: Any, mat_a: Any, mat_b: Any, offs: Any) -> Any:
    """It is laid out like `mat_b`, so that autograd need not copy it."""
    gradient = gradient.to(mat_a.dtype)
    if mat_b.stride(-2) == 1 and mat_b.stride(-1) != 1:
        return grouped_matmul(gradient.mT, mat_a, offs).mT
    return grouped_matmul(mat_a.mT, gradient, offs)


@tile.differentiable(autocast=("mat_a", "mat_b"), mat_a=_of_a, mat_b=_of_b)
@tile.opaque(_result)
def grouped_matmul(mat_a: Any, mat_b: Any, offs: Any, *, out_dtype: Any = None) -> Any:
    """PyTorch's `grouped_mm`. Group `i` ends at `offs[i]`, where the next begins.

    (M, K) by (groups, K, N) has groups of rows, and (groups, M, K) by (K, N) groups of columns;
    those past the last group are zero. (M, K) by (K, N) has groups along K, and gives a matrix
    for each.
    """
    layouts = _described(mat_a, mat_b, offs)
    shape, grouped, kernel, grid, constants = _plan(*layouts)
    if layouts[2].on_host:
        check_rising(offs, grouped, "offs")
    out = _empty(mat_a, shape, out_dtype)
    kernel[grid](mat_a, mat_b, offs, out, *constants)
    if not layouts[2].on_host:
        spoil_unless_rising[1]((out,), ((offs, grouped),))
    return out
