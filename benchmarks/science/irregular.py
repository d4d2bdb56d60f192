"""Loops whose trips depend on the data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import tile
from benchmarks.science.common import Science, grid_over
from benchmarks.workloads.workload import Int, Launch, table

ESCAPE_STEPS = 256


@tile.kernel
def mandelbrot(out, step, TM: Int, TN: Int):
    i, j = tile.bid(0), tile.bid(1)
    real = (j * TN + tile.arange(TN)) * step - 2
    imaginary = (i * TM + tile.arange(TM))[:, None] * step - 1.5
    x, y = tile.zeros((TM, TN), tile.float32), tile.zeros((TM, TN), tile.float32)
    count, is_bound = tile.zeros((TM, TN), tile.int32), tile.full((TM, TN), True, tile.bool_)
    for _ in range(ESCAPE_STEPS):
        x, y = x * x - y * y + real, 2 * x * y + imaginary
        count += is_bound
        is_bound &= x * x + y * y <= 4
        if not tile.any(is_bound):
            break
    tile.store(out, (i, j), count)


@tile.kernel
def sparse_product(starts, columns, values, x, out, TM: Int, TK: Int):
    first = tile.load(starts, tile.bid(0), TM)
    stop = tile.load(starts, offset=tile.bid(0) * TM + 1, shape=TM)
    total = tile.zeros(TM, tile.float32)
    for k in range(0, (stop - first).max(), TK):
        at = first[:, None] + k + tile.arange(TK)
        is_real = at < stop[:, None]
        factors = tile.gather(x, tile.gather(columns, at, mask=is_real), mask=is_real)
        total += tile.sum(tile.gather(values, at, mask=is_real) * factors, 1)
    tile.store(out, tile.bid(0), total)


@dataclass(frozen=True)
class Mandelbrot(Science):
    side: int = 4096

    unit = "us"
    tolerance = 0.02  # near the set's edge, rounding decides the count

    def arrays(self, make):
        return {"out": make.output(self.side, self.side, dtype="int32")}

    def launches(self, x, TM, TN):
        return [Launch(self.kernel, grid_over(x.out.shape, (TM, TN)), x.out, 3 / self.side, TM, TN)]

    def reference(self, xp, x):
        steps = xp.arange(self.side, dtype=xp.float32) * (3 / self.side)
        c = steps - 2 + 1j * (steps[:, None] - 1.5)
        z, count, is_bound = xp.zeros_like(c), xp.zeros_like(x.out), xp.isfinite(c)
        for _ in range(ESCAPE_STEPS):
            z = xp.where(is_bound, z * z + c, z)
            count += is_bound
            is_bound &= abs(z) <= 2
        return {"out": count}

    def amount(self):
        return 1

    def small(self):
        return replace(self, side=3, tiles=table("TM TN", (4, 8)))


@dataclass(frozen=True)
class SparseProduct(Science):
    """A CSR matrix with random columns, times a vector."""

    rows: int = 1 << 19
    is_skewed: bool = False

    @cached_property
    def lengths(self):
        """About 32 a row. Skewed, half the rows have under 16, and one in a thousand over 500."""
        random = np.random.default_rng(0)
        if self.is_skewed:
            return np.minimum(random.lognormal(2.8, 1.15, self.rows), 4096).astype(int)
        return random.integers(24, 41, self.rows)

    def arrays(self, make):
        items = int(self.lengths.sum())
        return {
            "starts": make.given(np.append(0, self.lengths.cumsum())),
            "columns": make.integers(self.rows, items),
            "values": make.normal(items, dtype=self.dtype),
            "x": make.normal(self.rows, dtype=self.dtype),
            "out": make.output(self.rows, dtype=self.dtype),
        }

    def launches(self, x, TM, TK):
        arguments = x.starts, x.columns, x.values, x.x, x.out, TM, TK
        return [Launch(self.kernel, tile.cdiv(self.rows, TM), *arguments)]

    def reference(self, xp, x):
        rows = xp.searchsorted(x.starts, xp.arange(len(x.values)), side="right") - 1
        return {"out": xp.bincount(rows, x.values * x.x[x.columns], self.rows)}

    def amount(self):
        return 8 * int(self.lengths.sum()) + 12 * self.rows

    def small(self):
        return replace(self, rows=6, tiles=table("TM TK", (4, 16)))


ROWS = table("TM TK", (16, 32), (4, 64), (4, 128))

WORKLOADS = [
    Mandelbrot("mandelbrot", mandelbrot, table("TM TN", (32, 16), (64, 8), (16, 16))),
    SparseProduct("spmv_even_rows", sparse_product, ROWS),
    SparseProduct("spmv_skewed_rows", sparse_product, ROWS, is_skewed=True),
]
