"""With `cluster=`, several blocks share the trips of a loop of sums."""

import re

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.lowering.support import Int, assert_agrees, whole, zeros
from tests.sim.driver import SimulatedDriver
from tests.sim.errors import SimulationError
from tile.runtime.drivers import use_driver

on_hopper = pytest.mark.devices("sim", "cuda", arch="sm_90")


def matrices(tiles=(64, 64, 32), k=200):
    return whole(100, k), whole(k, 72), zeros(100, 72), *tiles


@on_hopper
@pytest.mark.parametrize(
    ("blocks", "tiles", "k"),
    [
        (2, (128, 96, 64), 200),
        (3, (64, 64, 32), 200),
        (8, (128, 128, 16), 72),
        (2, (32, 128, 16), 33),
    ],
    ids=str,
)
def test_products(device, blocks, tiles, k):
    kernel, grid = matmul.replace_hints(cluster=blocks), (-(-100 // tiles[0]), -(-72 // tiles[1]))
    assert "each stores some of the result" in kernel.compile(*matrices(tiles, k)).explain()
    assert_agrees(kernel, grid, *matrices(tiles, k))


@tile.kernel(cluster=3)
def add_rows(x, out, start, stop, step):
    if tile.bid(0) == 1:
        return
    total, count = tile.load(out, tile.bid(0), 32) + tile.num_blocks(0), 5
    for row in range(start, stop, step):
        total -= tile.load(x, (row % 16, tile.bid(0)), (1, 32)).reshape(32)
        count += row % 7
    tile.store(out, tile.bid(0), total - total.max() + count)


@on_hopper
def test_any_range_and_any_ending(device):
    top = 2**31 - 1
    ranges = (0, 16, 1), (14, 3, -3), (5, 5, 1), (9, 2, 1), (-top, top, top - 2), (top - 4, top, 3)
    for bounds in ranges:
        assert_agrees(
            add_rows, 3, whole(16, 96, dtype=np.int32), whole(96, dtype=np.int32), *bounds
        )


@tile.kernel(cluster=2)
def update(a, b, c):
    acc = tile.zeros((64, 64), tile.float32)
    for k in range(tile.cdiv(a.shape[1], 32)):
        acc = tile.mma(tile.load(a, (0, k), (64, 32)), tile.load(b, (k, 0), (32, 64)), acc)
    tile.store(c, (0, 0), acc + tile.load(c, (0, 0), (64, 64)).T)


@on_hopper
def test_a_result_that_is_also_read_is_stored_by_one_block(device):
    arguments = whole(64, 96), whole(96, 64), whole(64, 64, dtype=np.float32)
    assert "the first does the rest" in update.compile(*arguments).explain()
    assert_agrees(update, 1, *arguments)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"barrier.cluster.arrive.aligned", "barrier.cluster.arrive.relaxed.aligned"),
        (r"barrier.cluster.arrive.aligned; \S+", ""),
        (r"barrier.cluster.arrive.relaxed.aligned; \S+", ""),
        (r"barrier.cluster.arrive.relaxed.aligned;", ""),
    ],
)
def test_the_simulator_finds_a_wrong_barrier(pattern, replacement):
    driver = SimulatedDriver(edit_ptx=lambda ptx: re.sub(pattern, replacement, ptx))
    with use_driver(driver), tile.device("cuda"), pytest.raises(SimulationError):
        update[1](whole(64, 96), whole(96, 64), zeros(64, 64))


@tile.kernel(cluster=2)
def awkward(x, out, HOW: Int):
    total = tile.zeros((16, 16), tile.float32)
    for k in range(x.shape[0]):
        total = (total * 2 if HOW == 0 else total) + tile.load(x, (k, 0), (16, 16))
        if HOW == 1:
            tile.store(out, (1, 0), total)
    tile.store(out, (0, 0), total @ total if HOW == 2 else total)


@pytest.mark.parametrize(
    ("how", "arch", "blocks", "reason"),
    [
        (0, "sm_90", 2, "does more than add to `total`"),
        (1, "sm_90", 2, r"line \d+ has an effect"),
        (2, "sm_90", 2, "a matrix product follows"),
        (3, "sm_90", 9, "at most 8 blocks"),
        (3, "sm_80", 2, "sm_80 has no clusters"),
    ],
)
def test_a_refusal_gives_its_reason(how, arch, blocks, reason):
    with pytest.raises(tile.TileUnsupportedFeatureError, match=reason):
        awkward.replace_hints(cluster=blocks).compile(zeros(32, 16), zeros(32, 16), how, arch=arch)


paired = matmul.replace_hints(multicast=2)


@on_hopper
@pytest.mark.parametrize(
    ("tiles", "grid", "wanted", "extents"),
    [
        ((64, 128, 64), (3, 2), 2, (2, 1, 1)),
        ((128, 128, 32), (3, 1), 2, (2, 1, 1)),
        ((128, 64, 64), (1, 4), 2, (1, 2, 1)),
        ((64, 128, 16), (3, 3), (2, 2, 2), (2, 2, 1)),
        ((64, 32, 32), (2, 3), (1, 3), (1, 3, 1)),
    ],
    ids=str,
)
def test_neighbours_share_their_loads(device, tiles, grid, wanted, extents):
    m, n = (extent * count - 8 for extent, count in zip(tiles, grid, strict=False))
    arguments, kernel = (
        (whole(m, 136), whole(136, n), zeros(m, n), *tiles),
        matmul.replace_hints(multicast=wanted),
    )
    assert kernel.compile(*arguments).program.neighbours == extents
    assert_agrees(kernel, grid, *arguments)


@pytest.mark.parametrize("extents", [(3, 3), (0, 2), (2.0,), (1, 1, 1, 2)], ids=str)
def test_neighbours_must_fit_a_cluster(extents):
    with pytest.raises(ValueError, match="at most 8 in all"):
        matmul.replace_hints(multicast=extents)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(mbarrier.init.shared.b64 \S+) 8;", r"\1 4;"),
        (r"(?s)(.*)barrier.cluster.arrive.relaxed.aligned; \S+", r"\1"),
        (r"(?s)barrier.cluster.arrive.relaxed.aligned; \S+(.*)", r"\1"),
    ],
)
def test_the_simulator_finds_a_pair_out_of_step(pattern, replacement):
    driver = SimulatedDriver(edit_ptx=lambda ptx: re.sub(pattern, replacement, ptx))
    with use_driver(driver), tile.device("cuda"), pytest.raises(SimulationError):
        paired[2](whole(128, 640), whole(640, 64), zeros(128, 64), 64, 64, 64)


@pytest.mark.cuda
@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize(
    "options", [{"cluster": 2}, {"multicast": 2}, {"multicast": (4, 2)}], ids=str
)
@pytest.mark.parametrize(
    ("m", "n", "tiles"), [(2900, 3000, (128, 128, 64)), (8, 65540 * 16, (64, 16, 16))]
)
def test_large_grids(device, options, m, n, tiles):
    a, b, c = whole(m, k := tiles[2] ** 2 // 8 - 8), whole(k, n), zeros(m, n)
    matmul.replace_hints(**options)[-(-m // tiles[0]), -(-n // tiles[1])](a, b, c, *tiles)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@tile.kernel(multicast=2)
def stop_early(a, b, c):
    acc, rows = tile.zeros((64, 64), tile.float32), tile.load(a, (tile.bid(0), 0), (64, 64))
    for k in range(4):
        acc = tile.mma(rows, tile.load(b, (k, 0), (64, 64)), acc)
        if acc.sum() > 0:
            break
    tile.store(c, (tile.bid(0), 0), acc)


def test_blocks_whose_data_decide_their_trips_are_not_paired():
    compiled = stop_early.compile(whole(128, 64), whole(256, 64), zeros(128, 64), arch="sm_90")
    assert compiled.program.blocks_in_cluster == 1


def test_a_block_that_reads_its_result_is_not_paired():
    a = whole(128, 128)
    compiled = paired.compile(a, whole(128, 128), a, 64, 64, 64, arch="sm_90")
    assert compiled.program.blocks_in_cluster == 1
    assert "could not safely be done twice" in compiled.explain()
