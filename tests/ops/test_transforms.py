"""`np.fft` and `np.einsum` on tiles, against NumPy."""

import numpy as np
import pytest

import tile


def in_a_kernel(function, *inputs):
    @tile.kernel
    def apply(inputs, out):
        tiles = [tile.load(x, (0,) * x.ndim, shapes[k]) for k, x in enumerate(inputs)]
        result = function(*tiles)
        tile.static_assert(result.shape == out_shape)
        tile.store(out, 0, result.reshape(-1))

    expected, shapes = np.asarray(function(*inputs)), [x.shape for x in inputs]
    out, out_shape = np.zeros(expected.size, expected.dtype), expected.shape
    apply[1](inputs, out)
    return out.reshape(out_shape), expected


def assert_as_numpy(function, *inputs):
    found, expected = in_a_kernel(function, *inputs)
    limit = 8 * np.finfo(found.dtype).eps
    assert np.linalg.norm(found - expected) <= limit * np.linalg.norm(expected)


def drawn(shape, dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


@pytest.mark.parametrize("length", [1, 2, 7, 60, 1024])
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
