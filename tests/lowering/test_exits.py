"""Threads leave a loop by themselves, where no result could tell."""

import numpy as np
import pytest

import tile
from tests.lowering.support import Int, assert_agrees

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def collatz(n, table):
    steps = tile.zeros(n.shape, tile.int32)
    while tile.any(n > 1):
        steps += n > 1
        n = tile.where(n > 1, tile.where(n % 2 == 0, n // 2, 3 * n + 1), n)
    return steps


def escape(n, table):
    count, is_inside = tile.zeros(n.shape, tile.int32), n >= 0
    for _ in range(10):
        n = (n * 5 + tile.arange(n.shape[-1])) % 31
        count += is_inside
        is_inside &= n > 6
        if not is_inside.any():
            break
    return count


def root(n, table):
    x, is_done, trips = n + 1, n < 0, 0
    while trips < 3 and not is_done.all():
        lower = (x + n // tile.maximum(x, 1)) // 2
        is_done |= lower >= x
        x, trips = tile.where(is_done, x, lower), trips + 1
    return x


def bisect(n, table):
    low, high = n * 0, n * 0 + table.shape[0]
    while (low < high).sum() > 0:
        middle, is_open = (low + high) // 2, low < high
        is_above = tile.gather(table, middle) < n
        low = tile.where(is_open & is_above, middle + 1, low)
        high = tile.where(is_open & ~is_above, middle, high)
    return low


def goes_on_changing(n, table):
    while (n > 0).any():
        n -= 1
    return n


def counts_trips(n, table):
    trips = 0
    while (n > 0).any():
        n, trips = n - (n > 0), trips + 1
    return n + trips


def wakes_again(n, table):
    count = n * 0
    for _ in range(9):
        if not (n % 3 == 0).any():
            break
        count, n = count + (n % 3 == 0), n + 1
    return count


def changes_once_more(n, table):
    last = n * 0
    while True:
        last, n = n, n - (n > 0)
        if not (n > 0).any():
            return last


def looks_at_others(n, table):
    while (n > 0).any():
        n = tile.where(n > 0, n - 1 - n.max() // 4, n)
    return n


def writes_its_table(n, table):
    tile.store(table, 0, tile.arange(32) * 2)
    return bisect(n, table)


APART = [collatz, escape, root, bisect]
TOGETHER = [
    goes_on_changing,
    counts_trips,
    wakes_again,
    changes_once_more,
    looks_at_others,
    writes_its_table,
]


@pytest.mark.parametrize("shape", [(1, 256), (4, 96), (2, 4)])
@pytest.mark.parametrize("function", APART + TOGETHER)
def test_loops_that_end_when_all_elements_are_done(device, function, shape):
    @tile.kernel
    def iterate(x, table, out, M: Int, N: Int):
        tile.store(out, (0, 0), function(tile.load(x, (0, 0), (M, N)), table))

    x = np.random.default_rng(0).integers(0, 20, shape, np.int32)
    arguments = x, np.arange(32, dtype=np.int32), np.zeros_like(x), *shape
    assert_agrees(iterate, 1, *arguments)
    explanation = iterate.compile(*arguments, arch="sm_90").explain()
    assert ("each thread leaves the loop" in explanation) == (function in APART)
    if function in APART:
        assert "in each trip" not in explanation
