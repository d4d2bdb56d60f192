"""Kernels whose data say where their results go."""

import itertools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import tile
from benchmarks.science.common import Science
from benchmarks.workloads.workload import Int, Launch, clear, table

CORNERS = tuple(itertools.product((0, 1), repeat=3))


@tile.kernel
def histogram(values, bins, TN: Int):
    is_real = tile.in_bounds(values, tile.bid(0), TN)
    tile.atomic_add(bins, tile.load(values, tile.bid(0), TN), 1, mask=is_real)


@tile.kernel
def deposit(positions, masses, density, TN: Int):
    position = tile.load(positions, (tile.bid(0), 0), (TN, 3))
    mass = tile.load(masses, tile.bid(0), TN)
    cell = tile.floor(position).astype(tile.int32)
    shares = 1 - (position - cell), position - cell
    for p, q, r in CORNERS:
        share = shares[p][:, 0] * shares[q][:, 1] * shares[r][:, 2]
        tile.atomic_add(density, (cell[:, 0] + p, cell[:, 1] + q, cell[:, 2] + r), mass * share)


@tile.kernel
def keep_positive(values, kept, count, TN: Int):
    x = tile.load(values, tile.bid(0), TN)
    is_kept = (x > 0).astype(tile.int32)
    start = tile.atomic_add(count, 0, is_kept.sum())
    tile.scatter(kept, start + tile.cumsum(is_kept) - 1, x, mask=x > 0)


@tile.kernel
def sum_tiles(values, totals, TN: Int):
    tile.store(totals, tile.bid(0), tile.load(values, tile.bid(0), TN).sum())


@tile.kernel
def scan_totals(totals, COUNT: Int):
    tile.store(totals, 0, tile.cumsum(tile.load(totals, 0, COUNT)))


@tile.kernel
def scan_tiles(values, totals, out, TN: Int):
    i = tile.bid(0)
    tile.store(out, i, tile.load(totals, i - 1, ()) + tile.cumsum(tile.load(values, i, TN)))


@dataclass(frozen=True)
class Stream(Science):
    count: int = 1 << 25

    def small(self):
        return replace(self, count=100, tiles=table("TN", (64,)))


class Histogram(Stream):
    bins = 256
    tolerance = 0

    def arrays(self, make):
        return {
            "values": make.integers(self.bins, self.count),
            "bins": make.output(self.bins, dtype="int32"),
        }

    def launches(self, x, TN):
        return [clear(x.bins), Launch(self.kernel, tile.cdiv(self.count, TN), x.values, x.bins, TN)]

    def reference(self, xp, x):
        return {"bins": xp.bincount(x.values, minlength=self.bins)}

    def amount(self):
        return 4 * self.count


@dataclass(frozen=True)
class CloudInCell(Stream):
    side: int = 128

    def arrays(self, make):
        return {
            "positions": make.uniform(self.count, 3, high=self.side - 1.001),
            "masses": make.uniform(self.count),
            "density": make.output(self.side, self.side, self.side, dtype=self.dtype),
        }

    def launches(self, x, TN):
        arguments = x.positions, x.masses, x.density, TN
        return [clear(x.density), Launch(self.kernel, tile.cdiv(self.count, TN), *arguments)]

    def reference(self, xp, x):
        cell, total = xp.asarray(x.positions, dtype=xp.int32), 0
        shares = 1 - (x.positions - cell), x.positions - cell
        for p, q, r in CORNERS:
            place = ((cell[:, 0] + p) * self.side + cell[:, 1] + q) * self.side + cell[:, 2] + r
            share = shares[p][:, 0] * shares[q][:, 1] * shares[r][:, 2]
            total = total + xp.bincount(place, x.masses * share, self.side**3)
        return {"density": total.reshape(x.density.shape)}

    def amount(self):
        return 16 * self.count + 4 * self.side**3

    def small(self):
        return replace(super().small(), side=4)


class Compaction(Stream):
    """The positive values, in any order."""

    tolerance = 0

    def arrays(self, make):
        return {
            "values": make.normal(self.count, dtype=self.dtype),
            "kept": make.output(self.count, dtype=self.dtype),
            "length": make.output(1, dtype="int32"),
        }

    def launches(self, x, TN):
        arguments = x.values, x.kept, x.length, TN
        return [clear(x.length), Launch(self.kernel, tile.cdiv(self.count, TN), *arguments)]

    def reference(self, xp, x):
        kept = x.values[x.values > 0]
        return {"kept": kept[xp.argsort(kept)], "length": xp.asarray([len(kept)])}

    def results(self, xp, x):
        kept = x.kept[: int((x.values > 0).sum())]
        return SimpleNamespace(kept=kept[xp.argsort(kept)], length=x.length)

    def amount(self):
        return 6 * self.count


class Scan(Stream):
    tolerance = 1e-4

    def arrays(self, make):
        return {
            "values": make.normal(self.count, dtype=self.dtype),
            "totals": make.output(math.ceil(self.count / 64), dtype=self.dtype),
            "out": make.output(self.count, dtype=self.dtype),
        }

    def launches(self, x, TN):
        tiles = tile.cdiv(self.count, TN)
        totals = x.totals[:tiles]
        return [
            Launch(sum_tiles, tiles, x.values, totals, TN),
            Launch(scan_totals, 1, totals, tiles),
            Launch(self.kernel, tiles, x.values, totals, x.out, TN),
        ]

    def reference(self, xp, x):
        return {"out": xp.cumsum(x.values, 0, dtype=xp.float64)}

    def amount(self):
        return 8 * self.count


WORKLOADS = [
    Histogram("histogram", histogram, table("TN", (256,), (1024,), (4096,), (16384,))),
    CloudInCell("cloud_in_cell", deposit, table("TN", (256,), (128,), (1024,)), count=1 << 21),
    Scan("scan", scan_tiles, table("TN", (4096,), (2048,), (8192,))),
    Compaction("compaction", keep_positive, table("TN", (4096,), (2048,), (1024,))),
]
