"""A loop with small loads makes those of several trips together."""

import numpy as np
import pytest

import tile
from tests.lowering.support import assert_agrees, whole

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")
TOP = 2**31 - 1


def is_batched(kernel, *arguments):
    return "are made together" in kernel.compile(*arguments, arch="sm_90").explain()


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [(0, 19, 1), (0, 16, 1), (2, 5, 1), (9, 2, 1), (1, 40, 3), (30, -1, -1), (TOP - 37, TOP, 2)],
)
def test_a_recurrence(device, start, stop, step):
    @tile.kernel
    def recur(x, order, out, start, stop):
        state = tile.zeros((1, 64), tile.int32)
        for t in range(start, stop, step):
            row = tile.load(order, t % 32, ())
            state = state * 3 + tile.load(x, (row, 0), (1, 64)) + state.max() % 5
            tile.store(out, (t % 32, 0), state)

    x, order = whole(32, 64, dtype=np.int32), np.arange(32, dtype=np.int32)[::-1]
    assert_agrees(recur, 1, x, order, np.zeros_like(x), start, stop)
    assert is_batched(recur, x, order, np.zeros_like(x), start, stop)


def test_a_load_waits_for_the_store_of_the_trip_before(device):
    @tile.kernel
    def accumulate(x, out):
        for t in range(1, x.shape[0]):
            tile.store(out, (t, 0), tile.load(x, (t - 1, 0), (1, 64)) + t)

    x = whole(20, 64, dtype=np.int32)
    assert_agrees(accumulate, 1, x, x)
    assert not is_batched(accumulate, x, x)


def test_updates_that_meet_in_shared_memory(device):
    @tile.kernel
    def count(x, bins):
        for t in range(tile.cdiv(x.shape[0], 64)):
            tile.atomic_add(bins, tile.load(x, t, 64, padding_value=-1), 1)

    assert_agrees(count, 2, abs(whole(700, dtype=np.int32)), np.zeros(3, np.int32))
