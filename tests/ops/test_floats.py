"""The float operations that are exact, against rational arithmetic."""

import operator
from fractions import Fraction
from functools import cache, partial
from math import isqrt

import numpy as np
import pytest

import tile
from tests.ops.exact import exactly, rounded_array, ulps
from tests.ops.harness import (
    FLOATS,
    assert_same,
    check,
    check_elementwise,
    edges,
    evaluate,
    operand_pairs,
    random_bits,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITHMETIC = {
    tile.add: operator.add,
    tile.sub: operator.sub,
    tile.mul: operator.mul,
    tile.truediv: operator.truediv,
}


def square_roots(x):
    """Close enough to round as the true roots do: exact, or else strictly between neighbours."""
    for value in x.astype(np.float64).tolist():
        if not 0 < value < np.inf:
            yield float(np.sqrt(value))
            continue
        square = int(Fraction(value) * 4**700)
        root = isqrt(square)
        yield Fraction(2 * root + (root * root != square), 2**701)


def fused(x, y, z):
    """`x * y + z`. An infinite `z` decides, even if the product would overflow a float64."""
    for value, a, b, c in zip(exactly(lambda x, y, z: x * y + z, x, y, z), x, y, z, strict=True):
        yield float(c) if np.isinf(c) and np.isfinite(a) and np.isfinite(b) else value


def operands(dtype):
    x, y = operand_pairs(dtype, 1024)
    z = np.roll(x, 100)
    z[::3] = -(x * y)[::3]  # so that the bits which the product drops are all that is left
    return x, y, z


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_in_every_rounding_mode(device, dtype):
    check_elementwise(arithmetic_cases(dtype), *operands(dtype))


@cache
def arithmetic_cases(dtype):
    x, y, z = operands(dtype)
    exact = {f: (list(exactly(meaning, x, y)), 2) for f, meaning in ARITHMETIC.items()}
    exact |= {tile.sqrt: (list(square_roots(x)), 1), tile.fma: (list(fused(x, y, z)), 3)}
    # Rounding down, a zero sum is -0.0 unless both terms are 0.0.
    negative = np.signbit(x), np.signbit(y), np.signbit(z)
    has_negative_term = {
        tile.add: negative[0] | negative[1],
        tile.sub: negative[0] | ~negative[1],
        tile.fma: (negative[0] ^ negative[1]) | negative[2],
    }
    cases = {}
    for function, (values, arity) in exact.items():
        for mode in ("RN", "RZ", "RM", "RP"):
            expected = rounded_array(values, dtype, mode)
            if mode == "RM" and function in has_negative_term:
                expected[np.equal(values, 0) & has_negative_term[function]] = -0.0
            cases[function.__name__, mode] = (
                partial(apply, function, arity, rounding_mode=mode),
                expected,
            )
    return cases


def apply(function, arity, *tiles, **options):
    return function(*tiles[:arity], **options)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_other_exact_operation(device, dtype):
    x, y = operand_pairs(dtype, 1024)
    wide = np.float64 if dtype is tile.float64 else np.float32
    a, b = x.astype(wide) + -0.0, y.astype(wide) + -0.0  # which makes every NaN a quiet one
    zeros = (a == 0) & (b == 0)
    lesser_zero, greater_zero = np.where(np.signbit(a), a, b), np.where(np.signbit(a), b, a)
    floats = {
        "floordiv": (operator.floordiv, np.floor((a / b).astype(x.dtype).astype(wide))),
        "mod": (operator.mod, a % b),
        "minimum": (tile.minimum, np.where(zeros, lesser_zero, np.fmin(a, b))),
        "maximum": (tile.maximum, np.where(zeros, greater_zero, np.fmax(a, b))),
        "minimum or NaN": (
            partial(tile.minimum, propagate_nan=True),
            np.where(zeros, lesser_zero, np.minimum(a, b)),
        ),
        "maximum or NaN": (
            partial(tile.maximum, propagate_nan=True),
            np.where(zeros, greater_zero, np.maximum(a, b)),
        ),
        "clip": (lambda x, _: tile.clip(x, -1, 2.5), np.clip(a, -1, 2.5)),
        "sign": (lambda x, _: tile.sign(x), np.where(a == 0, a, np.sign(a))),
        "reciprocal of negative": (lambda x, _: 1 / -x, 1 / -a),
        "square": (lambda x, _: x**2, a * a),
    }
    for name in ("negative", "abs", "floor", "ceil", "trunc", "round"):
        floats[name] = partial(apply, getattr(tile, name), 1), getattr(np, name)(a)
    cases = {name: (f, expected.astype(x.dtype)) for name, (f, expected) in floats.items()}
    for name in ("isnan", "isinf", "isfinite"):
        cases[name] = partial(apply, getattr(tile, name), 1), getattr(np, name)(a)
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        cases[name] = getattr(tile, name), getattr(np, name)(a, b)
    check_elementwise(cases, x, y)


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x).astype(np.float32)


def test_flush_to_zero(device):
    x, y, z = operands(tile.float32)
    x[-200:] *= np.float32(2.0**-128)
    a, b, c = flushed(x), flushed(y), flushed(z)
    expected = {f: (meaning(a, b), 2) for f, meaning in ARITHMETIC.items()}
    expected[tile.sqrt] = np.sqrt(a), 1
    expected[tile.fma] = rounded_array(fused(a, b, c), tile.float32), 3
    expected[tile.maximum] = evaluate(tile.maximum, a, b), 2
    cases = {
        f.__name__: (partial(apply, f, arity, flush_to_zero=True), flushed(values))
        for f, (values, arity) in expected.items()
    }
    check(cases, x, y, z)


@pytest.mark.parametrize("name", ["mul", "fma", "truediv"])
def test_flush_to_zero_rounds_to_24_bits_first(device, name):
    """The results are below 2^-126 by 2^-24 of it, which 24 bits can tell, and by less."""
    x = np.float32([1 - 2.0**-24, 1 if name == "truediv" else 1 - 2.0**-23])
    y = np.float32([2.0**126] * 2 if name == "truediv" else [2.0**-126, 2.0**-126 + 2.0**-149])
    operands = [x, y, np.zeros_like(x)][: 3 if name == "fma" else 2]
    actual = evaluate(partial(getattr(tile, name), flush_to_zero=True), *operands)
    assert_same(actual, np.float32([0, 2.0**-126]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_product_is_fused_only_with_its_one_use(device, dtype):
    x, y, z = operands(dtype)
    once = partial(rounded_array, dtype=dtype)

    def shared(x, y, z):
        product = x * z
        return tile.where(x < y, product + y, product)

    cases = {
        "add": (lambda x, y, z: z + x * y, once(fused(x, y, z))),
        "sub": (lambda x, y, z: y * z - x, once(fused(y, z, -x))),
        "reversed sub": (lambda x, y, z: z - x * x, once(fused(x, -x, z))),
        "shared": (shared, np.where(x < y, x * z + y, x * z)),
    }
    check(cases, x, y, z)


def test_division_by_a_broadcast_value_is_correctly_rounded(device):
    hard = np.float32([2 - 2.0**-23, 1 - 2.0**-24, 1e-41, 3e38, 7, 49])
    y = np.concatenate([edges(tile.float32), hard, random_bits(tile.float32, 35)])[:, None]
    x = random_bits(tile.float32, (64, 128))
    x[:, :23] = edges(tile.float32)
    x[:, 23:80] = y * np.random.default_rng(0).normal(size=(64, 57)).astype(np.float32)
    shared, by_three, by_four = evaluate(lambda x, y: (x / y, x / 3, x / -4), x, y)
    assert_same(by_four, x / -4)
    for actual, expected in [(shared, x / y), (by_three, x / 3)]:
        tiny = (np.minimum(np.abs(x), np.abs(expected)) < 2.0**-100) & (expected != 0)
        assert_same(actual[~tiny & (expected != 0)], expected[~tiny & (expected != 0)])
        assert ulps(actual, expected).max() <= 2
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@tile.kernel
def scale(doubles, singles, halves, factor, half_factor):
    x = tile.load(doubles, (0, 0), (1, 4))
    tile.store(doubles, (0, 0), x * 0.1)
    tile.store(doubles, (1, 0), x * factor)
    tile.store(doubles, (2, 0), x * (-(factor**2) / doubles.shape[0]))
    tile.store(singles, 0, tile.load(singles, 0, 2) * factor)
    tile.store(singles, 2, -0.0)
    tile.store(halves, 0, tile.load(halves, 0, 4) * half_factor)


def test_scalars_keep_their_precision_and_sign(device):
    doubles, singles, halves = np.ones((3, 4)), np.ones(3, np.float32), np.ones(4, np.float16)
    scale[1](doubles, singles, halves, 0.1, np.float16(1.5))
    assert_same(doubles, np.array([[0.1] * 4, [0.1] * 4, [-(0.1 * 0.1) / 3] * 4]))
    assert_same(singles, np.float32([0.1, 0.1, -0.0]))
    assert_same(halves, np.float16([1.5] * 4))
