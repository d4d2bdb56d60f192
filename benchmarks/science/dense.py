"""Dense linear algebra: many small matrices, and one large complex product."""

from dataclasses import dataclass, replace

import tile
from benchmarks.science.common import Science, grid_over
from benchmarks.workloads.workload import Int, Launch, table


@tile.kernel
def cholesky(matrices, factors, N: Int, TB: Int):
    a = tile.load(matrices, (tile.bid(0), 0, 0), (TB, N, N))
    lower = tile.zeros((TB, N, N), a.dtype)
    for k in range(N):
        column = tile.where(tile.arange(N) >= k, a[:, :, k] / tile.sqrt(a[:, k, k, None]), 0)
        lower[:, :, k] = column
        a -= column[:, :, None] * column[:, None, :]
    tile.store(factors, (tile.bid(0), 0, 0), lower)


@tile.kernel
def substitute(matrices, sides, solutions, N: Int, TB: Int):
    lower = tile.load(matrices, (tile.bid(0), 0, 0), (TB, N, N))
    rest = tile.load(sides, (tile.bid(0), 0), (TB, N))
    x = tile.zeros((TB, N), rest.dtype)
    for k in range(N):
        x[:, k] = rest[:, k] / lower[:, k, k]
        rest -= lower[:, :, k] * x[:, k, None]
    tile.store(solutions, (tile.bid(0), 0), x)


@tile.kernel
def complex_product(a, b, c, TM: Int, TN: Int, TK: Int):
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), c.dtype)
    for k in range(tile.cdiv(a.shape[1], TK)):
        acc += tile.load(a, (i, k), (TM, TK)) @ tile.load(b, (k, j), (TK, TN))
    tile.store(c, (i, j), acc)


@dataclass(frozen=True)
class Batch(Science):
    count: int = 1 << 19
    n: int = 8

    def matrices(self, make):
        return make.uniform(self.count, self.n, self.n)

    def complete(self, xp, x):
        """Symmetric, and dominated by the diagonal."""
        x.matrices[:] = x.matrices + x.matrices.mT + 2 * self.n * xp.eye(self.n)

    def small(self):
        return replace(self, count=3, n=4, tiles=table("TB", (2,)))


class Cholesky(Batch):
    def arrays(self, make):
        factors = make.output(self.count, self.n, self.n, dtype=self.dtype)
        return {"matrices": self.matrices(make), "factors": factors}

    def launches(self, x, TB):
        return [Launch(self.kernel, tile.cdiv(self.count, TB), x.matrices, x.factors, self.n, TB)]

    def reference(self, xp, x):
        lower = xp.zeros_like(x.matrices)
        for k in range(self.n):
            column = x.matrices[:, k:, k] - (lower[:, k:] * lower[:, k, None]).sum(-1)
            lower[:, k:, k] = column / xp.sqrt(column[:, :1])
        return {"factors": lower}

    def amount(self):
        return 2 * self.itemsize * self.count * self.n**2


class TriangularSolve(Batch):
    """One right-hand side for the lower triangle of each matrix."""

    def arrays(self, make):
        return {
            "matrices": self.matrices(make),
            "sides": make.normal(self.count, self.n, dtype=self.dtype),
            "solutions": make.output(self.count, self.n, dtype=self.dtype),
        }

    def launches(self, x, TB):
        arguments = x.matrices, x.sides, x.solutions, self.n, TB
        return [Launch(self.kernel, tile.cdiv(self.count, TB), *arguments)]

    def reference(self, xp, x):
        found = xp.zeros_like(x.sides)
        for k in range(self.n):
            found[:, k] = (x.sides[:, k] - (x.matrices[:, k] * found).sum(-1)) / x.matrices[:, k, k]
        return {"solutions": found}

    def amount(self):
        return self.itemsize * self.count * self.n * (self.n + 2)


@dataclass(frozen=True)
class ComplexProduct(Science):
    dtype: str = "complex64"
    size: int = 2048

    unit = "TFLOP/s"

    def arrays(self, make):
        shape = self.size, self.size
        return {
            "a": make.normal(*shape, dtype=self.dtype),
            "b": make.normal(*shape, dtype=self.dtype),
            "c": make.output(*shape, dtype=self.dtype),
        }

    def launches(self, x, TM, TN, TK):
        return [Launch(self.kernel, grid_over(x.c.shape, (TM, TN)), x.a, x.b, x.c, TM, TN, TK)]

    def reference(self, xp, x):
        return {"c": x.a @ x.b}

    def amount(self):
        return 8 * self.size**3

    def small(self):
        return replace(self, size=12, tiles=table("TM TN TK", (16, 16, 8)))


PRODUCTS = table(
    "TM TN TK",
    (64, 64, 16),
    (128, 64, 16),
    (128, 128, 16),
    (128, 128, 8),
    (128, 64, 32),
    (64, 128, 16),
    (128, 64, 8),
)

WORKLOADS = [
    Cholesky("cholesky_8x8", cholesky, table("TB", (32,), (16,), (64,), (128,))),
    TriangularSolve(
        "triangular_solve_32", substitute, table("TB", (2,), (4,)), count=1 << 15, n=32
    ),
    ComplexProduct("complex_gemm", complex_product, PRODUCTS),
    ComplexProduct("complex_gemm_float64", complex_product, PRODUCTS, dtype="complex128"),
]
