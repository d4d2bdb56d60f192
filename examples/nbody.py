"""One step of an all-pairs N-body simulation, on an array of structs."""

import numpy as np

import tile

SOFTENING = 0.01


@tile.struct
class Particle:
    pos: tile.float32[3]
    vel: tile.float32[3]
    mass: tile.float32


@tile.kernel
def step(before, after, dt, OURS: tile.Constant[int] = 128, THEIRS: tile.Constant[int] = 32):
    ours = tile.load(before, tile.bid(0), OURS)
    pull = tile.zeros((OURS, 3), tile.float32)
    for j in range(tile.num_tiles(before, 0, THEIRS)):
        theirs = tile.load(before, j, THEIRS)  # past the end the mass is zero, and pulls nothing
        apart = theirs.pos[None] - ours.pos[:, None]
        nearness = tile.rsqrt(tile.sum(apart * apart, -1) + SOFTENING)
        pull += tile.sum(apart * (theirs.mass * nearness**3)[..., None], 1)
    vel = ours.vel + pull * dt
    tile.store(after, tile.bid(0), tile.replace(ours, pos=ours.pos + vel * dt, vel=vel))


def step_in_numpy(before, dt):
    apart = before["pos"][None].astype(np.float64) - before["pos"][:, None]
    weights = before["mass"] * ((apart**2).sum(-1) + SOFTENING) ** -1.5
    after = before.copy()
    after["vel"] += (apart * weights[..., None]).sum(1) * dt
    after["pos"] += after["vel"] * dt
    return after


def main(count=1000, dt=0.01):
    random = np.random.default_rng(0)
    before = np.zeros(count, dtype=Particle)
    before["pos"], before["vel"] = random.standard_normal((2, count, 3))
    before["mass"] = random.random(count)
    after = np.empty_like(before)
    step[tile.cdiv(count, 128)](before, after, dt)
    expected = step_in_numpy(before, dt)
    for name in Particle.dtype.names:
        np.testing.assert_allclose(after[name], expected[name], rtol=1e-4, atol=1e-5)
    print(f"moved {count} particles, as NumPy does")


if __name__ == "__main__":
    main()
