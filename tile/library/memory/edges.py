"""How an array continues past its edges: periodically, mirrored, or as its last element."""

from __future__ import annotations

from tile.enums import PaddingMode
from tile.library.elementwise.arithmetic import maximum, minimum
from tile.library.values import Tile

Edges = tuple[PaddingMode | None, ...]  # by axis; None where the padding is a constant


def continued(position: Tile, extent: Tile, mode: PaddingMode | None) -> Tile:
    """Where an array has what its continuation has at `position`. Both are int64."""
    if mode is None:
        return position
    if mode is PaddingMode.CLAMP:
        return maximum(minimum(position, extent - 1), 0)
    if mode is PaddingMode.WRAP:
        return position % maximum(extent, 1)
    repeats = int(mode is PaddingMode.SYMMETRIC)  # of the element at the edge
    period = maximum(2 * (extent + (repeats - 1)), 1)
    phase = position % period
    return minimum(phase, period - repeats - phase)
