"""How blocks take the rows of an array: whole if they can, else in pieces."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import PLANS, Shape
from tile.kernels.tiling import count_tiles, row_index, row_tiles


@dataclass(frozen=True)
class Rows:
    """How blocks take the rows of an array, which run along `axes`."""

    shape: Shape
    axes: Shape
    are_whole: bool  # a tile holds whole rows
    dtype: tile.DType  # to compute in


_rows = lru_cache(maxsize=PLANS)(Rows)  # a frozen dataclass is slow to make


@lru_cache(maxsize=PLANS)
def plan_rows(layout: tile.ArrayLayout, axes: Shape, dtype: tile.DType) -> tuple[int, Rows]:
    shape, blocks, pieces = row_tiles(layout, axes)
    return blocks, _rows(shape, axes, pieces <= 1, dtype)


def reader(x: Any, rows: Rows, padding: float) -> Any:
    """The number of pieces in this block's rows, and functions for their indices and values."""

    def index(step: Any) -> Any:
        return row_index(x.shape, rows.shape, rows.axes, step)

    def load(step: Any) -> Any:
        return tile.load(x, index(step), rows.shape, padding_value=padding).astype(rows.dtype)

    if not rows.are_whole:
        return count_tiles(x.shape, rows.shape, rows.axes), index, load
    held = load(0)
    return 1, index, lambda step: held


def per_row(rows: Rows, value: float) -> Any:
    shape = tile.static_eval(tuple(1 if i in rows.axes else n for i, n in enumerate(rows.shape)))
    return tile.full(shape, value, rows.dtype)
