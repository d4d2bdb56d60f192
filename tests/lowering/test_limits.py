"""Awkward tiles compile to code of a sensible size, and oversized ones are refused."""

from unittest import mock

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.devices import assemble
from tile.lowering.emit import hazards
from tile.lowering.schedule import handoffs, rings


@tile.kernel
def centre(x, SHAPE: tile.Constant):
    at = (0,) * len(SHAPE)
    values = tile.load(x, at, SHAPE)
    tile.store(x, at, values - values.sum(0))


@tile.kernel
def square_length(x, out, K: tile.Constant[int]):
    vector = tile.load(x, 0, K)
    tile.store(out, 0, vector @ vector)


@pytest.mark.parametrize("shape", [(7, 7, 7, 7), (24, 5, 7), (3, 3, 3, 3)], ids=str)
def test_many_odd_extents(device, shape):
    x = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
    expected = x - x.sum(0)
    centre[1](x, shape)
    np.testing.assert_array_equal(x, expected)


def test_many_odd_extents_are_shared_among_threads():
    shape = (7,) * 5
    assert centre.compile(np.zeros(shape, np.int32), shape).ptx.count("\n") < 10_000


def test_a_very_deep_product_is_a_loop():
    x, out = np.zeros(16384), np.zeros(1)
    assert square_length.compile(x, out, 16384).ptx.count("\n") < 20_000


def test_operands_past_shared_memory_are_split():
    arrays = [np.zeros((1024, 1024), np.float16) for _ in range(3)]
    compiled = matmul.compile(*arrays, 512, 512, 512, arch="sm_90")
    assert compiled.schedule.count("start_product") == 8
    assert "ring 0: 4 slots of 49152 bytes" in compiled.schedule


def test_too_much_shared_memory_is_refused_with_the_need_the_limit_and_the_tiles():
    @tile.kernel
    def shuffle(a, order):
        x = tile.load(a, (0, 0), (256, 256))
        tile.store(a, (0, 0), tile.take_along_axis(x, tile.load(order, (0, 0), (256, 1)), 0))

    message = r"needs 262144 .* sm_90 has 232448\n  line \d+: float32\[256, 256\], .*262144 bytes"
    with pytest.raises(tile.TileUnsupportedFeatureError, match=message):
        shuffle.compile(np.zeros((256, 256), np.float32), np.zeros((256, 1), np.int32))


def reusing(rows, columns, n, times):
    """The same as `rows <= columns`, for a large `n`. As a tree it has 4^times leaves."""
    mask = rows <= columns
    for k in tile.static_iter(range(times)):
        columns = columns + columns - columns
        mask = (mask & (columns < n + k)) & (mask | (~mask & (rows > n + k)))
        mask = (mask & (rows < n - k)) & (mask & (columns < n - k))
    return mask


@tile.kernel
def masked_sum(x, out, n, trips):
    rows, columns = tile.arange(64)[:, None], tile.arange(64)[None, :]
    total = tile.load(out, (0, 0), (64, 64), mask=reusing(rows, columns + trips, n, 8))
    for j in range(trips):
        a = tile.load(x, (j, 0), (64, 64))
        product = tile.mma(a, a, tile.zeros((64, 64), tile.float32))
        total += tile.where(reusing(rows, columns + j * 64, n, 8), product, 0)
    tile.store(out, (0, 0), total)


@pytest.mark.devices(arch="sm_90")
def test_a_mask_that_is_reused_many_times(device):
    out = np.zeros((64, 64), np.float32)
    masked_sum[1](np.ones((128, 64), np.float16), out, 1000, 2)
    np.testing.assert_array_equal(out, 64 + np.triu(np.full((64, 64), 64)))


def test_barriers_are_placed_in_deep_loops_without_doubling_the_work(monkeypatch):
    def touch(group, writes):
        return hazards.Touch(hazards.Use(frozenset([group]), writes), [])

    depth, walks, mark = 16, [], hazards.mark_hazards
    events = [store := touch(0, writes=True)]
    for level in range(depth):
        events = [hazards.Nest([[*events, touch(1 + level, writes=False)]], repeats=True)]
    monkeypatch.setattr(hazards, "mark_hazards", lambda *args: walks.append(1) or mark(*args))
    hazards.mark_hazards(events)
    assert store.needs_barrier
    assert len(walks) <= depth**2


def test_the_loads_of_an_unrolled_loop_are_not_compared_in_pairs():
    @tile.kernel
    def unrolled(a, b, scales, out, steps: tile.Constant[int]):
        acc = tile.zeros((64, 64), tile.float32)
        for j in range(a.shape[0]):
            tile.atomic_add(scales, (0, 0), 1)
            for k in tile.static_iter(range(steps)):
                acc = tile.mma(tile.load(a, (j, k), (64, 16)), tile.load(b, (k, j), (16, 64)), acc)
                acc *= tile.load(scales, (j, k), ())
        tile.store(out, (0, 0), acc)

    def counting(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    arrays, steps = [np.zeros((64, 64), x) for x in ("f2", "f2", "f4", "f4")], 24
    with (
        counting(rings._Planner, "_can_join") as joins,
        counting(handoffs.NeedFinder, "needs") as n,
    ):
        unrolled.compile(*arrays, steps, arch="sm_90")
    assert 0 < joins.call_count + n.call_count < 20 * steps


def test_a_random_mask_beside_a_product_does_not_spill():
    @tile.kernel
    def dropout(a, b, out, seed):
        acc = tile.zeros((128, 256), tile.float32)
        for k in range(tile.cdiv(a.shape[1], 64)):
            acc = tile.mma(tile.load(a, (0, k), (128, 64)), tile.load(b, (k, 0), (64, 256)), acc)
        places = tile.arange(128)[:, None] * out.shape[1] + tile.arange(256)
        tile.store(out, (0, 0), tile.where(tile.random_uniform(seed, places) > 0.1, acc, 0))

    a, out = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float32)
    assert assemble(dropout.compile(a, a, out, 7, arch="sm_90").ptx).spill_bytes < 100


def test_what_is_read_once_leaves_its_room_to_the_loop():
    def scaled(x, factors, i):
        return (tile.load(x, (i, 0), (128, 128)) * tile.load(factors, (i, 0), (128, 128))).astype(
            x.dtype
        )

    @tile.kernel
    def kernel(q, k, factors, out):
        queries, acc = scaled(q, factors, 0), tile.zeros((128, 256), tile.float32)
        for j in range(tile.cdiv(k.shape[0], 128)):
            acc = tile.mma(queries, tile.load(k, (j, 0), (128, 256)), acc)
        tile.store(out, (0, 0), acc)

    half, wide = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float32)
    report = kernel.compile(half, half, wide, wide.copy(), arch="sm_90").explain()
    assert "2 stages of 65536" in report
