"""Rows that are packed end to end, such as sequences or the tokens of each expert.

A vector of `ends` cuts the rows into `len(ends) + 1` segments, of which the last has the rest.
The tiles of segment `s` are numbered from `start // tile size + s`. That needs no running sum, and
leaves at most one idle number for each segment.
"""

from __future__ import annotations

import math
from typing import Any

import tile
from tile.kernels.arrays import host_values, require_integers

_AT_ONCE = 1024


def check_ends(ends: tile.ArrayLayout, name: str) -> None:
    require_integers(ends, name)
    if len(ends.shape) != 1:
        raise ValueError(f"{name} must be a vector, but has shape {ends.shape}")


def check_rising(ends: Any, rows: int, name: str) -> None:
    values = [0, *host_values(ends).tolist(), rows]
    if values != sorted(values):
        raise ValueError(f"{name} must never fall, and must lie between 0 and {rows}")


def tile_numbers(rows: int, ends: int, size: int) -> int:
    return rows // size + ends + 1


# The rest runs in kernels.


@tile.kernel
def spoil_unless_rising(results: Any, cuts: Any) -> None:
    """`check_rising` for pairs of ends and rows on a GPU. The results have no gaps, and get NaN."""
    falls, places = tile.zeros(_AT_ONCE, tile.bool_), tile.arange(_AT_ONCE, dtype=tile.int64)
    for ends, rows in cuts:
        for first in range(0, ends.shape[0], _AT_ONCE):
            before, own = (tile.gather(ends, first + places - n).astype(tile.int64) for n in (1, 0))
            falls |= (first + places < ends.shape[0]) & ((own < before) | (own > rows))
    if tile.any(falls):
        for out in results:
            for first in range(0, out.size, _AT_ONCE):
                at = first + places
                out.get_raw_memory().store_offset(at, math.nan, mask=at < out.size)


def span(ends: Any, segment: Any, rows: Any) -> tuple[Any, Any]:
    """The first row of a segment, and the one after its last."""
    start, end = tile.load(ends, segment - 1, ()), tile.load(ends, segment, ())
    return start.astype(tile.int32), end.astype(tile.int32) if segment < ends.shape[0] else rows


def first_number(start: Any, segment: Any, size: int) -> Any:
    return start // size + segment


def find_segment(ends: Any, number: Any, size: int) -> Any:
    """The segment that has the tile with this number."""
    low, high = tile.astile(0), ends.shape[0]
    while low < high:
        middle = (low + high + 1) // 2
        start = tile.load(ends, middle - 1, ()).astype(tile.int32)
        is_reached = first_number(start, middle, size) <= number
        low, high = tile.where(is_reached, middle, low), tile.where(is_reached, high, middle - 1)
    return low
