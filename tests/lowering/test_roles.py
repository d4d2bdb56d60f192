"""Roles beyond a producer and its consumers: teams that take alternate blocks, and the storer."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tile
from tests.lowering.schedules import Schedule
from tile.lowering.target import SM_90
from tile.runtime.binding.facts import specialise

T, K = 128, 32
on_hopper = pytest.mark.devices("sim", "cuda", arch="sm_90")


def product(a, b, i, j, trips):
    acc = tile.zeros((T, T), tile.float32)
    for k in range(trips):
        acc = tile.mma(tile.load(a, (i, k), (T, K)), tile.load(b, (k, j), (K, T)), acc)
    return acc


def clipped(x):
    return tile.minimum(tile.maximum(abs(x) - 3, 0) * 2, 40)


@tile.kernel
def activated(a, b, bias, c):
    i, j = tile.bid(0), tile.bid(1)
    acc = product(a, b, i, j, tile.cdiv(a.shape[1], K)) + tile.load(bias, j, T)
    tile.store(c, (i, j), clipped(acc))


@tile.kernel
def uneven_and_centred(a, b, bias, c):
    """Some blocks have no trips, and the epilogue needs scratch memory and barriers."""
    i, j = tile.bid(0), tile.bid(1)
    acc = clipped(product(a, b, i, j, (i + j) % 3))
    tile.store(c, (i, j), acc - acc.max(axis=0))


@tile.kernel
def after_an_acquire(a, b, bias, c):
    i, j = tile.bid(0), tile.bid(1)
    tile.store(
        c,
        (i, j),
        clipped(product(a, b, i, j, 1 + tile.atomic_add(bias, 0, 0).astype(tile.int32) % 2)),
    )


def operands(rows, columns):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, s).astype(np.float16) for s in [(rows, 96), (96, columns)])
    bias = random.integers(0, 5, columns).astype(np.float32)
    return a, b, bias, np.full((rows, columns), np.nan, np.float32)


def check(kernel, grid, *arrays):
    expected = [each.copy() for each in arrays]
    with tile.device("cpu"):
        kernel[grid](*expected)
    kernel[grid](*arrays)
    for got, right in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(got, right)


@on_hopper
@pytest.mark.parametrize("kernel", [activated, uneven_and_centred, after_an_acquire])
def test_teams(device, kernel, monkeypatch):
    monkeypatch.setattr("tile.runtime.binding.facts.has_few_blocks", lambda *_: False)
    many = (7 * T - 8, T) if device.kind == "sim" else (31 * T - 8, 23 * T)
    for rows, columns in ((T, T), many):
        with device.activate(seed=rows):
            check(kernel, (tile.cdiv(rows, T), columns // T), *operands(rows, columns))
    has_teams = "2 teams of 4 warps" in kernel.compile(*operands(T, T)).schedule
    assert has_teams == (kernel is not after_an_acquire)


def test_few_blocks_get_one_team_and_other_kernels_the_same_program():
    for kernel, differs in ((activated, True), (each_its_own, False)):
        binding = kernel.definition.bind(operands(T, T))
        function, many = kernel.definition.translate(binding), specialise(binding.arguments)
        programs = [function.program(replace(many, has_few_blocks=x), SM_90) for x in (True, False)]
        assert (programs[0] is not programs[1]) == differs
        assert "teams" not in programs[0].schedule


def test_a_team_hands_over_before_its_last_product():
    loop = Schedule(activated.compile(*operands(T, T))).main_loop
    steps = [op.name for op in loop.find("receive", "hand_over", "start_product")]
    assert steps == ["receive", "hand_over", "start_product"]


def scores(a, b, k):
    x, y = tile.load(a, (tile.bid(0), 0), (64, K)), tile.load(b, (0, k), (K, 64))
    return tile.mma(x, y, tile.zeros((64, 64), tile.float32))


@tile.kernel
def each_its_own(a, b, bias, c):
    for k in range(tile.cdiv(b.shape[1], 64)):
        tile.store(c, (tile.bid(0) - 1, k), scores(a, b, k))


@tile.kernel
def the_last_wins(a, b, bias, c):
    for k in range(tile.cdiv(b.shape[1], 64)):
        tile.store(c, (tile.bid(0), k % 2), scores(a, b, k))
    tile.store(c, (tile.bid(0), 0), scores(a, b, 0) + 1)


@tile.kernel
def summed(a, b, bias, c):
    tile.store(c, (tile.bid(0), 0), scores(a, b, 0))
    for k in range(tile.cdiv(b.shape[1], 64)):
        c.tiled_view((64, 64)).atomic_store_add((tile.bid(0), 0), scores(a, b, k))


@tile.kernel
def read_back(a, b, bias, c):
    for k in range(tile.cdiv(b.shape[1], 64)):
        tile.store(c, (tile.bid(0), k), scores(a, b, k))
    tile.store(bias, tile.bid(0), tile.load(c, (tile.bid(0), 1), (64, 64)).max())


@tile.kernel
def placed_by_its_values(a, b, bias, c):
    for k in range(tile.cdiv(b.shape[1], 64)):
        x = scores(a, b, k)
        tile.store(c, (tile.bid(0), x.max().astype(tile.int32) % 3), x)


HAS_STORER = {each_its_own: True, the_last_wins: True, summed: True}
HAS_STORER |= {read_back: False, placed_by_its_values: False}


@on_hopper
@pytest.mark.parametrize("kernel", HAS_STORER)
def test_stores_in_a_loop_of_products(device, kernel):
    with device.activate(seed=1):
        check(kernel, 3, *operands(184, 312))
    compiled = kernel.compile(*operands(184, 312))
    assert bool(Schedule(compiled).storer.find("store_boxes")) == HAS_STORER[kernel]
    assert ("wait for this store" in compiled.explain()) != HAS_STORER[kernel]


def test_only_stores_that_may_meet_wait_for_each_other():
    for kernel in HAS_STORER.keys() - {read_back}:
        waits = "cp.async.bulk.wait_group 0" in kernel.compile(*operands(184, 312)).ptx
        assert waits == (kernel is not each_its_own)


@tile.kernel
def stores_after_diverging(a, b, bias, c):
    """A minimum of floats is a loop of swaps, which lanes leave one by one."""
    x = scores(a, b, 0)
    tile.atomic_min(bias, tile.arange(64) % 3, x.max(axis=1))
    tile.store(c, (tile.bid(0), 0), x)


@on_hopper
def test_a_warp_that_may_have_diverged_stores_from_lane_0(device):
    check(stores_after_diverging, 3, *operands(184, 64))
    ptx = stores_after_diverging.compile(*operands(184, 64)).ptx
    elected = set(re.findall(r"elect\.sync _\|(%p\d+)", ptx))
    loading, storing = (
        set(re.findall(rf"@(%p\d+) cp\.async\.bulk\.tensor\.2d\.{space}", ptx))
        for space in ("shared", "global")
    )
    assert loading and loading <= elected
    assert storing and storing.isdisjoint(elected)
