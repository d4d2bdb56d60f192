"""The backward passes of softmax and the norms.

Each is a kernel, and also a few of PyTorch's operations for when autograd must follow it in turn.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import PLANS, PROCESSORS, Shape, describe, is_followed, wide_float
from tile.kernels.rows import Rows, per_row, plan_rows, reader
from tile.kernels.summing import sum_into
from tile.kernels.tiling import LONGEST_ROW, power_of_two

SMALLEST_TILE = 4096


def _wide(x: Any) -> Any:
    return x if x.element_size() == 8 else x.float()


@tile.kernel
def softmax_gradients(y: Any, d_y: Any, d_x: Any, rows: tile.Constant[Rows]) -> None:
    (steps, index, result), (_, _, pull), total = (
        reader(y, rows, 0),
        reader(d_y, rows, 0),
        per_row(rows, 0),
    )
    for step in range(steps):
        total += tile.sum(result(step) * pull(step), rows.axes, keepdims=True)
    for step in range(steps):
        tile.store(d_x, index(step), (result(step) * (pull(step) - total)).astype(d_x.dtype))


@tile.opaque(lambda result, gradient, dim: tile.empty_like(result))
def softmax_backward(result: Any, gradient: Any, dim: int) -> Any:
    layout, d_input = describe(result, "result"), tile.empty_like(result)
    blocks, rows = plan_rows(layout, (dim % result.ndim,), wide_float(layout.dtype))
    softmax_gradients[blocks](result, gradient, d_input, rows)
    return d_input


def of_softmax(gradient: Any, result: Any, dim: int, dtype: Any) -> Any:
    if not is_followed(result, gradient) and dtype is None:
        return softmax_backward(result, gradient, dim)
    weighted = _wide(gradient) * result
    return weighted - result * weighted.sum(dim, keepdim=True)


@tile.kernel
def norm_gradients(
    x: Any,
    weight: Any,
    d_y: Any,
    d_x: Any,
    sums: Any,
    eps: float,
    SHAPE: tile.Constant[Shape],
    CENTRES: tile.Constant[bool],
) -> None:
    """Of a matrix. Row `bid` of `sums` takes this block's parts of the weight's and bias's."""
    wide, width = tile.static_eval(wide_float(x.dtype)), x.shape[1]
    d_weight = d_bias = tile.zeros(SHAPE[1], wide)
    gain = 1 if weight is None else tile.load(weight, 0, SHAPE[1])

    def mean(values: Any) -> Any:
        return tile.sum(values, 1, keepdims=True) / width.astype(wide)

    for i in range(tile.bid(0), tile.cdiv(x.shape[0], SHAPE[0]), tile.num_blocks(0)):
        rows, pull = (tile.load(each, (i, 0), SHAPE).astype(wide) for each in (x, d_y))
        inward = pull * tile.astype(gain, wide)
        if CENTRES:
            rows = tile.where(tile.arange(SHAPE[1]) < width, rows - mean(rows), 0)
            inward -= mean(inward)
        squares, along = mean(rows * rows), mean(rows * inward)
        scale = tile.rsqrt(squares + tile.astype(eps, wide))
        scale = tile.where((i * SHAPE[0] + tile.arange(SHAPE[0]) < x.shape[0])[:, None], scale, 0)
        found = (inward - rows * (along * scale * scale)) * scale
        tile.store(d_x, (i, 0), found.astype(d_x.dtype))
        d_weight, d_bias = d_weight + tile.sum(pull * rows * scale, 0), d_bias + tile.sum(pull, 0)
    if sums is not None:
        tile.grid_dependency_control_launch_dependents()
        tile.store(sums, (0, tile.bid(0), 0), d_weight[None, None])
        if CENTRES:
            tile.store(sums, (1, tile.bid(0), 0), d_bias[None, None])


@lru_cache(maxsize=PLANS)
def _norm_plan(count: int, width: int) -> tuple[int, Shape]:
    unit = max(power_of_two(width) // 8, 256)
    padded = min(power_of_two(width), tile.cdiv(width, unit) * unit)
    rows = max(SMALLEST_TILE // power_of_two(width), 1)
    blocks = PROCESSORS * (2 if padded <= 6144 else 1)
    return max(min(blocks, tile.cdiv(count, rows)), 1), (rows, padded)


def _norm_results(x: Any, weight: Any, gradient: Any, eps: float, centres: bool, dtype: Any) -> Any:
    sums = None if dtype is None else x.new_empty((1 + centres, x.shape[1]), dtype=dtype)
    return tile.empty_like(x), sums


@tile.opaque(_norm_results)
def norm_backward(x: Any, weight: Any, gradient: Any, eps: float, centres: bool, dtype: Any) -> Any:
    """The gradient of a matrix, and with a `dtype` those of the weight and the bias, as rows."""
    d_x, totals = _norm_results(x, weight, gradient, eps, centres, dtype)
    (blocks, shape), wide = _norm_plan(*x.shape), wide_float(describe(x, "input").dtype)
    sums = None if dtype is None else tile.empty_like(x, (1 + centres, blocks, x.shape[1]), wide)
    norm_gradients[blocks](x, weight, gradient, d_x, sums, eps, shape, centres)
    if dtype is not None:
        sum_into(sums, totals, (1,), wide)
    return d_x, totals


def _followed_norm(x: Any, weight: Any, gradient: Any, eps: float, centres: bool) -> Any:
    x, gradient = _wide(x), _wide(gradient)
    x = x - x.mean(1, keepdim=True) if centres else x
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    unit, pull = x * scale, gradient if weight is None else gradient * weight
    pull = pull - pull.mean(1, keepdim=True) if centres else pull
    d_x = (pull - unit * (pull * unit).mean(1, keepdim=True)) * scale
    return d_x, ((gradient * unit).sum(0), gradient.sum(0))


def of_norm(centres: bool) -> dict[str, Any]:
    def of_all(
        gradient: Any, input: Any, normalized_shape: Any, weight: Any, eps: Any, wanted: Any
    ) -> Any:
        torch = sys.modules["torch"]
        rank = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
        row, wide = input.shape[-rank:], torch.promote_types(input.dtype, torch.float32)
        x, pull = (
            each.reshape(math.prod(input.shape[:-rank]), math.prod(row))
            for each in (input, gradient)
        )
        if weight is not None:  # it may be of another library, or on the host
            weight = torch.as_tensor(weight, device=x.device).reshape(-1)
        eps = torch.finfo(wide).eps if eps is None else float(eps)
        if is_followed(x, pull) or not 0 < x.shape[1] <= LONGEST_ROW:
            d_x, sums = _followed_norm(x, weight, pull, eps, centres)
        else:
            dtype = None if wanted == ("input",) else wide if "bias" in wanted else weight.dtype
            d_x, sums = norm_backward(x, weight, pull, eps, centres, dtype)
        names = [(i, name) for i, name in enumerate(("weight", "bias")) if name in wanted]
        return {"input": d_x.view(input.shape)} | {name: sums[i].view(row) for i, name in names}

    return dict.fromkeys(("input", "weight", "bias")[: 2 + centres], of_all)
