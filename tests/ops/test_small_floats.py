"""The 4-bit float, the two formats of scales, and `mma_scaled`."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.ops.harness import SCALES, assert_same, check, evaluate, random_bits, typed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

E2M1, E8M0, E5M3 = tile.float4_e2m1fn, tile.float8_e8m0fnu, tile.float8_e5m3fnu
E4M3, E5M2 = tile.float8_e4m3fn, tile.float8_e5m2
WIDE = tile.float16, tile.bfloat16, tile.float32, tile.float64


def every_pattern(dtype):
    return np.arange(2**dtype.bitwidth, dtype=np.uint8).view(dtype.numpy)


def sizes_of(dtype):
    """The values with no sign, in the order of their patterns."""
    values = every_pattern(dtype).astype(np.float64)
    return values[np.isfinite(values) & ~np.signbit(values)]


def searched(x, dtype, mode):
    """What a conversion gives, by a search among all the format's values."""
    sizes = sizes_of(dtype)
    size = np.clip(np.nan_to_num(np.abs(x), nan=np.inf), sizes[0], sizes[-1])
    below, above = np.searchsorted(sizes, size, "right") - 1, np.searchsorted(sizes, size)
    middle = (sizes[below] + sizes[above]) / 2
    nearest = np.where((size < middle) | ((size == middle) & (below % 2 == 0)), below, above)
    bits = {"RZ": below, "RP": above, None: nearest}[mode]
    if dtype is E2M1:
        bits = bits + 8 * (np.signbit(x) & ~np.isnan(x))
    return np.where(np.isnan(x) & (dtype is not E2M1), 255, bits).astype("u1").view(dtype.numpy)


@pytest.mark.parametrize("dtype", [E2M1, *SCALES], ids=str)
def test_every_pattern_is_widened_exactly(device, dtype):
    x = np.resize(every_pattern(dtype), 512)
    exact = x.astype(np.float64)
    cases = {wide: (partial(tile.astype, dtype=wide), exact.astype(wide.numpy)) for wide in WIDE}
    whole, chosen = np.nan_to_num(exact.clip(max=127)), np.where(exact > 1, exact, 0.5)
    cases["whole"] = partial(tile.astype, dtype=tile.int8), whole.astype(np.int8)
    cases["less"] = (lambda x: x < 2.0), exact < 2
    cases["where"] = (lambda x: tile.where(x > 1.0, x, 0.5)), chosen.astype(dtype.numpy)
    check(cases, x, warps=1)


@pytest.mark.parametrize("source", [tile.float32, tile.float64], ids=str)
@pytest.mark.parametrize("dtype", [E2M1, *SCALES], ids=str)
def test_rounding_at_and_beside_every_value_and_tie(device, dtype, source):
    sizes = sizes_of(dtype)
    ends = [0, 1e-45, 2.0**-128, 1.2 * sizes[-1], 1e300, math.inf, math.nan]
    x = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2, ends]).astype(source.numpy)
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, np.inf)])
    x = np.concatenate([x, -x])

    @tile.kernel
    def narrowed(x, out, MODE: tile.Constant):
        part = tile.load(x, tile.bid(0), 256)
        tile.store(out, tile.bid(0), part.astype(out.dtype, rounding_mode=MODE))

    for mode in ("RZ", "RP") if dtype is E8M0 else (None,):
        out = np.zeros(x.shape, np.uint8).view(dtype.numpy)
        narrowed[tile.cdiv(x.size, 256)](x, out, mode)
        assert_same(out, searched(x.astype(np.float64), dtype, mode), mode)


def test_two_four_bit_floats_share_a_byte(device):
    data = np.random.default_rng(0).permutation(256).astype(np.uint8)
    values = np.stack([data & 15, data >> 4], 1).ravel().view(E2M1.numpy)
    unpack, turned = partial(tile.unpack_from_bytes, dtype=E2M1), values.reshape(2, -1).T.view("u1")
    cases = {
        wide: (lambda x, wide=wide: unpack(x).astype(wide), values.astype(wide.numpy))
        for wide in WIDE
    }
    cases["unpack"] = unpack, values
    cases["pack"] = (
        lambda x: tile.pack_to_bytes(unpack(x).reshape(2, -1).T),
        turned[:, 0] | turned[:, 1] << 4,
    )
    check(cases, data, warps=1)


def test_constants():
    scales = [typed(lambda n=n: float(E8M0(n))) for n in (4, 0, 2.0**-127, 1e300)]
    assert scales == [4, 2.0**-127, 2.0**-127, 2.0**127]
    assert typed(lambda: float(tile.astype(5.0, E8M0, rounding_mode="RP"))) == 8
    assert [typed(lambda n=n: float(tile.astype(n, E2M1))) for n in (2.5, -9)] == [2, -6]


@pytest.mark.parametrize(
    ("error", "message", "function"),
    [
        (tile.TileValueError, "has no sign", lambda x: E8M0(-1.0)),
        (tile.TileValueError, "has no sign", lambda x: tile.astype(-2.0, E8M0, rounding_mode="RZ")),
        (tile.TileValueError, "has no sign", lambda x: tile.full(4, -1, E5M3)),
        (tile.TileValueError, "has no NaN", lambda x: tile.full(4, math.nan, E2M1)),
        (tile.TileTypeError, "cannot be called", lambda x: E2M1(1.0)),
        (tile.TileTypeError, "which way it rounds", lambda x: x.astype(E8M0)),
        (tile.TileTypeError, "RZ, RP", lambda x: x.astype(E8M0, rounding_mode="RN")),
        (tile.TileTypeError, "RZ is not", lambda x: x.astype(E2M1, rounding_mode="RZ")),
        (tile.TileTypeError, "4 and 8 bits", lambda x: tile.bitcast(x.astype(E2M1), tile.uint8)),
        (tile.TileTypeError, "whole number", lambda x: tile.pack_to_bytes(x.astype(E2M1))),
        (tile.TileTypeError, "only for storage", lambda x: x.astype(E2M1) + 1),
        (tile.TileTypeError, "mma_scaled", lambda x: x.astype(E2M1) @ x.astype(E2M1)),
    ],
)
def test_refusals(error, message, function):
    with pytest.raises(error, match=message):
        typed(function, (tile.float32, (3, 3)))


def scaled(x, scale, axis):
    run = x.shape[axis] // scale.shape[axis]
    return x.astype(np.float64) * np.repeat(scale.astype(np.float64), run, axis)


@pytest.mark.parametrize(
    ("left", "right", "scale", "run", "shape"),
    [
        (E2M1, E2M1, E8M0, 32, (64, 16, 64)),
        (E2M1, E2M1, E8M0, 16, (2, 5, 8, 48)),
        (E2M1, E2M1, E4M3, 16, (16, 8, 32)),
        (E4M3, E4M3, E8M0, 32, (16, 8, 64)),
        (E5M2, E4M3, E8M0, 32, (1, 3, 32)),
        *[(E2M1, E2M1, E5M3, 32, (16, 8, 32))] * (E5M3 in SCALES),
    ],
    ids=str,
)
def test_scaled_products_are_exact(device, left, right, scale, run, shape):
    (*batch, m, n, k), random = shape, np.random.default_rng(0)
    x = random_bits(E2M1, (*batch, m, k)).astype(np.float32).astype(left.numpy)
    y = random_bits(E2M1, (k, n), 1).astype(np.float32).astype(right.numpy)
    x_scale, y_scale = (
        random.choice([0.5, 1, 1.75, 4], size).astype(scale.numpy)
        for size in ((*batch, m, k // run), (k // run, n))
    )
    acc = random.integers(9, size=(*batch, m, n)).astype(np.float32)
    expected = scaled(x, x_scale, -1) @ scaled(y, y_scale, 0) + acc
    assert_same(evaluate(tile.mma_scaled, x, x_scale, y, y_scale, acc), expected.astype("f4"))


@pytest.mark.parametrize("exponents", [(0, 128), (100, 256)], ids=["small", "some-large"])
def test_packed_pairs_times_any_scale(device, exponents):
    def widen(pairs, scales):
        values = tile.unpack_from_bytes(pairs.reshape(-1), E2M1).reshape((64, 1, 64))
        return values.astype(tile.bfloat16) * scales.astype(tile.bfloat16)[:, :, None]

    random = np.random.default_rng(0)
    pairs = random.integers(256, size=(64, 32)).astype(np.uint8)
    scales = np.linspace(*exponents, 64, endpoint=False).astype(np.uint8)[:, None].view(E8M0.numpy)
    values = np.stack([pairs & 15, pairs >> 4], -1).reshape(64, 1, 64).view(E2M1.numpy)
    with np.errstate(over="ignore"):
        expected = (values.astype("f8") * scales.astype("f8")[:, :, None]).astype(
            tile.bfloat16.numpy
        )
    assert_same(evaluate(widen, pairs, scales), expected)


def test_extreme_scales_cancel_and_a_nan_spoils_only_its_row(device):
    x, y = random_bits(E2M1, (4, 32)), random_bits(E2M1, (32, 8), 1)
    x_scale = np.array([[0], [1], [30], [255]], np.uint8).view(E8M0.numpy)
    y_scale = np.full((1, 8), 252, np.uint8).view(E8M0.numpy)
    actual = evaluate(partial(tile.mma_scaled, acc=0.0), x, x_scale, y, y_scale)
    expected = scaled(x, x_scale, 1) @ scaled(y, y_scale, 0)
    np.testing.assert_array_equal(actual, expected)
    assert np.isnan(actual).any(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("cannot take float16", {0: (tile.float16, (8, 64))}),
        ("cannot take", {0: (E2M1, (1, 1, 8, 64))}),
        ("cannot multiply float8_e4m3fn by float4", {0: (E4M3, (8, 64))}),
        ("inner sizes", {0: (E2M1, (8, 32))}),
        ("not a multiple of 16", {0: (E2M1, (8, 24)), 2: (E2M1, (24, 4))}),
        ("scales of float4_e2m1fn must be", {1: (tile.float32, (8, 2))}),
        (r"must have shape \(8, 4\) or \(8, 2\)", {1: (E8M0, (1, 2))}),
        (r"must have shape \(8, 4\), not", {1: (E4M3, (8, 2))}),
        ("one dtype", {1: (E5M3, (8, 2))}),
        ("one extent", {1: (E8M0, (8, 4))}),
        ("must be float32", {4: (tile.float16, (8, 4))}),
    ],
)
def test_refusals_of_scaled_products(message, changes):
    types = (E2M1, (8, 64)), (E8M0, (8, 2)), (E2M1, (64, 4)), (E8M0, (2, 4)), (tile.float32, (8, 4))
    with pytest.raises(tile.TileTypeError, match=message):
        typed(tile.mma_scaled, *(dict(enumerate(types)) | changes).values())


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize(("left", "right", "m"), [(E4M3, E5M2, 64), (E5M2, E4M3, 16)], ids=str)
def test_the_two_signed_float8_formats_multiply(device, left, right, m):
    random = np.random.default_rng(0)
    x = random.integers(-8, 9, (m, 32)).astype(np.float32).astype(left.numpy)
    y = random.integers(-8, 9, (32, 8)).astype(np.float32).astype(right.numpy)
    assert_same(evaluate(partial(tile.mma, acc=0.0), x, y), x.astype("f4") @ y.astype("f4"))


def test_jax_arrays_of_four_bit_floats_are_refused_since_jax_packs_them():
    jax = pytest.importorskip("jax")
    from tile.jax import OutputPlaceholder, cutile_call

    @tile.kernel
    def clear(x):
        tile.store(x, 0, tile.zeros(8, x.dtype))

    with pytest.raises(TypeError, match="unpack_from_bytes"):
        cutile_call((1,), clear, (OutputPlaceholder(8, ml_dtypes.float4_e2m1fn),))
    with pytest.raises(TypeError, match="unpack_from_bytes"):
        clear[1](jax.numpy.zeros(8, ml_dtypes.float4_e2m1fn))


def test_tensors_of_scales_and_of_packed_pairs():
    torch = pytest.importorskip("torch")

    @tile.kernel
    def widen(x, out):
        tile.store(out, 0, tile.load(x, 0, 2).astype(out.dtype))

    data, out = torch.tensor([127, 130], dtype=torch.uint8), torch.zeros(2)
    with tile.device("interpreter"):
        widen[1](data.view(torch.float8_e8m0fnu), out)
        assert out.tolist() == [1, 8]
        with pytest.raises(TypeError, match="unpack_from_bytes"):
            widen[1](data.view(torch.float4_e2m1fn_x2), out)
