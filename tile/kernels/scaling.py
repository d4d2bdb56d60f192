"""Products of 8-bit operands with a scale for the whole, for each row, or for each block."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    PROCESSORS,
    Shape,
    chosen_dtype,
    describe,
    describe_if_given,
    dtype_of,
    require_floats,
)
from tile.kernels.gradients import FLOAT8, as_tensor, without_autocast
from tile.kernels.multiplying import matmul

Layout = tile.ArrayLayout
BLOCK = 128


def _block_scales(scales: Any, first: Any, k: Any, count: int, share: int, order: str) -> Any:
    """A column of the scales of `count` rows, with one element for each `share` of them."""
    if not share:
        return tile.load(scales, (0,) * scales.ndim, ()).astype(tile.float32).reshape((1, 1))
    at = first // share, min(k, scales.shape[1 if order == "C" else 0] - 1)
    found = tile.load(scales, offset=at, shape=(tile.cdiv(count, share), 1), order=order)
    return found.astype(tile.float32)


@tile.kernel
def multiply_blocks(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any,
    out: Any,
    TILE: tile.Constant[tuple[int, int]],
    SHARES: tile.Constant[tuple[int, int]],
) -> None:
    """SHARES has how many rows of `a`, and how many columns of `b`, have one scale; 0 is all."""
    (TM, TN), i, j = TILE, tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], BLOCK)):
        x, y = tile.load(a, (i, k), (TM, BLOCK)), tile.load(b, (k, j), (BLOCK, TN))
        if a.dtype is tile.int8:
            part = tile.mma(x, y, tile.zeros((TM, TN), tile.int32)).astype(tile.float32)
        else:
            part = tile.mma(x, y, tile.zeros((TM, TN), tile.float32), use_fast_acc=True)
        left = _block_scales(scale_a, i * TM, k, TM, SHARES[0], "C")
        scale = left * _block_scales(scale_b, j * TN, k, TN, SHARES[1], "F").T
        acc += (part.reshape((TM, scale.shape[1], -1)) * scale[:, :, None]).reshape((TM, TN))
    if bias is not None:
        acc += tile.load(bias, j, TN).astype(tile.float32)
    tile.store(out, (i, j), acc.astype(out.dtype))


def _scaled(acc: Any, scale_a: Any, scale_b: Any, bias: Any = None) -> Any:
    acc = acc.astype(tile.float32) * scale_a.astype(tile.float32) * scale_b.astype(tile.float32)
    return acc if bias is None else acc + bias.astype(tile.float32)


def _share(scale: Shape, extent: int, depth: int, name: str, axis: int) -> int:
    """How many rows of `a` (axis 0) or columns of `b` (axis 1) have one scale. 0 is all."""
    blocks, steps = -(-extent // BLOCK), -(-depth // BLOCK)
    if scale in ((), (1,), (1, 1)):
        return 0
    options = [x[::-1] if axis else x for x in ((extent, 1), (extent, steps), (blocks, steps))]
    if scale not in options:
        raise ValueError(
            f"{name} has shape {scale}, but must be (), {', '.join(map(str, options))}"
        )
    return 1 if scale in options[:2] else BLOCK


def _checked(
    a: Layout, b: Layout, scale_a: Layout, scale_b: Layout, bias: Layout | None
) -> tuple[int, int]:
    if not (a.dtype in FLOAT8 and b.dtype in FLOAT8) and not a.dtype is b.dtype is tile.int8:
        raise TypeError(
            f"scaled_matmul takes two float8 or two int8 matrices, not {a.dtype} and {b.dtype}"
        )
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must be (M, K) and (K, N), not {a.shape} and {b.shape}")
    for name, each in (("scale_a", scale_a), ("scale_b", scale_b), ("bias", bias)):
        if each:
            require_floats(dtype_of(each), name)
    (m, k), n = a.shape, b.shape[1]
    if bias and bias.shape != (n,):
        raise ValueError(f"bias has shape {bias.shape}, but the result has {n} columns")
    return _share(scale_a.shape, m, k, "scale_a", 0), _share(scale_b.shape, n, k, "scale_b", 1)


@lru_cache(maxsize=PLANS)
def _plan(a: Layout, b: Layout, scale_a: Layout, scale_b: Layout, bias: Layout | None) -> Any:
    """The grid and constants of `multiply_blocks`, or None if an epilogue can scale."""
    shares, m, n = _checked(a, b, scale_a, scale_b, bias), a.shape[0], b.shape[1]
    steps = {*scale_a.shape[1:], *scale_b.shape[:-1]} - {1}
    if not steps and BLOCK not in shares and a.dtype is b.dtype:
        return None
    # The largest tiles leave no registers for a scale in each column.
    large = [] if shares[1] == 1 else [(256, 128), (128, 256)] if shares[0] == 1 else [(128, 256)]
    for rows, columns in (*large, (128, 128), (64, 128), (64, 64)):
        grid = tile.cdiv(m, rows), tile.cdiv(n, columns)
        if rows < 2 * m and grid[0] * grid[1] >= 0.7 * PROCESSORS:
            break
    return grid, (rows, columns), shares


def _described(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any) -> tuple[Any, ...]:
    scales = describe(scale_a, "scale_a"), describe(scale_b, "scale_b")
    return describe(a, "a"), describe(b, "b"), *scales, describe_if_given(bias, "bias")


def _empty(a: Any, layouts: tuple[Any, ...], out_dtype: Any) -> Any:
    dtype = tile.bfloat16 if out_dtype is None else chosen_dtype(out_dtype)
    if dtype not in FLOAT8:
        require_floats(dtype, "out_dtype")
    return tile.empty_like(a, (layouts[0].shape[0], layouts[1].shape[1]), dtype)


def _result(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *, out_dtype: Any = None
) -> Any:
    _checked(*(layouts := _described(a, b, scale_a, scale_b, bias)))
    return _empty(a, layouts, out_dtype)


def _blocked_axes(scale: Any, x: Any) -> list[int]:
    return [axis for axis in (0, 1) if scale.shape[axis] not in (1, x.shape[axis])]


def _times_scale(x: Any, scale: Any) -> Any:
    for axis in _blocked_axes(scale, x):
        scale = scale.repeat_interleave(BLOCK, axis).narrow(axis, 0, x.shape[axis])
    return x.float() * scale


def _sum_by_scale(x: Any, scale: Any) -> Any:
    """For each element of `scale`, the sum of the elements of `x` that it covers."""
    for axis in _blocked_axes(scale, x):
        missing = scale.shape[axis] * BLOCK - x.shape[axis]
        x = sys.modules["torch"].nn.functional.pad(x, (0, missing) if axis else (0, 0, 0, missing))
        x = x.unflatten(axis, (scale.shape[axis], BLOCK)).sum(axis + 1)
    return x.sum_to_size(scale.shape)


def _of_factors(
    gradient: Any, a: Any, b: Any, scale_a: Any, scale_b: Any, wanted: Sequence[str]
) -> dict[str, Any]:
    """One product gives the gradient of a scaled operand, and so those of its two factors."""
    torch, found = sys.modules["torch"], {}
    b, scale_a, scale_b = (as_tensor(x, gradient) for x in (b, scale_a, scale_b))
    left, right = (torch.atleast_2d(x).float() for x in (scale_a, scale_b))
    # A scaled operand needs float32's range, so tfloat32 serves the results that have more digits.
    is_coarse = gradient.itemsize == 1 or gradient.dtype == torch.bfloat16
    dtype, compute_dtype = (torch.bfloat16, None) if is_coarse else (torch.float32, tile.tfloat32)
    gradient = gradient.to(dtype)

    def product(pull: Any, other: Any, scale: Any) -> Any:
        other = _times_scale(other, scale).to(dtype)
        with without_autocast(pull):
            return matmul(pull, other, out_dtype=tile.float32, compute_dtype=compute_dtype)

    for name, x, scale, shape in (("a", a, left, scale_a.shape), ("b", b, right, scale_b.shape)):
        if name in wanted or f"scale_{name}" in wanted:
            whole = (
                product(gradient, b.T, right.T) if name == "a" else product(gradient.T, a, left).T
            )
            if name in wanted:
                found[name] = _times_scale(whole, scale)
            if f"scale_{name}" in wanted:
                found[f"scale_{name}"] = _sum_by_scale(whole * x.float(), scale).reshape(shape)
    return found


def _of_bias(gradient: Any) -> Any:
    return gradient.sum(0, dtype=None if gradient.itemsize == 8 else sys.modules["torch"].float32)


@tile.differentiable(
    a=_of_factors, b=_of_factors, scale_a=_of_factors, scale_b=_of_factors, bias=_of_bias
)
@tile.opaque(_result)
def scaled_matmul(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *, out_dtype: Any = None
) -> Any:
    """`(a * scale_a) @ (b * scale_b) + bias`, as in `torch._scaled_mm`. The default is bfloat16.

    `scale_a` has one element, or is (M, 1), (M, K / 128) or (M / 128, K / 128), rounded up. Those
    of `scale_b` are the transposes, with N for M.
    """
    layouts = _described(a, b, scale_a, scale_b, bias)
    plan, out = _plan(*layouts), _empty(a, layouts, out_dtype)
    if plan is None:
        extras = (scale_a, scale_b) if bias is None else (scale_a, scale_b, bias)
        return matmul(a, b, out, epilogue=_scaled, epilogue_args=extras)
    multiply_blocks[plan[0]](a, b, scale_a, scale_b, bias, out, *plan[1:])
    return out
