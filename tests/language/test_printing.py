"""Printing and run-time checks."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest

import tile
from tile.ops.formatting import render


@pytest.fixture
def printed(device, capfd):
    """Gives what has been printed, whether by Python or by the GPU's driver."""

    def read():
        tile.synchronize()
        ctypes.CDLL(None).fflush(None)
        return capfd.readouterr().out

    return read


@dataclass(frozen=True)
class Point:
    x: object
    y: object


@dataclass(frozen=True)
class Named:
    n: object

    def __str__(self):
        return f"number {self.n}"


def test_print(printed):
    @tile.kernel
    def show(n, x, big):
        square = tile.arange(4, dtype=tile.int8).reshape((2, 2)) - 1
        print(square, n, x, n > 0, big, 1.5, True, None, tile.float16)
        tile.print((n, "a"), (n,), Point(n, 2), Named(n), sep=f" {n} ", end="")
        label = f"x={x:.2f}" + f" {square[0]:<3d}|{n:+04}|{n:#x} {7:3d}"
        print()
        print(f'{label} 100% "$é" \\n %d', ", ".join((str(n), repr("s"))))

    show[1](3, 0.5, np.uint64(2**64 - 1))
    assert printed().splitlines() == [
        "[[-1, 0], [1, 2]] 3 0.500000 1 18446744073709551615 1.5 True None float16",
        "(3, 'a') 3 (3,) 3 Point(x=3, y=2) 3 number 3",
        "x=0.50 [-1 , 0  ]|+003|0x3   7 100% \"$é\" \\n %d 3, 's'",
    ]


def test_printf_once_per_block(printed):
    @tile.kernel
    def show(a, n):
        x = tile.load(a, 0, 2)
        tile.printf("%i %u %hhd %llX %5.1f%% %e|", n, n, n - 255, tile.int64(n), x, 2.0)

    show[2](np.array([1.5, -2], np.float16), -1)
    assert printed() == "-1 4294967295 0 FFFFFFFFFFFFFFFF [  1.5,  -2.0]% 2.000000e+00|" * 2


def test_conversions_are_those_of_c():
    cases = {
        ("%#o", 8): "010",
        ("%#x", 0): "0",
        ("%08.3d", -5): "    -005",
        ("% d", 5): " 5",
        ("%+u", 5): "5",
        ("%#06X", 255): "0X00FF",
        ("%-8.2e", 1234.5): "1.23e+03",
        ("%05f", float("-inf")): " -inf",
        ("%G", 1e-10): "1E-10",
        ("%+.0f", -0.0): "-0",
        ("%a", 1.5): "0x1.8p+0",
        ("%.2A", 1.0): "0X1.00P+0",
    }
    assert {case: render(*case) for case in cases} == cases


@tile.kernel
def check(a, limit):
    x = tile.load(a, tile.bid(0), 4)
    tile.assert_(x >= 0, "a negative element")
    assert x < 100
    assert limit > 0, f"the limit is {limit}"
    tile.store(a, tile.bid(0), x + 1)


def test_checks_that_hold(device):
    a = np.arange(8, dtype=np.int32)
    check[2](a, 1)
    assert a.tolist() == list(range(1, 9))


@pytest.mark.parametrize(
    ("value", "limit", "message", "line", "output"),
    [
        (-1, 1, r"block \(1, 0, 0\): a negative element", "tile.assert_", ""),
        (100, 1, r"block \(1, 0, 0\): x < 100", "assert x < 100", ""),
        (0, -2, r"block \(0, 0, 0\): limit > 0", "assert limit", "the limit is -2\n"),
    ],
)
def test_a_failed_check_names_its_block_and_line(capsys, value, limit, message, line, output):
    a = np.array([0] * 7 + [value], np.int32)
    with pytest.raises(tile.TileAssertionError, match=message) as caught:
        check[2](a, limit)
    assert line in caught.value.loc.text
    assert capsys.readouterr().out == output
    assert a[7] == value
