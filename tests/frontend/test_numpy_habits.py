"""What NumPy's and Python's users write has its usual value, or is an error."""

import numpy as np
import pytest

import tile
from tests.frontend.support import ir_of, ops_of
from tile.ops.control import For


def assert_as_python(function, x, *arguments):
    @tile.kernel
    def kernel(a, arguments):
        origin = (0,) * a.ndim
        tile.store(a, origin, function(tile.load(a, origin, shape), *arguments))

    found, shape = x.copy(), x.shape
    kernel[1](found, arguments)
    np.testing.assert_allclose(found, function(x.copy(), *arguments), rtol=1e-14)


def test_a_textbook_lu_ends_on_empty_slices(device):
    def lu(a):
        for k in range(3):
            a[k + 1 :, k] = a[k + 1 :, k] / a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return a

    assert_as_python(lu, np.array([[4.0, 1, 2], [2, 5, 1], [1, 3, 7]]))
    with pytest.raises(tile.TileTypeError, match="selects nothing"):
        ir_of("t = tile.load(a, 0, 4)\nt[1:] = t[4:]")


def test_a_mask_computed_from_constants(device):
    def swapped(x):
        is_even = np.arange(8) % 2 == 0
        x[is_even] = x[~is_even] * 2
        return x

    assert_as_python(swapped, np.arange(8.0))


def test_negative_powers_of_a_python_integer(device):
    def powers(x, n):
        for level in range(4):
            x[level] = 2**-level + 3 ** (1 - level)
            if level > 0:
                x[level] += 2 ** (level - 1) & 3
        for level in range(n):
            x[4 + level] = 2**-level + 10 ** (-2 * level - 1)
        return x

    assert_as_python(powers, np.zeros(8), 4)
    assert ops_of(ir_of("for k in range(4):\n    tile.store(ints, k, 2 ** (k + 1))"), For)


def test_a_power_of_integers_has_its_value_beside_floats(device):
    def powers(x, n):
        for level in range(-2, n):
            x[0] += 3 * 2**level
        x[1], x[2], x[3] = n**-2, 1 / 10 ** (3 * n), (-1) ** (n - 5001) * (-2) ** (1 - n)
        x[4:6] = np.arange(2) * 2 ** (n - 6) + int(2 ** (n - 5))
        x[6] = 2 ** (n - 3000)
        x[7] = 3**n % 7
        return x

    assert_as_python(powers, np.zeros(8), 4)
    assert "float64" not in str(ir_of("tile.store(ints, 0, 2 ** n + 1)"))


@pytest.mark.parametrize(
    "body",
    [
        "def normalise(v):\n    v /= v.sum()\nnormalise(x)",
        "def halve(v):\n    for _ in range(n):\n        v /= 2\nhalve(x)",
        "for t in (x, x + 1):\n    t /= 4",
    ],
)
def test_an_update_that_nothing_sees_is_an_error(body):
    with pytest.raises(tile.TileTypeError, match="never read again"):
        ir_of(f"x = tile.load(a, 0, 4)\n{body}")


@pytest.mark.parametrize(
    "body",
    [
        "def f(v):\n    v += 1\nf(n)",
        "def f(v, keep):\n    v *= 2\n    return v if keep else None\nf(x, False)",
        "def f(v):\n    g = lambda: v\n    v *= 2\n    return g\nf(x)",
        "def f(v):\n    for k in range(n):\n        tile.store(a, k, v)\n        v += 1\nf(x)",
        "for t in (x, x):\n    for k in range(n):\n        tile.store(a, k, t)\n        t += 1",
        "x += 1",
        "def f(at):\n    tile.scatter(a, at, x)\n    at += 4\nf(tile.arange(4))",
    ],
)
def test_other_updates_are_no_errors(body):
    ir_of(f"x = tile.load(a, 0, 4)\n{body}")


@pytest.mark.parametrize("name", ["sign", "sort"])
def test_a_function_of_real_numbers_says_so(name):
    with pytest.raises(tile.TileTypeError, match="expected real numbers, not a complex64"):
        ir_of(f"np.{name}(tile.load(a, 0, 4) * 1j)")


@pytest.mark.devices("interpreter")
def test_a_time_that_no_longer_advances(device):
    @tile.kernel
    def march(out, t, step):
        while t < 2:
            t += step
        tile.store(out, 0, t)

    with pytest.raises(tile.TileDeadlockError, match="A float32 stops changing"):
        march[1](np.zeros(1, np.float32), np.float32(1), 2e-8)
