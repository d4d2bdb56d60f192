"""Bounds, alignment, poison, and races between ordinary accesses."""

import numpy as np
import pytest

from tests.sim.errors import AccessError, DeadlockError, RaceError
from tests.sim.harness import edited, initialise, put, run, wait


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "mad.wide.u32 d0, t, 4, a0; ld.global.u32 r0, [d0+4];",
            "thread 31 accesses 4 bytes at offset 128",
        ),
        ("st.global.u8 [a0+-1], r0;", "out of bounds.* at offset -1"),
        ("ld.global.v4.u32 {r0, r1, r2, r3}, [a0+8];", "misaligned"),
        ("atom.global.add.u64 d0, [a0+4], 1;", "misaligned"),
        ("ld.global.u32 r0, [d5];", "in no live allocation"),
        ("st.shared.u16 [s+1024], h0;", "out of bounds.* shared memory"),
        ("ld.shared.u32 r0, [s+-4];", "out of bounds.* shared memory"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [s+8];", "misaligned"),
        ("cp.async.cg.shared.global [s], [a0+4], 16, 4;", "misaligned"),
    ],
)
def test_bad_accesses(sim, body, message):
    with pytest.raises(AccessError, match=message):
        run(sim, body, np.zeros(32, np.int32))


def test_memory_and_registers_start_as_nan(sim):
    out, fresh = np.zeros((32, 2), np.float32), np.zeros(16, np.uint8)
    run(sim, "ld.shared.f32 r0, [s];" + put(0, count=2), out)
    sim.download(fresh, sim.allocate(16, 0), 0)
    assert np.isnan(out).all()
    assert np.isnan(fresh.view(np.float16)).all()


def exchange(distance):
    """r1 is this thread's word of shared memory, and r2 that of thread `t ^ distance`."""
    return f"mad.lo.s32 r1, t, 4, s; xor.b32 r2, r1, {4 * distance};\n"


WRITE, READ = "st.shared.u32 [r1], t;\n", "ld.shared.u32 r0, [r2];\n"
OVERWRITE = "st.shared.u32 [r1], 777;\n"
BLOCK, WARP = "bar.sync 0;\n", "bar.warp.sync -1;\n"
PAIRS = "shr.u32 r3, t, 6; add.s32 r3, r3, 1; bar.sync r3, 64;\n"
MBARRIER = initialise(("s+512", 128)) + "{}mbarrier.arrive.shared.b64 _, [s+512];\n{}"


@pytest.mark.parametrize(
    ("distance", "body"),
    [
        (0, WRITE + READ + OVERWRITE),
        (1, WRITE + WARP + READ + WARP + OVERWRITE),
        (32, WRITE + PAIRS + READ + PAIRS + OVERWRITE),
        (64, WRITE + BLOCK + READ + BLOCK + OVERWRITE),
        (64, MBARRIER.format(WRITE, wait("s+512", 0) + READ)),
        (
            96,
            WRITE
            + PAIRS
            + "shr.u32 r3, t, 5; and.b32 r3, r3, 1; add.s32 r3, r3, 5; bar.sync r3, 64;"
            + READ,
        ),
        (64, "st.shared.u32 [s+512], 1;" + WRITE + BLOCK + READ),
    ],
)
def test_ordered_exchanges_pass(gpu, distance, body):
    out = np.zeros(128, np.int32)
    run(gpu, exchange(distance) + body + put(0), out, threads=128)
    np.testing.assert_array_equal(out, np.arange(128) ^ distance)


@pytest.mark.parametrize(
    ("distance", "body"),
    [
        (1, WRITE + READ),
        (1, WRITE + "shfl.sync.idx.b32 r5, t, 0, 31, -1;" + READ),
        (1, WRITE + WARP + READ + OVERWRITE),
        (32, WRITE + WARP + READ),
        (64, WRITE + PAIRS + READ),
        (64, WRITE + BLOCK + READ + PAIRS + OVERWRITE),
        (64, WRITE + "st.shared.u8 [r2+1], 5;"),
        (64, WRITE + "red.shared.add.u32 [r2], 1;"),
        (64, MBARRIER.format("", WRITE + wait("s+512", 0) + READ)),
        (0, "st.shared.u32 [s], t;"),
        (0, "ld.shared.u32 r0, [s]; setp.eq.u32 p0, t, 31; @p0 st.shared.u32 [s], 1;"),
    ],
)
def test_unordered_exchanges_are_races(sim, distance, body):
    with pytest.raises(RaceError, match="race"):
        run(sim, exchange(distance) + body, threads=128)


def test_a_race_names_both_lines(sim):
    with pytest.raises(RaceError) as caught:
        run(sim, exchange(1) + WRITE + "setp.eq.u32 p0, t, 2; @p0 " + READ)
    assert str(caught.value) == (
        "race: thread 2 reads offset 12 of shared memory, written by thread 3, "
        "and no barrier orders them\n"
        "  earlier: line 12 `st.shared.u32 [r1], t`\n"
        "  at: line 13 `@p0 ld.shared.u32 r0, [r2]`\n"
        "  in: block (0, 0, 0) of test"
    )


def test_one_lane_speaks_for_its_warp_after_ldmatrix_only(sim):
    overwrite = "setp.eq.u32 p0, t, 0; @p0 st.shared.u32 [s], 1;"
    run(sim, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [s];" + overwrite)
    with pytest.raises(RaceError, match="read by warp 0"):
        run(sim, "ld.shared.u32 r0, [s];" + overwrite)


def test_an_mbarrier_must_be_set_up_and_left_alone(sim):
    arrive = "mbarrier.arrive.shared.b64 _, [s];"
    with pytest.raises(RaceError, match="initiali"):
        run(sim, initialise(("s", 64)).replace(BLOCK, "") + arrive, threads=64)
    with pytest.raises(RaceError, match="overwritten"):
        run(sim, initialise(("s", 32)) + "st.shared.u32 [s], 0;" + arrive)


def test_a_warp_that_could_miss_a_phase_is_reported(sim):
    arrive = "@p0 mbarrier.arrive.shared.b64 _, [s];"
    body = initialise(("s", 1)) + arrive + wait("s", 0) + "{}" + arrive
    run(sim, edited(body, "{}", BLOCK), threads=64)
    with pytest.raises((RaceError, DeadlockError), match=r"before warp 1 has waited|32-63 wait"):
        run(sim, edited(body, "{}", WARP), threads=64)


GLOBAL = "mad.wide.u32 d1, t, 4, a0; xor.b64 d2, d1, 128;\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("st.global.u32 [d1], t;", "ld.global.u32 r0, [d2];"),
        ("ld.global.u32 r0, [d2];", "st.global.u32 [d1], t;"),
        ("st.global.u32 [d1], t;", "red.global.add.u32 [d2], 1;"),
        ("red.global.add.u32 [d2], 1;", "ld.global.u8 r0, [d1+1];"),
    ],
)
def test_global_accesses_of_one_block_need_a_barrier(sim, first, second):
    run(sim, GLOBAL + first + BLOCK + second, np.zeros(64, np.int32), threads=64, blocks=2)
    with pytest.raises(RaceError, match="of the allocation"):
        run(sim, GLOBAL + first + second, np.zeros(64, np.int32), threads=64)


def test_a_scatter_may_repeat_an_address(gpu):
    out = np.int32([-1, 5])
    run(
        gpu,
        "ld.global.u32 r0, [a0+4]; st.global.u32 [a0], t; st.global.u32 [a0], t;",
        out,
        threads=64,
    )
    assert 0 <= out[0] < 64
