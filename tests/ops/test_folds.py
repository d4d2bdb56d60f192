"""Reductions and scans."""

import operator
from functools import partial

import numpy as np
import pytest

import tile
from tests.ops.harness import FLOATS, INTEGERS, assert_same, check, evaluate, small_numbers


@pytest.mark.parametrize("shape", [(4, 64), (3, 5, 12)], ids=str)
def test_every_choice_of_axes(device, shape):
    x = small_numbers(shape, np.int32)
    cases = {}
    for axis in (None, 0, -1, (), (-1, 0)):
        for keepdims in (False, True):
            options = {"axis": axis, "keepdims": keepdims}
            cases["sum", *options.values()] = (
                partial(tile.sum, **options),
                x.sum(**options, dtype=np.int32),
            )
    for axis in (None, 0, 1):
        cases["argmax", axis] = partial(tile.argmax, axis=axis), x.argmax(axis).astype(np.int32)
    for axis in (0, -1):
        backward = np.flip(np.flip(x, axis).cumsum(axis, np.int32), axis)
        cases["cumsum", axis] = partial(tile.cumsum, axis=axis), x.cumsum(axis, np.int32)
        cases["reverse", axis] = partial(tile.cumsum, axis=axis, reverse=True), backward
        cases["any", axis] = lambda x, axis=axis: (x > 7).any(axis), (x > 7).any(axis)
        cases["all", axis] = lambda x, axis=axis: x.all(axis), x.all(axis)
    cases["mean"] = lambda x: x.mean(1), x.astype(np.float32).mean(1)
    check(cases, x)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_every_dtype(device, dtype):
    x = small_numbers((3, 10), dtype.numpy, limit=3)
    wide = x.astype(np.int64 if dtype in INTEGERS else np.float64)
    cases = {}
    for name in ("sum", "prod", "max", "min", "cumsum", "cumprod", "argmax", "argmin"):
        expected = getattr(wide, name)(1).astype(np.int32 if "arg" in name else x.dtype)
        cases[name] = partial(getattr(tile, name), axis=1), expected
    check(cases, x)


@pytest.mark.parametrize("warps", [1, 4, 8])
def test_a_tile_that_does_not_fill_the_warps(device, warps):
    x = np.arange(1, 97, dtype=np.float32)
    assert evaluate(tile.sum, x, num_worker_warps=warps) == 4656


def test_narrow_floats_are_summed_in_float32(device):
    cases = {
        "sum": (lambda x: tile.cat((x[:1] * 2048, x), 0).sum(), np.float16(3048)),
        "mean": (lambda x: (x * 100).mean(), np.float16(100)),
        "cumsum": (
            lambda x: x.astype(tile.bfloat16).cumsum()[-1].astype(tile.int32),
            np.int32(1000),
        ),
    }
    check(cases, np.ones(1000, np.float16))


def test_rounding_modes_and_zeros(device):
    x = np.float32([[1, 2**-30, 2**-30], [-0.0, -0.0, -0.0], [0, 0, 0], [1e-40, 1e-40, 0]])
    cases = {
        "nearest": (lambda x: x[:3].sum(1), np.float32([1, -0.0, 0])),
        "down": (
            lambda x: (-x[:3, :2]).sum(1, rounding_mode="RM"),
            np.float32([-1 - 2**-23, 0, -0.0]),
        ),
        "flushed": (lambda x: x[3].sum(flush_to_zero=True), np.float32(0)),
    }
    check(cases, x)


def test_nan_in_each_position(device):
    x = np.float32([np.insert([1.0, 3, 2], place, np.nan) for place in range(4)] + [[np.nan] * 4])
    nans = np.full(5, np.nan, np.float32)
    cases = {
        "max": (lambda x: x.max(1), np.float32([3, 3, 3, 3, np.nan])),
        "min": (lambda x: x[:, :3].min(1), np.float32([1, 1, 1, 1, np.nan])),
        "argmax": (lambda x: x.argmax(1), np.int32([2, 2, 1, 1, 0])),
        "argmin": (lambda x: x.argmin(1), np.int32([1, 0, 0, 0, 0])),
        "max or NaN": (lambda x: x.max(1, propagate_nan=True), nans),
        "min or NaN": (
            lambda x: x.astype(tile.float64).min(1, propagate_nan=True),
            nans.astype(float),
        ),
        "first NaN": (lambda x: x.argmax(1, propagate_nan=True), np.int32([0, 1, 2, 3, 0])),
        "self": (lambda x: x != x, np.isnan(x)),
        "tie": (lambda _: tile.astile((4, 9, 9, 1), dtype=tile.int8).argmax(), np.int32(1)),
    }
    check(cases, x)


def then(scale, shift, later_scale, later_shift):
    """Compose two affine maps, which does not commute."""
    return scale * later_scale, shift * later_scale + later_shift


def composed(scales, shifts):
    running = [(scales[0], shifts[0])]
    for step in zip(scales[1:], shifts[1:], strict=True):
        running.append(then(*running[-1], *step))
    return np.stack([shift for _, shift in running])


@pytest.mark.parametrize("shape", [(2, 256), (37, 6)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_custom_functions_keep_operand_order(device, shape, axis):
    scales, shifts = small_numbers(shape, np.int32) | 1, small_numbers(shape, np.int32, seed=1)
    a, b = scales.swapaxes(0, axis), shifts.swapaxes(0, axis)
    forward, backward = composed(a, b), composed(a[::-1], b[::-1])[::-1]
    cases = {
        "reduce": (lambda *x: tile.reduce(x, axis, then, (1, 0))[1], forward[-1]),
        "scan": (lambda *x: tile.scan(x, axis, then, (1, 0))[1], forward.swapaxes(0, axis)),
        "reverse": (
            lambda *x: tile.scan(x, axis, then, (1, 0), reverse=True)[1],
            backward.swapaxes(0, axis),
        ),
    }
    check(cases, scales, shifts)


@tile.kernel
def custom(x, out, cap):
    values = tile.load(x, 0, 12)
    capped = tile.reduce(values, 0, lambda a, b: min(a + b, cap + x.shape[0]), 0)
    odd = tile.reduce(values > 2, 0, operator.xor, False)
    best, place = tile.reduce(
        (values.astype(tile.float16), tile.arange(12)),
        -1,
        lambda a, i, b, j: (max(a, b), tile.where(a >= b, i, j)),
        (-np.inf, 0),
    )
    results = capped, odd, best, place, tile.reduce(values, 0, max, 0, keepdims=True).item()
    tile.store(out, 0, tile.astile(results, dtype=tile.int32))


def test_custom_functions_of_every_form(device):
    out = np.zeros(5, np.int32)
    custom[1](np.int32([1, 5, 0, 9, 2, 9, 3, 0, 0, 1, 4, 2]), out, 8)
    assert_same(out, np.int32([20, 1, 9, 3, 9]))


def printing(a, b):
    if a > b:
        print(a)
    return a


@pytest.mark.parametrize(
    ("func", "identity", "error"),
    [
        (printing, 0, tile.TileSyntaxError),
        (lambda a, b: tile.sum(tile.full(4, a + b, tile.int32)), 0, tile.TileSyntaxError),
        (lambda a, b: a / b, 0, tile.TileTypeError),
        (lambda a, b: (a, b), 0, tile.TileTypeError),
        (lambda a, b: tile.full(4, a + b, tile.int32), 0, tile.TileTypeError),
        (operator.add, (0, 0), tile.TileTypeError),
    ],
)
def test_unsuitable_custom_functions(func, identity, error):
    with pytest.raises(error):
        evaluate(lambda x: tile.reduce(x, 0, func, identity), np.ones(4, np.int32))
