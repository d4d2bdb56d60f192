"""Matrix products are right for any shape, view, tile size and spelling."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tile
from benchmarks import gemm_kernels as kernels

MARKER = 12345.0


def random(shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def grid(c, rows=128, columns=256):
    return tile.cdiv(c.shape[-2], rows), tile.cdiv(c.shape[-1], columns)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def assert_close(result, expected, depth):
    """One rounding to the result's dtype, and float32 sums of `depth` terms of size about 1."""
    unit = 2.0**-8 if result.dtype == bfloat16 else np.finfo(result.dtype).eps / 2
    np.testing.assert_allclose(
        result.astype(np.float64), expected, rtol=unit, atol=depth * 2.0**-21
    )


def check(m, n, k, dtype=np.float16, tiles=(128, 256, 64)):
    """The output lies in a frame of markers, which must survive."""
    a, b = random((m, k), dtype), random((k, n), dtype, seed=1)
    frame = np.full((m + 16, n + 16), MARKER, dtype)
    before, c = frame.copy(), frame[8:-8, 8:-8]
    kernels.matmul[grid(c, *tiles[:2])](a, b, c, *tiles)
    assert_close(c, exact(a, b), k)
    before[8:-8, 8:-8] = c
    np.testing.assert_array_equal(frame, before)


@pytest.mark.parametrize("shape", [(256, 512, 192), (136, 264, 72), (1, 1, 1)], ids=str)
def test_shapes(device, shape):
    check(*shape)


@pytest.mark.parametrize("shape", [(66, 72, 0), (65, 67, 35), (66, 34, 322)], ids=str)
def test_empty_and_misaligned_shapes(device, shape):
    check(*shape, tiles=(64, 64, 32))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize("shape", [(130, 264, 0), (513, 515, 259), (1000, 1000, 1000)], ids=str)
def test_large_shapes(device, shape, dtype):
    check(*shape, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_huge_misaligned_shape(device, dtype):
    check(4095, 4097, 4093, dtype)


def test_bfloat16(device):
    check(128, 264, 128, bfloat16)


@pytest.mark.parametrize(
    "tiles",
    [
        (16, 16, 16),
        (16, 16, 64),
        (32, 64, 32),
        (64, 24, 16),
        (64, 128, 128),
        (64, 512, 32),
        (128, 192, 64),
        (192, 128, 32),
        (192, 256, 32),
        (256, 128, 64),
        (256, 256, 64),
        (8, 8, 8),
        (100, 50, 36),
    ],
    ids=str,
)
def test_tile_sizes(device, tiles):
    check(tiles[0] + 8, tiles[1] + 8, 2 * tiles[2] + 8, tiles=tiles)


@pytest.mark.parametrize("tiles", [(128, 128, 16), (64, 64, 16), (16, 16, 16)], ids=str)
def test_float32(device, tiles):
    check(tiles[0] - 3, tiles[1] + 4, 40, np.float32, tiles)


VIEWS = {
    "offset": lambda x: x[3:, 1:],
    "aligned offset": lambda x: x[8:, 8:],
    "ragged rows": lambda x: x[:, :-3],
    "strided": lambda x: x[::2, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
}


def check_view(view, side, tiles):
    """Everything around the inputs is NaN, and everything around the output must survive."""
    buffers = [np.full((side, side), fill, np.float16) for fill in (np.nan, np.nan, MARKER)]
    size = min(view(buffers[0]).shape)
    a, b, c = (view(buffer)[:size, :size] for buffer in buffers)
    a[...], b[...] = random(a.shape), random(b.shape, seed=1)
    kernels.matmul[grid(c, *tiles[:2])](a, b, c, *tiles)
    assert_close(c, exact(a, b), size)
    c[...] = MARKER
    assert (buffers[2] == np.float16(MARKER)).all()


@pytest.mark.parametrize("name", VIEWS)
def test_views(device, name):
    check_view(VIEWS[name], 80, (64, 64, 32))


@pytest.mark.cuda
@pytest.mark.parametrize("name", VIEWS)
def test_large_views(device, name):
    check_view(VIEWS[name], 528, (128, 256, 64))


def spelling(name, m, n, k, dtype=np.float16, make=random):
    """A kernel, its grid and its arguments; the output, and how to compute what it should hold."""
    a, b, c = make((m, k), dtype), make((k, n), dtype), make((m, n), dtype)
    kind, _, which = name.partition(" ")
    if kind in ("order", "array", "transpose"):
        x, y = a.T.copy() if "A" in which else a, b.T.copy() if "B" in which else b
        kernel = kernels.matmul_by_order if kind == "order" else kernels.matmul_by_transpose
        arguments = (x, y, c, "A" in which, "B" in which)
        if kind == "array":
            kernel, arguments = (
                kernels.matmul,
                (x.T if "A" in which else x, y.T if "B" in which else y, c),
            )
        return kernel, grid(c), arguments, c, lambda: exact(a, b)
    if kind == "tiles":
        size = tuple(map(int, which.split("x")))
        return kernels.matmul, grid(c, *size), (a, b, c, *size), c, lambda: exact(a, b)
    if kind == "batched":
        a, b, c = make((2, m, k), dtype), make((2, k, n), dtype), make((2, m, n), dtype)
        return kernels.batched_matmul, (2, *grid(c)), (a, b, c), c, lambda: exact(a, b)
    if kind == "bias":
        bias = make((n,), dtype)
        arguments = (a, b, bias, c)
        return kernels.matmul_bias_relu, grid(c), arguments, c, lambda: (exact(a, b) + bias).clip(0)
    if kind == "scaled":
        old, arguments = c.astype(np.float64), (a, b, c, 0.25, 0.5)
        return kernels.scaled_matmul, grid(c), arguments, c, lambda: exact(a, b) / 4 + old / 2
    if kind == "column-major":
        c = np.asfortranarray(c)
    kernel, blocks = {
        "plain": (kernels.matmul, grid(c)),
        "column-major": (kernels.matmul, grid(c)),
        "banded": (kernels.banded_matmul, math.prod(grid(c))),
        "persistent": (kernels.persistent_matmul, 3),
        "twin": (kernels.twin_matmul, grid(c)),
    }[kind]
    return kernel, blocks, (a, b, c), c, lambda: exact(a, b)


SPELLINGS = [
    *(f"{how} {which}" for how in ("order", "array", "transpose") for which in ("A", "B", "AB")),
    *("plain", "batched", "banded", "persistent", "bias", "scaled", "twin", "column-major"),
    *("tiles 128x128", "tiles 256x128", "tiles 128x192"),
]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name):
    size = 2200, 2312, 136
    if device.kind == "sim":  # only the spellings that place their own tiles need several
        size = (136, 264, 72) if name in ("plain", "banded", "persistent") else (120, 248, 72)
    kernel, blocks, arguments, result, expected = spelling(name, *size)
    kernel[blocks](*arguments)
    assert_close(result, expected(), size[2])


@pytest.mark.devices("sim", "cuda", arch="sm_80")
def test_narrow_results_added_in_place(device):
    @tile.kernel(warps=1)
    def kernel(a, b, c):
        acc = tile.zeros((64, 64), tile.float32)
        for k in range(tile.cdiv(a.shape[1], 16)):
            acc = tile.mma(tile.load(a, (0, k), (64, 16)), tile.load(b, (k, 0), (16, 64)), acc)
        tile.store(c, (0, 0), (acc + tile.load(c, (0, 0), (64, 64))).astype(c.dtype))

    a, b, c = (np.ones(shape, np.float16) for shape in ((64, 32), (32, 64), (64, 64)))
    kernel[1](a, b, c)
    assert (c == 33).all()
