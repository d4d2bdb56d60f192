"""Sums along any axes. A long sum is split between blocks, and its parts are summed in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import tile
from tile.kernels import gradients
from tile.kernels.arrays import (
    PROCESSORS,
    Shape,
    chosen_dtype,
    describe,
    dtype_of,
    wide_float,
)
from tile.kernels.tiling import count_tiles, other_axes, row_index, row_tiles

ENOUGH_BLOCKS = 16 * PROCESSORS
FEWEST_STEPS = 4  # for a part to be worth its own block


@tile.kernel
def sum_rows(
    x: Any,
    out: Any,
    SHAPE: tile.Constant[Shape],
    AXES: tile.Constant[Shape],
    DTYPE: tile.DType,
    WIDE: tile.DType,
    OURS_IS_NEXT: tile.Constant[bool] = False,
) -> None:
    """Grid axis 1 splits each row into parts, whose sums lie along the first of AXES in `out`."""
    if OURS_IS_NEXT:
        tile.grid_dependency_control_launch_dependents()
    part, parts = tile.bid(1), tile.num_blocks(1)
    pieces = tile.zeros(SHAPE, WIDE)
    for step in range(part, count_tiles(x.shape, SHAPE, AXES), parts):
        piece = tile.load(x, row_index(x.shape, SHAPE, AXES, step), SHAPE)
        pieces += piece.astype(DTYPE).astype(WIDE)
    keeps_axes, first = out.ndim == x.ndim, row_index(x.shape, SHAPE, AXES, 0)
    index = tuple(
        part if tile.static_eval(i in AXES[:1]) else first[i]
        for i in tile.static_iter(range(x.ndim) if keeps_axes else other_axes(x.ndim, AXES))
    )
    tile.store(out, index, tile.sum(pieces, AXES, keepdims=keeps_axes).astype(out.dtype))


def _is_whole(dtype: tile.DType) -> bool:
    return dtype.numpy.kind in "biu"


def sum_into(x: Any, out: Any, axes: Shape, dtype: tile.DType) -> None:
    layout = describe(x, "input")
    shape, blocks, pieces = row_tiles(layout, axes)
    parts = min(ENOUGH_BLOCKS // max(blocks, 1), pieces // FEWEST_STEPS)
    wide = tile.int64 if _is_whole(dtype) else wide_float(dtype)
    if parts <= 1:
        sum_rows[blocks](x, out, shape, axes, dtype, wide)
        return
    extents = tuple(
        parts if i == axes[0] else 1 if i in axes else n for i, n in enumerate(layout.shape)
    )
    with tile.scratch(x, extents, wide) as partial_sums:
        sum_rows[blocks, parts](x, partial_sums, shape, axes, dtype, wide, True)
        sum_into(partial_sums, out, axes, wide)


def _prepare(input: Any, dim: Any, keepdim: bool, dtype: Any) -> tuple[Any, Shape, tile.DType]:
    """An array for the result, the axes to sum along, and the result's dtype."""
    layout = describe(input, "input")
    shape, own = layout.shape, dtype_of(layout)
    chosen = normalize_axis_tuple(() if dim is None else dim, len(shape), "dim")
    axes = tuple(sorted(chosen or range(len(shape))))
    default = tile.int64 if _is_whole(own) else own
    result = default if dtype is None else chosen_dtype(dtype)
    extents = [1 if i in axes else n for i, n in enumerate(shape) if keepdim or i not in axes]
    return tile.empty_like(input, extents, result), axes, result


def _result(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _prepare(input, dim, keepdim, dtype)[0]


@tile.differentiable(input=gradients.of_sum)
@tile.opaque(_result)
def sum(
    input: Any, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """The sum along `dim`, or of everything. The input is first converted to `dtype`, if given.

    Integers and bools give int64 by default. The same input always gives the same bits.
    """
    out, axes, result = _prepare(input, dim, keepdim, dtype)
    sum_into(input, out, axes, result)
    return out
