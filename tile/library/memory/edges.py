"""How an array continues past its edges: periodically, mirrored, or as its last element."""

from __future__ import annotations

from tile.dtypes import int64, uint32
from tile.enums import PaddingMode
from tile.library.elementwise.arithmetic import maximum, minimum
from tile.library.values import Tile

Edges = tuple[PaddingMode | None, ...]  # by axis; None where the padding is a constant


def continued(start: Tile, steps: Tile, extent: Tile, mode: PaddingMode, is_large: bool) -> Tile:
    """Where an array has what its continuation has at `start + steps`. The scalars are int64."""
    if mode is PaddingMode.CLAMP:
        return maximum(minimum(start + steps, extent - 1), 0)
    repeats = int(mode is PaddingMode.SYMMETRIC)  # of the element at the edge
    period = maximum(extent if mode is PaddingMode.WRAP else 2 * (extent + (repeats - 1)), 1)
    dtype = int64 if is_large else uint32  # a division of 64 bits is several times as slow
    first, period = (start % period).astype(dtype), period.astype(dtype)
    phase = (first + steps.astype(dtype)) % period
    if mode is not PaddingMode.WRAP:
        phase = minimum(phase, period - repeats - phase)
    return phase.astype(int64)
