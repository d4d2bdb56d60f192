"""The fused and grouped products of the benchmarks."""

import itertools

import numpy as np

from benchmarks import matmul_kernels as kernels
from tests.kernels.support import assert_near, normal, wide

TOLERANCE = 1e-3


def test_bias_and_gelu(device):
    a, b, bias = normal(130, 72) / 4, normal(72, 200), normal(200)
    c = np.full((130, 200), np.nan, np.float16)
    kernels.matmul_bias_gelu[2, 1](a, b, bias, c)
    x = np.matmul(*wide(a, b)) + bias
    assert_near(c, x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), TOLERANCE)


def test_grouped(device):
    starts = np.int32([0, 5, 5, 140, 268])
    a, weights = normal(268, 72), normal(4, 72, 136)
    c = np.full((268, 136), np.nan, np.float16)
    kernels.grouped_matmul[kernels.grouped_grid(weights, c)](a, weights, starts, c)
    for weight, (start, stop) in zip(weights, itertools.pairwise(starts), strict=True):
        assert_near(c[start:stop], np.matmul(*wide(a[start:stop], weight)), TOLERANCE)
