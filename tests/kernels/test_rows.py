"""The ready kernels that memory bounds: softmax, the norms, sum and transpose."""

import numpy as np
import pytest

from tests.kernels.support import assert_near, normal, softmax, wide
from tile import kernels

TOLERANCES = {np.float16: 1e-3, np.float32: 2e-6, np.float64: 1e-14}


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((5, 1000), -1, np.float16),
        ((2, 17000), 1, np.float32),
        ((2, 300, 70), 1, np.float32),
        ((3, 2, 7), 0, np.float64),
        ((3, 0), 1, np.float32),
    ],
    ids=["held", "long", "across", "short", "empty"],
)
def test_softmax(device, shape, dim, dtype):
    x = normal(*shape, dtype=dtype) * 3 + 100
    assert_near(kernels.softmax(x, dim), softmax(*wide(x), dim), TOLERANCES[dtype])


def test_softmax_of_a_long_row_that_starts_masked(device):
    x = np.full((2, 17000), -np.inf, np.float32)
    x[0, -2:] = -1e30
    result = kernels.softmax(x, 1)
    np.testing.assert_array_equal(result[0], np.where(np.isfinite(x[0]), 0.5, 0))
    assert np.isnan(result[1]).all()


@pytest.mark.parametrize(
    ("shape", "rank", "dtype"),
    [((2, 3, 1000), 1, np.float16), ((2, 17000), 1, np.float32), ((9, 5, 6), 2, np.float64)],
    ids=["held", "long", "two axes"],
)
def test_norms(device, shape, rank, dtype):
    row, axes = shape[-rank:], tuple(range(-rank, 0))
    x, weight, bias = normal(*shape, dtype=dtype) + 2, *normal(2, *row, dtype=dtype)
    [exact] = wide(x)
    centred = exact - exact.mean(axes, keepdims=True)
    expected = centred / np.sqrt(exact.var(axes, keepdims=True) + 1e-5) * weight + bias
    assert_near(kernels.layer_norm(x, row, weight, bias), expected, TOLERANCES[dtype])
    expected = exact / np.sqrt((exact**2).mean(axes, keepdims=True) + 0.1)
    assert_near(kernels.rms_norm(x, row, eps=0.1), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("shape", "dim", "keepdim"),
    [
        ((70_000,), None, False),
        ((1100, 70), 0, False),
        ((3, 5, 7), (-1, 0), True),
        ((4, 0), 1, False),
        ((), None, False),
    ],
    ids=["split", "split columns", "two axes", "empty", "scalar"],
)
def test_sum(device, shape, dim, keepdim):
    x = np.random.default_rng(0).integers(-100, 128, shape, np.int8)
    result = kernels.sum(x, dim, keepdim)
    np.testing.assert_array_equal(result, x.sum(dim, np.int64, keepdims=keepdim), strict=True)


def test_sum_converts_first_and_adds_in_float32(device):
    ones = np.ones(40_000, np.float16)
    np.testing.assert_array_equal(kernels.sum(ones), np.float16(40_000), strict=True)
    np.testing.assert_array_equal(
        kernels.sum(ones[:9] * 1.5, dtype=np.int32), np.int32(9), strict=True
    )


@pytest.mark.parametrize(
    ("shape", "dims", "dtype"),
    [
        ((70, 130), (0, 1), np.float32),
        ((5, 3, 40), (0, 1), np.float16),
        ((5, 3, 40), (-1, 0), bool),
    ],
)
def test_transpose(device, shape, dims, dtype):
    x = np.maximum(normal(*shape), 0).astype(dtype)
    result = kernels.transpose(x, *dims)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, x.swapaxes(*dims), strict=True)


X = np.zeros((4, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.softmax(X, 2), IndexError, "out of bounds"),
        (lambda: kernels.softmax(X.astype(int)), TypeError, "softmax takes .* not int64"),
        (lambda: kernels.sum(X, (0, -2)), ValueError, "repeated axis"),
        (lambda: kernels.sum([1, 2]), TypeError, "input must be an array"),
        (lambda: kernels.rms_norm(X, 4), ValueError, "must be the end of the input's shape"),
        (lambda: kernels.layer_norm(X, [8], X[0], X[:, 0]), ValueError, "bias has shape"),
        (lambda: kernels.transpose(X, 0, -3), IndexError, "out of bounds"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
