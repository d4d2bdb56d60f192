"""Copies that permute axes, convert and pad."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import tile
from tile.kernels import gradients
from tile.kernels.arrays import PLANS, Shape, describe
from tile.kernels.tiling import count_tiles, grown, inner_first, tile_index

TILE_SIZE = 4096
SHORT_RUN, LONG_RUN = 64, 256  # elements that a tile takes in a row, where it can


@tile.kernel
def copy_tiles(
    x: Any,
    out: Any,
    ORDER: tile.Constant[Shape],
    SHAPE: tile.Constant[Shape],
    OURS_IS_NEXT: tile.Constant[bool],
) -> None:
    if OURS_IS_NEXT:
        tile.grid_dependency_control_launch_dependents()
    index = tile_index(out.shape, SHAPE, tile.static_eval(tuple(range(out.ndim))), tile.bid(0))
    tile.store(out, index, tile.load(x, index, SHAPE, order=ORDER).astype(out.dtype))


def copy(x: Any, out: Any, order: Shape | None = None, *, ours_is_next: bool = False) -> None:
    """Axis `i` of `out` takes axis `order[i]` of `x`. Where `out` is larger, it gets zeros."""
    blocks, order, shape = _plan(describe(x, "x"), describe(out, "out"), order)
    copy_tiles[blocks](x, out, order, shape, ours_is_next)


@lru_cache(maxsize=PLANS)
def _plan(
    source: tile.ArrayLayout, target: tile.ArrayLayout, order: Shape | None
) -> tuple[int, Shape, Shape]:
    axes = tuple(range(len(target.shape)))
    order, written = order or axes, list(inner_first(target))
    # A tile is long both where it is read and where it is written.
    read = [order.index(axis) for axis in inner_first(source)[:1]]
    run = LONG_RUN if read == written[:1] else SHORT_RUN
    shape = grown((1,) * len(axes), target.shape, read, run)
    shape = grown(shape, target.shape, [i for i in written if i not in read] + read, TILE_SIZE)
    return count_tiles(target.shape, shape, axes), order, shape


def _swapped(rank: int, dim0: int, dim1: int) -> Shape:
    first, second = (normalize_axis_index(dim, rank) for dim in (dim0, dim1))
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))


def _result(input: Any, dim0: int, dim1: int) -> Any:
    shape = describe(input, "input").shape
    return tile.empty_like(input, [shape[axis] for axis in _swapped(len(shape), dim0, dim1)])


@tile.differentiable(input=gradients.of_transpose)
@tile.opaque(_result)
def transpose(input: Any, dim0: int, dim1: int) -> Any:
    """A row-major copy of `input` with two axes swapped."""
    out = _result(input, dim0, dim1)
    copy(input, out, _swapped(len(out.shape), dim0, dim1))
    return out
