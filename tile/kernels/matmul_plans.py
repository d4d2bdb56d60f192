"""The ways in which `matmul` can multiply, and its choice of one for a problem and a card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

import tile
from tile.kernels.matmul_costs import GROUP_ROWS, Problem, Rates, Way, microseconds


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    is_swapped: bool = False  # tensor cores take rows in 64s, but columns in 8s


@dataclass(frozen=True)
class Plan:
    tiles: Tiles
    cluster: int = 1  # blocks that share a tile's K
    parts: int = 1  # of K, which a second kernel adds
    neighbours: tuple[int, int] = (1, 1)  # blocks, down and across, that share their loads
    is_streamed: bool = False


class Card(NamedTuple):
    """What a plan depends on. Host arrays get the defaults, wherever their kernels run."""

    is_hopper: bool = False
    processors: int = 132
    shared_bytes: int = 227 * 1024
    cache_bytes: int = 50 << 20
    bytes_per_second: float = 3.35e12


# Rows, columns and bytes along K of a tile, and the share of the peak rate that it can reach.
Table = dict[tuple[int, int, int], float]
_TENSOR_CORE_TILES: Table = {
    **{(128, columns, 128): 1 for columns in (256, 192, 128, 64)},
    **dict.fromkeys([(256, 128, 128), (64, 128, 128), (64, 64, 256)], 1),
    (32, 64, 256): 0.3,
    (16, 64, 512): 0.2,
}
_FLOAT32_TILES: Table = {(128, 128, 64): 1, (64, 64, 64): 0.6, (16, 64, 256): 0.3}
_FLOAT64_TILES: Table = {(128, 128, 128): 1, (64, 64, 128): 0.7, (16, 64, 256): 0.3}
# For 16-bit floats that TMA moves, on Hopper. With so many, some tile fills the last wave.
FINE_TILES: Table = {
    **{(128, columns, 128): 1 for columns in (256, 224, 192, 160, 128, 96)},
    **{(256, columns, 128): 1 for columns in (160, 144, 128)},
    **{(192, columns, 128): 1 for columns in (192, 160, 128, 96)},
    **{(64, columns, 128): 1 for columns in (192, 160, 128)},
    **{(64, columns, 256): 1 for columns in (128, 96, 64, 32)},
    **{(rows, 256, 128): 1 for rows in (160, 144, 112)},
    **{(rows, 192, 128): 1 for rows in (176, 112)},
    **{(rows, 128, 128): 1 for rows in (240, 208, 176, 160, 144, 112, 96, 80)},
    **{(rows, 128, 256): 1 for rows in (32, 8)},
    **{(rows, 64, 256): 1 for rows in (128, 112, 96, 80, 48, 16)},
    **{(rows, 64, 512): 1 for rows in (32, 16, 8)},
}

# The tiles for each dtype, and a multiprocessor's multiply-adds in a cycle, times the item size.
_ON_TENSOR_CORES = tile.float16, tile.bfloat16, tile.tfloat32, tile.int8, tile.uint8
KINDS: dict[tile.DType, tuple[Table, int]] = {
    **dict.fromkeys(_ON_TENSOR_CORES, (_TENSOR_CORE_TILES, 4096)),
    **dict.fromkeys((tile.float8_e4m3fn, tile.float8_e5m2), (_TENSOR_CORE_TILES, 4096)),
    tile.float32: (_FLOAT32_TILES, 400),
    tile.float64: (_FLOAT64_TILES, 900),
}

_LARGEST: dict[tile.DType, int] = {tile.int8: 128, tile.uint8: 255}
_CLUSTERS, _PARTS = (2, 3, 4, 6, 8), (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_NEIGHBOURS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)
_SCRATCH = 1.5  # microseconds that a plan with such memory must gain, as it costs the host more
_NARROWEST = 32  # elements across a tile, along the axis that runs in memory
_ROOMY_ELEMENTS = 128 * 256  # of a tile that leaves registers for an epilogue
_STAGING_BYTES = 16 * 1024  # for the stores of each warpgroup
_MOST_SLOTS, _ENOUGH_SLOTS = 8, 4
_VECTOR_BYTES, _VECTOR_ROWS = 2048, 4


def least_parts(k: int, depth: int, a: tile.DType, b: tile.DType) -> int:
    """The fewest parts into which K must be split, so that no int32 sum can overflow."""
    if a not in _LARGEST:
        return 1
    steps = (2**31 - 1) // (_LARGEST[a] * _LARGEST[b] * depth)
    return -(-k // (steps * depth))


def vector_tiles(rows: int, k: int, dtype: tile.DType, card: Card) -> Tiles | None:
    """For a matrix of floats times a vector, unless its rows are too few to fill the card."""
    longest = _VECTOR_BYTES // dtype.itemsize
    if dtype.itemsize == 1 or (k > 8 * longest and rows < 2 * _VECTOR_ROWS * card.processors):
        return None
    depth = min(1 << max(k - 1, 15).bit_length(), longest)
    return Tiles(_VECTOR_ROWS * longest // depth, 1, depth)


def rounded(n: int) -> int:
    """Up a little, so that a size which changes at each call seldom needs a new plan."""
    if n <= 8:
        return n
    dropped = 3 if n <= 32 else 4 if n <= 2048 else 6  # which leaves most counts of tiles alone
    return -(-n >> dropped) << dropped


@lru_cache(maxsize=4096)
def choose_plan(
    problem: Problem, dtype: tile.DType, card: Card, is_direct: bool, has_epilogue: bool
) -> Plan:
    """With `is_direct`, TMA can move both operands and the result, and nothing is converted."""
    plans, times = estimates(problem, dtype, card, is_direct, has_epilogue)
    return plans[int(times.argmin())]


def estimates(
    x: Problem, dtype: tile.DType, card: Card, is_direct: bool, has_epilogue: bool
) -> tuple[list[Plan], Any]:
    """Every plan, and its microseconds."""
    is_fine = is_direct and card.is_hopper and dtype.itemsize == 2
    plans, ways = _candidates(dtype, card, is_fine, x.a_runs_along_k, x.b_runs_along_k)
    times = microseconds(ways, x, card.processors, card.bytes_per_second / 1e6, Rates())
    has_parts = ways.parts > 1
    is_crowded = has_epilogue & (ways.rows * ways.columns > _ROOMY_ELEMENTS)
    overflows_cache = has_parts & (ways.parts * (4.0 * x.batch * x.m * x.n) > card.cache_bytes)
    is_half_padding = ways.rows > max(2 * x.m - 1, ways.rows.min())
    has_one_wave = x.batch * x.m * x.n < card.processors * ways.rows * ways.columns
    is_unfit = is_crowded | overflows_cache | is_half_padding | (ways.is_streamed & has_one_wave)
    return plans, np.where(is_unfit, np.inf, times + _SCRATCH * (has_parts | ways.is_streamed))


@cache
def _candidates(
    dtype: tile.DType, card: Card, is_fine: bool, a_runs_along_k: bool, b_runs_along_k: bool
) -> tuple[list[Plan], Way]:
    ways = {}
    for plan in _plans(dtype, is_fine):
        rows, columns = plan.tiles.rows, plan.tiles.columns
        is_narrow = (rows % _NARROWEST and not a_runs_along_k) or (
            columns % _NARROWEST and not b_runs_along_k
        )
        if (way := way_of(plan, dtype, card, is_fine)).slots > 1 and not (is_fine and is_narrow):
            ways[plan] = way
    return list(ways), Way(*map(np.array, zip(*ways.values(), strict=True)))


def _plans(dtype: tile.DType, is_fine: bool) -> Iterator[Plan]:
    for rows, columns, depth_bytes in FINE_TILES if is_fine else KINDS[dtype][0]:
        is_swapped = is_fine and (rows % GROUP_ROWS > 0 or rows > columns == GROUP_ROWS)
        tiles = Tiles(rows, columns, depth_bytes // dtype.itemsize, is_swapped)
        yield Plan(tiles)
        if (rows * columns).bit_count() == 1:
            yield from (Plan(tiles, parts=parts) for parts in _PARTS)
        if is_fine and rows * columns <= _ROOMY_ELEMENTS:
            yield from (Plan(tiles, cluster) for cluster in _CLUSTERS)
        if is_fine and min(rows, columns) >= GROUP_ROWS:
            yield from (Plan(tiles, neighbours=each) for each in _NEIGHBOURS)
        if is_fine and rows * columns >= _ROOMY_ELEMENTS and not is_swapped:
            yield from (Plan(tiles, neighbours=x, is_streamed=True) for x in _NEIGHBOURS[:2])


def way_of(plan: Plan, dtype: tile.DType, card: Card, is_fine: bool) -> Way:
    """A guess at what the compiler makes of a plan. A wrong one costs only time."""
    rows, columns, depth_bytes = (
        plan.tiles.rows,
        plan.tiles.columns,
        plan.tiles.depth * dtype.itemsize,
    )
    (table, peak), area = KINDS[dtype], rows * columns
    rate = peak * (1 if is_fine else table[rows, columns, depth_bytes])
    groups = (columns if plan.tiles.is_swapped else rows) // GROUP_ROWS
    groups = 2 if groups > 3 else max(groups, 1)
    has_teams = 64 * 128 < area <= 128 * 128 and plan.cluster == 1
    staging = card.is_hopper * groups * _STAGING_BYTES * (plan.cluster == 1)

    def slots(blocks: int) -> int:
        room = card.shared_bytes // blocks - 1024 * card.is_hopper
        each = (rows + columns) * depth_bytes
        with_less_staging = min((room - staging // 2) // each, _ENOUGH_SLOTS)
        return min(max((room - staging) // each, with_less_staging), _MOST_SLOTS)

    resident = 2 if groups == 1 and not has_teams and slots(2) >= _ENOUGH_SLOTS else 1
    given = rows, columns, depth_bytes, plan.tiles.is_swapped, plan.cluster, plan.parts
    sharing, cycles = (*plan.neighbours, plan.is_streamed), area * depth_bytes / rate
    return Way(*given, *sharing, cycles, slots(resident), resident, has_teams)
