from contextlib import contextmanager
from unittest import mock

import numpy as np

import tile
from tests.sim.driver import SimulatedDriver
from tile.runtime.arrays import locating


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def attention_weights(q, k, causal=False, window=0, cap=0.0, scale=None):
    q, k = wide(q, k)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = cap * np.tanh(scores / cap) if cap else scores
    behind = np.subtract.outer(np.arange(q.shape[-2]), np.arange(k.shape[-2]))
    hidden = causal & (behind < 0) | bool(window) & (behind >= window)
    return softmax(np.where(hidden, -np.inf, scores))


def assert_near(result, expected, tolerance):
    """Every element is within `tolerance` of the largest one's size."""
    assert result.shape == expected.shape
    limit = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=limit)


@contextmanager
def with_tiles_of(arch):
    """Host arrays get that card's tiles, and no plans that were made for another."""
    card = SimulatedDriver(arch).cards()[0]._replace(processors=108)
    with (
        mock.patch.object(tile.ArrayLayout, "card", card),
        mock.patch.dict(locating._layouts, clear=True),
    ):
        yield
