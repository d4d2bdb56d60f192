"""Narrow integers and floats are converted and combined in packed form, with the same results."""

import re
from itertools import cycle

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import tile
from tests.devices import Device
from tests.lowering.support import assert_agrees, whole, zeros

ROWS, DEPTH = 64, 128


def by_shifts(p):
    count = 2 * p.dtype.itemsize
    return ((p[:, :, None] >> tile.arange(count, dtype=p.dtype, step=4)) & 15).reshape((ROWS, -1))


def by_cat(p):
    return tile.cat(((p & 15)[:, :, None], (p >> 4)[:, :, None]), 2).reshape((ROWS, -1))


def in_halves(p):
    return tile.cat((p % 16, p // 16), 1)


def signed(p):
    return tile.cat((((p << 4) >> 4)[:, :, None], (p >> 4)[:, :, None]), 2).reshape((ROWS, -1))


# The dtype of the packed weights, how many each holds, and how they are unpacked.
PACKINGS = {
    "bytes by shifts": (np.uint8, 2, by_shifts),
    "bytes by cat": (np.uint8, 2, by_cat),
    "bytes in halves": (np.uint8, 2, in_halves),
    "signed nibbles": (np.int8, 2, signed),
    "words": (np.int32, 8, by_shifts),
    "int8": (np.int8, 1, lambda p: p),
}
# From the unpacked weights, a scale and a zero point of four bits.
SCALINGS = {
    "narrow": lambda q, s, z: (q.astype(s.dtype) - 8) * s,
    "zero point": lambda q, s, z: (q.astype(s.dtype) - z.astype(s.dtype)) * s,
    "in integers": lambda q, s, z: (
        (q.astype(tile.int32) - z.astype(tile.int32)).astype(s.dtype) * s
    ),
    "in float32": lambda q, s, z: (
        (q.astype(tile.float32) - z.astype(tile.float32)) * s.astype(tile.float32)
    ).astype(s.dtype),
    "float32 offset": lambda q, s, z: (q.astype(tile.float32) * s + 0.25).astype(s.dtype),
}


def dequantising_product(packing, scaling, dtype):
    storage, count, unpack = PACKINGS[packing]
    scale = SCALINGS[scaling]

    @tile.kernel
    def kernel(weights, scales, points, x, out):
        acc = tile.zeros((ROWS, 16), tile.float32)
        for k in range(tile.cdiv(x.shape[1], DEPTH)):
            q = unpack(tile.load(weights, (0, k), (ROWS, DEPTH // count)))
            s, z = tile.load(scales, (0, k), (ROWS, 1)), tile.load(points, (0, k), (ROWS, 1)) & 15
            acc = tile.mma(scale(q, s, z), tile.load(x, (0, k), (16, DEPTH)).T, acc)
        tile.store(out, (0, 0), acc)

    random = np.random.default_rng(0)
    size = 2 * DEPTH // count * np.dtype(storage).itemsize
    weights = random.integers(0, 256, (ROWS, size), np.uint8).view(storage)
    points = random.integers(0, 256, (ROWS, 2), np.uint8)
    x = whole(16, 2 * DEPTH, dtype=dtype)
    return kernel, (weights, whole(ROWS, 2, dtype=dtype), points, x, zeros(ROWS, 16))


def assert_same_bits(kernel, *arguments):
    """As on the executor, down to the sign of a zero. The last argument is the result."""
    *inputs, out = arguments
    expected = out.copy()
    with Device("interpreter").activate():
        kernel[1](*inputs, expected)
    kernel[1](*inputs, out)
    is_nan = np.isnan(expected.astype(np.float32))
    assert_array_equal(np.isnan(out.astype(np.float32)), is_nan)
    assert_array_equal(*(x.view(f"u{x.itemsize}")[~is_nan] for x in (out, expected)))


def random_bits(dtype, *shape, seed=0):
    size = (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("packing", "scaling", "dtype"),
    list(zip(PACKINGS, cycle(SCALINGS), cycle([bfloat16, bfloat16, np.float16, bfloat16]))),
)
def test_dequantised_products(device, packing, scaling, dtype):
    kernel, arguments = dequantising_product(packing, scaling, dtype)
    assert_agrees(kernel, 1, *arguments)


@pytest.mark.parametrize("packing", PACKINGS)
def test_weights_are_never_converted_or_scaled_one_by_one(packing):
    for scaling, dtype in zip(SCALINGS, cycle([bfloat16, np.float16])):
        kernel, arguments = dequantising_product(packing, scaling, dtype)
        compiled = kernel.compile(*arguments, arch="sm_90")
        ptx, trips = compiled.ptx, compiled.schedule.count("product(")
        threads = 32 * int(re.search(r"consumer: (\d+) warps", compiled.schedule)[1])
        assert not re.search(r"cvt\.rn\.b?f(16|32)\.[su]", ptx)
        if scaling != "float32 offset":
            assert len(re.findall(r"mul\.rn\.b?f16x2", ptx)) == trips * ROWS * DEPTH // threads // 2
            single = re.findall(r"(?:mul|sub|add|fma)\.rn\.b?f(?:16|32)\s", ptx)
            assert single == ["add.rn.f32 "] * len(single)
            assert len(single) <= 8 * arguments[-1].size // 32  # to add each warp's part of K


def fields(p, z, dtype):
    """Each is near a limit of the packed conversion, on one side or the other."""
    wide, top = p.astype(tile.int32), p.dtype.bitwidth - 4
    return (
        p,
        (p >> 1) & 127,
        (p & 0x70) >> 4,
        (p >> top) ^ 8,
        (p << 3) >> top,
        (p << 1) & 15,
        ((wide >> 3) & 15 ^ 8) - 8,
        (wide >> 5) % 1024,
        (wide >> 2) & 2047,
        (wide & 127) + 129,
        (wide & 127) - 129,
        (wide & 63) - z,
        (wide & 255) - (z & 7),
        (p & 15) - 8,
        (p >> 2).astype(tile.int8),
        (p.astype(tile.uint8) >> 7).astype(dtype) - 0.5,
        (p & 15).astype(dtype) - 2040,
        (p & 7).astype(dtype) - z.astype(dtype),
        (p & 3).astype(dtype) + -0.0,
    )


@pytest.mark.parametrize(
    ("storage", "dtype"),
    [(np.uint8, bfloat16), (np.int8, np.float16), (np.int16, np.float32), (np.uint32, bfloat16)],
)
def test_fields(device, storage, dtype):
    @tile.kernel
    def kernel(x, points, out):
        p, z = tile.load(x, 0, 1024), tile.load(points, 0, 1024).astype(tile.int32)
        results = fields(p, z, out.dtype)
        for k, field in tile.static_iter(enumerate(results)):
            tile.store(out, k, field.astype(out.dtype))

    x, points = random_bits(storage, 1024), random_bits(np.uint8, 1024, seed=1)
    assert_same_bits(kernel, x, points, np.zeros(19 * 1024, dtype))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_arithmetic_in_pairs(device, dtype):
    @tile.kernel
    def kernel(x, out):
        a, b, c = tile.load(x, 0, 4096), tile.load(x, 1, 4096), tile.load(x, 2, 4096)
        wide = a.astype(tile.float32)
        results = (a + b, a - b, a * c, tile.fma(a, b, -c), wide * b, wide - 0.1, wide * 0.375)
        for k, result in tile.static_iter(enumerate(results)):
            tile.store(out, k, result.astype(x.dtype))

    x, out = random_bits(dtype, 3 * 4096), np.zeros(7 * 4096, dtype)
    x[:8], x[4096:4104], x[8192:8200] = [0, -0.0] * 4, [0, 0, -0.0, -0.0] * 2, [1] * 4 + [-0.0] * 4
    assert_same_bits(kernel, x, out)
    ptx = kernel.compile(x, out, arch="sm_90").ptx
    assert not re.search(r"(mul|sub|add|fma)\.rn\.b?f16\s", ptx)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("narrow", [float8_e4m3fn, float8_e5m2])
@pytest.mark.parametrize("wide", [np.float16, bfloat16, np.float32])
def test_float8_in_pairs(device, narrow, wide):
    @tile.kernel
    def convert(x, out):
        tile.store(out, 0, tile.load(x, 0, 4096).astype(out.dtype))

    for source, target in ((narrow, wide), (wide, narrow)):
        x, out = random_bits(source, 4096), np.zeros(4096, target)
        assert_same_bits(convert, x, out)
        compiled = convert.compile(x, out, arch="sm_90")
        threads = int(re.search(r"\.(?:req|max)ntid (\d+)", compiled.ptx)[1])
        assert len(re.findall(r"cvt.*e\dm\dx2", compiled.ptx)) == 4096 // threads // 2


@pytest.mark.parametrize("packing", ["words", "bytes by cat"])
def test_fields_stay_in_the_thread_that_loaded_them(device, packing):
    storage, _, unpack = PACKINGS[packing]

    @tile.kernel
    def kernel(weights, out):
        q = unpack(tile.load(weights, (0, 0), (ROWS, 128)))
        tile.store(out, 0, (q.astype(tile.float32) - 8).sum(1))

    arguments = random_bits(storage, ROWS, 128), zeros(ROWS)
    assert_agrees(kernel, 1, *arguments)
    ptx = kernel.compile(*arguments, arch="sm_90").ptx
    assert "ld.global.v4" in ptx
    assert ptx.count("ld.shared") <= 2  # only the sums


@tile.kernel
def thin_product(x, packed, out, ROWS: tile.Constant[int], DEPTH: tile.Constant[int]):
    columns = 32 if DEPTH == 512 else 64
    acc = tile.full((ROWS, columns), 3, tile.float32)
    for k in range(tile.cdiv(x.shape[1], DEPTH)):
        weights = tile.load(packed, (0, k), (columns, DEPTH)).astype(x.dtype) - 1
        acc = tile.mma(tile.load(x, (0, k), (ROWS, DEPTH)), weights.T, acc)
    tile.store(out, (0, 0), acc)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize(("rows", "depth"), [(8, 128), (32, 256), (16, 1024), (16, 512)])
def test_eight_warps_share_the_weights_of_a_thin_product(device, rows, depth):
    x, packed = whole(rows - 1, 1104), whole(60, 1104, dtype=np.int8)
    x[2, 700] = np.inf  # which must reach its own row alone
    arguments = x, packed, zeros(rows, 64), rows, depth
    assert_agrees(thin_product, 1, *arguments)
    assert "consumer: 8 warps" in thin_product.compile(*arguments, arch="sm_90").schedule


@pytest.mark.devices("sim", "cuda", arch="sm_80")
@pytest.mark.parametrize(("rows", "depth"), [(1, 128), (8, 1024)])
def test_warps_share_the_depth_of_a_thin_product(device, rows, depth):
    x, packed = whole(max(rows - 1, 1), 1104), whole(60, 1104, dtype=np.int8)
    x[-1, 700] = np.inf  # which must reach its own row alone
    arguments = x, packed, zeros(rows, 64), rows, depth
    assert_agrees(thin_product, 1, *arguments)
    assert "8 warps takes a part" in thin_product.compile(*arguments, arch=device.arch).explain()


@pytest.mark.devices("sim", "cuda", arch="sm_80")
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_thin_product_reads_packed_weights_in_whole_words(device, packing):
    storage, count, unpack = PACKINGS[packing]

    @tile.kernel(warps=2)
    def kernel(weights, x, out):
        acc = tile.zeros((ROWS, 8), tile.float32)
        for k in range(tile.cdiv(x.shape[1], 128)):
            q = unpack(tile.load(weights, (0, k), (ROWS, 128 // count)))
            acc = tile.mma(q.astype(x.dtype), tile.load(x, (0, k), (8, 128)).T, acc)
        tile.store(out, (0, 0), acc)

    arguments = random_bits(storage, ROWS, 256 // count), whole(8, 256), zeros(ROWS, 8)
    assert_agrees(kernel, 1, *arguments)
    assert not re.search(r"ld.shared.b(8|16)", kernel.compile(*arguments, arch="sm_80").ptx)
