"""Every pair of two sets, written as a broadcast and then a reduction."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import tile
from benchmarks.science.common import Science, as_records, grid_over, some_of
from benchmarks.workloads.workload import Int, Launch, table

SOFTENING = 0.01
TIME_STEP = 0.01


@tile.struct
class Particle:
    pos: tile.float32[3]
    vel: tile.float32[3]
    mass: tile.float32


@tile.struct
class PreciseParticle:
    pos: tile.float64[3]
    vel: tile.float64[3]
    mass: tile.float64


@tile.kernel
def attract(before, after, dt, TM: Int, TN: Int):
    ours = tile.load(before, tile.bid(0), TM)
    pull = tile.zeros((TM, 3), ours.pos.dtype)
    for j in range(tile.num_tiles(before, 0, TN)):
        theirs = tile.load(before, j, TN)
        apart = theirs.pos[None] - ours.pos[:, None]
        nearness = tile.rsqrt(tile.sum(apart * apart, -1) + SOFTENING)
        pull += tile.sum(apart * (theirs.mass * nearness**3)[..., None], 1)
    vel = ours.vel + pull * dt
    tile.store(after, tile.bid(0), tile.replace(ours, pos=ours.pos + vel * dt, vel=vel))


@tile.kernel
def nearest_centre(points, centres, labels, K: Int, D: Int, TM: Int):
    apart = tile.load(points, (tile.bid(0), 0), (TM, D))[:, None] - tile.load(
        centres, (0, 0), (K, D)
    )
    tile.store(labels, tile.bid(0), tile.argmin((apart**2).sum(-1), 1))


@tile.kernel
def min_plus(a, b, c, TM: Int, TN: Int, TK: Int):
    i, j = tile.bid(0), tile.bid(1)
    best = tile.full((TM, TN), math.inf, c.dtype)
    for k in range(tile.cdiv(a.shape[1], TK)):
        left = tile.load(a, (i, k), (TM, TK), padding_value=math.inf)
        right = tile.load(b, (k, j), (TK, TN), padding_value=math.inf)
        best = tile.minimum(best, tile.min(left[:, :, None] + right, 1))
    tile.store(c, (i, j), best)


@dataclass(frozen=True)
class NBody(Science):
    count: int = 32768

    unit = "TFLOP/s"

    def arrays(self, make):
        return {
            "before": make.uniform(self.count, 7, dtype=self.dtype),
            "after": make.output(self.count, 7, dtype=self.dtype),
        }

    def launches(self, x, TM, TN):
        struct = Particle if self.dtype == "float32" else PreciseParticle
        particles = as_records(x.before, struct), as_records(x.after, struct)
        return [Launch(self.kernel, tile.cdiv(self.count, TM), *particles, TIME_STEP, TM, TN)]

    def reference(self, xp, x):
        ours = x.before[some_of(self.count)]
        apart = x.before[None, :, :3] - ours[:, None, :3]
        weights = x.before[:, 6] * ((apart**2).sum(-1) + SOFTENING) ** -1.5
        vel = ours[:, 3:6] + (apart * weights[..., None]).sum(1) * TIME_STEP
        return {"pos": ours[:, :3] + vel * TIME_STEP, "vel": vel, "mass": ours[:, 6]}

    def results(self, xp, x):
        ours = x.after[some_of(self.count)]
        return SimpleNamespace(pos=ours[:, :3], vel=ours[:, 3:6], mass=ours[:, 6])

    def amount(self):
        return 20 * self.count**2

    def small(self):
        return replace(self, count=20, tiles=table("TM TN", (16, 8)))


@dataclass(frozen=True)
class KMeans(Science):
    """The step that gives each point to its nearest centre."""

    count: int = 0
    dimensions: int = 3
    k: int = 64

    unit = "TFLOP/s"

    def arrays(self, make):
        return {
            "points": make.normal(self.count, self.dimensions, dtype=self.dtype),
            "centres": make.normal(self.k, self.dimensions, dtype=self.dtype),
            "labels": make.output(self.count, dtype="int32"),
        }

    def launches(self, x, TM):
        arguments = x.points, x.centres, x.labels, self.k, self.dimensions, TM
        return [Launch(self.kernel, tile.cdiv(self.count, TM), *arguments)]

    def reference(self, xp, x):
        distances = xp.stack([((x.points - centre) ** 2).sum(-1) for centre in x.centres])
        return {"distances": xp.amin(distances, 0)}

    def results(self, xp, x):
        """Centres may tie, so a label is judged by its distance."""
        return SimpleNamespace(distances=((x.points - x.centres[x.labels]) ** 2).sum(-1))

    def amount(self):
        return 3 * self.count * self.k * self.dimensions

    def small(self):
        return replace(self, count=12, k=4, tiles=table("TM", (8,)))


@dataclass(frozen=True)
class MinPlus(Science):
    size: int = 2048

    unit = "TFLOP/s"

    def arrays(self, make):
        shape = self.size, self.size
        return {
            "a": make.uniform(*shape),
            "b": make.uniform(*shape),
            "c": make.output(*shape, dtype=self.dtype),
        }

    def launches(self, x, TM, TN, TK):
        return [Launch(self.kernel, grid_over(x.c.shape, (TM, TN)), x.a, x.b, x.c, TM, TN, TK)]

    def reference(self, xp, x):
        rows = x.a[some_of(self.size, 64)]
        return {"c": xp.stack([xp.amin(row[:, None] + x.b, 0) for row in rows])}

    def results(self, xp, x):
        return SimpleNamespace(c=x.c[some_of(self.size, 64)])

    def amount(self):
        return 2 * self.size**3

    def small(self):
        return replace(self, size=12, tiles=table("TM TN TK", (8, 16, 8)))


BODIES = table("TM TN", (64, 512), (64, 256), (128, 256), (128, 1024))

WORKLOADS = [
    NBody("n_body", attract, BODIES),
    NBody("n_body_float64", attract, BODIES, count=16384, dtype="float64"),
    KMeans("k_means_3", nearest_centre, table("TM", (512,), (1024,)), count=1 << 22),
    KMeans(
        "k_means_32",
        nearest_centre,
        table("TM", (64,), (128,)),
        count=1 << 20,
        dimensions=32,
    ),
    MinPlus(
        "min_plus",
        min_plus,
        table("TM TN TK", (64, 64, 32), (64, 64, 16)),
    ),
]
