"""Conversions between all dtypes, by value and by bits."""

import math
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.ops.exact import rounded, rounded_array
from tests.ops.harness import (
    FLOAT8S,
    FLOATS,
    INTEGERS,
    check,
    check_elementwise,
    edges,
    random_bits,
    typed,
)
from tile.dtypes import DTYPES, Kind

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# `test_small_floats.py` has the rest.
OWN = [each for each in DTYPES if not each.name.endswith(("fnu", "e2m1fn"))]


def samples(dtype):
    """Edges, random values, and those at and beside the ties of each narrower float."""
    values = random_bits(dtype, 256)
    ties = [1 + odd * 2.0**-bits for bits in (3, 4, 8, 11, 24) for odd in (1, 3)]
    if dtype.kind in Kind.ANY_FLOAT:
        ties += [2.0**-25, 3 * 2.0**-25, 2.0**-10, 65520, 1e30, 2.0**31, 2.0**63, 255.5, 464]
        near = [
            sign * tie * (1 + e) for tie in ties for e in (0, 2**-50, -(2**-23)) for sign in (1, -1)
        ]
    else:
        scale = 2 ** (dtype.bitwidth - 2)
        near = [int(tie * scale) + e for tie in ties for e in (0, 1, -1)]
    special = np.concatenate([edges(dtype), np.array(near).astype(dtype.numpy)])
    values[: len(special)] = special
    return values


def converted(x, source, target, mode):
    numbers = (x.astype(np.float64) if source.kind in Kind.ANY_FLOAT else x).tolist()
    if target is tile.bool_:
        return np.array([number != 0 for number in numbers])
    if target in FLOAT8S and source is not target:
        largest = float(ml_dtypes.finfo(target.numpy).max)
        numbers = [math.copysign(largest, n) if math.isinf(n) else n for n in numbers]
    if target.kind in Kind.ANY_FLOAT:
        return rounded_array(numbers, target, mode or "RN")
    if source.kind in Kind.ANY_FLOAT:
        low, high = target.integers[0], target.integers[-1]
        numbers = [0 if math.isnan(n) else int(min(max(n, low), high)) for n in numbers]
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(target.numpy)


def cast(source, target, mode, x):
    x = x.astype(source).astype(target, rounding_mode=mode)
    return x.astype(tile.float32) if target is tile.tfloat32 else x


def is_allowed(source, target, mode):
    try:
        typed(partial(cast, source, target, mode), source)
    except tile.TileTypeError:
        return False
    return True


@cache
def cast_cases(source):
    x = samples(source)
    if source is tile.tfloat32:
        x = rounded_array(x.tolist(), source)
    return x, {
        (target, mode): (partial(cast, source, target, mode), converted(x, source, target, mode))
        for target in OWN
        for mode in (None, "RZ", "RM", "RP", "RA")
        if is_allowed(source, target, mode)
    }


@pytest.mark.parametrize("source", [each for each in OWN if each not in FLOAT8S], ids=str)
def test_every_cast(device, source):
    x, cases = cast_cases(source)
    check_elementwise(cases, x)


@pytest.mark.parametrize("source", FLOAT8S, ids=str)
def test_every_cast_and_comparison_of_float8(device, source):
    x, cases = cast_cases(source)
    tests = {
        "less": (lambda x: x < 1.0, x.astype(np.float32) < 1),
        "where": (lambda x: tile.where(x == x, x, 0.0), np.where(x == x, x, np.zeros_like(x))),
    }
    check_elementwise(cases | tests, x)


@pytest.mark.parametrize("source", [tile.int32, tile.uint64, tile.float32, tile.float64], ids=str)
@pytest.mark.parametrize(
    "target", [tile.bfloat16, tile.float16, tile.tfloat32, tile.float32], ids=str
)
def test_python_numbers_are_rounded_once(source, target):
    for number in samples(source).tolist():
        actual = typed(lambda number=number: float(target(number)))
        assert repr(actual) == repr(rounded(number, target))


def test_folding_agrees_with_run_time(device):
    cases = {
        "loaded": (lambda x: x[0].astype(tile.int8), np.int8(-56)),
        "constant": (lambda _: tile.int32(200).astype(tile.int8), np.int8(-56)),
        "overflow": (lambda x: x[1] * 2, np.int32(-(2**31))),
    }
    check(cases, np.int32([200, 2**30]))
    with pytest.raises(tile.TileValueError, match="overflows int32"):
        typed(lambda: tile.int32(2**30) * 2)


def test_bitcasts_and_bytes(device):
    data = random_bits(tile.uint8, 96)
    cases = {}
    for dtype in INTEGERS + FLOATS:
        unpack, words = partial(tile.unpack_from_bytes, dtype=dtype), data.view(dtype.numpy)
        cases["unpack", dtype] = unpack, words
        cases["pack", dtype] = (
            lambda x, f=unpack: tile.pack_to_bytes(f(x).reshape(2, -1).T),
            (words.reshape(2, -1).T.copy().view(np.uint8).ravel()),
        )
    check(cases, data)
