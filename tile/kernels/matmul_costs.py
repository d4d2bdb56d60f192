"""How long a way to multiply would take. Every number here may be an array of them.

A block's loop runs at the pace of the slowest of its tensor cores, its shared memory, its port to
the L2 cache and its ring. Together the blocks are also bound by that cache, by memory and by power.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

LINE = 128  # bytes of a cache line
GROUP_ROWS = 64  # that a warpgroup multiplies at a time
# By their size, the share of the multiprocessors that clusters can fill.
_FILLED = np.array([1, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91])


class Problem(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k_bytes: Any
    itemsize: Any
    out_itemsize: Any
    a_runs_along_k: Any
    b_runs_along_k: Any
    # The share of each array's rows that do not start on a cache line.
    a_straddles: Any
    b_straddles: Any
    out_straddles: Any


class Way(NamedTuple):
    """A plan, and what the compiler makes of it."""

    rows: Any
    columns: Any
    depth_bytes: Any
    is_swapped: Any
    cluster: Any
    parts: Any
    neighbours_down: Any  # which share `b`
    neighbours_across: Any
    is_streamed: Any
    cycles: Any  # of the tensor cores, for one trip
    warpgroups: Any
    slots: Any  # of the ring
    resident: Any  # blocks on a multiprocessor
    has_teams: Any


class Rates(NamedTuple):
    """Microseconds, bytes a microsecond, and factors. `benchmarks/plans.py` fits them."""

    # One trip.
    cycle: float = 0.000574
    lone_warpgroup: float = 0.128  # the slowdown with no other to fill its gaps
    shallow_ring: float = 0.0398
    shared_memory: float = 0.818
    port: float = 166e3
    straddled_port: float = 0.996
    narrow_port: float = 0.436  # for rows of a tile that are no whole lines
    latency: float = 0.792
    # One block's ending.
    block: float = 0.144
    storing: float = 46e3
    short_storing: float = 0.18
    straddled_storing: float = 0.447
    hidden: float = 0.843  # what is left of it where other work overlaps it
    meeting: float = 0.259
    exchange: float = 17.1e3  # between the blocks of a cluster
    relaunch: float = 1.54  # of a cluster, which does one tile
    # The whole card. The cache merges some requests for whole lines, but few from clusters.
    cache: float = 121e3  # for each multiprocessor
    paired_cache: float = 1.45
    clustered_cache: float = 2
    straddled_cache: float = 1.32
    straddled_cache_in_clusters: float = 0.459
    narrow_cache: float = 1.06
    last_wave: float = 0.257  # how far its idle multiprocessors waste their share of the cache
    memory: float = 0.921  # of its peak
    writing: float = 0.898
    power: float = 0.694
    paired_power: float = 0.959
    overlap: float = 2.9  # the norm that joins these bounds; infinite if nothing ever waited
    memory_overlap: float = 5.73  # the same, for the cache and memory
    # One launch.
    start: float = 1.87
    pairing: float = 0.305
    adding: float = 1.04  # the second kernel, for parts
    each_part: float = 0.0702
    parts: float = 2.55e6


def microseconds(way: Way, x: Problem, processors: int, peak: float, rates: Rates) -> Any:
    """`peak` is the memory's, in bytes a microsecond."""
    down, across = np.ceil(x.m / way.rows), np.ceil(x.n / way.columns)
    share_b, share_a = way.neighbours_down, way.neighbours_across
    split, together = way.cluster * way.parts, way.cluster * share_a * share_b
    blocks = x.batch * split * (down + -down % share_b) * (across + -across % share_a)
    trips = np.ceil(x.k_bytes / (way.depth_bytes * split))
    usable = np.maximum(_FILLED[together] * processors // together, 1) * together
    waves = np.where(way.is_streamed, np.maximum(blocks / usable, 1), np.ceil(blocks / usable))

    a_port, a_cache = _loading(way, way.rows * x.itemsize, x.a_runs_along_k, x.a_straddles, rates)
    b_port, b_cache = _loading(
        way, way.columns * x.itemsize, x.b_runs_along_k, x.b_straddles, rates
    )
    port = (way.rows * a_port + way.columns * b_port) * way.depth_bytes / rates.port
    multiplying, trip = _trip(way, np.minimum(waves, way.resident), rates)
    ending = _ending(way, x, rates)
    between = ending + rates.relaunch * (way.cluster > 1)
    between *= np.where(way.has_teams | (way.resident > 1), rates.hidden, 1)
    looping = waves * trips * np.maximum(trip, port) + (waves - 1) * between

    lines = x.m / down * a_cache / share_a + x.n / across * b_cache / share_b
    fetching = blocks * lines * x.k_bytes / (split * rates.cache * processors)
    fetching *= (waves * usable / blocks) ** (rates.last_wave * (waves > 1))
    moved = (x.m + x.n) * x.k_bytes + x.m * x.n * x.out_itemsize * rates.writing
    moving = x.batch * moved / (rates.memory * peak)
    power = rates.power * rates.paired_power ** _multicasts(way)
    heating = power * blocks * trips * multiplying / processors
    total = _norm(rates.overlap, looping, heating, _norm(rates.memory_overlap, fetching, moving))

    each_part = rates.each_part + x.batch * x.m * x.n * 4 / rates.parts
    adding = (way.parts > 1) * (rates.adding + way.parts * each_part)
    return (
        rates.start
        + rates.pairing * _multicasts(way)
        + total
        + ending
        + adding
        + 4 * way.is_streamed
    )


def _multicasts(way: Way) -> Any:
    return 1 * (way.neighbours_down * way.neighbours_across > 1)


def _norm(power: float, *bounds: Any) -> Any:
    return sum(bound**power for bound in bounds) ** (1 / power)


def _loading(way: Way, width: Any, runs_along_k: Any, straddles: Any, rates: Rates) -> Any:
    """What each byte of an operand costs the port, and the cache."""
    is_narrow = (1 - runs_along_k) * (width % LINE > 0)
    port = 1 + rates.straddled_port * straddles + rates.narrow_port * is_narrow
    broken = rates.straddled_cache * straddles + rates.narrow_cache * is_narrow
    whole = np.where(way.cluster > 1, rates.clustered_cache, rates.paired_cache ** _multicasts(way))
    return port, whole + broken * np.where(
        way.cluster + _multicasts(way) > 1, rates.straddled_cache_in_clusters, 1
    )


def _trip(way: Way, together: Any, rates: Rates) -> tuple[Any, Any]:
    """The tensor cores' time, and the trip's, with so many blocks on a multiprocessor."""
    slots = (way.slots - 0.5) * together
    gaps = rates.lone_warpgroup * (way.warpgroups * together == 1) + rates.shallow_ring * (
        slots < 3
    )
    multiplying = way.cycles * rates.cycle * (1 + gaps)
    # Each group of rows reads all of the other operand, and TMA writes both.
    tall = np.where(way.is_swapped, way.columns, way.rows)
    rows = way.rows * way.columns / GROUP_ROWS + tall + way.rows + way.columns
    sharing = rows * way.depth_bytes / LINE * rates.cycle * rates.shared_memory
    waiting = (rates.latency + multiplying) / slots
    return multiplying, np.maximum(np.maximum(multiplying, sharing), waiting)


def _ending(way: Way, x: Problem, rates: Rates) -> Any:
    area, is_shared = way.rows * way.columns, way.cluster > 1
    stored = area * np.where(way.parts > 1, 4, x.out_itemsize) / way.cluster
    run = np.where(way.is_swapped, 16, np.minimum(way.columns & -way.columns, 64))  # of a warp
    slower = rates.short_storing * (64 / run - 1) * ~is_shared
    slower += rates.straddled_storing * x.out_straddles
    exchanging = rates.meeting + 4 * area * (1 - 1 / way.cluster) / rates.exchange
    return rates.block + stored * (1 + slower) / rates.storing + is_shared * exchanging
