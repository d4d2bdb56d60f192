"""`tile.kernels.attention`."""

from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.kernels.support import assert_near, attention_weights, normal, with_tiles_of
from tile.kernels import attention

TOLERANCES = {np.float16: 2e-3, np.float32: 1e-5, np.float64: 1e-13}


def exact(q, k, v, **options):
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    return attention_weights(q, k, **options) @ v


@pytest.mark.parametrize(
    ("q_shape", "v_shape", "dtype", "options"),
    [
        ((2, 4, 20, 64), (2, 2, 150, 64), np.float16, {}),
        ((1, 1, 140, 128), (1, 1, 200, 128), np.float16, {"causal": True, "scale": -0.1}),
        ((1, 1, 130, 256), (1, 1, 70, 256), np.float16, {"causal": True}),
        ((1, 1, 1, 40), (1, 1, 37, 24), np.float32, {}),
        ((1, 1, 5, 8), (1, 1, 40, 8), np.float64, {}),
        ((1, 1, 3, 64), (1, 1, 0, 64), np.float16, {}),
    ],
    ids=["grouped", "causal", "d256", "odd sizes", "float64", "no keys"],
)
def test_results(device, q_shape, v_shape, dtype, options):
    shapes = q_shape, (*v_shape[:3], q_shape[3]), v_shape
    q, k, v = (normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    assert_near(attention(q, k, v, **options), exact(q, k, v, **options), TOLERANCES[dtype])


@pytest.mark.devices("sim", "cuda", arch=("sm_75", "sm_86", "sm_120"))
@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, True)])
def test_the_tallest_tiles_of_other_cards(device, size, causal, monkeypatch):
    monkeypatch.setattr("tile.kernels.attention_tiles.PROCESSORS", 0)  # so that blocks are many
    q, (k, v) = normal(1, 2, 500, size), normal(2, 1, 1, 130, size)
    with with_tiles_of(device.arch):
        result = attention(q, k, v, causal=causal)
    assert_near(result, exact(q, k, v, causal=causal), TOLERANCES[np.float16])


def test_heads_may_be_interleaved_and_out_may_be_an_input(device):
    q, k, v = normal(1, 140, 3, 1, 64).transpose(2, 0, 3, 1, 4)
    expected = exact(q, k, v)
    assert attention(q, k, v, k) is k
    assert_near(k, expected, TOLERANCES[np.float16])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 8, 64)] * 3, "each must be"),
        ([(1, 4, 8, 64), (1, 3, 8, 64), (1, 3, 8, 64)], "must be a multiple"),
        ([(1, 4, 8, 64), (1, 4, 8, 64), (1, 4, 9, 64)], "k and v must have the same shape"),
        ([(1, 4, 8, 64), (1, 4, 8, 32), (1, 4, 8, 64)], "q and k must have the same"),
        ([(1, 1, 8, 520)] * 3, "up to 512"),
        ([(1, 1, 8, 64)] * 3 + [(1, 1, 9, 64)], "out has shape"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        attention(*(np.zeros(shape, np.float16) for shape in shapes))


def test_bad_dtypes():
    x = np.zeros((1, 1, 8, 64), np.float16)
    with pytest.raises(TypeError, match="one dtype"):
        attention(x, x, x.astype(np.float32))
    with pytest.raises(TypeError, match="not int8"):
        attention(*[x.astype(np.int8)] * 3)


def test_float64_scores_may_be_below_those_of_float32():
    q, v = np.full((1, 1, 2, 4), 1e30), normal(1, 1, 2, 4, dtype=np.float64)
    assert_near(attention(q, -q, v), np.broadcast_to(v.mean(2, keepdims=True), v.shape), 1e-12)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_huge_scores(device, dtype):
    v = np.ones((1, 1, 130, 64), dtype)
    for size, scale in ((20000, None), (33000, None), (60000, -3.0), (300, 1e25)):
        q = np.full_like(v, size)
        assert (attention(q, q, v, scale=scale) == 1).all()


def test_a_new_scale_compiles_nothing(device):
    q, k, v = normal(3, 1, 1, 40, 64)
    attention(q, k, v)
    with mock.patch("tile.runtime.compiling.translation.optimise", side_effect=AssertionError):
        for scale in (0.3, -0.2, 0.0, 20):
            expected = exact(q, k, v, scale=scale)
            assert_near(attention(q, k, v, scale=scale), expected, TOLERANCES[np.float16])
