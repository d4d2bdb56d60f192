"""Awkward tiles compile to code of a sensible size, and oversized ones are refused."""

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul


@tile.kernel
def centre(x, SHAPE: tile.Constant):
    at = (0,) * len(SHAPE)
    values = tile.load(x, at, SHAPE)
    tile.store(x, at, values - values.sum(0))


@tile.kernel
def square_length(x, out, K: tile.Constant[int]):
    vector = tile.load(x, 0, K)
    tile.store(out, 0, vector @ vector)


@pytest.mark.parametrize("shape", [(7, 7, 7, 7), (24, 5, 7), (3, 3, 3, 3)], ids=str)
def test_many_odd_extents(device, shape):
    x = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
    expected = x - x.sum(0)
    centre[1](x, shape)
    np.testing.assert_array_equal(x, expected)


def test_many_odd_extents_are_shared_among_threads():
    shape = (7,) * 5
    assert centre.compile(np.zeros(shape, np.int32), shape).ptx.count("\n") < 10_000


def test_a_very_deep_product_is_a_loop():
    x, out = np.zeros(16384), np.zeros(1)
    assert square_length.compile(x, out, 16384).ptx.count("\n") < 20_000


def test_too_much_shared_memory_is_refused_with_the_need_and_the_limit():
    arrays = [np.zeros((1024, 1024), np.float16) for _ in range(3)]
    with pytest.raises(tile.TileUnsupportedFeatureError, match=r"needs 262144 .* sm_90 has 232448"):
        matmul.compile(*arrays, 512, 512, 512, arch="sm_90")
