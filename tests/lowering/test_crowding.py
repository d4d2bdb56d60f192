"""Large blocks of `mma.sync`, whose tiles take nearly all the registers of their warps."""

import re

import numpy as np
import pytest

import tile
from benchmarks.attention_kernels import attention
from tests.devices import assemble
from tests.lowering.schedules import Schedule
from tests.lowering.support import assert_agrees, product, whole, zeros

ROWS, KEYS, HEAD = 256, 64, 128


def weighed(queries, k, v, j, acc):
    weights = tile.clip(product(queries, tile.load(k, (j, 0), (KEYS, HEAD)).T), -1, 1)
    return tile.mma(weights.astype(v.dtype), tile.load(v, (j, 0), (KEYS, HEAD)), acc)


def chain(q, k, v, out):
    """Blocks share loads along two axes, so they run in an order of their own."""
    i = tile.bid(1) * tile.num_blocks(0) + tile.bid(0)
    queries, acc = tile.load(q, (i, 0), (ROWS, HEAD)), tile.zeros((ROWS, HEAD), tile.float32)
    for j in range(tile.bid(1)):
        acc = weighed(queries, k, v, j, acc)
    at = i + tile.bid(2) * tile.num_blocks(0) * tile.num_blocks(1), 0
    tile.store(out, at, acc + 1)


def chain_that_follows_links(q, k, v, out):
    """Each address needs the trip before, so the loads need a producer."""
    queries, acc = tile.load(q, (0, 0), (ROWS, HEAD)), tile.zeros((ROWS, HEAD), tile.float32)
    j = 0
    for _ in range(k.shape[0] // KEYS):
        acc = weighed(queries, k, v, j, acc)
        j = tile.load(k, (j, 0), ()).astype(tile.int32) & 1
    tile.store(out, (0, 0), acc)


def arguments(rows, copies=1):
    keys = whole(2 * KEYS, HEAD, seed=1), whole(2 * KEYS, HEAD, seed=2)
    return whole(rows, HEAD), *keys, zeros(copies * rows, HEAD)


@pytest.mark.devices("sim", "cuda", arch=("sm_86", "sm_120"))
def test_each_block_runs_once_and_in_one_pass(device):
    kernel, grid = tile.kernel(chain), (2, 2, 2) if device.kind == "sim" else (7, 33, 2)
    arrays = arguments(ROWS * grid[0] * grid[1], grid[2])
    assert_agrees(kernel, grid, *arrays)
    compiled = kernel.compile(*arrays, arch=device.arch)
    report = str(compiled.explain())
    assert "in bands" in report and "passes" not in report
    assert not compiled.program.persistent and "counter" not in report


@pytest.mark.parametrize(
    ("function", "arch"),
    [(chain_that_follows_links, "sm_80"), (chain, "sm_75")],
    ids=["a producer", "copies through registers"],
)
def test_passes_remain_where_crowding_fails(function, arch):
    compiled = tile.kernel(function).compile(*arguments(ROWS), arch=arch)
    assert "done in passes" in compiled.explain()


@pytest.mark.devices("sim", "cuda", arch="sm_80")
def test_a_loop_that_carries_an_array_past_a_large_operand(device):
    @tile.kernel
    def kernel(q, k, v, out):
        queries, acc = tile.load(q, (0, 0), (128, HEAD)), tile.zeros((128, HEAD), tile.float32)
        for j in range(k.shape[0] // KEYS):
            out = out.slice(0, 1, out.shape[0])
            scores = product(queries, tile.load(k, (j, 0), (KEYS, HEAD)).T)
            weights = (scores == scores.max(1, keepdims=True)).astype(v.dtype)
            acc = tile.mma(weights, tile.load(v, (j, 0), (KEYS, HEAD)), acc)
        tile.store(out, (0, 0), acc)

    assert_agrees(kernel, 1, *arguments(130))
    assert "complete(" in kernel.compile(*arguments(130), arch="sm_80").schedule


def test_a_sum_is_rescaled_before_the_weights_that_join_it():
    arrays = (np.zeros((1, 1, 512, HEAD), np.float16) for _ in range(4))
    compiled = attention.compile(*arrays, HEAD, TM=ROWS, TN=KEYS, arch="sm_86")
    loop = Schedule(compiled).main_loop
    steps = [op["function"] or op.name for op in loop.find("elementwise", "scaled_difference")]
    assert steps[steps.index("scaled_difference") - 2 :][:2] == ["exp2", "mul"]
    assert assemble(compiled.ptx, "sm_86").spill_bytes == 0


def squared(a, b, out, ending: tile.Constant):
    acc = tile.zeros((128, 128), tile.float32)
    for k in range(a.shape[1] // 32):
        acc = tile.mma(tile.load(a, (0, k), (128, 32)), tile.load(b, (k, 0), (32, 128)), acc)
    ending(out, acc)


def row_sums(out, acc):
    tile.store(out, (0, 0), acc.sum(1, keepdims=True))


def greatest(out, acc):
    tile.atomic_max(out, (tile.arange(128)[:, None], tile.arange(128)[None, :]), acc)


def added(out, acc):
    tile.atomic_add(out, (tile.arange(128)[:, None], tile.arange(128)[None, :]), acc)


def binned(out, acc):
    bins = tile.scatter_add(tile.zeros((128,), tile.float32), acc.astype(tile.int32) & 127, acc)
    tile.store(out, (0, 0), bins[None, :])


def matrices():
    return whole(128, 64), whole(64, 128)


def test_a_reduction_after_the_loop_leaves_the_warps_square():
    compiled = tile.kernel(squared).compile(*matrices(), zeros(128, 1), row_sums, arch="sm_80")
    assert "8x4 lanes, 2x2 warps" in compiled.explain()


def test_a_chain_of_products_has_whole_rows_in_each_warp():
    report = str(tile.kernel(chain).compile(*arguments(ROWS), arch="sm_80").explain())
    products = [line for line in report.splitlines() if "product by" in line]
    assert len(products) == 2 and all(line.endswith("8x1 warps") for line in products)


@pytest.mark.parametrize(
    ("ending", "is_elected"), [(row_sums, True), (greatest, False), (binned, False)]
)
def test_copies_start_from_an_elected_lane_unless_lanes_may_part(ending, is_elected):
    compiled = tile.kernel(squared).compile(*matrices(), zeros(128, 128), ending, arch="sm_120")
    elected = set(re.findall(r"elect\.sync _\|(%p\d+)", compiled.ptx))
    copying = set(re.findall(r"@(%p\d+) cp\.async\.bulk\.tensor", compiled.ptx))
    assert copying and (copying <= elected if is_elected else copying.isdisjoint(elected))


@pytest.mark.devices("sim", "cuda", arch="sm_80")
@pytest.mark.parametrize(("ending", "dtype"), [(added, np.float32), (greatest, np.int32)])
def test_atomics_of_single_words_trade_elements_between_lanes(device, ending, dtype):
    @tile.kernel
    def kernel(a, b, out):
        squared(a, b, out, lambda out, acc: ending(out, acc.astype(out.dtype)))

    arrays = *matrices(), whole(125, 123, dtype=dtype)
    assert_agrees(kernel, 2, *arrays)
    assert "shfl.sync" in kernel.compile(*arrays, arch="sm_80").ptx
