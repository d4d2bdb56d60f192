"""`np.fft`, `np.einsum` and the functions of series on tiles, against NumPy."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import tile
from tile.frontend.numpy_functions import _on_tiles


def in_a_kernel(function, *inputs, wide=False):
    @tile.kernel
    def apply(inputs, out):
        tiles = [tile.load(x, (0,) * x.ndim, shapes[k]) for k, x in enumerate(inputs)]
        result = function(*tiles)
        tile.static_assert(result.shape == out_shape)
        tile.store(out, 0, result.reshape(-1))

    expected, shapes = np.asarray(function(*inputs)), [x.shape for x in inputs]
    dtype = np.float64 if wide and expected.dtype.kind == "f" else expected.dtype
    out, out_shape = np.zeros(expected.size, dtype), expected.shape
    apply[1](inputs, out)
    return out.reshape(out_shape), expected


def assert_as_numpy(function, *inputs):
    found, expected = in_a_kernel(function, *inputs)
    limit = 8 * np.finfo(found.dtype).eps
    assert np.linalg.norm(found - expected) <= limit * np.linalg.norm(expected)


def drawn(shape, dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


@pytest.mark.parametrize("length", [1, 2, 7, 60, 74, 262, 1000, 1009, 1024])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_fft_of_any_length(length, dtype):
    assert_as_numpy(lambda x: np.fft.fft(x), drawn((length,), dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.fft.ifft(x, 6, axis=1),
        lambda x: np.fft.fft2(x, norm="ortho"),
        lambda x: np.fft.ifft2(x, axes=(0, 2), norm="forward"),
        lambda x: np.fft.fftn(x, norm="forward"),
        lambda x: np.fft.ifftn(x, axes=[1]),
    ],
)
def test_axes_and_norms(function):
    assert_as_numpy(function, drawn((2, 6, 8), np.complex128))


KNOTS, HEIGHTS = np.array([-1, 0, 0.5, 2.0]), np.array([3, 1, 4, 1.0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.fft.rfft(x),
        lambda x: np.fft.rfft(x, axis=0, norm="ortho"),
        lambda x: np.fft.irfft(x + 2j * x[::-1]),
        lambda x: np.fft.irfft(x * 1j, 5, axis=0),
        lambda x: np.fft.ifftshift(np.fft.fftshift(x) * x, axes=0),
        lambda x: np.pad(x, 1),
        lambda x: np.pad(x, ((0, 2), (1, 0)), constant_values=2.5),
        lambda x: np.pad(x, (4, 1), "reflect") + np.pad(x, (1, 4), mode="wrap"),
        lambda x: np.pad(x * 1j, 2, "edge") + np.pad(x * 1j, 2),
        lambda x: np.roll(x, (1, -1), axis=(0, 1)) + np.roll(x, 2, (0, 1)) * np.roll(x, 4),
        lambda x: np.stack(np.gradient(x, 0.5, 2.0)),
        lambda x: np.gradient(x, axis=-1),
        lambda x: np.interp(x, KNOTS, HEIGHTS),
        lambda x: np.interp(np.round(x), KNOTS, HEIGHTS, left=7, right=-7),
        lambda x: np.median(x, 1, keepdims=True) + np.median(x, 0) * np.median(x),
        lambda x: np.maximum.accumulate(x, axis=1) - np.minimum.accumulate(x),
        lambda x: np.argsort(np.floor(x).astype(int), kind="stable").astype(float),
        lambda x: np.sort(x, None) + x.astype("float32").sum(dtype=np.float64),
    ],
)
def test_functions_of_series(function):
    assert_as_numpy(function, drawn((3, 6), np.float64))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.median(x, 1),
        lambda x: np.interp(x, KNOTS, HEIGHTS),
        lambda x: np.maximum.accumulate(x, 1),
    ],
)
def test_nans_spread_as_in_numpy(function):
    x = np.array([[1, np.nan, 0, 2], [np.inf, 0, -np.inf, 2]])
    np.testing.assert_array_equal(*in_a_kernel(function, x))


def test_the_manual_lists_every_function_that_takes_tiles():
    page = (Path(tile.__file__).parent.parent / "docs" / "language.md").read_text()
    listed = set(re.findall(r"\w+", page.split("### NumPy")[1].split("\n## ")[0]))
    assert {f.__name__ for f in _on_tiles() if not isinstance(f, np.ufunc)} <= listed


@pytest.mark.devices(arch="sm_90")
def test_transforms_and_contractions_on_each_device(device):
    def function(x):
        return np.einsum("ni,nj->ij", np.fft.fft(x), x[:, :2])

    assert_as_numpy(function, drawn((4, 24), np.complex64))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("nij, nj -> ni", [(4, 3, 3), (4, 3)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji,k->kji", [(3, 2, 3), (4,)]),
        ("i,j,ij->", [(3,), (4,), (3, 4)]),
        ("...ij,...j", [(2, 1, 3, 4), (5, 4)]),
        ("i...,ik->k...", [(3, 2, 5), (1, 4)]),
        ("bikl,lbkj->jbi", [(2, 16, 4, 4), (4, 2, 4, 32)]),
    ],
)
def test_einsum(subscripts, shapes):
    assert_as_numpy(lambda *x: np.einsum(subscripts, *x), *(drawn(x, np.float64) for x in shapes))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.fft.fft(x, 16), "keeps its tile's extents"),
        (lambda x: np.fft.fft(x, norm="unit"), "norm must be"),
        (lambda x: np.fft.irfft(x, 20), "8 frequencies do not give"),
        (lambda x: np.pad(x, 1, "mean"), "takes the modes"),
        (lambda x: np.pad(x, -1), "pad_width must be"),
        (lambda x: np.gradient(x, x[0], axis=1), "one scalar spacing"),
        (lambda x: np.add.at(x, 0, 1), "scatter_add"),
        (lambda x: x[:1].cumsum(), "Give the axis"),
        (lambda x: (x[:1] * 1j).cumprod(), "Give the axis"),
        (lambda x: tile.scan((x, x), 1, lambda a, b: a, (0, 0)), "2 earlier scalars"),
        (lambda x: np.einsum(x, [0, 1]), "needs subscripts"),
        (lambda x: np.einsum("ij,j", x), "takes 2 operands"),
        (lambda x: np.einsum("ijk...", x), "does not fit"),
        (lambda x: np.einsum("ii", x), "differ"),
        (lambda x: np.einsum("ij->ik", x), "must name axes"),
        (lambda x: np.einsum("i...->i", x), "keep any"),
        (lambda x: np.einsum("ij,jk", x, x), "cannot be broadcast"),
    ],
)
def test_mistakes_are_named(function, message):
    @tile.kernel
    def kernel(a):
        function(tile.load(a, (0, 0), (4, 8)))

    with pytest.raises(tile.TileTypeError, match=message):
        kernel[1](np.zeros((4, 8), np.float32))


OF_INTEGERS = {
    "norm": lambda x, y: np.linalg.norm(x, axis=0),
    "norm of vectors": lambda x, y: sum(np.linalg.norm(x[1], k) for k in (1, 2, np.inf)),
    "isclose": lambda x, y: np.isclose(x, y, atol=2) ^ np.isclose(x, x - 1, 0, 0.5),
    "fabs": lambda x, y: np.fabs(x),
    "logaddexp": lambda x, y: np.logaddexp(x, y),
    "frexp": lambda x, y: np.frexp(x)[1],
    "modf": lambda x, y: np.modf(x)[1],
    "gcd": lambda x, y: np.gcd(x, y),
    "lcm": lambda x, y: np.lcm(x, 12),
    "reciprocal": lambda x, y: np.reciprocal(x | 1),
    "median": lambda x, y: np.median(x[:, :2], 1),
    "polyval": lambda x, y: np.polyval([1, 2, 3], x) / 2,
    "dot": lambda x, y: np.dot(x, 3) / 2,
    "dist": lambda x, y: math.dist(x[0].tolist(), y[0].tolist()),
    "accumulate": lambda x, y: np.maximum.accumulate(x > 9, 1) ^ np.minimum.accumulate(y > 0),
    "diff": lambda x, y: np.diff(x // 4 * 1.0, prepend=0, append=y[:, :2]),
}


@pytest.mark.parametrize("name", OF_INTEGERS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
def test_integers_near_their_limits(name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[low, high, high - 1, 0], [high, low + 3, 2, 100]], dtype)
    y = np.array([[2, low, high, 2], [high - 1, low + 4, low, high]], dtype)
    found, expected = in_a_kernel(OF_INTEGERS[name], x, y, wide=True)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=2 * np.finfo(expected.dtype).eps)
    else:
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_numpys_spellings_of_a_transposition(dtype):
    x = drawn((2, 3, 4), dtype)
    assert_as_numpy(lambda x: x.transpose(2, 0, 1).mT.transpose((1, 2, 0)), x)
