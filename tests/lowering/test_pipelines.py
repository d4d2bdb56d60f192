"""Kernels that stretch the rings, the roles and the overlap of products, against the executor.

Each has five blocks, so that a launched block walks several, and `trips` differs between them.
"""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tile
from tests.lowering.schedules import Schedule
from tests.lowering.support import Int, assert_agrees, product, whole, zeros
from tile.runtime.drivers import current_driver

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")
KERNELS = {}


def case(function):
    KERNELS[function.__name__] = tile.kernel(function)


def load(array, i, j, rows=64, columns=64):
    return tile.load(array, (i, j), (rows, columns))


def start(rows=64, columns=64):
    return tile.zeros((rows, columns), tile.float32)


def narrowed(x, dtype=tile.float16):
    return tile.clip(x, -2, 2).astype(dtype)


def count(trips):
    return tile.load(trips, tile.bid(0), ())


@case
def loads_in_branches(a, b, c, trips):
    i, acc = tile.bid(0), start()
    for j in range(count(trips)):
        x = load(a, i, j)
        if (i + j) % 3 == 0:
            acc = tile.mma(x, load(b, j, 0), acc)
        elif j % 2 == 0:
            continue
        else:
            acc = tile.mma(load(b, j, 1).T, x, acc)
    tile.store(c, (i, 0), acc)


@case
def early_exits(a, b, c, trips):
    i, acc = tile.bid(0), start()
    if count(trips) == 1:
        return
    for j in range(4):
        acc = tile.mma(load(a, i, j), load(b, j, 0), acc)
        if j == count(trips):
            break
        if i + j == 3:
            return
    tile.store(c, (i, 0), acc)


@case
def exit_on_a_result(a, b, c, trips):
    i, acc = tile.bid(0), start()
    x = load(a, i, 0)
    for j in range(4):
        acc = tile.mma(x, load(b, j, 0), acc)
        if acc.sum() > 0:
            break
    tile.store(c, (i, 0), tile.mma(narrowed(acc), load(b, 0, 1), acc))


@case
def peeled_and_unrolled(a, b, c, trips):
    i = tile.bid(0)
    for group in range(count(trips)):
        acc = product(load(a, i, 0), load(b, 0, group))
        for j in range(group):
            acc = tile.mma(load(a, i, j), load(b, j, 0), acc)
            acc = tile.mma(load(a, j, i), load(b, j, 1), acc)
        tile.store(c, (i, group), acc)


@case
def streams_that_share_their_start(a, b, c, trips):
    i = tile.bid(0)
    first = second = initial = product(load(a, i, 0), load(b, 0, 0))
    sums = tile.zeros(64, tile.float32)
    for j in range(count(trips)):
        x = load(a, i, j)
        first, second = tile.mma(x, load(b, j, 0), first), tile.mma(x.T, x, second)
        sums += x.astype(tile.float32).sum(1)
    tile.store(c, (i, 0), first - 2 * second + initial + sums)


@case
def swapped_accumulators(a, b, c, trips):
    i, first, second = tile.bid(0), start(), start() + 1
    for j in range(count(trips)):
        first, second = second, tile.mma(load(a, i, j), load(b, j, 0), first)
    tile.store(c, (i, 0), first - 2 * second)


@case
def rotated_loops_in_a_loop(a, b, c, trips):
    i = tile.bid(0)
    for group in range(count(trips)):
        acc, x, scores = start(128), load(a, i, group, 128), start(128)
        for j in range(0, 64 * group, 64):
            scores = product(x, tile.load(b, offset=(j, 0), shape=(64, 64)).T)
            acc = tile.mma(narrowed(scores), tile.load(b, offset=(j, 64), shape=(64, 64)), acc * 2)
        tile.store(c, (i, group), acc + scores)


@case
def rotation_with_a_carried_operand(a, b, c, trips):
    i, acc, old = tile.bid(0), start(192), start(192)
    x, y = load(a, i, 0, 192), load(b, 0, 0) + 1
    weights = x + 1
    for j in range(count(trips)):
        scores, old = product(x, load(b, j, 0)), acc * 1.5
        assert scores < 1e9
        acc, weights = tile.mma(weights, y, acc), narrowed(scores)
    tile.store(c, (i, 0), acc + weights + old)


@case
def barrier_within_a_turn(a, b, c, trips):
    """Transposing the weights needs both warpgroups, so they cannot take turns at that point."""
    i, acc = tile.bid(0), start(128)
    x = load(a, i, 0, 128)
    for j in range(count(trips)):
        scores = product(x, load(b, j, 0, 128).T)
        acc = tile.mma(narrowed(scores).T, load(b, j, 1, 128), acc)
    tile.store(c, (i, 0), acc)


@case
def delayed_exponential_that_is_carried(a, b, c, trips):
    i, acc, weights, total = tile.bid(0), start(), start(), start(64, 1)
    x = load(a, i, 0)
    for j in range(count(trips)):
        top = weights.max(1, keepdims=True)
        weights = tile.exp2(narrowed(product(x, load(b, j, 0)), tile.float32))
        total = 2 * total + weights.sum(1, keepdims=True)
        acc = tile.mma(weights.astype(b.dtype), load(b, j, 1), acc + top)
    tile.store(c, (i, 0), tile.round(4 * (acc + weights + total)))


def weighted_by_exponentials(a, b, c, trips, rows, inner_trips):
    i, acc, other = tile.bid(0), start(rows), start(rows)
    x = load(a, i, 0, rows)
    for j in range(count(trips)):
        scores = narrowed(product(x, load(b, j, 0)), tile.float32)
        for k in range(inner_trips):
            other = tile.mma(load(a, k % 3, 0, rows, 8), load(b, k, 0, 8), other)
        acc = tile.mma(tile.exp2(scores).astype(b.dtype), load(b, j, 1), acc)
    tile.store(c, (i, 0), tile.round(4 * acc))
    tile.store(c, (i, 1), other)


@case
def turn_on_the_first_trip(a, b, c, trips):
    weighted_by_exponentials(a, b, c, trips, 192, 0)


@case
def slots_awaited_within_a_turn(a, b, c, trips):
    """The inner loop laps its ring, which it can do only if both warpgroups release slots."""
    weighted_by_exponentials(a, b, c, trips, 128, 20)


def chunked_attention(a, b, c, trips, chunks):
    i, acc = tile.bid(0), start()
    for j in range(count(trips)):
        scores = start()
        for d in tile.static_iter(range(chunks)):
            scores = tile.mma(load(a, i, d, 64, 16), load(b, j, d, 64, 16).T, scores)
        acc = tile.mma(narrowed(scores), load(b, j, 0), acc)
    tile.store(c, (i, 0), acc)


@case
def several_slots_held(a, b, c, trips):
    chunked_attention(a, b, c, trips, 3)


@case
def more_products_than_slots(a, b, c, trips):
    chunked_attention(a, b, c, trips, 9)


@case
def operand_overwritten_after_its_load(a, b, c, trips):
    i, acc = tile.bid(0), start()
    for j in range(count(trips)):
        scores = product(load(b, 0, j), load(b, j, 0))
        acc = tile.mma(load(a, i, 0), load(b, j, 1), acc)
        tile.store(a, (i, 0), narrowed(scores))
    tile.store(c, (i, 0), acc)


@case
def results_read_back(a, b, c, trips):
    i = tile.bid(0)
    tile.store(c, (i, 0), product(load(a, i, 0), load(b, 0, 0)))
    tile.store(c, (i, 0), load(c, i, 0).T + 1)
    tile.store(c, (i, 0), product(narrowed(load(c, i, 0)), load(b, 1, 1)))
    tile.store(c, (i * 64 + 3, 5), 7.0)


@case
def indices_from_memory(a, b, c, trips):
    i, acc, line = tile.bid(0), start(), tile.arange(64)
    rows = tile.load(trips, 0, 64).reshape(8, 8).T.reshape(64) * 37 + line - 5
    for j in range(2):
        x = tile.gather(a, (rows[:, None] + i, j * 64 + line[None, :]))
        acc = tile.mma(x, load(b, j, tile.load(trips, j, ())), acc)
    tile.store(c, (i, 0), acc)


@case
def carried_slices(a, b, c, trips):
    i, acc = tile.bid(0), start()
    for j in range(count(trips)):
        acc = tile.mma(load(a, 0, j), load(b.slice(0, 3 * j, 100), 0, 1), acc)
        a, b = b, a.slice(1, 8 * j, 200)
    tile.store(c.slice(0, i * 64 + 3, i * 64 + 60).slice(1, 8, 300), (0, 0), acc)


@case
def negative_offsets(a, b, c, trips):
    i, acc = tile.bid(0), start()
    for j in range(-2, 2):
        x = tile.load(a, offset=(i * 50 - 20, j * 40), shape=(64, 64))
        acc = tile.mma(x, tile.load(b, offset=(j * 33, -8), shape=(64, 64)), acc)
    tile.store(c, offset=(i * 64 - 20, 8 * i - 16), tile=acc)


@case
def batches(a, b, c, trips):
    i, acc = tile.bid(0), tile.zeros((3, 64, 32), tile.float32)
    for j in range(count(trips)):
        acc = tile.mma(load(a, i, j, 192).reshape(3, 64, 64), load(b, j, 0, 64, 32)[None], acc)
    tile.store(c, (i, 0), tile.cumsum(acc, 0).reshape(192, 32))


@case
def three_warpgroups(a, b, c, trips):
    i = tile.bid(0)
    x = product(load(a, i, 0, 192), load(b, 0, 0, 64, 24))
    tile.store(c, (i, 0), x - x.max(0) + tile.cumsum(x, 0) + x.T.reshape(192, 24))


@case
def lock(a, b, c, trips):
    i = tile.bid(0)
    acc = product(load(a, i, 0), load(b, 0, 0))
    while tile.atomic_cas(trips, 0, 0, 1) != 0:
        pass
    tile.store(c, (0, 0), load(c, 0, 0) + tile.mma(load(a, i, 1), load(b, 1, 0), acc))
    tile.atomic_xchg(trips, 0, 0)


@pytest.mark.parametrize("name", KERNELS)
def test_agrees_with_the_executor(device, name):
    trips = np.arange(64, dtype=np.int32) * 3 % 4
    assert_agrees(KERNELS[name], 5, whole(600, 256), whole(256, 256), zeros(960, 192), trips)


@pytest.mark.parametrize("multiplies", [False, True])
def test_grids_too_large_for_the_hardware(device, monkeypatch, multiplies):
    monkeypatch.setattr("tile.runtime.binding.facts.HARDWARE_EXTENT", 2)

    @tile.kernel
    def kernel(a, c):
        x, y = load(a, tile.bid(0), tile.bid(2), 16, 16), load(a, tile.bid(1), 0, 16, 16)
        result = product(x, y) if multiplies else x + y.T
        row = tile.bid(0) * tile.num_blocks(1) + tile.bid(1)
        tile.store(c, (row, tile.bid(2)), result)

    assert_agrees(kernel, (2, 3, 3), whole(48, 48), zeros(96, 48))


def test_blocks_that_wait_for_each_other_start_in_order(device):
    """Uneven blocks usually start with the last. And the card may hold fewer than it promised."""
    if device.kind == "sim":
        current_driver().occupancy = lambda *_: 3
        current_driver().device.blocks_per_processor = lambda *_: 1

    @tile.kernel
    def turnstile(a, c, turn):
        i, acc = tile.bid(0), start()
        for j in range(i % 3):
            acc = tile.mma(load(a, 0, j), load(a, j, 0), acc)
        while tile.atomic_add(turn, 0, 0) != i:
            pass
        tile.store(c, (0, 0), acc - load(c, 0, 0))
        tile.atomic_add(turn, 0, 1)

    assert_agrees(turnstile, 8, whole(128, 128), zeros(64, 64), np.zeros(1, np.int32))


def test_a_walked_block_id_has_the_range_that_its_ring_was_planned_on(device):
    @tile.kernel
    def repeating(a, c):
        columns = tile.arange(64) % (tile.minimum(tile.bid(0) + 1, 4) * 16)
        x = tile.gather(a, (tile.arange(64)[:, None], columns[None, :]))
        tile.store(c, (tile.bid(0), 0), product(x, load(a, 0, 0)))

    assert_agrees(repeating, 2, whole(64, 64), zeros(128, 64))


def test_float8_product_that_is_split_into_rows_too_few_for_wgmma(device):
    @tile.kernel
    def normalised(a, b, c, N: Int):
        x = tile.mma(load(a, 0, 0, 64, 32), load(b, 0, 0, N, 32).T, load(c, 0, 0, 64, N))
        tile.store(c, (0, 0), x - x.max(1, keepdims=True))

    a, b = whole(64, 32, dtype=float8_e4m3fn), whole(1024, 32, dtype=float8_e4m3fn)
    assert_agrees(normalised, 1, a, b, zeros(64, 1024), 1024)


def test_no_load_is_delayed_past_a_release():
    @tile.kernel
    def signalling(a, b, c, flags):
        acc, x = start(), load(a, 0, 0)
        for j in range(b.shape[0] // 64):
            acc = tile.mma(narrowed(product(x, load(a, j, 1))), load(b, j, 0), acc)
            tile.atomic_add(flags, j, 1, memory_order=tile.MemoryOrder.RELEASE)
        tile.store(c, (0, 0), acc)

    arguments = whole(128, 128), whole(128, 64), zeros(64, 64), np.zeros(2, np.int32)
    consumer = signalling.compile(*arguments).schedule.partition("\nproducer:")[0]
    steps = re.findall(r"receive\(ring=ring [12]|atomic\(", consumer)
    assert steps == ["receive(ring=ring 1", "receive(ring=ring 2", "atomic("] * (len(steps) // 3)
    assert steps


def test_an_operand_that_is_also_a_residual_stays_in_its_slot(device):
    @tile.kernel
    def block(x, w, out):
        given = tile.load(x, (tile.bid(0), 0, 0), (1, 64, 64))[0]
        acc = tile.zeros((64, 64), tile.float32)
        for k in range(tile.cdiv(w.shape[0], 64)):
            acc = tile.mma(given, tile.load(w, (k, 0), (64, 64)), acc)
        tile.store(out, (tile.bid(0), 0, 0), (acc + given)[None])

    arguments = whole(5, 64, 64), whole(192, 64), zeros(5, 64, 64)
    assert_agrees(block, 5, *arguments)
    consumer = Schedule(block.compile(*arguments, arch="sm_90")).consumer
    assert consumer.find("start_product", "from_shared")[-1].name == "from_shared"
