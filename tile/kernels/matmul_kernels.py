"""The kernels of `matmul`. Their grid is (rows of tiles, columns of tiles, matrices)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tile
from tile.kernels.matmul_plans import Tiles
from tile.kernels.tiling import unravel

Bool = tile.Constant[bool]
Epilogue = Callable[..., Any] | None
# For each epilogue argument, which of its axes have extent 1; or None if it is a number.
Repeats = tile.Constant[Any]
_ROOMY = tile.int64, tile.uint64, tile.uint32, tile.bfloat16, tile.float32, tile.float64


def load_matrix(x: Any, batch: Any, index: Any, shape: tuple[int, int]) -> Any:
    """A tile of the matrix of `x` that broadcasting gives to `batch`."""
    own = batch[len(batch) + 2 - x.ndim :]
    at = tuple(min(own[i], x.shape[i] - 1) for i in tile.static_iter(range(len(own))))
    return tile.load(x, (*at, *index), (1,) * len(at) + shape).reshape(shape)


def matching_tile(x: Any, repeats: Any, index: Any, shape: tuple[int, ...]) -> Any:
    """The tile of `x` at `index`, with `x` broadcast to the result. A number stands for itself."""
    if repeats is None:
        return x
    own_index, own_shape = index[len(index) - x.ndim :], shape[len(shape) - x.ndim :]
    at = tuple(0 if repeats[i] else own_index[i] for i in tile.static_iter(range(x.ndim)))
    extents = tuple(1 if repeats[i] else own_shape[i] for i in tile.static_iter(range(x.ndim)))
    return tile.broadcast_to(tile.load(x, at, extents).reshape(extents[-2:]), shape[-2:])


def finish(acc: Any, out: Any, batch: Any, epilogue: Epilogue, extras: Any, repeats: Any) -> None:
    index, shape = (*batch, tile.bid(0), tile.bid(1)), (1,) * len(batch) + acc.shape
    if epilogue is not None:
        matching = tuple(
            matching_tile(extras[i], repeats[i], index, shape)
            for i in tile.static_iter(range(len(extras)))
        )
        acc = tile.ensure_elementwise(epilogue, acc, *matching)
    tile.store(out, index, tile.broadcast_to(acc, shape).astype(out.dtype))


def sum_dtype(dtype: tile.DType) -> tile.DType:
    if dtype in (tile.int8, tile.uint8):
        return tile.int32
    return tile.float64 if dtype is tile.float64 else tile.float32


@tile.kernel
def multiply(
    a: Any,
    b: Any,
    out: Any,
    tiles: tile.Constant[Tiles],
    dtype: tile.DType | None,
    B_TRANSPOSED: Bool,
    SPLITS_K: Bool = False,
    epilogue: Epilogue = None,
    extras: Any = (),
    repeats: Repeats = (),
    workspace: Any = None,
) -> None:
    """With SPLITS_K, the first axis of `out` takes the products of equal parts of K."""
    if workspace is not None:
        tile.stream_k(workspace)
    i, j, batch = tile.bid(0), tile.bid(1), unravel(tile.bid(2), out.shape[:-2])
    first, last = 0, tile.cdiv(a.shape[-1], tiles.depth)
    if SPLITS_K:
        tile.grid_dependency_control_launch_dependents()  # `add_parts` is next
        steps = tile.cdiv(last, out.shape[0])
        first, last = batch[0] * steps, min((batch[0] + 1) * steps, last)
    shape = (tiles.columns, tiles.rows) if tiles.is_swapped else (tiles.rows, tiles.columns)
    acc = tile.zeros(shape, tile.static_eval(sum_dtype(a.dtype if dtype is None else dtype)))
    for k in range(first, last):
        x = load_matrix(a, batch, (i, k), (tiles.rows, tiles.depth))
        if B_TRANSPOSED:
            y = load_matrix(b, batch, (j, k), (tiles.columns, tiles.depth)).T
        else:
            y = load_matrix(b, batch, (k, j), (tiles.depth, tiles.columns))
        if dtype is not None:
            x, y = x.astype(dtype), y.astype(dtype)
        acc = tile.mma(y.T, x.T, acc) if tiles.is_swapped else tile.mma(x, y, acc)
    finish(acc.T if tiles.is_swapped else acc, out, batch, epilogue, extras, repeats)


@tile.kernel
def multiply_vector(
    a: Any,
    b: Any,
    out: Any,
    tiles: tile.Constant[Tiles],
    epilogue: Epilogue,
    extras: Any,
    repeats: Repeats,
) -> None:
    """For a `b` of one column, which is too little for tensor cores to matter."""
    batch, dtype = unravel(tile.bid(2), out.shape[:-2]), tile.static_eval(sum_dtype(a.dtype))
    acc = tile.zeros((tiles.rows, tiles.depth), dtype)
    for k in range(tile.cdiv(a.shape[-1], tiles.depth)):
        x = load_matrix(a, batch, (tile.bid(0), k), (tiles.rows, tiles.depth))
        y = load_matrix(b, batch, (k, 0), (tiles.depth, 1))
        acc += x.astype(dtype) * y.T.astype(dtype)
    finish(acc.sum(1, keepdims=True), out, batch, epilogue, extras, repeats)


@tile.kernel
def add_parts(
    parts: Any,
    out: Any,
    shape: tile.Constant[tuple[int, int, int]],  # parts that are loaded at once, rows, columns
    epilogue: Epilogue,
    extras: Any,
    repeats: Repeats,
) -> None:
    """Integers are added exactly, and saturate only if they must become int32 again."""
    batch = unravel(tile.bid(2), out.shape[:-2])
    several = tile.zeros(shape, tile.int64 if parts.dtype is tile.int32 else parts.dtype)
    index, box = (*batch, tile.bid(0), tile.bid(1)), (shape[0], *(1,) * len(batch), *shape[1:])
    for group in range(tile.cdiv(parts.shape[0], shape[0])):
        several += tile.load(parts, (group, *index), box).reshape(shape)
    acc = several.sum(0)
    if parts.dtype is tile.int32 and (epilogue is not None or out.dtype not in _ROOMY):
        acc = tile.minimum(tile.maximum(acc, -(2**31)), 2**31 - 1).astype(tile.int32)
    finish(acc, out, batch, epilogue, extras, repeats)
