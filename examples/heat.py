"""Heat spreads through an insulated plate, and the result is drawn.

python examples/heat.py [heat.png]
"""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np

import tile

RATE = 0.2  # diffusivity * dt / dx^2, which is stable up to 0.25
ROWS, COLUMNS = 16, 128  # of a tile


@tile.kernel
def diffuse(before, after):
    i, j = tile.bid(0), tile.bid(1)
    # Past an edge, CLAMP repeats the last value, so no heat crosses. WRAP would join the edges.
    u = tile.load(
        before,
        offset=(i * ROWS - 1, j * COLUMNS - 1),
        shape=(ROWS + 2, COLUMNS + 2),
        padding_mode=tile.PaddingMode.CLAMP,
    )
    tile.store(after, (i, j), stepped(u))


def stepped(u):
    """One step, for all but the rim. This runs on tiles and on NumPy's arrays."""
    centre, around = u[1:-1, 1:-1], u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return centre + RATE * (around - 4 * centre)


def simulate(start, steps):
    before, after = tile.to_device(start), tile.to_device(start)  # they stay there between steps
    grid = tile.cdiv(start.shape[0], ROWS), tile.cdiv(start.shape[1], COLUMNS)
    for _ in range(steps):
        diffuse[grid](before, after)
        before, after = after, before
    return before.to_numpy()


def draw(temperature, path):
    """A PNG that runs from black through red and yellow to white."""
    level = 3 * temperature[..., None] / temperature.max()
    pixels = (255 * np.clip(level - [0, 1, 2], 0, 1)).astype(np.uint8)
    chunks = [
        b"IHDR" + struct.pack(">II5B", *temperature.shape[::-1], 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def main(path="heat.png", height=300, width=500, steps=500):
    y, x = np.ogrid[:height, :width]
    ring = abs(np.hypot(y - height / 2, x - width / 3) - height / 4) < height / 20
    bar = (abs(x - 0.8 * width) < height / 12) & (y > height / 3)
    start = (ring | bar).astype(np.float64)

    end, expected = simulate(start, steps), start
    for _ in range(steps):
        expected = stepped(np.pad(expected, 1, "edge"))
    np.testing.assert_allclose(end, expected, atol=1e-12)
    draw(end, path)
    print(f"{end.sum() / start.sum():.6f} of the heat is left after {steps} steps; see {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
