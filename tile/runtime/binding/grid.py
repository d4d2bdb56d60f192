"""The grid of a launch."""

from __future__ import annotations

import math
import operator
from typing import Any

Grid = tuple[int, int, int]
MAX_BLOCKS = 2**31 - 1


class GridError(ValueError, OverflowError):
    """A grid's extents are out of range."""


def checked_grid(grid: Any) -> Grid:
    """Three extents, from an integer or a tuple of up to three."""
    try:
        extents = [operator.index(each) for each in (grid if isinstance(grid, tuple) else (grid,))]
    except TypeError:
        raise TypeError(
            f"the grid must be an integer, a tuple of up to three, or a function of the "
            f"arguments that returns one, not {grid!r}; tile.cdiv divides and rounds up"
        ) from None
    if len(extents) > 3:
        raise GridError(f"the grid has at most three axes, not {len(extents)}: {grid}")
    if min(extents, default=0) < 0:
        raise GridError(f"the grid's extents cannot be negative: {grid}")
    if math.prod(extents) > MAX_BLOCKS:
        raise GridError(f"the grid {grid} has {math.prod(extents)} blocks; the limit is 2^31 - 1")
    x, y, z = [*extents, 1, 1, 1][:3]
    return x, y, z
