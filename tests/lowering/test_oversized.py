"""A product too large for the registers is done in passes, whatever surrounds it."""

import numpy as np
import pytest

import tile
from tests.lowering.support import assert_agrees, product, whole, zeros

SIDE = 256


def large(a, b, i=0):
    return product(tile.load(a, (i, 0), (SIDE, 32)), tile.load(b, (0, 0), (32, SIDE)))


def between_counts(a, b, out, other):
    before = tile.atomic_add(other, 0, 1)
    tile.store(out, (0, 0), large(a, b) + before)
    tile.atomic_add(other, 0, before + 2)


def from_a_queue(a, b, out, other):
    i = tile.atomic_add(other, 0, 1).astype(tile.int32)
    while i < 2:
        tile.store(out, (i, 0), large(a, b, i))
        i = tile.atomic_add(other, 0, 1).astype(tile.int32)


def with_its_sums(a, b, out, other):
    result = large(a, b)
    tile.store(out, (0, 0), result)
    tile.atomic_add(other, tile.arange(SIDE), result.sum(0))


def with_its_greatest(a, b, out, other):
    tile.atomic_max(other, 1, large(a, b).max())


def multiplied_again_for_an_atomic(a, b, out, other):
    weights = tile.clip(large(a, b), -2, 2).astype(a.dtype)
    again = product(weights.T, tile.load(a, (1, 0), (SIDE, 32)))
    tile.atomic_add(out, (tile.arange(SIDE)[:, None], tile.arange(32)[None, :]), again)


def of_a_reshaped_box(a, b, out, other):
    rows = tile.load(a, (0, 0), (SIDE, 32)).reshape((16, 16, 32)).permute((1, 0, 2))
    result = product(rows.reshape((SIDE, 32)), tile.load(b, (0, 0), (32, SIDE)))
    tile.store(out, (0, 0), result)


def with_the_greatest_of_its_sums(a, b, out, other):
    tile.atomic_max(other, 1, large(a, b).sum())


def with_a_sum_that_is_seen(a, b, out, other):
    tile.store(other, 2, tile.atomic_add(other, 1, large(a, b).sum()))


def into_windows_that_overlap(a, b, out, other):
    result = large(a, b)
    for start in range(0, out.shape[0] - SIDE, SIDE // 2):
        window = out.slice(0, start, start + SIDE)
        tile.store(window, (0, 0), 2 * tile.load(window, (0, 0), (SIDE, SIDE)) + result)


def with_a_sum_that_signals(a, b, out, other):
    result = large(a, b)
    tile.store(out, (0, 0), result)
    tile.atomic_add(other, 1, result.sum())
    tile.store(other, 2, tile.atomic_add(other, 1, 0))


SPLIT = [
    between_counts,
    from_a_queue,
    with_its_sums,
    with_its_greatest,
    multiplied_again_for_an_atomic,
    of_a_reshaped_box,
]
WHOLE = [
    with_a_sum_that_signals,
    with_the_greatest_of_its_sums,
    with_a_sum_that_is_seen,
    into_windows_that_overlap,
]


def arguments():
    return whole(500, 32), whole(32, 250), zeros(500, 250), np.zeros(SIDE, np.float32)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("function", SPLIT + WHOLE)
def test_the_result(device, function):
    kernel = tile.kernel(function)
    assert_agrees(kernel, 1, *arguments())
    explanation = kernel.compile(*arguments(), arch="sm_90").explain()
    assert ("done in passes" in explanation) == (function in SPLIT)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("shape", [(), (16, 16)])
def test_a_large_tile_that_only_waits_for_a_loop(device, shape):
    @tile.kernel
    def kernel(x, out, sums, count):
        kept, total = tile.load(x, (0, 0), (SIDE, SIDE)), tile.zeros(shape, tile.float32)
        for k in range(count):
            total += tile.load(x, (k, 0), shape)
        tile.store(sums, (0, 0), total)
        tile.store(out, (0, 0), kept)

    values = whole(SIDE, SIDE, dtype=np.float32), zeros(SIDE, SIDE), zeros(16, 16), 3
    assert_agrees(kernel, 1, *values)
    assert "done in passes" not in kernel.compile(*values, arch="sm_90").explain()


def test_the_parts_of_a_complex_sum_are_cut_together():
    @tile.kernel
    def multiply(a, b, out):
        acc = tile.zeros((128, 128), out.dtype)
        for k in range(a.shape[1] // 8):
            acc += tile.load(a, (0, k), (128, 8)) @ tile.load(b, (k, 0), (8, 128))
        tile.store(out, (0, 0), acc)

    arrays = (np.zeros((128, 128), np.complex128) for _ in range(3))
    assert "done in passes of (64, 128)" in multiply.compile(*arrays, arch="sm_90").explain()


def test_a_small_sum_of_deep_operands_is_cut_along_k_alone():
    @tile.kernel
    def multiply(a, b, out):
        acc = tile.zeros((64, 16), tile.float32)
        for k in range(a.shape[1] // 2048):
            weights = tile.load(a, (0, k), (64, 2048)).astype(b.dtype)
            acc = tile.mma(weights, tile.load(b, (0, k), (16, 2048)).T, acc)
        tile.store(out, (0, 0), acc)

    arrays = whole(64, 4096, dtype=np.int8), whole(16, 4096), zeros(64, 16)
    report = multiply.compile(*arrays, arch="sm_90").explain()
    assert "parts along K" in report and "passes" not in report
