"""Updates that only accumulate meet on the chip, and wait for nothing."""

import numpy as np
import pytest

import tile
from tests.lowering.support import Int, assert_agrees, whole

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def places(count, limit):
    return np.random.default_rng(0).integers(-2, limit + 2, count)


def binning(update):
    @tile.kernel
    def kernel(at, values, bins, TN: Int):
        i = tile.bid(0)
        update(bins, tile.load(at, i, TN), tile.load(values, i, TN), mask=tile.in_bounds(at, i, TN))

    return kernel


@pytest.mark.parametrize(
    ("update", "dtype", "count"),
    [
        (tile.atomic_add, np.int32, 40),
        (tile.atomic_add, np.int64, 3),  # negative terms carry into the upper half
        (tile.atomic_add, np.float32, 40),
        (tile.atomic_add, np.float64, 9000),  # too many for shared memory
        (tile.atomic_max, np.int32, 300),
        (tile.atomic_min, np.uint64, 300),
        (tile.atomic_and, np.uint32, 300),
    ],
)
def test_histograms(device, update, dtype, count):
    bins = whole(2 * count, dtype=np.int32, seed=1).astype(dtype)[::2]
    arguments = places(600, count), whole(600, dtype=np.int32).astype(dtype), bins, 64
    kernel = binning(update)
    assert_agrees(kernel, 10, *arguments)
    assert "cta.shared" in kernel.compile(*arguments, arch="sm_90").ptx


@tile.kernel
def deposit(cells, masses, density, counts, moved):
    i = tile.bid(0)
    cell, mass = tile.load(cells, (i, 0), (512, 2)), tile.load(masses, i, 512)
    tile.store(moved, i, mass + mass.max())
    for step in 0, 1:
        tile.atomic_add(density, (cell[:, 0], cell[:, 1] + step), mass)
        tile.atomic_add(counts, cell[:, 0] + step, 1)


def test_several_arrays_with_no_fence(device):
    masses = whole(1500, dtype=np.float32)
    outputs = np.zeros((7, 5), np.float32).T, np.zeros(6, np.int32), np.zeros_like(masses)
    arguments = places(3000, 6).reshape(-1, 2), masses, *outputs
    assert_agrees(deposit, 3, *arguments)
    compiled = deposit.compile(*arguments, arch="sm_90")
    assert "fence" not in compiled.ptx
    assert compiled.explain().count("meet in shared memory") == 2


def test_bins_that_the_kernel_reads_stay_in_memory(device):
    @tile.kernel
    def count_and_copy(at, bins, out):
        tile.atomic_add(bins, tile.load(at, 0, 64), 1)
        tile.store(out, 0, tile.load(bins, 0, 8))

    assert_agrees(count_and_copy, 1, places(64, 8), np.zeros(8, np.int32), np.zeros(8, np.int32))


def test_updates_of_two_kinds_keep_their_order(device):
    @tile.kernel
    def add_then_cap(at, bins):
        tile.atomic_add(bins, tile.load(at, 0, 1024), 1)
        tile.atomic_min(bins, tile.load(at, 1, 1024), 3)

    assert_agrees(add_then_cap, 1, places(2048, 64), np.zeros(64, np.int32))


@pytest.mark.parametrize("rows", [7, 9000])
@pytest.mark.parametrize("shifts", [(0, 1), (2, 0, 1), (-1, 0, 0, 1, 2, 3)])
def test_updates_of_neighbours_share_an_instruction(device, rows, shifts):
    @tile.kernel
    def push(cells, forces):
        cell = tile.load(cells, (tile.bid(0), 0), (100, 2))
        for shift in shifts:
            at = cell[:, 0], cell[:, 1] + shift
            tile.atomic_add(forces, at, cell[:, 0] + shift, mask=cell[:, 0] != shift)

    arguments = places(400, 4).astype(np.int32).reshape(-1, 2), np.zeros((rows, 3), np.float32)
    assert_agrees(push, 2, *arguments)
    schedule = push.compile(*arguments, arch="sm_90").program.schedule
    assert 0 < schedule.count("atomic") <= -(-len(shifts) // 3)


def test_an_update_does_not_wait_past_a_read_for_its_neighbour(device):
    @tile.kernel
    def with_a_look_between(at, bins, out):
        place = tile.load(at, 0, 64)
        tile.atomic_add(bins, place, 1, memory_order="RELAXED")
        tile.store(out, 0, tile.load(bins, 0, 8))
        tile.atomic_add(bins, place + 1, 1, memory_order="RELAXED")

    assert_agrees(with_a_look_between, 1, places(64, 8), *np.zeros((2, 8), np.int32))
