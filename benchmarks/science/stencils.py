"""Stencils, as slices of one halo tile. Outside its array a field is zero, or periodic."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

import tile
from benchmarks.science.common import Science, as_records, grid_over
from benchmarks.workloads.workload import Int, Launch, table

RATE = 0.1
EIGHTH_ORDER = -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560  # a second derivative, by distance

VELOCITIES = (0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, -1), (-1, 1)
DOWN, ACROSS = np.array(VELOCITIES, np.float32).T
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4, np.float32)
RELAXATION = 1.2


@tile.kernel
def five_points(a, out, TM: Int, TN: Int):
    i, j = tile.bid(0), tile.bid(1)
    x = tile.load(a, offset=(i * TM - 1, j * TN - 1), shape=(TM + 2, TN + 2))
    centre, around = x[1:-1, 1:-1], x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    tile.store(out, (i, j), centre + RATE * (around - 4 * centre))


@tile.kernel
def five_periodic_points(a, out, TM: Int, TN: Int):
    i, j = tile.bid(0), tile.bid(1)
    rows = (i * TM - 1 + tile.arange(TM + 2)) % a.shape[0]
    columns = (j * TN - 1 + tile.arange(TN + 2)) % a.shape[1]
    x = tile.gather(a, (rows[:, None], columns))
    centre, around = x[1:-1, 1:-1], x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    tile.store(out, (i, j), centre + RATE * (around - 4 * centre))


@tile.kernel
def seven_points(a, out, TL: Int, TM: Int, TN: Int):
    i, j, k = tile.bid(0), tile.bid(1), tile.bid(2)
    x = tile.load(a, offset=(i * TL - 1, j * TM - 1, k * TN - 1), shape=(TL + 2, TM + 2, TN + 2))
    centre = x[1:-1, 1:-1, 1:-1]
    around = x[:-2, 1:-1, 1:-1] + x[2:, 1:-1, 1:-1]
    around += x[1:-1, :-2, 1:-1] + x[1:-1, 2:, 1:-1]
    around += x[1:-1, 1:-1, :-2] + x[1:-1, 1:-1, 2:]
    tile.store(out, (i, j, k), centre + RATE * (around - 6 * centre))


@tile.kernel
def twenty_five_points(a, out, TL: Int, TM: Int, TN: Int):
    i, j, k = tile.bid(0), tile.bid(1), tile.bid(2)
    x = tile.load(a, offset=(i * TL - 4, j * TM - 4, k * TN - 4), shape=(TL + 8, TM + 8, TN + 8))
    centre = x[4:-4, 4:-4, 4:-4]
    total = 3 * EIGHTH_ORDER[0] * centre
    for d in 1, 2, 3, 4:
        around = x[4 - d : 4 - d + TL, 4:-4, 4:-4] + x[4 + d : 4 + d + TL, 4:-4, 4:-4]
        around += x[4:-4, 4 - d : 4 - d + TM, 4:-4] + x[4:-4, 4 + d : 4 + d + TM, 4:-4]
        around += x[4:-4, 4:-4, 4 - d : 4 - d + TN] + x[4:-4, 4:-4, 4 + d : 4 + d + TN]
        total += EIGHTH_ORDER[d] * around
    tile.store(out, (i, j, k), centre + RATE * total)


@tile.kernel
def square_filter(a, weights, out, K: Int, TM: Int, TN: Int):
    i, j = tile.bid(0), tile.bid(1)
    x = tile.load(a, offset=(i * TM - K // 2, j * TN - K // 2), shape=(TM + K - 1, TN + K - 1))
    w = tile.load(weights, (0, 0), (K, K))
    total = sum(w[p, q] * x[p : p + TM, q : q + TN] for p in range(K) for q in range(K))
    tile.store(out, (i, j), total)


@tile.struct
class Cell:
    f: tile.float32[9]


@tile.kernel
def stream_and_collide(before, after, TM: Int, TN: Int):
    i, j = tile.bid(0), tile.bid(1)
    halo = tile.load(before, offset=(i * TM - 1, j * TN - 1), shape=(TM + 2, TN + 2)).f
    arriving = [
        halo[1 - p : 1 - p + TM, 1 - q : 1 - q + TN, k] for k, (p, q) in enumerate(VELOCITIES)
    ]
    f = tile.stack(arriving, -1)
    density = f.sum(-1, keepdims=True)
    u = (f * DOWN).sum(-1, keepdims=True) / density
    v = (f * ACROSS).sum(-1, keepdims=True) / density
    along = DOWN * u + ACROSS * v
    balance = WEIGHTS * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u * u + v * v))
    tile.store(after, (i, j), Cell(f=f + RELAXATION * (balance - f)))


def shifted(xp, a, *steps):
    """What lies `steps` from each element."""
    moved = xp.zeros_like(a)
    to = tuple(slice(max(-step, 0), -step if step > 0 else None) for step in steps)
    moved[to] = a[tuple(slice(max(step, 0), step if step < 0 else None) for step in steps)]
    return moved


@dataclass(frozen=True)
class Stencil(Science):
    """A step of diffusion, by the same second derivative along each axis."""

    shape: tuple = ()
    derivative: tuple = (-2, 1)

    def arrays(self, make):
        return {
            "a": make.normal(*self.shape, dtype=self.dtype),
            "out": make.output(*self.shape, dtype=self.dtype),
        }

    def launches(self, x, **tiles):
        return [Launch(self.kernel, grid_over(self.shape, tiles.values()), x.a, x.out, **tiles)]

    def along(self, xp, a, axis, step):
        return shifted(xp, a, *[0] * axis, step)

    def reference(self, xp, x):
        reach = len(self.derivative) - 1
        total = sum(
            self.derivative[abs(step)] * self.along(xp, x.a, axis, step)
            for axis in range(len(self.shape))
            for step in range(-reach, reach + 1)
        )
        return {"out": x.a + RATE * total}

    def amount(self):
        return 2 * self.itemsize * math.prod(self.shape)

    def small(self):
        shape, extents = ((6, 20), (4, 16)) if len(self.shape) == 2 else ((3, 5, 12), (2, 4, 8))
        return replace(self, shape=shape, tiles=table(" ".join(self.tiles[0]), extents))


class PeriodicStencil(Stencil):
    def along(self, xp, a, axis, step):
        return xp.roll(a, -step, axis)


@dataclass(frozen=True)
class Filter(Stencil):
    width: int = 7

    def arrays(self, make):
        return super().arrays(make) | {"w": make.normal(self.width, self.width, dtype=self.dtype)}

    def launches(self, x, TM, TN):
        grid = grid_over(self.shape, (TM, TN))
        return [Launch(self.kernel, grid, x.a, x.w, x.out, self.width, TM, TN)]

    def reference(self, xp, x):
        half, taps = self.width // 2, itertools.product(range(self.width), repeat=2)
        return {"out": sum(x.w[p, q] * shifted(xp, x.a, p - half, q - half) for p, q in taps)}


class LatticeBoltzmann(Stencil):
    def arrays(self, make):
        return {
            "a": make.uniform(*self.shape, 9, low=0.05, high=0.15),
            "out": make.output(*self.shape, 9, dtype="float32"),
        }

    def launches(self, x, TM, TN):
        cells = as_records(x.a, Cell), as_records(x.out, Cell)
        return [Launch(self.kernel, grid_over(self.shape, (TM, TN)), *cells, TM, TN)]

    def reference(self, xp, x):
        down, across, weights = (xp.asarray(each.copy()) for each in (DOWN, ACROSS, WEIGHTS))
        arriving = [shifted(xp, x.a[..., k], -p, -q) for k, (p, q) in enumerate(VELOCITIES)]
        f = xp.stack(arriving, -1)
        density = f.sum(-1)[..., None]
        u, v = ((f * each).sum(-1)[..., None] / density for each in (down, across))
        along = down * u + across * v
        balance = weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u * u + v * v))
        return {"out": f + RELAXATION * (balance - f)}

    def amount(self):
        return 9 * super().amount()


PLANES = table("TM TN", (32, 128), (16, 256), (8, 256))
BOXES = table("TL TM TN", (8, 8, 64), (4, 16, 64), (4, 8, 128))
DEEP_BOXES = table("TL TM TN", (8, 8, 32), (16, 8, 32), (8, 8, 64))
SINGLE = {"shape": (256, 256, 512)}
DOUBLE = {"shape": (256, 256, 256), "dtype": "float64"}

WORKLOADS = [
    Stencil("stencil_5", five_points, PLANES, shape=(4096, 8192)),
    Stencil("stencil_5_float64", five_points, PLANES, shape=(4096, 4096), dtype="float64"),
    Stencil("stencil_7", seven_points, BOXES, **SINGLE),
    Stencil("stencil_7_float64", seven_points, BOXES, **DOUBLE),
    Stencil("stencil_25", twenty_five_points, DEEP_BOXES, derivative=EIGHTH_ORDER, **SINGLE),
    Stencil(
        "stencil_25_float64", twenty_five_points, DEEP_BOXES, derivative=EIGHTH_ORDER, **DOUBLE
    ),
    PeriodicStencil("periodic_edges", five_periodic_points, PLANES, shape=(4096, 8192)),
    Filter(
        "filter_7x7",
        square_filter,
        table("TM TN", (32, 64), (16, 128)),
        shape=(4096, 4096),
    ),
    LatticeBoltzmann(
        "lattice_boltzmann",
        stream_and_collide,
        table("TM TN", (8, 32), (16, 32)),
        shape=(2048, 2048),
    ),
]
