"""Attention and its variants, as the plain kernels of the benchmarks."""

import numpy as np
import pytest

from benchmarks import attention_kernels as kernels
from benchmarks.attention_kernels import grid
from tests.kernels.support import assert_near, attention_weights, normal, wide

TOLERANCE = 2e-3  # a few roundings to float16


def operands(queries, keys, size, heads=(1, 2)):
    return [normal(*heads, n, size, seed=i) for i, n in enumerate((queries, keys, keys))]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (200, 300, 128, {}),
        (330, 330, 128, {"causal": True}),
        (130, 40, 64, {"causal": True}),
        (520, 520, 64, {"causal": True, "window": 270}),
        (70, 256, 64, {"cap": 2.0}),
    ],
    ids=["plain", "causal", "few keys", "window", "cap"],
)
def test_forward(device, queries, keys, size, options):
    q, k, v = operands(queries, keys, size)
    out = np.full_like(q, np.nan)
    kernels.attention[grid(q)](
        q, k, v, out, size, **{name.upper(): options[name] for name in options}
    )
    assert_near(out, attention_weights(q, k, **options) @ v, TOLERANCE)


@pytest.mark.parametrize("size", [64, 128])
def test_warpgroups_are_set_apart(size):
    """Left in step, they would both want the same unit at the same time."""
    q, k, v = operands(256, 256, size)
    assert "bar.arrive" in kernels.attention.compile(q, k, v, np.empty_like(q), size).ptx


def test_paged_cache(device):
    q, (k, v) = normal(2, 2, 100, 64), normal(2, 5, 2, 128, 64)
    pages, lengths = np.int32([[4, 0, 2], [3, -1, -1]]), np.int32([300, 128])
    out = np.full_like(q, np.nan)
    kernels.paged_attention[grid(q)](q, k, v, pages, lengths, out, 64)
    for batch, length in enumerate(lengths):
        keys, values = (np.concatenate(x[pages[batch]], axis=1)[:, :length] for x in (k, v))
        assert_near(out[batch], attention_weights(q[batch], keys) @ values, TOLERANCE)


@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, True)])
def test_backward(device, size, causal):
    q, k, v = operands(200, 200, size, heads=(1, 1))
    d_out, log_sums = normal(*q.shape, seed=3), np.zeros(q.shape[:3], np.float32)
    out, *gradients = np.full((4, *q.shape), np.nan, q.dtype)
    kernels.attention_for_training[grid(q)](q, k, v, out, log_sums, size, causal)
    kernels.backward(q, k, v, out, log_sums, d_out, *gradients, causal)

    q, k, v, d_out = wide(q, k, v, d_out)
    weights, d_weights = attention_weights(q, k, causal), d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * size**-0.5
    expected = d_scores @ k, d_scores.mT @ q, weights.mT @ d_out
    for gradient, exact in zip(gradients, expected, strict=True):
        assert_near(gradient, exact, TOLERANCE)
