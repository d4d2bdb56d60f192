"""Fully annotated kernels, which must both run and pass `mypy --strict`."""

from typing import Annotated

import numpy as np

import tile


class Particle(tile.Struct):
    pos: Annotated[tile.float32, 3]
    vel: Annotated[tile.float32, 3]
    mass: tile.float32

    def energy(self) -> tile.Tile:
        return self.mass * tile.sum(self.vel * self.vel, -1) / 2


@tile.kernel
def drift(particles: tile.Array, dt: float, scale: tile.float32, size: tile.Constant[int]) -> None:
    p = tile.load(particles, tile.bid(0), size)
    moved = tile.replace(p, pos=p.pos + p.vel * dt, mass=p["mass"] * scale + p.energy())
    tile.store(particles, tile.bid(0), tile.where(p.mass > 0, moved, p))
    tile.store(particles, 0, Particle(pos=p.pos, vel=0, mass=tile.float32(1)))
    tile.atomic_add(particles["mass"], 0, scale * 2)


@tile.function
def scaled(x: tile.Tile, by: tile.Tile | float) -> tile.Tile:
    return x * by


@tile.kernel(occupancy=tile.ByTarget(sm_90=2))
def matmul(
    a: tile.Array, b: tile.Array, c: tile.Array, n: int, TM: tile.Constant[int] = 128
) -> None:
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TM), tile.float32)
    for k in range(tile.cdiv(a.shape[1], 64)):
        x = tile.load(a, (i, k), (TM, 64), padding_mode=tile.PaddingMode.ZERO)
        acc = tile.mma(x, tile.load(b, (j, k), (TM, 64)).T, acc)
    for step in tile.static_iter(range(2)):
        if i < n and j == step:
            acc += tile.exp(-acc)[:, :1] / min(i, n)
    rows = i * TM + tile.arange(TM, dtype=tile.int32)
    acc = tile.where(rows[:, None] < n, scaled(acc, 2.0), 0.0) - tile.max(acc, 1, keepdims=True)
    acc = max(acc, tile.gather(c, (rows[:, None], 0))) + tile.int64(n) + a.dtype(1)
    tile.store(c, (i, j), acc.astype(c.dtype))


def main() -> None:
    particles = np.zeros(10, dtype=Particle)
    particles[0] = Particle(pos=(1, 2, 3), vel=0, mass=1.0)
    drift[1](particles, 0.1, np.float32(2), size=16)
    a = np.ones((8, 8), np.float16)
    matmul[tile.cdiv(8, 128), 1](a, a, a.copy(), 3)
    tile.launch(None, (1, 1), matmul, (a, a, a.copy(), 3, 128))
