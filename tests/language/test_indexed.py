"""Gathers, scatters and atomics."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile


def test_gather_checks_each_axis_and_never_wraps(device):
    @tile.kernel
    def pick(a, rows, columns, out):
        i, j = tile.load(rows, 0, 4)[:, None], tile.load(columns, 0, 8)
        padding = -tile.arange(8, dtype=tile.int32)
        tile.store(out, (0, 0), tile.gather(a, (i, j), mask=j != 2, padding_value=padding))

    a = np.arange(100, dtype=np.float32).reshape(10, 10)[2:5, 2:7]
    rows = np.array([2, -1, 3, 0], np.int8)
    columns = np.array([0, 4, 5, 2, 2**32 + 1, 2**64 - 1, 1, 1], np.uint64)
    out = np.zeros((4, 8), np.float32)
    pick[1](a, rows, columns, out)
    expected = [
        [a[i, j] if 0 <= i < 3 and j < 5 and j != 2 else -k for k, j in enumerate(columns)]
        for i in rows
    ]
    assert_array_equal(out, expected)


def test_scatter_skips_masked_and_outside_lanes(device):
    @tile.kernel
    def spread(a):
        i = tile.arange(8, dtype=tile.int32)
        tile.scatter(a, (0, i - 2), i, mask=i != 3)
        tile.scatter(a, (1, i.astype(tile.uint32)), 9, mask=i < 2, check_bounds=False, latency=1)
        tile.scatter(a, (1, i * 0 + 3), i + 20)

    buffer = np.full((2, 8), -1, np.int32)
    spread[1](buffer[:, 2:6])
    assert buffer[1, 5] in range(20, 28)
    buffer[1, 5] = 20
    assert buffer.tolist() == [[-1, -1, 2, -1, 4, 5, -1, -1], [-1, -1, 9, 9, -1, 20, -1, -1]]


def test_advanced_indexing(device):
    @tile.kernel
    def move_rows(a, rows, loaded, stored, start):
        indices = tile.Slice(1, 2), tile.load(rows, 0, 4), tile.Slice(start, 8)
        x = tile.load_advanced_indexing(a, indices, padding_mode=tile.PaddingMode.NAN)
        tile.store(loaded, (0, 0, 0), x)
        tile.store_advanced_indexing(stored, indices, x)

    a = np.arange(2 * 5 * 9, dtype=np.float32).reshape(2, 5, 9)
    loaded, stored = np.zeros((2, 4, 8), np.float32), np.zeros_like(a)
    move_rows[1](a, np.array([4, 7, 0, -1], np.int32), loaded, stored, 3)
    expected = np.full_like(loaded, np.nan)
    expected[0, ::2, :6] = a[1, [4, 0], 3:]
    assert_array_equal(loaded, expected)
    assert_array_equal(stored, a * np.isin(a, expected))


ATOMICS = {
    tile.atomic_add: np.add,
    tile.atomic_max: np.maximum,
    tile.atomic_min: np.minimum,
    tile.atomic_xchg: lambda old, new: new,
    tile.atomic_and: np.bitwise_and,
    tile.atomic_or: np.bitwise_or,
    tile.atomic_xor: np.bitwise_xor,
}


@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        *[(dtype, 7) for dtype in (np.int32, np.uint32, np.int64, np.uint64)],
        *[(np.float32, 4), (np.float64, 4), (np.float16, 3), (ml_dtypes.bfloat16, 3)],
    ],
)
def test_every_atomic(device, dtype, count):
    functions = tuple(ATOMICS)[:count]

    @tile.kernel
    def update(a, updates, olds):
        i, x = tile.arange(8, dtype=tile.int32), tile.load(updates, 0, 8)
        for row, function in tile.static_iter(enumerate(functions)):
            tile.store(olds, (row, 0), function(a, (row, i), x, mask=i != 1)[None])

    start = np.array([5, 6, -7, 12, -1, 3, 9, 9]).astype(dtype)
    updates = np.array([3, 1, 2, -10, -4, 3, 1, 1]).astype(dtype)
    a, olds = np.tile(start, (count, 1)), np.ones((count, 8), dtype)
    update[1](a[:, :6], updates, olds)
    active = np.array([1, 0, 1, 1, 1, 1, 0, 0], bool)
    for row, function in enumerate(functions):
        assert_array_equal(a[row], np.where(active, ATOMICS[function](start, updates), start))
        assert_array_equal(olds[row], np.where(active, start, dtype(0)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_float_extrema_skip_nan_and_order_the_zeros(device, dtype):
    @tile.kernel
    def extrema(a, updates):
        i, x = tile.arange(6, dtype=tile.int32), tile.load(updates, 0, 6)
        tile.atomic_max(a, (0, i), x)
        tile.atomic_min(a, (1, i), x)

    a = np.array([[np.nan, 1, -0.0, 0.0, -np.inf, -2]] * 2, dtype)
    extrema[1](a, np.array([-1, np.nan, 0.0, -0.0, -3, -5], dtype))
    expected = [[-1.0, 1.0, 0.0, 0.0, -3.0, -2.0], [-1.0, 1.0, -0.0, -0.0, -np.inf, -5.0]]
    assert str(a.tolist()) == str(expected)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32])
def test_compare_and_swap(device, dtype):
    @tile.kernel
    def swap(a, olds):
        i = tile.arange(6, dtype=tile.int32)
        old = tile.atomic_cas(
            a, i, 2, 7, mask=i != 2, memory_order="RELAXED", memory_scope=tile.MemoryScope.BLOCK
        )
        tile.store(olds, 0, old)

    a, olds = np.array([1, 2, 2, 2, 2, 5], dtype), np.zeros(6, dtype)
    swap[1](a[:4], olds)
    assert (a.tolist(), olds.tolist()) == ([1, 7, 2, 7, 2, 5], [1, 2, 2, 2, 2, 2])


def test_each_lane_counts_once(device):
    @tile.kernel
    def count(a, totals, tickets):
        x = tile.load(a, 0, 4)
        tile.atomic_add(totals, tile.arange(4, dtype=tile.int32), x)
        tile.atomic_add(totals, 4, tile.sum(x))
        tile.store(tickets, 0, tile.atomic_add(totals, tile.full(64, 5, tile.int32), 1))

    totals, tickets = np.zeros(6, np.int32), np.zeros(64, np.int32)
    count[1](np.array([1, 2, 3, 4], np.int32), totals, tickets)
    assert totals.tolist() == [1, 2, 3, 4, 10, 64]
    assert sorted(tickets) == list(range(64))


def test_a_histogram(device):
    @tile.kernel
    def histogram(values, bins):
        x = tile.load(values, tile.bid(0), 256)
        mask = tile.in_bounds(values, tile.bid(0), 256)
        tile.atomic_add(bins, x, 1, mask=mask, memory_order=tile.MemoryOrder.RELAXED)

    values = np.random.default_rng(0).integers(0, 20, 1000, np.uint8)
    bins = np.zeros(16, np.int32)
    histogram[4](values, bins)
    assert_array_equal(bins, np.bincount(values)[:16])
