"""Soft discs in a periodic box. They are sorted into cells, so that each meets only its neighbours.

A cell is 1 wide, which is as far as the force reaches.
"""

import numpy as np

import tile

STIFFNESS = 20.0
PLACES = 16  # in each cell
BATCH, CELLS = 256, 8  # the particles, and the cells of a row, that one block takes


@tile.struct
class Particle:
    pos: tile.float32[2]
    vel: tile.float32[2]
    id: tile.int32


@tile.kernel
def sort_into_cells(particles, cells, counts):
    p = tile.load(particles, tile.bid(0), BATCH)
    is_real, side = tile.in_bounds(particles, tile.bid(0), BATCH), counts.shape[0]
    row, column = (tile.floor(p.pos[:, axis]).astype(tile.int32) % side for axis in (0, 1))
    place = tile.atomic_add(counts, (row, column), 1, mask=is_real, memory_order="RELAXED")
    assert place < PLACES, "a cell is full: raise PLACES"
    tile.scatter(cells, (row, column, place), p, mask=is_real)


def load_cells(cells, counts, row, column):
    """The particles of some cells, and which places hold one. Rows and columns wrap round."""
    wrap = tile.PaddingMode.WRAP
    found = tile.load(cells, offset=(row, column, 0), shape=(1, CELLS, PLACES), padding_mode=wrap)
    count = tile.load(counts, offset=(row, column), shape=(1, CELLS), padding_mode=wrap)
    return found[0], tile.arange(PLACES) < count[0, :, None]


def push(apart, side):
    """The force from a disc that lies `apart`. This runs on tiles and on NumPy's arrays."""
    apart = apart - side * np.round(apart / side)  # the nearest image
    overlap = np.maximum(1 - np.sum(apart * apart, -1, keepdims=True), 0)
    return -STIFFNESS * overlap**2 * apart


@tile.kernel
def move(cells, counts, particles, dt):
    row, column, side = tile.bid(0), tile.bid(1) * CELLS, counts.shape[0]
    ours, is_ours = load_cells(cells, counts, row, column)
    is_ours &= column + tile.arange(CELLS)[:, None] < side
    force = 0
    for down in range(-1, 2):
        for across in range(-1, 2):
            theirs, is_theirs = load_cells(cells, counts, row + down, column + across)
            pushes = push(theirs.pos[:, None] - ours.pos[:, :, None], side)
            force += tile.where(is_theirs[:, None, :, None], pushes, 0).sum(2)
    ours.vel += force * dt
    ours.pos = (ours.pos + ours.vel * dt) % side
    tile.scatter(particles, ours.id, ours, mask=is_ours)


def simulate(start, side, dt, steps):
    particles = tile.to_device(start)
    cells, counts = tile.empty((side, side, PLACES), Particle), tile.empty((side, side), np.int32)
    for _ in range(steps):
        counts.fill(0)
        sort_into_cells[tile.cdiv(len(start), BATCH)](particles, cells, counts)
        move[side, tile.cdiv(side, CELLS)](cells, counts, particles, dt)
    return particles.to_numpy()


def main(count=800, side=20, dt=0.01, steps=10):
    random = np.random.default_rng(0)
    start = np.zeros(count, dtype=Particle)
    start["pos"], start["id"] = random.uniform(0, side, (count, 2)), np.arange(count)
    end = simulate(start, side, dt, steps)

    pos, vel = start["pos"].astype(np.float64), 0
    for _ in range(steps):  # by all pairs
        vel = vel + push(pos[None] - pos[:, None], side).sum(1) * dt
        pos = pos + vel * dt
    np.testing.assert_allclose(end["vel"], vel, atol=1e-4)
    print(f"moved {count} particles through {side} x {side} cells, as all pairs in NumPy do")


if __name__ == "__main__":
    main()
