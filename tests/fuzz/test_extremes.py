"""Extreme and non-finite values through every rewrite that changes rounding.

The reference is the interpreter on the kernel as it was written. Agreement between devices would
not do, since they share some rewrites. `--fuzz` and `--fuzz-seed` draw more and other values.
"""

import math
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tile
from tests.devices import Device
from tests.ops.exact import ulps
from tests.ops.harness import edges
from tile.passes.verifier import verify

LOWEST = float(np.finfo(np.float32).min)
ROWS, COLUMNS, BLOCKS = 64, 32, 6


@pytest.fixture
def rngs(pytestconfig):
    draws = tile.cdiv(pytestconfig.getoption("fuzz") or 1, 100)
    return [np.random.default_rng([pytestconfig.getoption("fuzz_seed"), k]) for k in range(draws)]


def extremes(rng, *shape, special=0.1):
    """float32s of every size and sign, among them the edges of the range, infinities and NaN."""
    values = rng.uniform(-2, 2, shape) * 2.0 ** rng.integers(-149, 127, shape)
    values = np.where(rng.random(shape) < 0.3, rng.normal(0, 40, shape), values)
    chosen = rng.choice(edges(tile.float32), shape)
    return np.where(rng.random(shape) < special, chosen, values).astype(np.float32)


class Pair:
    """A kernel as compiled, and as written. Its last argument is its output."""

    def __init__(self, function):
        self.compiled, self.written = tile.kernel(function), tile.kernel(function)

    def __call__(self, *arguments):
        *inputs, out = arguments
        expected = out.copy()
        unrewritten = mock.patch("tile.runtime.compiling.translation.optimise", verify)
        with Device("interpreter").activate(), unrewritten:
            self.written[BLOCKS](*inputs, expected)
        self.compiled[BLOCKS](*arguments)
        return out, expected


def assert_within(actual, expected, relative, absolute=0.0):
    """What is finite stays so, and within the bound. What is not, stays as it is."""
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), relative, absolute
    )


def load(x, columns=COLUMNS):
    return tile.load(x, (tile.bid(0), 0), (ROWS, columns))


def store(out, result):
    tile.store(out, (tile.bid(0), 0), result.astype(out.dtype))


def output(dtype=np.float32):
    return np.zeros((BLOCKS * ROWS, COLUMNS), dtype)


# One step of online softmax: the exponent, from the scores, a mask, a scale and the top so far.


def less_top(scaled, top):
    return scaled - tile.maximum(top, scaled.max(1, keepdims=True))


def scaled_then_masked(s, visible, c, top):
    return less_top(tile.where(visible, s * c, -math.inf), top)


def masked_then_scaled(s, visible, c, top):
    return less_top(tile.where(visible, s, -math.inf) * c, top)


def masked_by_a_finite_number(s, visible, c, top):
    return less_top(tile.where(visible, s * c, -1e30), top)


def maximum_scaled_apart(s, visible, c, top):
    return s * c - tile.maximum(top, s.max(1, keepdims=True) * c)


def negated_top_added(s, visible, c, top):
    return s * c + -(s.max(1, keepdims=True) * c)


def capped(s, visible, c, top):
    return less_top(tile.where(visible, tile.tanh(s * math.inf) * c, -math.inf), top)


def fixed_top(s, visible, c, top):
    return s * c - 8


def no_top(s, visible, c, top):
    return s * c


EXPONENTS = [
    (scaled_then_masked, tile.exp),
    (scaled_then_masked, tile.exp2),
    (masked_then_scaled, tile.exp),
    (masked_by_a_finite_number, tile.exp),
    (maximum_scaled_apart, tile.exp2),
    (negated_top_added, tile.exp2),
    (capped, tile.exp),
    (capped, tile.exp2),
    (fixed_top, tile.exp2),
    (no_top, tile.exp),
]


def softmax_inputs(rng):
    """Scores are exact products of two numbers. Each block has a size, so warps agree on it."""
    q, k = np.zeros((BLOCKS, ROWS, 16), bfloat16), np.zeros((16, COLUMNS), bfloat16)
    sizes = 2.0 ** np.array([3, 7, 12, 27, 40, 124])[:, None]
    q[..., 0], k[0] = rng.uniform(-2, 2, q.shape[:2]) * sizes, rng.uniform(-4, 4, COLUMNS)
    q[-1, :3, 0], q[0, :8, 0] = (math.inf, -math.inf, math.nan), np.linspace(60, 200, 8)
    tops = rng.choice([LOWEST, -math.inf, -1e30, 0, 5, 1e30, math.inf], (BLOCKS, ROWS, 1))
    tops[0], tops[1, :32] = rng.choice([-200, 0, 5], (ROWS, 1)), -200
    lengths = rng.choice([0, 1, 20, COLUMNS], (BLOCKS * ROWS, 1)).astype(np.int32)
    return q.reshape(-1, 16), k, lengths, tops.reshape(-1, 1).astype(np.float32)


def check_softmax(rngs, exponent, exponential, constant, scales):
    def weigh(q, k, lengths, tops, scale, products, out):
        zeros = tile.zeros((ROWS, COLUMNS), tile.float32)
        scores = tile.mma(load(q, 16), tile.load(k, (0, 0), (16, COLUMNS)), zeros)
        visible = tile.arange(COLUMNS) < load(lengths, 1)
        factor = scale if constant is None else constant
        weights = exponential(exponent(scores, visible, factor, load(tops, 1)))
        values = tile.ones((COLUMNS, COLUMNS), tile.bfloat16)
        store(products, tile.mma(weights.astype(tile.bfloat16), values, zeros))
        store(out, weights)

    pair, flushed = Pair(weigh), 2.0**-140 if exponent in (fixed_top, no_top) else 2.0**-126
    for rng in rngs:
        for scale in scales:
            assert_within(*pair(*softmax_inputs(rng), scale, output(), output()), 2**-14, flushed)


@pytest.mark.parametrize(("exponent", "exponential"), EXPONENTS)
def test_softmax_weights(device, rngs, exponent, exponential):
    check_softmax(rngs, exponent, exponential, 0.18, [0.0])


@pytest.mark.parametrize(
    ("exponent", "exponential"),
    [(scaled_then_masked, tile.exp2), (maximum_scaled_apart, tile.exp)],
    ids=["exp2", "exp"],
)
def test_softmax_weights_with_any_run_time_scale(device, rngs, exponent, exponential):
    scales = [0.18, -0.18, 0.0, 3e38, 1e-40, math.inf, math.nan]
    check_softmax(rngs, exponent, exponential, None, scales)


def test_exponentials_that_are_stored_narrow(device, rngs):
    """The difference from the written result shows the digits that the store would round away."""

    def error(x, exact, out):
        result, expected = tile.exp(load(x)), load(exact)
        is_same = (result == expected) | ((result != result) & (expected != expected))
        store(out, tile.where(is_same, 0, (result - expected) / (expected + 2.0**-126)))

    for rng in rngs:
        x = extremes(rng, BLOCKS * ROWS, COLUMNS)
        x[0] = np.log(-LOWEST) + 2.0**-17 * np.arange(-16, 16)
        x[1] = np.linspace(-105, -86, COLUMNS)
        with np.errstate(all="ignore"):
            exact = np.exp(x.astype(np.float64)).astype(np.float32)
        tile.kernel(error)[BLOCKS](x, exact, out := output(bfloat16))
        assert_within(out, output(), 0, 2**-16)


def elementwise(formula, x, y, out):
    store(out, formula(load(x), load(y, 1)))


def pair_of(formula):
    def kernel(x, y, out):
        elementwise(formula, x, y, out)

    return Pair(kernel)


def operands(rng):
    return extremes(rng, BLOCKS * ROWS, COLUMNS), extremes(rng, BLOCKS * ROWS, 1, special=0.3)


def test_quotients(device, rngs):
    pair = pair_of(lambda x, y: x / y)
    for x, y in map(operands, rngs):
        actual, expected = pair(x, y, output())
        is_tiny = np.minimum(abs(x), abs(expected)) < 2.0**-100
        np.testing.assert_array_equal(actual[~is_tiny], expected[~is_tiny])
        assert ulps(actual[is_tiny], expected[is_tiny]).max() <= 2


def test_quotients_of_inexact_values(device, rngs):
    pair = pair_of(lambda x, y: tile.exp2(tile.floor(x)) / y)
    for x, y in map(operands, rngs):
        assert_within(*pair(x, y, output()), 2**-21, 2.0**-148)


CANCELLING = {
    "exp": lambda x, y: tile.exp(x * 0.3 - y * 0.3),
    "exp2, scaled": lambda x, y: tile.exp2((x * 0.3 - y * 0.3) * 1.5),
    "sqrt": lambda x, y: tile.sqrt(x * x - y * y),
    "log1p": lambda x, y: tile.log1p(x * 0.3 + y * -0.3),
}


@pytest.mark.parametrize("formula", CANCELLING.values(), ids=list(CANCELLING))
def test_products_that_cancel(device, rngs, formula):
    pair = pair_of(formula)
    for _, y in map(operands, rngs):
        assert_within(*pair(y.repeat(COLUMNS, 1), y, output()), 2**-20)


def test_multiply_adds(device, rngs):
    pair = pair_of(lambda x, y: x * y - x)
    for x, y in map(operands, rngs):
        actual, expected = pair(x, y, output())
        with np.errstate(all="ignore"):
            bound = 2.0**-23 * (abs(x.astype(np.float64) * y) + abs(x)) + 2.0**-149
            assert (abs(actual.astype(np.float64) - expected) <= bound)[np.isfinite(expected)].all()
        assert np.isnan(expected[np.isnan(actual)]).all()


def test_sums_that_join_a_product(device, rngs):
    def joined(x, y, out):
        store(out, load(x) + load(y, 16) @ tile.full((16, COLUMNS), 0.0625, tile.bfloat16))

    for x, y in map(operands, rngs):
        y = np.where(abs(y) < 2.0**-100, 0, y / 4).astype(bfloat16).repeat(16, 1)
        actual, expected = Pair(joined)(x, y, output())
        is_finite, terms = (
            np.isfinite(expected),
            abs(x.astype(np.float64)) + abs(y[:, :1].astype(float)),
        )
        is_safe = is_finite & (terms < -LOWEST)  # beyond that, the grouping of a sum matters
        errors = abs(actual[is_safe].astype(np.float64) - expected[is_safe])
        assert (errors <= 17 * 2.0**-23 * terms[is_safe] + 2.0**-126).all()
        assert not np.isnan(actual[is_finite]).any()
