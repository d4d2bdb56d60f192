"""How `matmul` chooses its tiles, and whether it splits K: by a small model of an H100."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

import tile
from tile.kernels.arrays import PROCESSORS

# Rows, columns and bytes along K of a tile, and the share of the peak rate that it reaches.
# Of equal plans, the first wins.
_TENSOR_CORE_TILES = {
    (128, 256, 128): 1.0,
    (256, 128, 128): 0.97,
    (128, 192, 128): 0.95,
    (128, 128, 128): 0.88,
    (128, 64, 128): 0.62,
    (64, 128, 128): 0.62,
    (64, 64, 256): 0.40,
    (32, 64, 256): 0.19,
    (16, 64, 512): 0.10,
}
_FLOAT32_TILES = {(128, 128, 64): 1.0, (64, 64, 64): 0.6, (16, 64, 256): 0.3}
_FLOAT64_TILES = {(128, 128, 128): 1.0, (64, 64, 128): 0.7, (16, 64, 256): 0.3}

# The tiles for each dtype, and its peak rate in TFLOP/s.
KINDS: dict[tile.DType, tuple[dict[tuple[int, int, int], float], int]] = {
    **dict.fromkeys((tile.float16, tile.bfloat16), (_TENSOR_CORE_TILES, 720)),
    **dict.fromkeys((tile.int8, tile.uint8), (_TENSOR_CORE_TILES, 1300)),
    **dict.fromkeys((tile.float8_e4m3fn, tile.float8_e5m2), (_TENSOR_CORE_TILES, 1300)),
    tile.tfloat32: (_TENSOR_CORE_TILES, 350),
    tile.float32: (_FLOAT32_TILES, 45),
    tile.float64: (_FLOAT64_TILES, 50),
}

_LARGEST: dict[tile.DType, int] = {tile.int8: 128, tile.uint8: 255}
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)
_STEPS_LOST = 4  # to a tile's start and end
_BYTES_PER_MICROSECOND = 2.9e6
_CACHE_BYTES_PER_MICROSECOND = 10e6
_LAUNCH_MICROSECONDS = 3.0


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int


def least_parts(k: int, depth: int, a: tile.DType, b: tile.DType) -> int:
    """The fewest parts into which K must be split, so that no int32 sum can overflow."""
    if a not in _LARGEST:
        return 1
    steps = (2**31 - 1) // (_LARGEST[a] * _LARGEST[b] * depth)
    return -(-k // (steps * depth))


def choose_plan(
    batch: int, m: int, n: int, k: int, dtype: tile.DType, straddles: bool = False
) -> tuple[Tiles, int]:
    """The tiles, and the number of parts into which K is split.

    If the operands' rows straddle cache lines, the L2 cache gets twice the requests.
    """
    return _best(_rounded(batch), _rounded(m), _rounded(n), _rounded(k), dtype, straddles)


def _rounded(n: int) -> int:
    """Up a little, so that a size which changes at each call seldom needs a new plan."""
    if n <= 64:
        return n
    dropped = n.bit_length() - 6 if n < 4096 else 6  # which leaves the count of tiles as it is
    return -(-n >> dropped) << dropped


@lru_cache(maxsize=4096)
def _best(
    batch: int, m: int, n: int, k: int, dtype: tile.DType, straddles: bool
) -> tuple[Tiles, int]:
    plans, (rows, columns, depth, rate, parts) = _candidates(dtype)
    blocks = batch * np.ceil(m / rows) * np.ceil(n / columns) * parts
    work = 2 * rows * columns * depth * (np.ceil(k / (depth * parts)) + _STEPS_LOST)
    multiplying = np.ceil(blocks / PROCESSORS) * work / rate
    reading = batch * (m + n) * k * dtype.itemsize / _BYTES_PER_MICROSECOND
    fetched = blocks * (rows + columns) * k / parts * dtype.itemsize
    fetching = fetched * (1 + straddles) / _CACHE_BYTES_PER_MICROSECOND
    adding = _LAUNCH_MICROSECONDS + parts * (8 * batch * m * n) / _BYTES_PER_MICROSECOND
    microseconds = np.maximum(np.maximum(multiplying, reading), fetching) + adding * (parts > 1)
    microseconds[rows > max(2 * m - 1, rows.min())] = np.inf  # half of it would be padding
    return plans[int(microseconds.argmin())]


@cache
def _candidates(dtype: tile.DType) -> tuple[list[tuple[Tiles, int]], Any]:
    """Every plan, and a row for each of its numbers. A rate is one processor's, per microsecond."""
    table, peak = KINDS[dtype]
    rates = {
        Tiles(rows, columns, depth_bytes // dtype.itemsize): share * peak * 1e6 / PROCESSORS
        for (rows, columns, depth_bytes), share in table.items()
    }
    plans = [(tiles, parts) for tiles in rates for parts in _SPLITS]
    numbers = [(x.rows, x.columns, x.depth, rates[x], parts) for x, parts in plans]
    return plans, tuple(np.array(numbers).T.copy())
