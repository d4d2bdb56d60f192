import numpy as np
import pytest

import tile
from tests.ops.harness import check, edges, small_numbers


def test_special_values_and_stability(device):
    keys = np.float32([2, np.nan, -np.inf, 2, np.inf])
    cases = {
        "sort": (tile.sort, np.float32([-np.inf, 2, 2, np.inf, np.nan])),
        "argsort": (tile.argsort, np.int32([2, 0, 3, 4, 1])),
        "descending": (lambda x: tile.argsort(-x, descending=True), np.int32([1, 2, 0, 3, 4])),
        "largest": (lambda x: tile.topk(x, 3)[0], np.float32([np.nan, np.inf, 2])),
        "smallest": (lambda x: tile.topk(x, 2, largest=False)[1], np.int32([2, 0])),
    }
    check(cases, keys)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 64), -1), ((21, 3), 0), ((3, 1), 1), ((70, 2), 0)], ids=str
)
def test_along_an_axis(device, shape, axis):
    x = small_numbers(shape, np.int32)
    cases = {
        "sort": (lambda x: tile.sort(x, axis, descending=True), -np.sort(-x, axis)),
        "argsort": (
            lambda x: tile.argsort(x, axis),
            np.argsort(x, axis, stable=True).astype(np.int32),
        ),
    }
    check(cases, x)


@pytest.mark.parametrize(
    "dtype", [tile.bool_, tile.uint8, tile.int64, tile.bfloat16, tile.float64], ids=str
)
def test_the_whole_range_of_a_dtype(device, dtype):
    x = np.random.default_rng(0).permutation(edges(dtype))
    with np.errstate(invalid="ignore"):
        order = np.argsort(x.astype(np.float64) if dtype is tile.bfloat16 else x, stable=True)
    cases = {
        "sort": (lambda x: abs(tile.sort(x)), abs(x[order])),  # the two zeros are equal to NumPy
        "argsort": (tile.argsort, order.astype(np.int32)),
    }
    check(cases, x)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k", "largest"),
    [
        (tile.float32, (4, 256), 1, 8, True),
        (tile.bfloat16, (1, 1074), 1, 50, True),
        (tile.float64, (96, 3), 0, 5, False),
        (tile.uint32, (2, 64, 2), 1, 1, True),
        (tile.int8, (128,), 0, 20, False),
        (tile.bool_, (2, 100), 1, 3, True),
    ],
    ids=str,
)
def test_topk_is_the_start_of_a_stable_sort(device, dtype, shape, axis, k, largest):
    @tile.kernel
    def select(x, values, places):
        at = (tile.bid(0),) + (0,) * (x.ndim - 1)
        best, where = tile.topk(tile.load(x, at, shape), k, axis, largest)
        tile.store(values, at, best)
        tile.store(places, at, where)

    random = np.random.default_rng(0)
    special = random.choice(edges(dtype), shape)
    x = np.stack(
        [special, np.full_like(special, 1), random.normal(50, 9, shape).astype(dtype.numpy)]
    )
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis + 1, stable=True).take(range(k), axis + 1)
    expected = np.take_along_axis(x, order, axis + 1)

    values, places = (
        np.zeros_like(np.concatenate(expected)),
        np.concatenate(order).astype(np.int32) * 0,
    )
    select[3](np.concatenate(x), values, places)
    np.testing.assert_array_equal(places, np.concatenate(order))
    assert values.tobytes() == expected.tobytes()


def test_topk_compiles_to_far_less_than_a_sort():
    @tile.kernel
    def select(x, out, k: tile.Constant[int]):
        tile.store(out, 0, tile.topk(tile.load(x, 0, 1024), k)[1])

    x, out = np.zeros(1024, np.float32), np.zeros(1024, np.int32)
    few, all = (select.compile(x, out, k, arch="sm_90").ptx.count(";") for k in (8, 1024))
    assert few < all / 3
