import numpy as np
import pytest

import tile


@pytest.mark.devices("interpreter", "cpu", "sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.float16, np.float64])
def test_like_add_at(device, dtype):
    @tile.kernel
    def kernel(base, rows, columns, terms):
        total = tile.load(base, (0, 0), (5, 22))
        for k in range(2):
            row, column = tile.load(rows, k, 50)[:, None], tile.load(columns, k, 6)
            total = tile.scatter_add(total, (row, column), tile.load(terms, k, 6), mask=row != 2)
        tile.store(base, (0, 0), total)

    random = np.random.default_rng(0)
    base, terms = (random.integers(-9, 9, shape).astype(dtype) for shape in [(5, 22), 12])
    rows, columns = random.integers(-1, 7, 100), random.integers(0, 24, 12).astype(np.uint8)
    rows[0] = 2**32
    expected = base.copy()
    for k, i, j in np.ndindex(2, 50, 6):
        row, column = rows[50 * k + i], columns[6 * k + j]
        if row in (0, 1, 3, 4) and column < 22:
            np.add.at(expected, (row, column), terms[6 * k + j])
    kernel[1](base, rows, columns, terms)
    np.testing.assert_array_equal(base, expected)


def test_scalars_and_an_unchanged_base(device):
    @tile.kernel
    def kernel(out):
        base = tile.arange(4)
        tile.store(out, 0, tile.scatter_add(base, 2, 10) + tile.scatter_add(base, base // 2, 1))

    kernel[1](out := np.zeros(4, np.int32))
    assert out.tolist() == [2, 4, 14, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tile.scatter_add(x, (x, x), 1), "2 entries, but the tile has rank 1"),
        (lambda x: tile.scatter_add(x, x * 0.5, 1), "an index must be"),
        (lambda x: tile.scatter_add(x, x, x * 0.5), "the update"),
        (lambda x: tile.scatter_add(x > 0, x, True), "needs a tile of numbers"),
    ],
)
def test_refusals(call, message):
    @tile.kernel
    def kernel(out):
        tile.store(out, 0, call(tile.arange(4)))

    with pytest.raises(tile.TileTypeError, match=message):
        kernel[1](np.zeros(4, np.int32))
