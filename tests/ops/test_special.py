"""Special functions, NumPy's functions on tiles and complex arithmetic, against NumPy."""

import math

import numpy as np
import pytest

import tile

TABLES = {}


@tile.kernel
def apply(function, inputs, outputs, size: tile.Constant[int]):
    results = function(*[tile.load(each, 0, size) for each in inputs])
    for out, result in zip(outputs, results, strict=True):
        tile.store(out, 0, result.reshape(-1))


def results_of(function, inputs, expected):
    """What a kernel gives, in arrays like the expected ones."""
    outputs = tuple(np.zeros(np.size(each), np.asarray(each).dtype) for each in expected)
    apply[1](function, tuple(inputs), outputs, inputs[0].size)
    return [out.reshape(np.shape(each)) for out, each in zip(outputs, expected, strict=True)]


def assert_as_numpy(function, *inputs, rtol=0.0, atol=0.0):
    with np.errstate(all="ignore"):
        expected = function(*inputs)
    for k, result in enumerate(results_of(function, inputs, expected)):
        np.testing.assert_allclose(result, expected[k], rtol, atol, err_msg=f"result {k}")


def pairs_of_edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny * 0.75, info.tiny, 0.3, 1, 7, info.max, np.inf]
    edges = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    return [each.ravel().copy() for each in np.meshgrid(edges, edges)]


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_taking_floats_apart_is_exact(device, dtype):
    def function(x, y, n):
        exact = np.copysign(x, y), np.fmod(x, y), np.nextafter(x, y), np.ldexp(x, n)
        return *exact, *np.frexp(x), np.signbit(np.where(x == x, x, 0))

    x, y = pairs_of_edges(dtype)
    limit = np.finfo(dtype).maxexp
    counts = [0, 1, -1, limit, -limit, 2 * limit + 5, -2 * limit - 3, 2**31 - 1, -(2**31), 3, -2]
    inputs = x, y, np.resize(np.array(counts, np.int32), x.size)
    with np.errstate(all="ignore"):
        expected = list(function(*inputs))
    expected[2] = np.where(x == y, y, expected[2])  # as in C, which NumPy's float16 is not
    expected[5] = np.where(np.isfinite(x), expected[5], 0)
    for result, wanted in zip(results_of(function, inputs, expected), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
        assert np.array_equal(*(np.signbit(each[wanted == wanted]) for each in (result, wanted)))


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions(device, dtype):
    special = pytest.importorskip("scipy.special")
    near = np.linspace(-1, 1, 51)
    x = np.array([*near, *(near * 9), 1e-20, 1 - 1e-7, 30, 1e30, np.inf, np.nan], dtype)

    def ours(x):
        return tile.hypot(x, 2 * x), tile.cbrt(x), tile.erfc(x), tile.erfinv(x), tile.lgamma(x)

    wide, eps = x.astype(np.float64), np.finfo(dtype).eps
    expected = [np.hypot(wide, 2 * wide), np.cbrt(wide), special.erfc(wide), special.erfinv(wide)]
    expected = [each.astype(dtype) for each in (*expected, special.gammaln(wide))]
    *results, lgamma = results_of(ours, [x], expected)
    for result, wanted in zip(results, expected, strict=False):
        np.testing.assert_allclose(result, wanted, rtol=32 * eps)
    np.testing.assert_allclose(lgamma, expected[-1], rtol=32 * eps, atol=32 * eps)


def test_math_s_functions_take_tiles_and_constants():
    def function(x):
        tiles = math.hypot(x, 3, 4), math.copysign(2, x), math.fmod(x, 2), math.frexp(x)[0]
        return *tiles, x * 0 + tile.nextafter(1.0, 2) + tile.ldexp(0.1, 3) + tile.fmod(-7, 3)

    results = results_of(function, [np.array([-12.0])], [[0.0]] * 5)
    assert np.ravel(results).tolist() == [13, -2, 0, -0.75, math.nextafter(1, 2) + 0.8 - 1]


ELEMENTWISE = """
    add subtract multiply divide power maximum minimum fmax fmin arctan2 hypot logaddexp heaviside
    remainder logical_and logical_or logical_xor less not_equal abs negative square sqrt exp log1p
    arctan tanh sign floor rint isnan isfinite reciprocal degrees zeros_like logical_not
"""


def test_numpy_s_ufuncs():
    ufuncs = [getattr(np, name) for name in ELEMENTWISE.split()]
    counts = [getattr(each, "nin", 1) for each in ufuncs]
    x, y = (each.ravel() for each in np.meshgrid(*[[-2.5, 0, 0.5, 3, np.nan]] * 2))
    assert_as_numpy(
        lambda *xy: [f(*xy[:n]) for f, n in zip(ufuncs, counts, strict=True)], x, y, rtol=1e-14
    )


@pytest.mark.devices(arch="sm_90")
def test_numpy_s_functions_of_arrays(device):
    def function(flat):
        x = np.reshape(flat, [4, 6])
        cube = flat.reshape(2, 3, 4)
        return [
            *(np.stack([x, x + 1], axis) for axis in (0, 1, -1)),
            *(np.diagonal(x, offset) for offset in (-2, 0, 3)),
            *(np.outer(x[0], x[:2]), np.diagonal(cube, 1, 2, 0), np.trace(x), np.tril(x, 1)),
            *(
                np.searchsorted(np.sort(flat), x + 0.5 * (x > 3), side)
                for side in ("left", "right")
            ),
            *(np.searchsorted([1, 2.5, 4], x), np.concatenate([x, x > 2], axis=1), np.cumsum(x)),
            *(sum(x), sum([x, x]), np.var(x, 1, ddof=1), np.argmax(x, 0), np.dot(x, x.T)),
            *(np.cross(x[:, :3], x[:, 3:]), np.linalg.norm(x, axis=1), np.take(x, [3, 0], 1)),
            *(np.clip(x, 1, None), np.round(x / 7, 2), x * [1, 2, 3, 4, 5, 6], np.squeeze(x[:1])),
            np.array([x[0], x[1]]) + np.arange(6),
        ]

    assert_as_numpy(function, np.arange(24.0) * 7 % 11, rtol=1e-14)


MASK = np.array([True, False, True, True])


def test_more_of_numpy_s_functions_and_methods():
    def function(flat):
        x, whole = flat.reshape(4, 6), flat.astype(np.int32)
        changed = x.copy()
        changed[MASK, 0] = [7, 8, 9]
        return [
            *(np.vstack([x, x[0]]), np.tile(x[0], 2), np.repeat(x, 2, axis=0), np.diag(x[0], 1)),
            *(*np.split(x, [2], 1), *np.meshgrid(x[0], x[:, 0]), np.moveaxis(x[None], 0, -1)),
            *(np.diff(x, 2), np.isclose(x, 3), np.count_nonzero(x, 0), np.polyval([1, 2, 3], x)),
            *(np.gcd(whole, 6), np.lcm(4, whole), np.nan_to_num(x / x), np.select([x > 5], [x], 2)),
            *(np.add.reduce(x), np.multiply.outer(x[0], x[1]), np.add.accumulate(x), x[MASK]),
            *(x.std(), x.flatten(), x.dot(x[0]), np.array(x.tolist()[1]), np.vecdot(x, x), changed),
            np.zeros(6) + np.arange(6) + np.add(whole[:6], 1, dtype=np.float64),
        ]

    assert_as_numpy(function, np.arange(24.0) * 7 % 11, rtol=1e-14)


@pytest.mark.devices(arch="sm_90")
def test_searchsorted_in_memory(device):
    @tile.kernel
    def search(a, out):
        for row, side in enumerate(("left", "right")):
            tile.store(out, row, tile.searchsorted(a, tile.arange(32) - 2, side))

    for length in (0, 1, 2, 5, 6, 32, 45):
        a = np.arange(length) * 3 // 5
        search[1](a, out := np.zeros(64, np.int32))
        sides = [np.searchsorted(a, np.arange(32) - 2, side) for side in ("left", "right")]
        assert np.array_equal(out, np.concatenate(sides))


def test_a_table_does_not_force_its_default_dtype_on_a_result():
    TABLES.update(bits=[0xEDB88320, 7], halves=[0.5, 0.25], ints=np.arange(4), taps=np.ones(2) / 3)

    def function(i):
        x, half = i.astype(tile.float32), i.astype(tile.float16) * TABLES["halves"][i]
        tile.static_assert(half.dtype == tile.float16)
        scaled = x * TABLES["taps"][0] + TABLES["taps"][i]
        return TABLES["bits"][i] ^ i.astype(tile.uint32), half, TABLES["ints"][i] + i, scaled

    expected = np.uint32([0xEDB88320, 6]), np.float16([0, 0.25]), np.int32([0, 2])
    expected += (np.float32([1 / 3, 2 / 3]),)
    assert all(map(np.array_equal, results_of(function, [np.int32([0, 1])], expected), expected))


def test_searchsorted_puts_nan_last():
    a = np.array([-np.inf, 1, 1, np.inf, np.nan, np.nan], np.float32)
    assert_as_numpy(lambda x: [np.searchsorted(x, x), np.searchsorted(x, x, side="right")], a)


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint32", "float64", "complex64"])
def test_a_large_table_is_read_from_memory(device, dtype):
    table = (np.arange(3000) * 7 % 101).astype(dtype).reshape(100, 30)

    def function(i):
        return TABLES["table"][i, i % 30], TABLES["table"][i[3]], TABLES["table"][5, :8]

    TABLES["table"] = table
    i = np.arange(-32, 32, dtype=np.int32) * 3
    assert_as_numpy(function, i)
    outputs = (np.zeros(64, dtype),) * 3
    assert apply.compile(function, (i,), outputs, 64).ir.count("\n") < 150


@pytest.mark.devices(arch="sm_90")
def test_a_list_of_floats_has_the_digits_that_it_meets(device):
    TABLES["floats"] = floats = [1 / (k + 3) for k in range(500)]
    i = np.arange(0, 512, 8, dtype=np.int32)
    nearest = np.array(floats)[np.minimum(i, 499)]
    expected = nearest, nearest.astype(np.float32)
    results = results_of(lambda i: (TABLES["floats"][i],) * 2, [i], expected)
    assert all(map(np.array_equal, results, expected))


@pytest.mark.devices(arch="sm_90")
def test_a_bit_pattern_has_python_s_value(device):
    def function(x):
        high = x & 0xFFFF0000
        low = x.astype(np.int8) & 0xFF
        return high, high >> 16, (x & 0x80000000) > 0, low, high | x >> 28, 0x80000000 ^ x, high

    x = np.array([-1, 5, -(2**31), 0x12345678, -0x12345679], np.int32)
    wide = x.astype(np.int64)
    expected = [wide & 0xFFFF0000, wide >> 16 & 0xFFFF, x < 0]
    expected += [x & 0xFF, x & -65536 | x >> 28, x ^ -(2**31), x & -65536]
    assert all(map(np.array_equal, results_of(function, [x], expected), expected))
    cut = [(x & -65536).view(np.float32), x.view(np.uint32) & 0xFFFFFFF0]
    bits = results_of(
        lambda x: (tile.bitcast(x & 0xFFFF0000, tile.float32), x.astype(tile.uint32) & ~15),
        [x],
        cut,
    )
    assert [each.tobytes() for each in bits] == [each.tobytes() for each in cut]


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint64])
def test_products_of_long_integers(device, dtype):
    def function(flat):
        x = flat.reshape(16, 16)
        return x @ x.T, x[0] @ x, tile.mma(x, x, x), x @ x

    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, (16, 16), dtype, endpoint=True)
    wide = x.astype(np.uint64 if info.min == 0 else np.int64)
    expected = x @ x.T, x[0] @ x, x @ x + x, wide @ wide
    assert all(map(np.array_equal, results_of(function, [x.ravel()], expected), expected))


@pytest.mark.devices(arch="sm_90")
def test_a_fold_may_branch_and_take_every_axis(device):
    def restart(total, flag, x, is_start):
        if is_start:
            return x, 1
        if x < 0:
            return total + x, flag
        return x + total, flag

    def last_nonzero(a, b):
        return b if b != 0 else a

    def function(x):
        cube = x.reshape(2, 4, 8)
        return (
            tile.scan((x, (x % 5 == 0) * 1), 0, restart, (0, 0))[0],
            tile.reduce(cube, None, last_nonzero, 0),
            tile.reduce(cube, (2, 0), last_nonzero, 0, keepdims=True),
        )

    x = np.array([*range(-20, 41), 0, 0, 0], np.int32)
    sums = np.concatenate([each.cumsum() for each in np.split(x, np.flatnonzero(x % 5 == 0))])
    expected = sums.astype(np.int32), np.int32(40), np.array([19, 27, 35, 40], np.int32)
    assert all(map(np.array_equal, results_of(function, [x], expected), expected))


def complex_numbers(dtype, count=32):
    parts = np.random.default_rng(0).normal(size=(2, 2, count))
    return list((parts[0] + 1j * parts[1]).astype(dtype))


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arithmetic(device, dtype):
    def function(x, y):
        r = y.real
        return [
            *(
                x + y,
                x - 1j,
                2 - x,
                x * y,
                r * x,
                r * (0.1 + 0.2j),
                x / y,
                1 / x,
                x / r,
                -x,
                abs(x),
            ),
            *(x**3, x**-2, x**y, np.exp(x), np.log(x), np.sqrt(x), np.conj(x) * x.conj()),
            *(np.angle(x), x == y, x != x.real, np.where(r > 0, x, 1), r.astype(x.dtype)),
            *(x.sum(), np.mean(x), np.cumsum(x), np.prod(x[:8]), np.stack([x, r]), np.ones_like(x)),
            x.reshape(4, 8) @ y.reshape(8, 4),
        ]

    eps = np.finfo(dtype).eps
    assert_as_numpy(function, *complex_numbers(dtype), rtol=32 * eps, atol=8 * eps)


def test_complex_functions_at_the_edges():
    parts = [-4, -0.0, 0, 1e-200, 2, 1e200]
    x = np.array([complex(a, b) for a in parts for b in parts])
    assert_as_numpy(lambda x: (np.sqrt(x), abs(x), x / x[::-1], np.isnan(x)), x, rtol=1e-15)
    x = np.array([*complex_numbers(np.complex128)[0], 0, 800, -800])
    trigonometric = np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.exp, np.log10
    assert_as_numpy(lambda x: [x**0.5, x**0, *(f(x) for f in trigonometric)], x, rtol=1e-13)


def test_complex_mma(device):
    @tile.kernel
    def product(a, b, out, scale):
        acc = tile.zeros((16, 16), tile.complex64)
        for k in range(tile.num_tiles(a, 1, (16, 16))):
            b_tile = tile.load(b, (k, 0), (16, 16), padding_value=1j)
            acc = tile.mma(tile.load(a, (0, k), (16, 16)), b_tile, acc)
        tile.store(out, (0, 0), acc * scale)

    a, b = (np.round(each * 4) for each in complex_numbers(np.complex64, 16 * 40))
    a, b, out = a.reshape(16, 40), b.reshape(40, 16), np.zeros((16, 16), np.complex64)
    product[1](a, b, out, np.complex64(2 - 1j))
    assert np.array_equal(out, a @ b * (2 - 1j))


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_sum_of_complex_products_has_one_accumulator_and_negates_no_operand(device, dtype):
    @tile.kernel
    def product(a, b, out):
        acc = tile.load(out, (0, 0), (16, 16))
        for k in range(tile.num_tiles(a, 1, (16, 8))):
            acc += tile.load(a, (0, k), (16, 8)) @ tile.load(b, (k, 0), (8, 16))
        tile.store(out, (0, 0), acc)

    a, b = (np.round(each * 4).reshape(16, 16) for each in complex_numbers(dtype, 256))
    out = a.copy()
    product[1](a, b, out)
    assert np.array_equal(out, a + a @ b)
    compiled = product.compile(a, b, out, arch="sm_90")
    assert "function=add" not in compiled.ir and "to_shared" not in compiled.schedule
    assert "function=negative" not in compiled.schedule
