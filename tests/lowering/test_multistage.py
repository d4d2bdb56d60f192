"""Products with no producer, whose warps fill their own rings."""

import numpy as np
import pytest

import tile
from benchmarks.attention_kernels import attention
from benchmarks.gemm_kernels import matmul
from tests.lowering.schedules import Schedule
from tests.lowering.support import product, whole, zeros

SIDE = 32


def piece(x, i):
    return tile.load(x, (i, 0), (SIDE, SIDE))


def plain(a, b, out, start, stop, step):
    acc = tile.load(out, (0, 0), (SIDE, SIDE))
    for k in range(start, stop, step):
        acc = tile.mma(piece(a, k), piece(b, k), acc)
    tile.store(out, (0, 0), acc)


def two_steps_a_trip(a, b, out, start, stop, step):
    for j in range(2):
        acc = tile.zeros((SIDE, SIDE), tile.float32)
        for k in range(start + j, stop, step):
            acc = tile.mma(piece(a, k), piece(b, k), acc)
            acc = tile.mma(piece(a, k + 1), piece(b, k - 1), acc)
        tile.store(out, (j, 0), acc)


def rings_that_take_turns(a, b, out, start, stop, step):
    first, acc = piece(a, 0), tile.zeros((SIDE, SIDE), tile.float32)
    for k in range(start, stop, step):
        weights = tile.clip(product(first, piece(a, k).T), -2, 2)
        acc = tile.mma(weights.astype(b.dtype), piece(b, k), acc)
    tile.store(out, (0, 0), acc)


def with_other_sums(a, b, out, start, stop, step):
    first = second = tile.zeros((SIDE, SIDE), tile.float32)
    trips = 0
    for k in range(start, stop, step):
        x = piece(a, k)
        first, second, trips = tile.mma(x, piece(b, k), first), tile.mma(x.T, x, second), trips + 1
    tile.store(out, (0, 0), first - 2 * second + trips)


def overwriting_an_operand(a, b, out, start, stop, step):
    old = piece(a, 0)
    tile.store(a, (0, 0), tile.zeros((SIDE, SIDE), a.dtype))
    tile.store(out, (0, 0), product(old, piece(b, start)))


@pytest.mark.devices("sim", "cuda", arch=("sm_75", "sm_80", "sm_100"))
@pytest.mark.parametrize(
    ("function", "stages"),
    [
        (plain, 3),
        (two_steps_a_trip, 3),
        (rings_that_take_turns, 1),
        (with_other_sums, 2),
        (overwriting_an_operand, None),
    ],
)
def test_any_range_of_trips(device, function, stages):
    kernel = tile.kernel(function, stages=stages, warps=2)
    for bounds in (0, 5, 1), (1, 1, 1), (3, 1, -2):
        arrays = whole(6 * SIDE, SIDE), whole(6 * SIDE, SIDE + 8), -zeros(2 * SIDE, SIDE)
        expected = [x.copy() for x in arrays]
        with tile.device("interpreter"):
            kernel[1](*expected, *bounds)
        kernel[1](*arrays, *bounds)
        np.testing.assert_array_equal(arrays[2], expected[2])


def test_a_trip_has_one_barrier_and_no_branch():
    compiled = matmul.compile(*(np.zeros((512, 512), np.float16) for _ in range(3)), arch="sm_80")
    loop = Schedule(compiled).main_loop
    steps = [
        op.name for op in loop.find("receive", "product", "reserve", "fragments", "commit", "if")
    ]
    assert steps == ["receive", "product", "reserve", "product", "fragments", "fragments", "commit"]
    assert [op["pending"] for op in loop.find("receive")] == ["1"]
    assert compiled.program.threads == 256 and "mbarrier" not in compiled.ptx


def test_keys_and_values_overlap_their_copies_with_one_slot_each():
    arrays = (np.zeros((1, 1, 512, 128), np.float16) for _ in range(4))
    schedule = Schedule(attention.compile(*arrays, 128, arch="sm_86"))
    assert set(schedule.slots.values()) == {1}
    steps = [(op.name, op["ring"]) for op in schedule.main_loop.find("receive", "reserve")]
    keys, values = "ring 1", "ring 2"
    assert steps == [("receive", keys), ("reserve", values), ("receive", values), ("reserve", keys)]
