"""The kernels of benchmarks/workloads keep their fast schedules, at their real sizes."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tile
from benchmarks.workloads import WORKLOADS
from tests.devices import assemble
from tests.lowering.schedules import COPIES, Schedule

# Fixed, since each spelling is tuned by itself and may choose other tiles.
GEMM, ATTENTION = {"TM": 128, "TN": 256, "TK": 64}, {"TM": 128, "TN": 128}


@cache
def compiled(name):
    workload = WORKLOADS[name]  # with its first tiles, since the tuned ones change
    return [launch.compile("sm_90") for launch in workload.blank_launches(workload.tiles[0])]


def schedule_of(name, tiles=None):
    """Of the workload's kernel that has products."""
    kernels = (
        [x.compile() for x in WORKLOADS[name].blank_launches(tiles)] if tiles else compiled(name)
    )
    (schedule,) = [x for x in map(Schedule, kernels) if x.producer.children]
    return schedule


def test_the_plain_product():
    schedule = schedule_of("gemm", GEMM)
    assert schedule.main_loop.skeleton() == ["receive 0", "start_product", "await 1", "release 0"]
    assert schedule.is_fed_by_tma()
    assert schedule.consumer.find("bulk_store")
    assert not schedule.consumer.find("store")


def test_plain_attention():
    schedule = schedule_of("attention", ATTENTION)
    assert schedule.is_fed_by_tma()
    assert schedule.overlaps_trips()
    assert schedule.main_loop.find("take_turn")


@pytest.mark.parametrize(
    "name",
    [
        *(f"gemm_{x}" for x in ("with_while", "under_if", "row_by_sum", "after_atomic")),
        "gemm_loaded_ahead",
        *(f"attention_{x}" for x in ("descending", "with_while", "under_if", "packed")),
    ],
)
def test_a_spelling_has_the_plain_skeleton(name):
    plain = name.partition("_")[0]
    tiles = GEMM if plain == "gemm" else ATTENTION
    schedule, expected = schedule_of(name, tiles), schedule_of(plain, tiles)
    assert schedule.main_loop.skeleton() == expected.main_loop.skeleton()
    assert schedule.consumer.skeleton() == expected.consumer.skeleton()
    assert schedule.is_fed_by_tma()


@pytest.mark.parametrize("name", ["gemm_scaled_left", "gemm_scaled_right"])
def test_a_computed_operand_goes_from_its_slot_to_wgmma_in_registers(name):
    schedule = schedule_of(name, GEMM)
    assert schedule.is_fed_by_tma()
    assert schedule.main_loop.find("start_product")
    assert not schedule.main_loop.find("write_slot", "to_shared")


@pytest.mark.parametrize(
    "name",
    ["gemm_after_atomic", "gemm_row_by_sum", "atomic_maximum", "work_queue", "stream_k", "split_k"],
)
def test_atomics_and_searches_keep_the_rings(name):
    schedule = schedule_of(name)
    assert schedule.is_fed_by_tma()
    assert schedule.stays_in_flight()
    assert not any(loop.find("receive") for loop in schedule.producer.innermost_loops(*COPIES))


@pytest.mark.parametrize(
    ("name", "tiles", "most"),
    [
        ("attention_packed", ATTENTION, 2),  # slices
        ("paged_decode_16", {"TN": 64}, 8),  # a copy for each page, cut at a bound
        ("paged_decode_128", {"TN": 128}, 2),
        ("convolution_64x64x128", None, 2),
        ("convolution_14x14x256", None, 2),
        ("convolution_14x14x256_across_images", None, 2),
    ],
)
def test_boxes_come_by_tma_in_few_copies(name, tiles, most):
    schedule = schedule_of(name, tiles)
    assert schedule.is_fed_by_tma()
    assert len(schedule.main_copies()) <= most


@pytest.mark.parametrize("name", ["8_experts_4096_tokens", "8_experts_in_a_list"])
def test_an_experts_weights_come_by_tma_beside_gathered_rows(name):
    schedule = schedule_of(name)
    assert sorted(op.name for op in schedule.main_copies()) == ["copy_boxes", "copy_gathered"]
    assert schedule.stays_in_flight()


@pytest.mark.parametrize(
    "name", ["split_k", "attention_backward_d128_full", "attention_backward_by_atomic_add"]
)
def test_atomic_updates_of_boxes_use_tma(name):
    schedule = schedule_of(name)
    stores = schedule.consumer.find("bulk_store") + schedule.storer.find("store_boxes")
    assert any(op["reduction"] == "'add'" for op in stores)
    assert not schedule.consumer.find("atomic")


@pytest.mark.parametrize("name", ["alpha_beta", "accumulate_float32"])
def test_an_epilogues_input_comes_through_the_operands_ring(name):
    schedule = schedule_of(name)
    (epilogue,) = schedule.consumer.find("piecewise")
    rings = [{op["ring"] for op in part.find("receive")} for part in (epilogue, schedule.main_loop)]
    assert rings[0] == rings[1]
    assert schedule.is_fed_by_tma()
    assert not schedule.consumer.find("load", "store")


def test_nothing_spills():
    with ThreadPoolExecutor(1) as assembler:  # which works while the next kernel compiles
        assemblies = [
            (name, assembler.submit(assemble, kernel.ptx))
            for name in WORKLOADS
            for kernel in compiled(name)
        ]
    assert not [name for name, each in assemblies if each.result().spill_bytes]


def test_float4_operands_are_unpacked_in_registers_from_whole_words():
    tiles = {"TM": 16, "TN": 64, "TK": 512}
    (kernel,) = (x.compile() for x in WORKLOADS["float4_16_rows"].blank_launches(tiles))
    schedule = Schedule(kernel)
    assert schedule.is_fed_by_tma() and not schedule.main_loop.find("to_shared", "write_slot")
    assert kernel.ptx.count("ld.shared.b8") == 10  # a thread's scales


@pytest.mark.parametrize("step", [1, -1])
def test_the_longest_blocks_go_first_whichever_way_the_loop_runs(step):
    @tile.kernel
    def triangle(a, c):
        i, acc = tile.bid(0), tile.zeros((64, 64), tile.float32)
        for k in range(*((0, i + 1) if step > 0 else (i, -1, -1))):
            acc = tile.mma(tile.load(a, (i, k), (64, 64)), tile.load(a, (k, 0), (64, 64)), acc)
        tile.store(c, (i, 0), acc.astype(c.dtype))

    compiled = triangle.compile(*np.zeros((2, 256, 256), np.float16))
    assert "trip counts grow along grid axis 0: the longest blocks go first" in compiled.explain()
