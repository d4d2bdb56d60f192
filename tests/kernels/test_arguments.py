"""The ready kernels of a transformer on awkward arrays, and on arguments that they must refuse."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tile
from tests.kernels.support import normal
from tile import kernels

on_few_devices = pytest.mark.devices("interpreter", "cuda")


def ints(*values):
    return np.array(values, np.int32)


X, HEADS = normal(6, 8, dtype=np.float32), normal(1, 2, 6, 8, dtype=np.float32)
TOKENS, BYTES = HEADS[0].swapaxes(0, 1), np.arange(12, dtype=np.uint8).reshape(3, 4) * 19
EIGHT = X.astype(float8_e4m3fn)
CALLS = {
    "attention": lambda f, q, bias: f(q, q, q, bias=bias),
    "varlen_attention": lambda f, q, starts: f(q, q, q, starts, starts),
    "paged_attention": lambda f, q, cache, *rest: f(q, cache, cache, *rest),
    "rope": lambda f, q, table: f(q, None, table, table)[0],
    "topk": lambda f, x: f(x, 2).indices,
}
OPERANDS = {
    "attention": (HEADS, X[:, :6]),
    "varlen_attention": (TOKENS, ints(0, 2, 6)),
    "paged_attention": (HEADS, HEADS, ints(3), ints([0, 0])),
    "grouped_matmul": (X, HEADS[0].mT, ints(2, 6)),
    "scaled_matmul": (EIGHT, EIGHT.T, X[:, :1], X.T[:1]),
    "int4_matmul": (X, BYTES, X[:3, :2]),
    "cross_entropy": (X, np.arange(6)),
    "rope": (HEADS, X),
    "swiglu": (X, X + 1),
    "topk": (X,),
}


def scattered(x):
    """The same values, backwards in memory, with gaps, and in the other byte order."""
    wide = np.zeros(
        [2 * n for n in x.shape[::-1]], x.dtype.newbyteorder() if x.itemsize > 1 else x.dtype
    )
    view = wide.T[(slice(None, None, -2),) * x.ndim]
    view[...] = x
    return view


@on_few_devices
@pytest.mark.parametrize("name", OPERANDS)
def test_any_strides_and_libraries(device, name):
    def call(change):
        operands = map(change, OPERANDS[name])
        return CALLS.get(name, lambda f, *x: f(*x))(getattr(kernels, name), *operands)

    expected = call(np.ascontiguousarray).astype(np.float32)
    for found in (call(scattered), call(tile.to_device).to_numpy()):
        np.testing.assert_allclose(found.astype(np.float32), expected, rtol=1e-5, atol=1e-6)


@on_few_devices
@pytest.mark.parametrize("wrap", [np.asarray, tile.to_device])
def test_results_are_laid_out_like_q(device, wrap):
    q = tile.empty_like(wrap(HEADS), order=(2, 0, 1, 3))
    q[...] = HEADS
    assert q.strides == (64, 32, 64, 4)
    for result in (kernels.attention(q, q, q), *kernels.rope(q, q, wrap(X), wrap(X))):
        assert type(result) is type(q) and result.strides[1:] == q.strides[1:]


@on_few_devices
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((2, 4100), 9, np.float16),
        ((1, 4500), 4400, np.float32),
        ((3, 9), 9, np.uint8),
        ((2, 3), 0, np.int64),
    ],
)
def test_topk_keeps_ties_in_order(device, shape, k, dtype, largest):
    x = (normal(*shape) * 9).round().astype(np.int64).astype(dtype)
    if x.dtype.kind == "f":
        x[x == 0], x[0, 5::1500], x[1:, 3:] = 0, np.nan, -np.inf if largest else np.nan
    keys = np.nan_to_num(x.astype(np.float64), nan=1e9, neginf=-1e9)
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :k]
    values, indices = kernels.topk(x, k, largest=largest)
    assert indices.dtype == np.int64
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


@on_few_devices
def test_losses_of_extreme_logits(device):
    x = np.array([[1e30, 0, -np.inf], [-1e4, -1e4, -np.inf], [np.nan, 0, 0]], np.float32)
    losses = kernels.cross_entropy(x, ints(0, 1, -100), reduction="none")
    np.testing.assert_allclose(losses, [0, np.log(2), 0], rtol=1e-6)
    assert np.isnan(kernels.cross_entropy(x[:0], ints()))
    assert kernels.cross_entropy(x[:0], ints(), reduction="sum") == 0


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_a_target_out_of_range_on_a_gpu_gives_nan(device):
    arrays = map(tile.to_device, (X[:3], np.array([2**32, 1, -1])))
    losses = kernels.cross_entropy(*arrays, reduction="none").to_numpy()
    assert np.isnan(losses).tolist() == [True, False, True]


def test_one_length_for_every_sequence():
    found = kernels.paged_attention(HEADS, HEADS, HEADS + 1, np.int64(1))
    np.testing.assert_allclose(found, np.broadcast_to(HEADS[:, :1] + 1, found.shape), rtol=1e-6)


QKV, PACKED = (HEADS,) * 3, (TOKENS,) * 3
REFUSED = [
    ("attention", QKV, {"causal": "bottom"}, "causal must be"),
    ("attention", QKV, {"window": 0}, "must be positive"),
    ("attention", QKV, {"window": (1.5, 2)}, "an integer or a pair"),
    ("attention", QKV, {"softcap": -1}, "softcap must be positive"),
    ("attention", QKV, {"bias": X}, "does not broadcast"),
    ("attention", QKV, {"bias": ints(1)}, "floats or bools"),
    ("varlen_attention", (*QKV, ints(0), ints(0)), {}, "tokens, heads, head size"),
    ("varlen_attention", (*PACKED, ints(0, 6), ints(0)), {}, "one more element"),
    ("varlen_attention", (*PACKED, ints(0, 6), ints(0, 7)), {}, "cu_seqlens_k must never fall"),
    ("varlen_attention", (*PACKED, X[0], X[0]), {}, "must hold integers"),
    ("varlen_attention", (*PACKED, [0, 6], [0, 6]), {}, "must be an array, not a list"),
    ("paged_attention", (*QKV, 3), {}, "between 0 and 2"),
    ("paged_attention", (*QKV, ints(1, 1)), {}, r"must be \(1,\)"),
    ("paged_attention", (*QKV, 2, ints(0)), {}, r"must be \(1, pages\)"),
    ("paged_attention", (*QKV, 3, ints([0, 1])), {}, "the page 1"),
    ("grouped_matmul", (X, HEADS[0], ints(2, 6)), {}, "inner sizes"),
    ("grouped_matmul", (X, HEADS[0].mT, ints(6)), {}, "offs has 1 groups"),
    ("grouped_matmul", (X, X.T, ints(4, 2)), {}, "never fall"),
    ("scaled_matmul", (X, X.T, X[0, :1], X[0, :1]), {}, "two float8"),
    ("scaled_matmul", (EIGHT, EIGHT.T, X[:, 0], X[0, :1]), {}, "scale_a has shape"),
    ("int4_matmul", (X, BYTES.astype(np.int32), X), {}, "must be uint8"),
    ("int4_matmul", (X, BYTES.T, X), {}, "K / 2"),
    ("int4_matmul", (X, BYTES, X[:3, :3]), {}, "groups that divide"),
    ("cross_entropy", (X, X), {}, "must hold integers"),
    ("cross_entropy", (X, ints(1)), {}, "target has shape"),
    ("cross_entropy", (X[:1], ints(8)), {}, "the class 8"),
    ("cross_entropy", (X[:1], ints(1)), {"reduction": "max"}, "reduction must be"),
    ("cross_entropy", (X[:1], ints(1)), {"label_smoothing": 2}, "between 0 and 1"),
    ("rope", (HEADS, None, X[:, :2], X[:, :2]), {}, "give rotary_dim"),
    ("rope", (HEADS, None, X[:2], X[:2]), {}, "tokens of shape"),
    ("rope", (HEADS, None, X, X, np.arange(6) + 1), {}, "position_ids has 6"),
    ("swiglu", (X, X[0]), {}, "one shape"),
    ("swiglu", (X[:, :3],), {}, "two halves"),
    ("topk", (X, 9), {}, "k is 9"),
    ("topk", (X > 0, 1), {}, "not bool"),
]


@pytest.mark.parametrize(
    ("name", "args", "options", "message"), REFUSED, ids=[x[3] for x in REFUSED]
)
def test_bad_arguments(name, args, options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        getattr(kernels, name)(*args, **options)
