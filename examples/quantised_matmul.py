"""A matrix product whose weights are records: 32 int8 values that share a float16 scale.

The kernel expands the weights and multiplies them on tensor cores.
"""

import numpy as np

import tile

GROUP = 32


@tile.struct
class Quantised:
    scale: tile.float16
    values: tile.int8[GROUP]

    def expanded(self):
        return self.values * self.scale[..., None]


@tile.kernel
def linear(x, weights, out, TM: tile.Constant[int] = 128, TN: tile.Constant[int] = 128):
    """`out = x @ w.T`, where each row of `w` is a row of records."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.num_tiles(weights, 1, (TN, 2))):
        w = tile.load(weights, (j, k), (TN, 2)).expanded().reshape((TN, 2 * GROUP))
        acc = tile.mma(tile.load(x, (i, k), (TM, 2 * GROUP)), w.T, acc)
    tile.store(out, (i, j), acc.astype(out.dtype))


def quantise(matrix):
    groups = matrix.reshape(len(matrix), -1, GROUP)
    records = np.empty(groups.shape[:2], dtype=Quantised)
    records["scale"] = np.abs(groups).max(-1) / 127
    records["values"] = np.round(groups / records["scale"][..., None]).clip(-127, 127)
    return records


def main(m=500, n=300, k=1024):
    random = np.random.default_rng(0)
    x = random.standard_normal((m, k)).astype(np.float16)
    weights = quantise(random.standard_normal((n, k)))
    out = np.empty((m, n), np.float32)
    linear[tile.cdiv(m, 128), tile.cdiv(n, 128)](x, weights, out)
    w = (weights["values"] * weights["scale"][..., None]).reshape(n, k)
    np.testing.assert_allclose(out, x.astype(np.float64) @ w.T, atol=1e-3)
    print(f"multiplied by {n} x {k} weights in {weights.nbytes} bytes, as NumPy does")


if __name__ == "__main__":
    main()
