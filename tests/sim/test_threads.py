"""Divergence, calls, warp instructions, atomics and blocks that wait for each other."""

import numpy as np
import pytest

from tests.sim.driver import SimulatedDriver
from tests.sim.errors import DeadlockError, TrapError, UnsupportedError, UsageError
from tests.sim.harness import evaluate, put, run

THREADS = np.arange(64, dtype=np.int32)
LANES, FIRST = THREADS % 32, THREADS // 32 * 32


def test_diverged_lanes_meet_again_at_a_shuffle(gpu):
    code = """mov.b32 r5, 0;
        top: setp.eq.u32 p0, $1, 0; @p0 bra done; add.s32 r5, r5, $1; sub.s32 $1, $1, 1; bra top;
        done: shfl.sync.bfly.b32 $0, r5, 1, 31, -1"""
    sums = THREADS * (THREADS + 1) // 2
    np.testing.assert_array_equal(evaluate(gpu, code, np.int32, THREADS), sums[THREADS ^ 1])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.idx.b32 $0, $1, 3, 31, -1", FIRST + 3),
        ("shfl.sync.idx.b32 $0, $1, 3, 0x181F, -1", THREADS // 8 * 8 + 3),
        ("not.b32 r5, $1; shfl.sync.idx.b32 $0, $1, r5, 31, -1", THREADS ^ 31),
        ("shfl.sync.up.b32 $0, $1, 2, 0, -1", THREADS - 2 * (LANES >= 2)),
        (
            "shfl.sync.down.b32 r5|p0, $1, 4, 31, -1; selp.b32 $0, r5, -1, p0",
            np.where(LANES < 28, THREADS + 4, -1),
        ),
        ("setp.lt.s32 p0, $1, 35; vote.sync.ballot.b32 $0, p0, -1", np.where(FIRST, 7, -1)),
        (
            "setp.lt.s32 p0, $1, 35; vote.sync.all.pred p1, p0, -1; selp.b32 $0, 1, 0, p1",
            FIRST == 0,
        ),
        ("redux.sync.max.s32 $0, $1, -1", FIRST + 31),
        (
            "elect.sync _|p0, -1; selp.b32 r5, 1, 0, p0; redux.sync.add.s32 $0, r5, -1",
            FIRST * 0 + 1,
        ),
        ("setp.lt.s32 p0, $1, 35; bar.red.popc.u32 $0, 0, p0", FIRST * 0 + 35),
    ],
)
def test_warp_instructions(gpu, code, expected):
    np.testing.assert_array_equal(evaluate(gpu, code, np.int32, THREADS), expected)


def test_jump_tables(gpu):
    code = """and.b32 r5, $1, 1; table: .branchtargets even, odd; brx.idx r5, table;
        odd: neg.s32 $1, $1; even: mov.b32 $0, $1"""
    np.testing.assert_array_equal(evaluate(gpu, code, np.int32, THREADS), THREADS * (-1) ** THREADS)


def test_calls_local_memory_and_tables(gpu):
    prelude = """.global .align 4 .u32 squares[4] = {0, 1, 4, 9};
        .func (.param .b32 result) look_up(.param .b32 index) {
            .local .align 4 .b8 frame[8]; .reg .b32 x; .reg .b64 at, table;
            ld.param.b32 x, [index]; and.b32 x, x, 3;
            mov.u64 table, squares; mad.wide.u32 at, x, 4, table; ld.global.u32 x, [at];
            mov.u64 at, frame; cvta.local.u64 at, at; st.u32 [at+4], x; ld.local.u32 x, [frame+4];
            st.param.b32 [result], x; ret;
        }"""
    call = """{{ .param .b32 x; .param .b32 y;
        st.param.b32 [x], {}; call (y), look_up, (x); ld.param.b32 r0, [y]; }}"""
    body = f"""setp.lt.u32 p0, t, 5; @p0 bra few; {call.format("t")} bra done;
        few: {call.format(3)} done:"""
    out = np.zeros(64, np.int32)
    run(gpu, body + put(0), out, threads=64, prelude=prelude)
    np.testing.assert_array_equal(out, np.where(THREADS < 5, 9, (THREADS % 4) ** 2))


def test_colliding_atomics_take_turns(gpu):
    counts, halves, tickets = np.zeros(2, np.int32), np.zeros(2, np.float16), np.zeros(64, np.int32)
    body = """and.b32 r1, t, 1; mad.wide.u32 d0, r1, 4, a0; atom.global.add.u32 r0, [d0], 1;
        mov.b32 r2, 0x3C003800; red.global.add.noftz.f16x2 [a1], r2;"""
    run(gpu, body + put(2), counts, halves, tickets, threads=64)
    assert counts.tolist() == [32, 32]
    assert halves.tolist() == [32, 64]
    assert sorted(tickets[::2]) == sorted(tickets[1::2]) == list(range(32))


def test_a_spin_lock_between_blocks(gpu):
    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    body = """setp.ne.u32 p0, t, 0; @p0 bra done;
        spin: atom.acquire.gpu.global.cas.b32 r0, [a0], 0, 1; setp.ne.u32 p1, r0, 0; @p1 bra spin;
        ld.global.u32 r1, [a1]; mov.u32 r2, 3;
        dawdle: nanosleep.u32 20; sub.s32 r2, r2, 1; setp.ne.u32 p1, r2, 0; @p1 bra dawdle;
        add.s32 r1, r1, 1; st.global.u32 [a1], r1; st.release.gpu.global.u32 [a0], 0;
        done: bar.sync 0;"""
    run(gpu, body, lock, total, threads=64, blocks=5)
    assert (lock[0], total[0]) == (0, 5)


AWAIT_LAST_BLOCK = """mov.u32 r1, %nctaid.x; red.relaxed.gpu.global.max.u32 [a0], b;
    sub.s32 r1, r1, 1;
    spin: ld.acquire.gpu.global.u32 r0, [a0]; setp.ne.u32 p0, r0, r1; @p0 bra spin;"""


def test_only_resident_blocks_can_wait_for_each_other(sim):
    flag = np.zeros(1, np.int32)
    run(sim, AWAIT_LAST_BLOCK, flag, blocks=2, shared=200_000)
    assert flag[0] == 1
    with pytest.raises(DeadlockError, match="a loop never ends"):
        run(sim, AWAIT_LAST_BLOCK, flag, blocks=3, shared=200_000)


def test_the_seed_sets_the_order_of_warps():
    def order(seed):
        counter, tickets = np.zeros(1, np.int32), np.zeros(256, np.int32)
        body = "atom.global.add.u32 r0, [a0], 1;" + put(1)
        run(SimulatedDriver(seed=seed), body, counter, tickets, threads=256)
        return tuple(np.argsort(tickets[::32]))

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(4)}) == 4


def test_printing(sim, capsys):
    template = ", ".join(map(str, b"%d: %5.2f %llx%%\n\0"))
    prelude = f""".global .b8 template[] = {{{template}}};
        .extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);"""
    body = """.local .align 8 .b8 values[24];
        st.local.u32 [values], t; st.local.f64 [values+8], 1.5;
        st.local.u64 [values+16], 0xABCDEF012;
        cvta.global.u64 d0, template; cvta.local.u64 d1, values;
        { .param .b64 x; .param .b64 y; .param .b32 n;
          st.param.b64 [x], d0; st.param.b64 [y], d1; call.uni (n), vprintf, (x, y); }"""
    run(sim, body, threads=2, prelude=prelude)
    assert capsys.readouterr().out == "0:  1.50 abcdef012%\n1:  1.50 abcdef012%\n"


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("setp.eq.u32 p0, t, 5; @p0 trap;", TrapError, "thread 5 trapped"),
        ("vabsdiff.u32.u32.u32 r0, r1, r2;", UnsupportedError, "does not know this instruction"),
        ("add.sat.s32 r0, r1, r2;", UnsupportedError, r"does not know \.sat"),
        ("mov.u32 r0, %envreg3;", UnsupportedError, "does not know the register"),
        ("add.s32 r0, r1, d2;", UsageError, "`d2` has 64 bits"),
        ("bar.sync 16;", UsageError, "barrier 16"),
        ("setp.lt.u32 p0, t, 32; @p0 bar.sync 1, 64;", DeadlockError, "32 of 64 have arrived"),
        (
            "setp.lt.u32 p0, t, 7; @p0 bar.warp.sync -1; bar.sync 0;",
            DeadlockError,
            "rest of their warp",
        ),
    ],
)
def test_bad_code_fails_loudly(sim, body, error, message):
    with pytest.raises(error, match=message):
        run(sim, body, threads=64)


def test_hopper_instructions_are_refused_on_ampere():
    with pytest.raises(UsageError, match="not available on sm_80"):
        run(SimulatedDriver("sm_80"), "fence.proxy.async;")


def test_registers_move_only_through_the_pool(sim):
    body = """setp.lt.u32 p0, t, 128;
        @!p0 setmaxnreg.inc.sync.aligned.u32 {}; @p0 setmaxnreg.dec.sync.aligned.u32 40;"""
    run(sim, body.format(232), threads=384)
    with pytest.raises(DeadlockError, match="wait for registers"):
        run(sim, body.format(240), threads=384)
