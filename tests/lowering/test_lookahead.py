"""Rings that their readers fill: in loops with no product."""

import numpy as np
import pytest

import tile
from tests.devices import ARCHS
from tests.lowering.schedules import COPIES, Schedule

WIDTH = 256


def rows_of(x, i):
    return tile.load(x, (i, 0), (2, WIDTH))


def counted(x, order, out, start, stop, step):
    total = tile.zeros((2, WIDTH), x.dtype)
    for i in range(start, stop, step):
        total = total * 2 + rows_of(x, i)
    tile.store(out, (0, 0), total)


def twice(x, order, out, start, stop, step):
    total = tile.zeros((2, WIDTH), x.dtype)
    for i in range(start, stop, step):
        total += rows_of(x, i).sum()
    for i in range(stop):
        tile.store(out, (i, 0), rows_of(x, i) - total)


def by_a_table(x, order, out, start, stop, step):
    total = tile.zeros((2, WIDTH), x.dtype)
    for i in range(start, stop, step):
        total = total * 2 + rows_of(x, tile.load(order, i, ())) - rows_of(x, i + 1)
    tile.store(out, (0, 0), total)


def nested(x, order, out, start, stop, step):
    for j in range(3):
        total = rows_of(x, j)
        for i in range(start + j, stop, step):
            total = total * 2 + rows_of(x, i)
        tile.store(out, (j, 0), total)


def by_a_carried_place(x, order, out, start, stop, step):
    total, at = tile.zeros((2, WIDTH), x.dtype), 0
    for _ in range(start, stop, step):
        total, at = total * 2 + rows_of(x, at), tile.load(order, at, ())
    tile.store(out, (0, 0), total)


def after_its_own_writes(x, order, out, start, stop, step):
    for i in range(start, stop, step):
        tile.store(out, (i + step, 0), rows_of(out, i) + rows_of(x, i))


ALONE = counted, twice, by_a_table, nested
WITH_A_PRODUCER = by_a_carried_place, after_its_own_writes
RANGES = (0, 9, 1), (0, 0, 1), (3, 4, 1), (1, 8, 3), (8, -1, -2), (2**31 - 3, 2**31 - 1, 2**30)


def arrays():
    random = np.random.default_rng(0)
    x = random.integers(-9, 9, (20, WIDTH), np.int32)
    return x, random.permutation(10).astype(np.int32), np.ones_like(x)


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize(
    ("function", "stages"),
    [(counted, 2), (counted, 5), *((each, 3) for each in ALONE[1:] + WITH_A_PRODUCER)],
)
def test_a_loop_with_no_product(device, function, stages):
    kernel = tile.kernel(function, stages=stages)
    for bounds in RANGES if function is counted else RANGES[:1] + RANGES[4:5]:
        (*inputs, out), expected = arrays(), arrays()[-1]
        with tile.device("cpu"):
            kernel[1](*inputs, expected, *bounds)
        kernel[1](*inputs, out, *bounds)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("function", ALONE + WITH_A_PRODUCER)
def test_a_producer_is_only_for_places_that_the_index_does_not_give(function, arch):
    compiled = tile.kernel(function, stages=3).compile(*arrays(), 0, 9, 2, arch=arch)
    schedule = Schedule(compiled)
    assert schedule.slots["ring 0"] == 3
    assert bool(schedule.producer.find(*COPIES)) == (function in WITH_A_PRODUCER)
    assert bool(schedule.consumer.find(*COPIES)) == (function in ALONE)
