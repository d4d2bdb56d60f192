"""Attention, as online softmax in program order. The compiler pipelines it."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    Shape,
    check_output,
    describe,
    dtype_of,
    locate,
    lowest,
    require_floats,
    wide_float,
)
from tile.kernels.copying import copy

Int = tile.Constant[int]
LOG2_E = math.log2(math.e)

# Queries and keys in a tile, by bytes in an element and head size. A head is padded up to one.
TILES = {
    2: {64: (192, 128), 128: (128, 128), 256: (128, 64)},
    4: {64: (64, 64), 128: (64, 32), 256: (32, 32)},
    8: {64: (32, 32), 128: (32, 32), 256: (16, 16)},
}


@tile.kernel
def attend(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    scale: float,
    CAUSAL: tile.Constant[bool],
    D: Int,
    TM: Int,
    TN: Int,
) -> None:
    """`scale` gives the scores in powers of two."""
    i, head, batch = tile.bid(0), tile.bid(1), tile.bid(2)
    kv_head, length = head // (q.shape[1] // k.shape[1]), k.shape[2]
    dtype = tile.static_eval(wide_float(q.dtype))
    queries = tile.load(q, (batch, head, i, 0), (1, 1, TM, D)).reshape((TM, D))
    rows = i * TM + tile.arange(TM, dtype=tile.int32)[:, None]

    top = tile.full((TM, 1), tile.static_eval(lowest(dtype)), dtype)  # of each row's scores so far
    total = tile.zeros((TM, 1), dtype)  # of its weights, which are relative to `top`
    acc = tile.zeros((TM, D), dtype)
    for j in range(tile.cdiv(min((i + 1) * TM, length) if CAUSAL else length, TN)):
        keys = tile.load(k, (batch, kv_head, j, 0), (1, 1, TN, D)).reshape((TN, D))
        scores = tile.mma(queries, keys.T, tile.zeros((TM, TN), dtype))
        columns = j * TN + tile.arange(TN, dtype=tile.int32)[None, :]
        visible = (columns < length) & (columns <= rows) if CAUSAL else columns < length
        scores = tile.where(visible, scores * scale, -math.inf)

        new_top = tile.maximum(top, tile.max(scores, axis=1, keepdims=True))
        weights, shrink = tile.exp2(scores - new_top), tile.exp2(top - new_top)
        top, total = new_top, total * shrink + tile.sum(weights, axis=1, keepdims=True)
        values = tile.load(v, (batch, kv_head, j, 0), (1, 1, TN, D)).reshape((TN, D))
        acc = tile.mma(weights.astype(v.dtype), values, acc * shrink)

    result = acc * tile.where(total == 0, 0, 1 / total)  # with no keys, the result is zero
    tile.store(out, (batch, head, i, 0), result.astype(out.dtype)[None, None])


def _result(q: Any, k: Any, v: Any, out: Any = None, **options: Any) -> Any:
    shape = _result_shape(describe(q, "q"), describe(k, "k"), describe(v, "v"))
    if out is None:
        return tile.empty_like(q, shape)
    check_output(describe(out, "out"), shape)
    return out


@tile.differentiable()
@tile.opaque(_result)
def attention(
    q: Any, k: Any, v: Any, out: Any = None, *, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, on arrays of (batch, heads, length, head size).

    `k` and `v` may have fewer heads, each shared by a run of query heads. With `causal`, query
    `i` sees keys 0 to `i`. `scale` is `1 / sqrt(head size)` by default.
    """
    (queries, at_q), (keys, at_k), (values, at_v) = locate(q, "q"), locate(k, "k"), locate(v, "v")
    shape, grid, size, rows, columns = _plan(queries, keys, values)
    if out is None:
        out = tile.empty_like(q, shape)
    else:
        target, at = locate(out, "out")
        check_output(target, shape)
        overlaps = target.overlaps
        if overlaps(queries, at_q - at) or overlaps(keys, at_k - at) or overlaps(values, at_v - at):
            with tile.scratch(q, shape, dtype_of(target)) as result:
                copy(attention(q, k, v, result, causal=causal, scale=scale), out)
            return out
    scale = (queries.shape[3] or 1) ** -0.5 if scale is None else float(scale)
    attend[grid](q, k, v, out, scale * LOG2_E, bool(causal), size, rows, columns)
    return out


@lru_cache(maxsize=PLANS)
def _plan(
    q: tile.ArrayLayout, k: tile.ArrayLayout, v: tile.ArrayLayout
) -> tuple[Shape, Shape, int, int, int]:
    """The result's shape, the grid, the padded head size, and a tile's queries and keys."""
    batch, heads, length, value_size = shape = _result_shape(q, k, v)
    tiles, needed = TILES[q.dtype.itemsize], max(q.shape[3], value_size)
    for size, (rows, columns) in tiles.items():
        if size >= needed:
            return shape, (-(-length // rows), heads, batch), size, rows, columns
    raise ValueError(f"attention takes head sizes of up to {max(tiles)}")


def _result_shape(q: tile.ArrayLayout, k: tile.ArrayLayout, v: tile.ArrayLayout) -> Shape:
    require_floats(dtype_of(q), "attention")
    if not q.dtype is k.dtype is v.dtype:
        raise TypeError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype}, {v.dtype}")
    _check_shapes(q.shape, k.shape, v.shape)
    return *q.shape[:3], v.shape[3]


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if not len(q) == len(k) == len(v) == 4:
        problem = "each must be (batch, heads, length, head size)"
    elif k[:3] != v[:3]:
        problem = "k and v must have the same batch, heads and length"
    elif (q[0], q[3]) != (k[0], k[3]):
        problem = "q and k must have the same batch and head size"
    elif q[1] and (not k[1] or q[1] % k[1]):
        problem = "the heads of q must be a multiple of those of k"
    else:
        return
    raise ValueError(f"q, k and v have shapes {q}, {k} and {v}: {problem}")
