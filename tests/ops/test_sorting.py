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


@pytest.mark.parametrize(("shape", "axis"), [((2, 64), -1), ((21, 3), 0), ((3, 1), 1)], ids=str)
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
