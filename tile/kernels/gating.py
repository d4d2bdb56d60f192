"""SwiGLU, on two arrays or on the halves of one."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    Shape,
    describe,
    describe_if_given,
    dtype_of,
    require_floats,
    wide_float,
)
from tile.kernels.tiling import count_tiles, grown, tile_index

TILE_SIZE = 2048


def _pair(a: Any, b: Any) -> tuple[Any, Any]:
    if b is not None:
        return a, b
    half = a.shape[-1] // 2
    return a.slice(a.ndim - 1, 0, half), a.slice(a.ndim - 1, half, 2 * half)


@tile.kernel(warps=8)  # one vector of each operand for a thread
def gate(a: Any, b: Any, d_out: Any, out: Any, d_b: Any, SHAPE: tile.Constant[Shape]) -> None:
    """With `d_out` it is the backward pass, and `out` is the gradient of `a`."""
    a, b = _pair(a, b)
    index = tile_index(a.shape, SHAPE, tile.static_eval(tuple(range(a.ndim))), tile.bid(0))
    wide = tile.static_eval(wide_float(a.dtype))
    x, y = tile.load(a, index, SHAPE).astype(wide), tile.load(b, index, SHAPE).astype(wide)
    share = tile.sigmoid(x)
    if d_out is None:
        tile.store(out, index, (x * share * y).astype(out.dtype))
    else:
        pull, (d_a, d_b) = tile.load(d_out, index, SHAPE) * share, _pair(out, d_b)
        tile.store(d_a, index, (pull * y * (1 + x * (1 - share))).astype(d_a.dtype))
        tile.store(d_b, index, (pull * x).astype(d_b.dtype))


def _result_shape(a: tile.ArrayLayout, b: tile.ArrayLayout | None) -> Shape:
    require_floats(dtype_of(a), "swiglu")
    if b is None:
        if not a.shape or a.shape[-1] % 2:
            raise ValueError(
                f"with no b, the last axis of a must have two halves; its shape is {a.shape}"
            )
        return *a.shape[:-1], a.shape[-1] // 2
    if a.dtype is not b.dtype:
        raise TypeError(f"a and b must have one dtype, not {a.dtype} and {b.dtype}")
    if a.shape != b.shape:
        raise ValueError(f"a and b must have one shape, not {a.shape} and {b.shape}")
    return a.shape


@lru_cache(maxsize=PLANS)
def _plan(a: tile.ArrayLayout, b: tile.ArrayLayout | None) -> tuple[Shape, int, Shape]:
    shape = _result_shape(a, b)
    axes = tuple(range(len(shape)))
    # A tile is as wide as leaves no part of it idle at the end of a row.
    width = min(max(shape[-1] & -shape[-1], 256), TILE_SIZE) if shape else 1
    tile_shape = grown((1,) * len(shape), shape, axes[-1:], width)
    tile_shape = grown(tile_shape, shape, (*axes[-2::-1], *axes[-1:]), TILE_SIZE)
    return shape, count_tiles(shape, tile_shape, axes), tile_shape


def _empty_gradients(a: Any, b: Any, gradient: Any) -> tuple[Any, Any]:
    return tile.empty_like(a), None if b is None else tile.empty_like(a)


@tile.differentiable()
@tile.opaque(_empty_gradients)
def swiglu_backward(a: Any, b: Any, gradient: Any) -> tuple[Any, Any]:
    _, blocks, tile_shape = _plan(describe(a, "a"), describe_if_given(b, "b"))
    gradients = _empty_gradients(a, b, gradient)
    gate[blocks](a, b, gradient, *gradients, tile_shape)
    return gradients


def _of_both(a: Any, b: Any, gradient: Any) -> dict[str, Any]:
    return dict(zip("ab", swiglu_backward(a, b, gradient), strict=True))


def _result(a: Any, b: Any = None) -> Any:
    return tile.empty_like(a, _result_shape(describe(a, "a"), describe_if_given(b, "b")))


@tile.differentiable(a=_of_both, b=_of_both)
@tile.opaque(_result)
def swiglu(a: Any, b: Any = None) -> Any:
    """`silu(a) * b`. With no `b`, the two are the halves of the last axis of `a`."""
    shape, blocks, tile_shape = _plan(describe(a, "a"), describe_if_given(b, "b"))
    out = tile.empty_like(a, shape if b is None else None)
    gate[blocks](a, b, None, out, None, tile_shape)
    return out
