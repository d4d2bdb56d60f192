"""How long a way to multiply would take. Every number here may be an array of them.

A block's loop runs at the pace of the slowest of its tensor cores, its shared memory, its port to
the L2 cache and its ring. Together the blocks are also bound by that cache, by memory and by power.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

LINE = 128  # bytes of a cache line
GROUP_ROWS = 64  # that a warpgroup multiplies at a time
_BAND = 16  # blocks along an axis that run together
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
    slots: Any  # of the ring
    resident: Any  # blocks on a multiprocessor
    has_teams: Any

    @property
    def neighbours(self) -> Any:
        return self.neighbours_down * self.neighbours_across


class Rates(NamedTuple):
    """Microseconds, bytes a microsecond, and factors. `benchmarks/plans.py` fits them."""

    # One trip.
    cycle: float = 0.000677
    teams: float = 1.05  # the factor, where two teams take turns
    shared_memory: float = 0.468
    port: float = 126e3
    straddled_port: float = 0.916
    narrow_port: float = 0.341  # for rows of a tile that are no whole lines
    shared_port: float = 1.02  # the power of the sharers by which those two shrink
    outside_trip: float = 0.887  # what TMA takes to fill a last trip's part past K with zeros
    latency: float = 1.18
    trip_overlap: float = 14.4  # the norm that joins bounds; infinite if nothing ever waited
    # One block's ending.
    block: float = 0.0738
    storing: float = 45.2e3
    short_storing: float = 0.191
    straddled_storing: float = 0.369
    hidden: float = 0.798  # what is left of it where other work overlaps it
    meeting: float = 0.545
    exchange: float = 12.6e3  # between the blocks of a cluster
    relaunch: float = 2.52  # of a cluster, which does one tile
    # The whole card. The cache merges some requests for whole lines, but few from clusters.
    cache: float = 380e3  # for each multiprocessor
    unmerged_cache: float = 2.07  # for a tile that only one block loads
    merging: float = 0.187  # the power of those blocks by which that shrinks
    multicast_cache: float = 5.27
    cache_beside_multicast: float = 2.33
    clustered_cache: float = 5.96
    straddled_cache: float = 6.16
    narrow_cache: float = 6.16
    broken_lines_in_clusters: float = 0.394
    written_cache: float = 1.86
    streamed_cache: float = 1.25
    last_wave: float = 0.619  # how far its idle multiprocessors waste their share of the cache
    memory: float = 0.986  # of its peak
    writing: float = 1.17
    power: float = 0.0406
    shared_memory_power: float = 1.53
    cache_power: float = 0.0111
    multicast_power: float = 0.814
    overlap: float = 5.1
    memory_overlap: float = 4.68
    # One launch.
    start: float = 1.45
    filling: float = 0.27  # the share of its time that the first lap of the ring adds
    grouping: float = 0.388
    suspending: float = 24.1e3
    adding: float = 3.34  # the second kernel, for parts
    each_part: float = 0.035
    parts: float = 4.1e6


def microseconds(way: Way, x: Problem, processors: int, peak: float, rates: Rates) -> Any:
    """`peak` is the memory's, in bytes a microsecond."""
    down, across = np.ceil(x.m / way.rows), np.ceil(x.n / way.columns)
    split, together = way.cluster * way.parts, way.cluster * way.neighbours
    repeated = -down % way.neighbours_down, -across % way.neighbours_across
    blocks = x.batch * split * (down + repeated[0]) * (across + repeated[1])
    trips = np.ceil(x.k_bytes / (way.depth_bytes * split))
    usable = np.maximum(_FILLED[together] * processors // together, 1) * together
    waves = np.where(way.is_streamed, np.maximum(blocks / usable, 1), np.ceil(blocks / usable))

    a = _Operand(way.rows * x.itemsize, x.a_runs_along_k, x.a_straddles, way.neighbours_across)
    b = _Operand(way.columns * x.itemsize, x.b_runs_along_k, x.b_straddles, way.neighbours_down)
    port = (way.rows * a.port(rates) + way.columns * b.port(rates)) * way.depth_bytes / rates.port
    multiplying, sharing, waiting = _trip(way, waves, rates)
    trip = _norm(rates.trip_overlap, multiplying, sharing, waiting, port)
    ending = _ending(way, x, rates)
    between = ending + rates.relaunch * (way.cluster > 1)
    between *= np.where(way.has_teams | (way.resident > 1), rates.hidden, 1)
    last_trip = rates.outside_trip * port * (-x.k_bytes % way.depth_bytes) / way.depth_bytes
    looping = waves * (trips * trip + last_trip) + (waves - 1) * between

    lines = x.m / down * a.cache(way, across, rates) + x.n / across * b.cache(way, down, rates)
    fetching = blocks * lines * x.k_bytes / (split * rates.cache * processors)
    fetching *= (waves * usable / blocks) ** (rates.last_wave * (waves > 1))
    fetching *= rates.streamed_cache**way.is_streamed
    written = x.m * x.n * x.out_itemsize
    fetching += x.batch * written * rates.written_cache / (rates.cache * processors)
    moved = (x.m + x.n) * x.k_bytes + written * rates.writing
    moving = x.batch * moved / (rates.memory * peak)
    energy = rates.power * multiplying + rates.shared_memory_power * sharing
    energy *= rates.multicast_power ** (way.neighbours > 1)
    heating = blocks * trips * energy / processors + rates.cache_power * fetching
    total = _norm(rates.overlap, looping, heating, _norm(rates.memory_overlap, fetching, moving))

    lap = np.minimum(trips, way.slots) * (way.rows + way.columns) * way.depth_bytes / rates.port
    starting = rates.start + rates.filling * lap + rates.grouping * (way.neighbours > 1)
    suspending = way.is_streamed * 4 * way.rows * way.columns / rates.suspending
    each_part = rates.each_part + x.batch * x.m * x.n * 4 / rates.parts
    adding = (way.parts > 1) * (rates.adding + way.parts * each_part)
    return starting + total + suspending + ending + adding


def _norm(power: float, *bounds: Any) -> Any:
    return sum(bound**power for bound in bounds) ** (1 / power)


class _Operand(NamedTuple):
    """What each of its bytes costs."""

    width: Any  # of a tile, in bytes
    runs_along_k: Any
    straddles: Any
    sharers: Any

    @property
    def is_narrow(self) -> Any:
        return (1 - self.runs_along_k) * (self.width % LINE > 0)

    def port(self, rates: Rates) -> Any:
        broken = rates.straddled_port * self.straddles + rates.narrow_port * self.is_narrow
        return 1 + broken / self.sharers**rates.shared_port

    def cache(self, way: Way, users: Any, rates: Rates) -> Any:
        """`users` are the blocks that load each of its tiles."""
        alone = 1 + rates.unmerged_cache / np.minimum(users, _BAND) ** rates.merging
        alone = alone * rates.cache_beside_multicast ** (way.neighbours > 1)
        whole = np.where(self.sharers > 1, rates.multicast_cache, alone)
        whole = np.where(way.cluster > 1, rates.clustered_cache, whole)
        broken = rates.straddled_cache * self.straddles + rates.narrow_cache * self.is_narrow
        broken = broken * rates.broken_lines_in_clusters ** (way.cluster * way.neighbours > 1)
        return (whole + broken) / self.sharers


def _trip(way: Way, waves: Any, rates: Rates) -> tuple[Any, Any, Any]:
    """The time of the tensor cores, of shared memory, and of a slot's way round the ring."""
    multiplying = way.cycles * rates.cycle * rates.teams ** (way.has_teams & (waves > 1))
    # Each group of rows reads all of the other operand, and TMA writes both.
    tall = np.where(way.is_swapped, way.columns, way.rows)
    rows = way.rows * way.columns / GROUP_ROWS + tall + way.rows + way.columns
    sharing = rows * way.depth_bytes / LINE * rates.cycle * rates.shared_memory
    slots = (way.slots - 0.5) * np.minimum(waves, way.resident)
    return multiplying, sharing, (rates.latency + multiplying) / slots


def _ending(way: Way, x: Problem, rates: Rates) -> Any:
    area, is_shared = way.rows * way.columns, way.cluster > 1
    stored = area * np.where(way.parts > 1, 4, x.out_itemsize) / way.cluster
    run = np.where(way.is_swapped, 16, np.minimum(way.columns & -way.columns, 64))  # of a warp
    slower = rates.short_storing * (64 / run - 1) * ~is_shared
    slower += rates.straddled_storing * x.out_straddles
    exchanging = rates.meeting + 4 * area * (1 - 1 / way.cluster) / rates.exchange
    return rates.block + stored * (1 + slower) / rates.storing + is_shared * exchanging
