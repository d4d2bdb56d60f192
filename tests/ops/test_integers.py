"""Integer and bool operations, against Python's own integers."""

import operator

import numpy as np
import pytest

import tile
from tests.ops.harness import INTEGERS, check, check_elementwise, operand_pairs


def meanings(dtype):
    width = dtype.bitwidth

    def count(y):
        return y if 0 <= y < width else width

    def power(x, y):
        return pow(x, y, 1 << width) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0

    return {
        tile.add: operator.add,
        tile.sub: operator.sub,
        tile.mul: operator.mul,
        tile.floordiv: lambda x, y: y and x // y,
        tile.mod: lambda x, y: y and x % y,
        tile.cdiv: lambda x, y: y and -(-x // y),
        tile.pow: power,
        tile.minimum: min,
        tile.maximum: max,
        tile.bitwise_and: operator.and_,
        tile.bitwise_or: operator.or_,
        tile.bitwise_xor: operator.xor,
        tile.bitwise_lshift: lambda x, y: x << count(y),
        tile.bitwise_rshift: lambda x, y: x >> count(y),
    }, {
        tile.negative: operator.neg,
        tile.abs: abs,
        tile.bitwise_not: operator.invert,
        tile.sign: lambda x: (x > 0) - (x < 0),
        tile.popcount: lambda x: (x % 2**width).bit_count(),
        tile.count_leading_zeros: lambda x: width - (x % 2**width).bit_length(),
        tile.count_trailing_zeros: lambda x: (x & -x).bit_length() - 1 if x else width,
    }


COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_integer_operation(device, dtype):
    x, y = operand_pairs(dtype, 256)

    def expected(meaning, *arrays):
        results = map(meaning, *(array.tolist() for array in arrays))
        return np.array([result % 2**64 for result in results], np.uint64).astype(dtype.numpy)

    binary, unary = meanings(dtype)
    cases = {f.__name__: (f, expected(meaning, x, y)) for f, meaning in binary.items()}
    cases |= {f.__name__: (lambda x, _, f=f: f(x), expected(m, x)) for f, m in unary.items()}
    cases |= {f.__name__: (f, f(x, y)) for f in COMPARISONS}
    for f in (tile.floordiv, tile.mod, tile.cdiv, tile.pow, tile.bitwise_rshift):
        for n in (0, 1, 4, 7):
            constant = np.full_like(x, n)
            cases[f.__name__, n] = lambda x, _, f=f, n=n: f(x, n), expected(binary[f], x, constant)
    cases["where"] = lambda x, y: tile.where(x < y, x, y), np.minimum(x, y)
    check_elementwise(cases, x, y)


def test_every_bool_operation(device):
    x, y = np.array([False, False, True, True]), np.array([False, True, False, True])
    functions = [*COMPARISONS, operator.and_, operator.or_, operator.xor]
    cases = {f.__name__: (f, f(x, y)) for f in functions}
    cases["not"] = lambda x, _: ~x, ~x
    cases["where"] = lambda x, y: tile.where(x, y, ~y), x == y
    cases["negative"] = lambda x, _: -x, np.int32([0, 0, -1, -1])
    cases["count"] = lambda x, _: tile.sum(x), np.int32(2)
    check(cases, x, y)


@tile.kernel
def divide(tiles, out, x, y):
    a, b = tile.load(tiles, (0, 0), (1, 1)).item(), tile.load(tiles, (1, 0), (1, 1)).item()
    wide_a, wide_b = tile.load(tiles, (0, 0), (1, 2)), tile.load(tiles, (1, 0), (1, 2))
    for row, (p, q) in tile.static_iter(enumerate(((-7, 2), (x, y), (a, b), (wide_a, wide_b)))):
        tile.store(out, (row, 0), tile.broadcast_to(p // q, (1, 2)))
        tile.store(out, (row, 1), tile.broadcast_to(p % q, (1, 2)))
        tile.store(out, (row, 2), tile.broadcast_to(tile.cdiv(p, q), (1, 2)))


def test_signed_division_is_the_same_for_constants_scalars_and_tiles(device):
    out = np.zeros((4, 6), np.int32)
    divide[1](np.int32([[-7, 7], [2, -2]]), out, -7, 2)
    assert out.tolist() == [[-4, -4, 1, 1, -3, -3]] * 3 + [[-4, -4, 1, -1, -3, -3]]


def test_cdiv_on_the_host():
    assert [tile.cdiv(*pair) for pair in [(9, 4), (8, 4), (-9, 4), (9, -4), (0, 3)]] == [
        3,
        2,
        -2,
        -2,
        0,
    ]
    assert tile.cdiv(np.uint32(9), 4) == 3
