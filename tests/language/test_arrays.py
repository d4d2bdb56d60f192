"""Arrays as values: their geometry, slices, tiled views, raw memory, and lists of them."""

from typing import Annotated

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile

Static = Annotated[
    tile.Array, tile.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))
]


def test_geometry(device):
    @tile.kernel
    def measure(a, fixed: Static, wide: tile.IndexedWithInt64, out):
        tile.static_assert(a.shape[0].dtype == tile.int32 and wide.strides[0].dtype == tile.int64)
        constants = fixed.shape[1], fixed.strides[0], a.slice(1, 1, 3).shape[1], a.ndim
        facts = *a.shape, *a.strides, len(wide), *tile.ensure_constant(constants)
        tile.store(out, 0, tile.astile(facts, dtype=tile.int64))

    a, out = np.zeros((6, 10), np.float16)[::-2, 1:8], np.zeros(9, np.int64)
    measure[1](a, np.zeros((2, 8))[:, :5], np.zeros(11), out)
    assert out.tolist() == [3, 7, -20, 1, 11, 5, 8, 2, 2]


def test_slices_are_clamped_and_bound_later_accesses(device):
    @tile.kernel
    def segments(a, bounds, out):
        i = tile.bid(0)
        row = a.slice(0, i, i + 1)
        part = row.slice(-1, tile.load(bounds, (i, 0), ()), tile.load(bounds, (i, 1), ()))
        x = tile.load(part, (0, 0), (1, 16))
        tile.store(out, (i, 0), x + part.shape[1])
        tile.store(part, (0, 0), -x)

    bounds = [(2, 5), (0, 12), (-4, 3), (9, 50), (7, 2), (30, 40)]
    start = np.tile(np.arange(1, 13, dtype=np.int32), (6, 1))
    a, out = start.copy(), np.zeros((6, 16), np.int32)
    segments[6](a, np.array(bounds, np.int32), out)
    for i, (first, last) in enumerate(bounds):
        part = start[i, max(first, 0) : last]
        assert_array_equal(out[i], np.pad(part, (0, 16 - len(part))) + len(part))
        part *= -1
    assert_array_equal(a, start)


def test_the_mask_of_a_constant_slice_ends_with_the_array(device):
    @tile.kernel
    def mask(a, records, out):
        tile.store(out, (0, 0), tile.in_bounds(a.slice(0, 4, 12), 0, 8)[None])
        tile.store(out, (1, 0), tile.in_bounds(records["v"], (0, 0), (1, 8)))

    out = np.zeros((2, 8), bool)
    mask[1](np.zeros(6), np.zeros(1, [("v", "f4", 3)]), out)
    assert_array_equal(out, np.arange(8) < [[2], [3]])


def test_tiled_views_overlap_and_leave_gaps(device):
    @tile.kernel
    def windows(a, maxima, gaps):
        overlapping = a.tiled_view(4, padding_mode="NEG_INF", traversal_steps=3)
        spaced = gaps.tiled_view((2, 2), traversal_steps=(2, 3))
        tile.static_assert(
            spaced.tile_shape == (2, 2) and maxima.tiled_view(()).traversal_steps == (1,)
        )
        for i in range(overlapping.num_tiles(0)):
            best = tile.max(overlapping.load(i))
            maxima.tiled_view(()).store(i, best)
            spaced.store((0, i), best.astype(spaced.dtype))

    a = -np.array([5, 3, 8, 2, 9, 7, 6, 4], np.float32)
    maxima, gaps = np.zeros(4, np.float32), np.zeros((2, 7), np.int32)
    windows[1](a, maxima, gaps)
    assert maxima.tolist() == [-2, -2, -4, 0]
    assert gaps.tolist() == [[-2, -2, 0, -2, -2, 0, -4]] * 2


def test_atomic_stores_through_a_tiled_view(device):
    @tile.kernel
    def combine(a):
        view, x = a.tiled_view((1, 4)), tile.arange(4, dtype=tile.int32) + tile.bid(0)
        view.atomic_store_add((0, 0), x)
        view.atomic_store_max((1, 0), x * 3)
        view.atomic_store_min((2, 0), x * 3)
        view.atomic_store_and((3, 0), x | 1)
        view.atomic_store_or((4, 0), x)
        view.atomic_store_xor((5, 0), x)
        a.tiled_view(()).atomic_store_add((6, 1), 1)

    a = np.full((7, 4), 5, np.int32)
    combine[2](a[:, :3])
    expected = [[6, 8, 10], [5, 6, 9], [0, 3, 5], [1, 1, 1], [5, 7, 7], [4, 6, 4], [5, 7, 5]]
    assert a.tolist() == [[*row, 5] for row in expected]


def test_raw_memory_ignores_strides(device):
    @tile.kernel
    def poke(a, out):
        memory, i = a.get_raw_memory(), tile.arange(4, dtype=tile.int32)
        second_row = a.strides[0] + i
        tile.store(out, 0, memory.load_offset(second_row, mask=i < 3, padding_value=-1))
        memory.store_offset(i, tile.full(4, 7, memory.dtype), mask=i < 2)
        tile.store(out, 1, memory.atomic_add_offset(second_row, 100, mask=i == 1))
        tile.store(out, 2, memory.atomic_cas_offset(i, 7, 8, mask=i == 0))
        memory.atomic_xchg_offset(2, 9)

    a, out = np.arange(12, dtype=np.int32).reshape(2, 6), np.zeros(12, np.int32)
    poke[1](a[:, 1:4], out)
    assert out.tolist() == [7, 8, 9, -1, 0, 8, 0, 0, 7, 7, 7, 7]
    assert a.tolist() == [[0, 8, 7, 9, 4, 5], [6, 7, 108, 9, 10, 11]]


def test_lists_of_arrays(device):
    @tile.kernel
    def total(sources, targets, two):
        acc = tile.zeros(8, tile.float32)
        for i in range(len(sources)):
            acc += tile.load(sources[i], 0, 8) * sources[i].shape[0]
        tile.store(targets[-1], 0, acc)
        tile.store(targets[-two], 0, tile.load(sources[two], 0, 8))

    sources = [np.arange(n, dtype=np.float32)[::step] for n, step in [(3, 1), (16, 2), (5, -1)]]
    targets = [np.zeros(6, np.float32), np.zeros(8, np.float32)]
    total[1](sources, targets, 2)
    assert_array_equal(targets[1], sum(np.pad(x, (0, 8 - len(x))) * len(x) for x in sources))
    assert targets[0].tolist() == [4, 3, 2, 1, 0, 0]


@pytest.mark.parametrize("index", [0, 2, -1, -3, 3, -4, 2**32, -(2**63)])
def test_a_run_time_index_into_a_list(device, index):
    @tile.kernel
    def visit(arrays, seen, i):
        item = arrays[i]
        tile.store(seen, 0, tile.load(item, (0, 0), (1, 4), padding_value=-1)[0])
        tile.store(seen, 4, tile.gather(item, (0, 0), padding_value=-1))
        tile.store(seen, 5, tile.where(item.shape[0] > 0, 1, 0))
        tile.store(item, (0, 0), tile.full((1, 2), 7, item.dtype))
        tile.atomic_add(item, (0, 3), 100)

    arrays, seen = [np.full((1, 4), k + 1, np.int32) for k in range(3)], np.zeros(6, np.int32)
    expected, value = [each.copy() for each in arrays], -1
    if -3 <= index < 3:
        value = expected[index][0, 0]
        expected[index][0] = 7, 7, value, value + 100
    visit[1](arrays, seen, index)
    assert seen.tolist() == [value] * 5 + [value > 0]
    assert_array_equal(arrays, expected)


@pytest.mark.devices("interpreter", "cpu", "sim")
def test_a_list_of_0d_arrays_has_no_empty_item(device):
    @tile.kernel
    def mark(arrays, i):
        tile.store(arrays[i], (), 1)

    arrays = [np.zeros((), np.int32) for _ in range(2)]
    mark[1](arrays, -1)
    assert arrays == [0, 1]
    if device.is_host:
        with pytest.raises(tile.TileAssertionError, match="outside this list"):
            mark[1](arrays, 2)


def test_scalar_arguments_keep_their_values(device):
    @tile.kernel
    def keep(integers, doubles, halves, n, x, half):
        tile.store(integers, 0, n)
        singles = tile.ones(2, tile.float32)
        tile.static_assert((singles * x).dtype == (singles * 0.1).dtype == tile.float32)
        tile.store(doubles, 0, tile.ones(1, tile.float64) * 0.1)
        tile.store(doubles, 1, tile.ones(1, tile.float64) * x)
        tile.store(halves, 0, half)

    integers, doubles, halves = np.zeros(1, np.int64), np.zeros(2), np.zeros(1, np.float16)
    for n in (5, 2**31 + 5):
        keep[1](integers, doubles, halves, n, 0.1, np.float16(1.5))
        assert (integers[0], *doubles, halves[0]) == (n, 0.1, 0.1, 1.5)
    with pytest.raises(OverflowError):
        keep[1](integers, doubles, halves, 2**70, 0.1, np.float16(1.5))


def test_powers_and_quotients_of_a_float_argument_keep_its_digits(device):
    @tile.kernel
    def keep(out, n, x):
        tile.store(out, 0, tile.astile((2**x, n**x, x**n, 1e9 // x), dtype=tile.float64))

    out = np.zeros(4)
    keep[1](out, 3, 0.7)
    np.testing.assert_array_max_ulp(out, [2**0.7, 3**0.7, 0.7**3, 1e9 // 0.7], 4)


@pytest.mark.parametrize("shape", [(), (5,), (3, 0), (2, 3, 4)], ids=str)
def test_size(shape):
    @tile.kernel
    def count(x, out):
        tile.store(out, 0, x.size)

    count[1](np.ones(shape), out := np.full(1, -1))
    assert out[0] == np.prod(shape)
