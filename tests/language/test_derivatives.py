"""`tile.derivative` beside derivatives in closed form, and beside differences in float64."""

import numpy as np
import pytest

import tile
from tile.library.derivatives import PARTIALS
from tile.ops.pointwise import FUNCTIONS

X, Y = np.array([0.15, 0.4, -0.7, 0.9]), np.array([0.6, -0.3, 0.25, 0.8])


@tile.kernel
def differentiate(function, arrays, numbers, out, BY: tile.Constant[int]):
    tiles = tuple(tile.load(arrays[k], 0, 4) for k in tile.static_iter(range(len(arrays))))
    tile.store(out, 0, tile.derivative(function, *tiles, *numbers, by=BY).astype(out.dtype))


def slope(function, *arrays, numbers=(), by=0):
    differentiate[1](function, arrays, numbers, out := np.empty(4), by)
    return out


def test_every_function_of_floats_has_a_rule():
    names = {name for name, x in FUNCTIONS.items() if x.code(tile.float32) and not x.is_test}
    assert names ^ PARTIALS.keys() == {"lgamma"}


@pytest.mark.devices("interpreter")
@pytest.mark.parametrize("name", [x for x in PARTIALS if hasattr(tile, x) and x != "where"])
def test_each_rule(device, name):
    is_positive = name in ("pow", "sqrt", "rsqrt", "log", "log2", "log10", "acosh")
    operands = np.array([X + 2 * is_positive, Y, X * Y][: len(PARTIALS[name])])
    for by, step in enumerate(np.eye(len(operands))[..., None] * 1e-6):
        above, below = (FUNCTIONS[name].numpy(*x) for x in (operands + step, operands - step))
        found = slope(getattr(tile, name), *operands, by=by)
        np.testing.assert_allclose(found, (above - below) / 2e-6, rtol=1e-8, atol=1e-9)


def branching(x, mode):
    y, count = x * x, 0
    if mode > 0:
        y, count = y * x if mode > 1 else tile.ones(4, x.dtype), 1
    return y + count * x


def looping(x, count):
    y = tile.ones(4, x.dtype)
    for _ in range(count):
        y *= x
    while count > 0:
        y, count = y + x, count - 1
    return y


@pytest.mark.parametrize(
    ("function", "slopes"),
    [(branching, [2 * X, 1, 3 * X**2 + 1]), (looping, [0, 2, 2 * X + 2])],
)
def test_control_flow(device, function, slopes):
    for number, expected in enumerate(slopes):
        found = slope(function, X.astype(np.float32), numbers=(number,))
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.devices("interpreter")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x, 1),
        (lambda x: 2.0, 0),
        (lambda x: tile.sqrt(tile.maximum(x - 3, 0)), [0, 0, 0, 0.5]),
        (lambda x: tile.where(x > 0, tile.log(x), -x), [-1, -1, 1, 0.25]),
        (lambda x: x / (1 + tile.exp(-1000 * x)), [0, 0.5, 1, 1]),
        (lambda x: tile.clip(x, 0, 2), [0, 0.5, 1, 0]),
        (lambda x: x**3 + x**5, [8, 0, 8, 1328]),
        (lambda x: x * x.astype(tile.int32), [-1, 0, 1, 4]),
        (lambda x: (x * 1e-30).astype(tile.float8_e4m3fn), 1e-30),
        (lambda x: (x[:, None] * 2).reshape(4), 2),
        (lambda x: abs(x * (3 + 4j)), [-5, 0, 5, 5]),
    ],
)
def test_special_cases(device, function, expected):
    np.testing.assert_allclose(slope(function, np.float32([-1, 0, 1, 4])), expected, rtol=1e-6)


def test_the_same_tile_twice():
    assert (slope(lambda x: tile.derivative(lambda p, q: p * q * x, x, x), X) == 2 * X).all()


@pytest.mark.parametrize(
    ("function", "by", "message"),
    [
        (tile.lgamma, 0, "`lgamma` has no derivative"),
        (lambda x: tile.bitcast(tile.bitcast(x, tile.int64), x.dtype), 0, "`bitcast` has no"),
        (lambda x: tile.sum(x[:, None] * tile.arange(2), 1), 0, "`reduce` has no"),
        (lambda x: x - tile.max(x), 0, "must be elementwise"),
        (tile.exp, 1, "by is 1"),
    ],
)
def test_refusals(function, by, message):
    with pytest.raises(tile.TileError, match=message):
        slope(function, X, by=by)


def test_integers_have_none():
    with pytest.raises(tile.TileTypeError, match="taken by floats"):
        slope(tile.exp, np.arange(4))


def test_second_derivatives_where_the_first_is_zero():
    zeros = np.zeros(4)
    assert (slope(lambda x: tile.derivative(tile.cos, x), zeros) == -1).all()
    assert (slope(lambda x: tile.derivative(lambda y: y * y, x), zeros) == 2).all()
