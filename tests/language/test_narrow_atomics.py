"""Atomics on 8 and 16 bits, and on complex numbers."""

import numpy as np
import pytest

import tile

UPDATES = {
    tile.atomic_add: np.add,
    tile.atomic_max: np.maximum,
    tile.atomic_min: np.minimum,
    tile.atomic_and: np.bitwise_and,
    tile.atomic_or: np.bitwise_or,
    tile.atomic_xor: np.bitwise_xor,
}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_lanes_and_blocks_collide(device, dtype):
    @tile.kernel
    def update(rows, places, values):
        i, x = (tile.load(each, tile.bid(0), 32) for each in (places, values))
        for row, atomic in enumerate(UPDATES):
            atomic(rows, (row, i), x, mask=i < 14)

    generator, info = np.random.default_rng(0), np.iinfo(dtype)
    rows, values = (generator.integers(info.min, info.max, n, dtype) for n in [(6, 15), 64])
    places, expected = generator.integers(-1, 16, 64), rows.copy()
    is_active = (places >= 0) & (places < 14)
    for row, ufunc in zip(expected, UPDATES.values(), strict=True):
        ufunc.at(row, places[is_active], values[is_active])
    update[2](rows, places, values)
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int16, np.float16])
def test_swaps_give_the_old_values(device, dtype):
    @tile.kernel
    def swap(a, b, old):
        i = tile.arange(8)
        new = tile.load(b, 0, 8)
        tile.store(old, 0, tile.atomic_cas(a, i, tile.full(8, -1, a.dtype), new))
        tile.store(old, 1, tile.atomic_xchg(b, i, tile.zeros(8, b.dtype), mask=i != 2))

    a, b = np.array([[-1, 0, -1, -1, 0, -1, -1], [5, -6, 0, -8, 9, 0, -3]]).astype(dtype)
    a, b, old, minus_one = a.copy(), b.copy(), np.zeros(16, dtype), np.array(-1).astype(dtype)
    before = np.array([*a, minus_one, *b[:2], 0, *b[3:], 0], dtype)
    swapped = np.where(a == minus_one, b, a)
    swap[1](a, b, old)
    assert np.array_equal(old, before) and np.array_equal(a, swapped) and not b.any()


def test_each_lane_draws_its_own_number_and_a_neighbour_is_left_alone(device):
    @tile.kernel
    def draw(pair, out):
        tile.store(out, 0, tile.atomic_add(pair, tile.ones(32, tile.int32), 1))
        tile.atomic_or(pair, 2, 0x80)

    pair, out = np.array([7, 100, 1], np.int8), np.zeros(32, np.int8)
    draw[1](pair, out)
    assert sorted(out.view(np.uint8)) == list(range(100, 132)) and list(pair) == [7, -124, -127]


def test_complex_sums(device):
    @tile.kernel
    def add(out):
        i = tile.arange(16)
        tile.atomic_add(out, i % 2, i * 1j + 1)

    add[2](out := np.zeros(2, np.complex64))
    assert out.tolist() == [16 + 112j, 16 + 128j]
