"""Blocks that wait for each other on the interpreter, and the memory that it takes."""

import contextlib
import threading
import tracemalloc

import numpy as np
import pytest

import tile

modes = pytest.mark.parametrize("mode", [contextlib.nullcontext, tile.checked])


def barrier(arrived, number):
    tile.atomic_add(arrived, 0, 1)
    while tile.atomic_add(arrived, 0, 0) < number * tile.num_blocks(0):
        pass


@tile.kernel
def rotate(x, arrived, steps):
    for step in range(steps):
        following = tile.load(x, (tile.bid(0) + 1) % tile.num_blocks(0), ())
        barrier(arrived, 2 * step + 1)
        tile.store(x, tile.bid(0), following)
        barrier(arrived, 2 * step + 2)


@modes
@pytest.mark.parametrize("blocks", [2, 9])
def test_barriers_across_the_grid(mode, blocks):
    x = np.arange(blocks)
    with mode():
        rotate[blocks](x, np.zeros(1, np.int32), 3)
    assert x.tolist() == np.roll(np.arange(blocks), -3).tolist()


def test_barriers_agree_on_every_device(device):
    rotate[2](x := np.arange(2), np.zeros(1, np.int32), 3)
    assert x.tolist() == [1, 0]


@tile.kernel
def sum_from_the_end(x, ready, spins, ORDER: tile.Constant[str] = "ACQUIRE"):
    i, count = tile.bid(0), 0
    if i + 1 < tile.num_blocks(0):
        while tile.load(ready, i + 1, (), memory_order=ORDER, memory_scope="DEVICE") == 0:
            count += 1
        tile.store(x, i, tile.load(x, i, ()) + tile.load(x, i + 1, ()))
    tile.store(spins, i, count)
    tile.atomic_xchg(ready, i, 1)


def chain(blocks):
    return np.ones(blocks, np.int32), *np.zeros((2, blocks), np.int32)


@modes
def test_a_chain_of_waits_for_later_blocks(mode):
    x, ready, spins = chain(300)
    with mode():
        sum_from_the_end[300](x, ready, spins)
    assert x.tolist() == list(range(300, 0, -1))
    assert spins.max() < 10


def test_a_wait_that_does_not_acquire_is_still_a_race():
    with tile.checked(), pytest.raises(tile.TileRaceError, match=r"x\[1\]"):
        sum_from_the_end[3](*chain(3), "RELAXED")


@tile.kernel
def wait_under_a_lock(lock, flag):
    seen = tile.bid(0)
    while seen == 0:
        while tile.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        seen = tile.load(flag, 0, ())
        tile.atomic_xchg(lock, 0, 0)
    if tile.bid(0) == 2:
        tile.store(flag, 0, 1)


@tile.kernel
def wait_and_tally(tally, flag):
    if tile.bid(0) == 2:
        tile.atomic_xchg(flag, 0, 1)
    while tile.atomic_add(flag, 0, 0) == 0:
        tile.atomic_add(tally, 0, 1)


@pytest.mark.parametrize("kernel", [wait_under_a_lock, wait_and_tally])
def test_waits_that_write(kernel):
    other, flag = np.zeros((2, 1), np.int32)
    kernel[3](other, flag)
    assert flag[0] == 1


@tile.kernel
def one_too_many(arrived, _):
    barrier(arrived, 2)


@tile.kernel
def count_for_ever(flag, spins):
    count = 0
    while tile.atomic_add(flag, 0, 0) == 0:
        count += 1
    tile.store(spins, 0, count)


@tile.kernel
def read_only_once(flag, out):
    seen = tile.load(flag, 0, ())
    while seen == 0:
        tile.store(out, tile.bid(0), 1)


@modes
@pytest.mark.parametrize(
    "kernel", [one_too_many, count_for_ever, read_only_once, wait_under_a_lock]
)
def test_a_wait_that_can_never_end(mode, kernel, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    message = r"(?s)block \(0, 0, 0\) can never leave this loop.*while"
    with mode(), pytest.raises(tile.TileDeadlockError, match=message):
        kernel[2](*np.zeros((2, 1), np.int32))


def test_another_thread_may_end_a_wait():
    flag, spins = np.zeros((2, 1), np.int32)
    count_for_ever.compile(flag, spins)
    setter = threading.Timer(0.1, tile.kernel(set_flag)[1], [flag])
    setter.start()
    count_for_ever[1](flag, spins)
    setter.join()
    assert flag[0] == 1


def set_flag(flag):
    tile.atomic_xchg(flag, 0, 1)


def test_a_loop_that_advances_only_in_memory_is_no_deadlock():
    @tile.kernel
    def count_down(x):
        while tile.load(x, tile.bid(0), ()) > 0:
            tile.store(x, tile.bid(0), tile.load(x, tile.bid(0), ()) - 1)

    count_down[2](x := np.int32([40, 70]))
    assert not x.any()


def test_dead_tiles_are_freed():
    @tile.kernel
    def sort(x):
        tile.store(x, 0, tile.sort(tile.load(x, 0, 1 << 14)))

    x = np.random.default_rng(0).random(1 << 14, np.float32)
    expected = np.sort(x)
    sort[1](x.copy())
    tracemalloc.start()
    try:
        sort[1](x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(x, expected)
    assert peak < 50 * x.nbytes
