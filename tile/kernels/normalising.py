"""Softmax, RMSNorm and LayerNorm. A row is read once if a block can hold it, else once a pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import tile
from tile.kernels import row_gradients
from tile.kernels.arrays import (
    PLANS,
    Shape,
    chosen_dtype,
    describe,
    dtype_of,
    lowest,
    require_floats,
    wide_float,
)
from tile.kernels.rows import Rows, per_row, plan_rows, reader


@tile.kernel
def softmax_rows(x: Any, out: Any, rows: tile.Constant[Rows]) -> None:
    steps, index, load = reader(x, rows, -math.inf)
    top, total = per_row(rows, tile.static_eval(lowest(rows.dtype))), per_row(rows, 0)
    for step in range(steps):
        piece = load(step)
        new_top = tile.maximum(top, tile.max(piece, rows.axes, keepdims=True))
        added = tile.sum(tile.exp(piece - new_top), rows.axes, keepdims=True)
        top, total = new_top, total * tile.exp(top - new_top) + added
    for step in range(steps):
        tile.store(out, index(step), (tile.exp(load(step) - top) * (1 / total)).astype(out.dtype))


@tile.kernel
def normalise_rows(
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
    eps: float,
    rows: tile.Constant[Rows],
    CENTRES: tile.Constant[bool],
) -> None:
    steps, index, load = reader(x, rows, 0)
    width = per_row(rows, 1)
    for axis in tile.static_iter(rows.axes):
        width *= x.shape[axis].astype(rows.dtype)

    def mean_of(values: Any) -> Any:
        total = per_row(rows, 0)
        for step in range(steps):
            total += tile.sum(values(step), rows.axes, keepdims=True)
        return total / width

    mean = mean_of(load) if CENTRES else None

    def centred(step: Any) -> Any:
        if not CENTRES:
            return load(step)
        return tile.where(tile.in_bounds(x, index(step), rows.shape), load(step) - mean, 0)

    def squares(step: Any) -> Any:
        piece = centred(step)
        return piece * piece

    scale = tile.rsqrt(mean_of(squares) + tile.astype(eps, rows.dtype))
    for step in range(steps):
        at, result = index(step), centred(step) * scale
        along_row = at[rows.axes[0] :], rows.shape[rows.axes[0] :]
        if weight is not None:
            result *= tile.load(weight, *along_row).astype(rows.dtype)
        if bias is not None:
            result += tile.load(bias, *along_row).astype(rows.dtype)
        tile.store(out, at, result.astype(out.dtype))


def _softmax_dtype(layout: tile.ArrayLayout, dtype: Any) -> tile.DType:
    result = dtype_of(layout) if dtype is None else chosen_dtype(dtype)
    for each in (dtype_of(layout), result):
        require_floats(each, "softmax")
    return result


def _softmax_result(input: Any, dim: int = -1, dtype: Any = None) -> Any:
    layout = describe(input, "input")
    normalize_axis_index(dim, len(layout.shape))
    return tile.empty_like(input, dtype=_softmax_dtype(layout, dtype))


@tile.differentiable(input=row_gradients.of_softmax)
@tile.opaque(_softmax_result)
def softmax(input: Any, dim: int = -1, dtype: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along `dim`, as an array of `dtype` or else of the input's."""
    layout = describe(input, "input")
    result, axis = _softmax_dtype(layout, dtype), normalize_axis_index(dim, len(layout.shape))
    wide = wide_float(result if result is tile.float64 else layout.dtype)
    blocks, rows = plan_rows(layout, (axis,), wide)
    out = tile.empty_like(input, dtype=result)
    softmax_rows[blocks](input, out, rows)
    return out


def _described(input: Any, shape: Any, weight: Any, bias: Any) -> tuple[Any, Shape, Any, Any]:
    return (
        describe(input, "input"),
        tuple(shape) if isinstance(shape, (tuple, Sequence)) else (shape,),
        None if weight is None else describe(weight, "weight"),
        None if bias is None else describe(bias, "bias"),
    )


def _row_axes(layout: tile.ArrayLayout, row: Shape, weight: Any, bias: Any, centres: bool) -> Shape:
    require_floats(dtype_of(layout), "layer_norm" if centres else "rms_norm")
    for extent in row:
        if not hasattr(extent, "__index__"):
            raise TypeError(f"normalized_shape must be made of integers, not {row}")
    if not row or layout.shape[-len(row) :] != row:
        raise ValueError(
            f"normalized_shape {row} must be the end of the input's shape {layout.shape}"
        )
    for name, own in (("weight", weight), ("bias", bias)):
        if own is not None and own.shape != row:
            raise ValueError(f"{name} has shape {own.shape}, but normalized_shape is {row}")
    return tuple(range(len(layout.shape) - len(row), len(layout.shape)))


@lru_cache(maxsize=PLANS)
def _norm_plan(layout: tile.ArrayLayout, *rest: Any) -> tuple[int, Rows]:
    return plan_rows(layout, _row_axes(layout, *rest), wide_float(layout.dtype))


def _rms_result(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    _row_axes(*_described(input, normalized_shape, weight, None), False)
    return tile.empty_like(input)


def _layer_result(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = None
) -> Any:
    _row_axes(*_described(input, normalized_shape, weight, bias), True)
    return tile.empty_like(input)


def _normalise(
    input: Any, shape: int | Sequence[int], weight: Any, bias: Any, eps: float, centres: bool
) -> Any:
    blocks, rows = _norm_plan(*_described(input, shape, weight, bias), centres)
    out = tile.empty_like(input)
    normalise_rows[blocks](input, weight, bias, out, float(eps), rows, centres)
    return out


@tile.differentiable(**row_gradients.of_norm(centres=False))
@tile.opaque(_rms_result)
def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axes.

    By default `eps` is the machine epsilon of float32, or of float64 for a float64 input.
    """
    if eps is None:
        eps = 2.0 ** -wide_float(dtype_of(describe(input, "input"))).fraction_bits
    return _normalise(input, normalized_shape, weight, None, eps, centres=False)


@tile.differentiable(**row_gradients.of_norm(centres=True))
@tile.opaque(_layer_result)
def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axes."""
    return _normalise(input, normalized_shape, weight, bias, eps, centres=True)
