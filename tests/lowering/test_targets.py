"""Each card's limits and features, and what stands in for those that it lacks."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import tile
from benchmarks.gemm_kernels import matmul
from tests.devices import assemble
from tests.lowering.support import assert_agrees, product, whole, zeros
from tile.lowering.target import TARGETS, find_target


def compiled_gemm(arch, dtype=np.float16, **tiles):
    arrays = (np.zeros((512, 512), each) for each in (dtype, dtype, np.float16))
    return matmul.compile(*arrays, arch=arch, **tiles)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_each_card_takes_its_own_instructions(target):
    compiled = compiled_gemm(target.name, TM=64, TN=16, TK=32)
    assembly = assemble(compiled.ptx, target.name)
    assert (assembly.spill_bytes, assembly.stack_bytes, assembly.warnings) == (0, 0, ())
    assert ("cp.async.bulk.tensor" in compiled.ptx) == (target.number >= 90)
    assert ("mma.sync" in compiled.ptx) == (target.number != 90)


@pytest.mark.parametrize(
    ("arch", "like"), [("sm_88", "sm_86"), ("sm_101", "sm_120"), ("sm_130", "sm_120")]
)
def test_an_unknown_card_gets_code_that_it_can_load(arch, like):
    assert find_target(arch).name == like and find_target(arch).runs_on(arch)


@pytest.mark.parametrize(("arch", "operands"), [("sm_86", "f16.f16"), ("sm_89", "e4m3.e4m3")])
def test_float8_goes_to_the_tensor_cores_that_take_it(arch, operands):
    assert f"row.col.f32.{operands}" in compiled_gemm(arch, float8_e4m3fn, TM=32, TN=32).ptx


@pytest.mark.devices("sim", "cuda", arch=("sm_75", "sm_89"))
@pytest.mark.parametrize("dtype", [np.float16, np.int8, bfloat16, float8_e5m2, np.float64])
def test_products_of_each_dtype(device, dtype):
    a, b = whole(32, 96).astype(dtype), whole(16, 96).astype(dtype).T
    total = {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)

    @tile.kernel
    def multiply(a, b, out):
        acc = tile.zeros((32, 16), out.dtype)
        for k in range(3):
            acc = tile.mma(tile.load(a, (0, k), (32, 32)), tile.load(b, (k, 0), (32, 16)), acc)
        tile.store(out, (0, 0), acc)

    multiply[1](a, b, out := np.zeros((32, 16), total))
    np.testing.assert_array_equal(out, a.astype(total) @ b.astype(total))


@pytest.mark.devices("sim", "cuda", arch="sm_75")
def test_a_tile_larger_than_shared_memory_is_gathered_in_windows(device):
    def shuffle(x, order):
        rows = tile.load(x, (0, 0), (128, 128))
        tile.store(x, (0, 0), tile.take_along_axis(rows, tile.load(order, (0, 0), (128, 1)), 0))

    order = np.random.default_rng(0).permutation(128).astype(np.int32)[:, None]
    assert_agrees(tile.kernel(shuffle), 1, np.arange(128 * 128).reshape(128, 128), order)


@pytest.mark.devices("sim", "cuda", arch="sm_75")
def test_a_tile_that_would_fill_shared_memory_leaves_room_for_the_rest(device):
    def shuffle(x, order, a, out):
        rows = tile.load(x, (0, 0), (64, 128))
        square = tile.load(a, (0, 0), (16, 16))
        tile.store(x, (0, 0), tile.take_along_axis(rows, tile.load(order, (0, 0), (64, 1)), 0))
        tile.store(out, (0, 0), product(square, square))

    order = np.random.default_rng(0).permutation(64).astype(np.int32)[:, None]
    x = np.arange(64 * 128).reshape(64, 128)
    assert_agrees(tile.kernel(shuffle), 1, x, order, whole(16, 16), zeros(16, 16))


@pytest.mark.devices("sim", "cuda", arch="sm_75")
def test_an_operand_larger_than_shared_memory_is_taken_in_parts(device):
    def twice(a, b, out):
        right = tile.load(b, (0, 0), (512, 128))
        tile.store(out, (0, 0), product(tile.load(a, (0, 0), (16, 512)), right))
        tile.store(b, (0, 0), -right)

    assert_agrees(tile.kernel(twice), 1, whole(16, 512), whole(512, 128), zeros(16, 128))


@pytest.mark.devices("sim", "cuda", arch="sm_75")
def test_a_flushed_maximum_keeps_nan_with_no_instruction_for_it(device):
    def greater(x, y):
        a, b = tile.load(x, 0, 4), tile.load(y, 0, 4)
        tile.store(x, 0, tile.maximum(a, b, flush_to_zero=True, propagate_nan=True))

    x, y = np.float32([np.nan, 1, 1e-40, 3]), np.float32([1, np.nan, -1, 2])
    tile.kernel(greater)[1](x, y)
    np.testing.assert_array_equal(x, [np.nan, np.nan, 0, 3])


def test_an_export_for_a_large_card_serves_later_small_ones(tmp_path):
    @tile.kernel
    def pick(x, out):
        rows = tile.broadcast_to(tile.load(x, 0, 1024), (32, 1024)).reshape(-1)
        tile.store(out, 0, tile.take_along_axis(rows, tile.load(x, 0, 1024), 0))

    _, source = pick.export(tmp_path, *np.zeros((2, 1024), np.int32), arch="sm_80")
    needs = dict(re.findall(r"\.arch = (\d+),.*?\.shared_bytes = (\d+)", source.read_text()))
    assert int(needs["86"]) <= 99 * 1024 < int(needs["80"])


def test_a_ring_with_no_producer_is_deepened_before_stores_are_staged():
    assert "ring 0: 4 stages" in compiled_gemm("sm_120").explain()
