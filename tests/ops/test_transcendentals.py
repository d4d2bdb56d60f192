"""The functions that are not exact, against wider arithmetic and the bounds in the manual."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import tile
from tests.ops.exact import ulps
from tests.ops.harness import FLOATS, assert_same, edges, evaluate, random_bits
from tile.ops.pointwise import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MANUAL = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
ROWS = re.findall(r"^\| `(\w+)` \| (\d+) \| (yes|no)", MANUAL, re.MULTILINE)
BOUNDS = {name: int(bound) for name, bound, _ in ROWS}
OUR_OWN = [name for name, _, needs_libdevice in ROWS if needs_libdevice == "no"]

SPECIAL_MEANINGS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
}


def samples(dtype, size, seed=0):
    rng, part = np.random.default_rng(seed), size // 8
    spreads = [rng.normal(0, scale, part) for scale in (0.3, 1, 4, 60)]
    spreads += [1 + rng.normal(0, scale, part) for scale in (0.001, 0.3)]
    values = np.concatenate(
        [*(x.astype(dtype.numpy) for x in spreads), random_bits(dtype, 2 * part, seed)]
    )
    values[: len(edges(dtype))] = np.roll(edges(dtype), seed)
    return values


def arity(name):
    return 2 if name in ("atan2", "pow") else 1


def check_bounds(names, dtype, size):
    inputs = samples(dtype, size), samples(dtype, size, seed=1)
    results = evaluate(
        lambda *x: {n: getattr(tile, n)(*x[: arity(n)]) for n in names},
        *inputs,
        warps=min(size // 64, 32),
    )
    wide = [x.astype(np.float64).astype(np.longdouble) for x in inputs]
    errors = {}
    for name, actual in results.items():
        meaning = SPECIAL_MEANINGS.get(name) or getattr(np, name)
        expected = meaning(*wide[: arity(name)]).astype(np.float64).astype(dtype.numpy)
        if name == "sigmoid":
            expected[(actual == 0) & (expected.astype(np.float64) < 2.0**-126)] = 0
        distance = ulps(actual, expected)
        if distance.max() > {16: 1, 32: BOUNDS[name], 64: 4}[dtype.bitwidth]:
            errors[name] = distance.max(), [x[distance.argmax()] for x in inputs[: arity(name)]]
    assert not errors


def test_the_manual_has_a_bound_for_every_inexact_function():
    inexact = {name for name, f in FUNCTIONS.items() if "in_float64" in f.numpy.__qualname__}
    (sentence,) = re.findall(r"^.* come from libdevice too. Their relative error", MANUAL, re.M)
    assert {*BOUNDS, *re.findall(r"`(\w+)`", sentence)} == inexact


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_error_bounds(device, dtype):
    check_bounds(list(BOUNDS), dtype, 256)


def test_error_bounds_of_our_own_code(device):
    check_bounds(OUR_OWN, tile.float32, 2048)


@tile.kernel
def apply(function, x, out):
    tile.store(out, tile.bid(0), function(tile.load(x, tile.bid(0), 1024)))


@pytest.mark.devices("cuda", arch="sm_90")
@pytest.mark.parametrize("name", OUR_OWN)
def test_error_bounds_on_a_million_values(device, name):
    x = samples(tile.float32, 1 << 20)
    actual = np.empty_like(x)
    apply[1024](getattr(tile, name), x, actual)
    expected = (SPECIAL_MEANINGS.get(name) or getattr(np, name))(x.astype(np.float64))
    if name == "sigmoid":
        expected[(actual == 0) & (expected < 2.0**-126)] = 0
    assert ulps(actual, expected.astype(np.float32)).max() <= BOUNDS[name]


def test_the_fast_modes(device):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 10, (2, 512)).astype(np.float32)
    x[0] = -140
    results = evaluate(
        lambda x, y: {
            "exp": tile.exp(x, rounding_mode="APPROX"),
            "full exp": tile.exp(x, rounding_mode="FULL"),
            "tanh": tile.tanh(x / 8, rounding_mode="APPROX"),
            "sqrt": tile.sqrt(abs(x), rounding_mode="APPROX"),
            "div": tile.truediv(x, y, rounding_mode="APPROX", flush_to_zero=True),
            "full div": tile.truediv(x, y, rounding_mode="FULL"),
            "exp2": tile.exp2(x, flush_to_zero=True),
            "rsqrt": tile.rsqrt(abs(x), flush_to_zero=True),
        },
        x,
        y,
    )
    a = x.astype(np.float64)
    expected = {
        "exp": (np.exp(a), 3 + 1.5 * abs(a)),
        "full exp": (np.exp(a), BOUNDS["exp"]),
        "tanh": (np.tanh(a / 8), 2**13),
        "sqrt": (np.sqrt(abs(a)), 2),
        "div": (a / y, 2),
        "full div": (a / y, 2),
        "exp2": (np.where(a < -126, 0, np.exp2(a)), BOUNDS["exp2"]),
        "rsqrt": (abs(a) ** -0.5, BOUNDS["rsqrt"]),
    }
    for name, (values, bound) in expected.items():
        assert (ulps(results[name], values.astype(np.float32)) <= bound).all(), name


def test_integer_exponents_of_floats(device):
    x, n = np.float32([-1, -1, -2, 1.5, -0.0, 0]), np.int32([2**24 + 1, 2**24, -3, 2, -1, 0])
    powers, cubes, ones = evaluate(lambda x, n: (x**n, x**3, x**0), x, n)
    assert ulps(powers, np.float32([-1, 1, -0.125, 2.25, -np.inf, 1])).max() <= BOUNDS["pow"]
    assert_same(cubes, x * x * x)
    assert_same(ones, np.ones_like(x))
