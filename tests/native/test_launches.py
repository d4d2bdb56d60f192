"""Threads, signals, forks and caches."""

import _thread
import gc
import itertools
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tile
from tests.native.support import HOST, compiled_for
from tests.runtime import test_executor as waiting
from tests.runtime.common import put, run_python, write_script
from tile.lowering.cpu import compiler
from tile.lowering.cpu.program import Processor
from tile.runtime.cpu import executor
from tile.runtime.native import teams, threads, waits
from tile.runtime.tuning import autotuning, cpu_trials


@pytest.fixture
def members(monkeypatch):
    """The threads that pause, which they do often, and the most that were ever busy at once."""
    seen, pause = {}, teams.Team.pause

    def noted(team):
        answer = pause(team)
        seen[threading.get_ident()] = len(threads.pool.busy)
        return answer

    monkeypatch.setattr(teams.Team, "pause", noted)
    monkeypatch.setattr(teams.Team, "_next_allowance", lambda _: 100_000)
    return seen


@tile.kernel
def churn(state, trips):
    x = tile.arange(64) + tile.bid(0)
    for _ in range(trips):
        x = x * 1664525 + 1013904223
    tile.store(state, tile.bid(0), x)


def churned(blocks, trips):
    churn[blocks](state := np.zeros(blocks * 64, np.int32), trips)
    return state


def test_which_launches_are_interpreted():
    @tile.kernel
    def stops(x):
        breakpoint()

    with mock.patch.object(executor, "execute") as interpret:
        put[1](out := np.zeros(1), 3)
        assert out == 3 and not interpret.called
        stops[1](out)
        for mode in (tile.checked(), tile.device("interpreter")):
            with mode:
                put[1](out, 3)
    assert interpret.call_count == 3


def test_threads_share_the_blocks(members):
    with tile.device("cpu", threads=1):
        alone = churned(64, 100_000)
    assert list(members) == [threading.get_ident()]
    with tile.device("cpu", threads=3):
        assert np.array_equal(churned(64, 100_000), alone)
    assert 1 < len(members) <= max(3, threads.pool._size + 1) and max(members.values()) <= 3
    assert not threads.pool.busy


def test_a_launch_takes_no_core_that_others_use(members, monkeypatch):
    """As under Dask, where each core has a thread that launches."""
    monkeypatch.setattr(threads.pool, "busy", {"one", "another"})
    with tile.device("cpu", threads=3):
        churned(16, 100_000)
    assert list(members) == [threading.get_ident()]


def test_the_limit_on_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert threads.thread_limit() == 5
    monkeypatch.setenv("TILE_NUM_THREADS", "7")
    assert threads.thread_limit() == 7
    with tile.device("cpu", threads=2), tile.device("cpu"):
        assert threads.thread_limit() == 2
    with pytest.raises(ValueError, match="positive integer"):
        tile.device("cpu", threads=0)
    monkeypatch.setenv("TILE_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="TILE_NUM_THREADS"):
        put.replace_hints()[1](out := np.zeros(1), 3)
    assert out == 0


def test_atomics_hold_between_threads_and_launches(monkeypatch):
    @tile.kernel
    def add(floats, lock, plain, counts):
        tile.atomic_add(floats, tile.arange(8), 1.0)
        while tile.atomic_cas(lock, 0, 0, 1, memory_order="ACQUIRE") == 1:
            pass
        tile.store(plain, 0, tile.load(plain, 0, 32) + 1)
        tile.atomic_xchg(lock, 0, 0, memory_order="RELEASE")
        tile.atomic_add(counts, tile.arange(8), 1)

    monkeypatch.setenv("TILE_NUM_THREADS", "4")
    floats, lock, plain, counts = (
        np.zeros(n, t) for n, t in ((8, "f"), (1, "i"), (32, "i"), (8, "i"))
    )
    with ThreadPoolExecutor(2) as launchers:
        list(launchers.map(lambda _: add[20000](floats, lock, plain, counts), range(4)))
    assert {*floats, *plain, *counts} == {80000}


def test_the_result_of_a_scalar_atomic_can_be_broadcast():
    @tile.kernel
    def reserve(count, out):
        places = tile.atomic_add(count, 0, 8) + tile.arange(8)
        tile.scatter(out, places, places)

    out = np.zeros(24, np.int32)
    reserve[3](np.zeros(1, np.int32), out)
    assert out.tolist() == list(range(24))


@pytest.mark.parametrize(("blocks", "trips"), [(1, 2**62), (6, 2**62), (2**31 - 1, 1000)])
def test_ctrl_c_stops_a_launch(blocks, trips, request):
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    state = np.zeros(64, np.int32)
    with tile.device("cpu", threads=3):
        for _ in range(3):  # so that one case takes the quick path
            churn[1](state, 1000)
        threading.Timer(0.05, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            churn[blocks](state, trips)
    assert not threads.pool.busy


def test_an_assertion_stops_every_thread_and_keeps_nothing_alive():
    @tile.kernel
    def check(x, wrong):
        assert tile.bid(0) != wrong, "not this one"
        tile.store(x, tile.bid(0), tile.exp(tile.load(x, tile.bid(0), 1024)))

    x = np.zeros(1 << 21, np.float32)
    with tile.device("cpu", threads=3):
        for wrong in (1001, 2047, 1, 3):
            with pytest.raises(
                tile.TileAssertionError, match=rf"block \({wrong}, 0, 0\): not this"
            ):
                check[2048](x, wrong)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None and not threads.pool.busy


def test_blocks_print_in_order(capsys):
    @tile.kernel
    def say(x):
        print(tile.bid(0), tile.bid(1), tile.load(x, 0, 1 << 18).sum())

    with tile.device("cpu", threads=3):
        say[20, 2](np.ones(3, np.int32))
    assert capsys.readouterr().out == "".join(f"{i} {j} 3\n" for j in range(2) for i in range(20))


def test_blocks_wait_for_more_blocks_than_there_are_threads():
    x = np.arange(9)
    with tile.device("cpu", threads=2):
        waiting.rotate[9](x, np.zeros(1, np.int32), 3)
        waiting.sum_from_the_end[40](*(chain := waiting.chain(40)))
        for kernel in (waiting.wait_under_a_lock, waiting.wait_and_tally):
            kernel[3](np.zeros(1, np.int32), flag := np.zeros(1, np.int32))
            assert flag == 1
    assert x.tolist() == np.roll(np.arange(9), -3).tolist()
    assert chain[0].tolist() == list(range(40, 0, -1))


@pytest.mark.parametrize(
    "name", ["one_too_many", "count_for_ever", "read_only_once", "wait_under_a_lock"]
)
def test_a_wait_that_can_never_end(name, monkeypatch):
    monkeypatch.setattr(waits, "SECONDS_TO_DEADLOCK", 0.05)
    message = r"(?s)block \(0, 0, 0\) can never leave this loop.*while"
    with pytest.raises(tile.TileDeadlockError, match=message):
        getattr(waiting, name)[2](*np.zeros((2, 1), np.int32))


def test_a_long_wait_that_has_ended_is_no_deadlock(monkeypatch):
    @tile.kernel
    def relay(flags, state, trips):
        """Each block works for a while, once the one before it has."""
        while tile.atomic_add(flags, tile.bid(0), 0) == 0:
            pass
        churn_at(state, trips)
        tile.atomic_xchg(flags, tile.bid(0) + 1, 1)

    churn_at, flags = churn._pyfunc, np.int32([1, 0, 0, 0])
    monkeypatch.setattr(waits, "SECONDS_TO_DEADLOCK", 0.01)
    with tile.device("cpu", threads=3):
        relay[3](flags, np.zeros(3 * 64, np.int32), 50_000_000)
    assert flags.all()


def test_loops_that_advance_only_in_memory_are_no_deadlock(monkeypatch):
    @tile.kernel
    def count_down(x, tickets):
        while tile.load(x, 0, ()) > 0:
            tile.store(x, 0, tile.load(x, 0, ()) - 1)
        while tile.load(x, 1, 2).sum() > 0:
            tile.store(x, 1, tile.load(x, 1, 2) - 1)
        while tile.atomic_add(tickets, 0, 1) < 100_000:
            pass

    monkeypatch.setattr(waits, "SECONDS_TO_DEADLOCK", 0)
    count_down[1](x := np.int32([100_000, 0, 100_000, 100_000]), np.zeros(1, np.int32))
    assert not x.any()


def test_a_forked_process_has_threads_of_its_own(tmp_path):
    script = """
        import os, warnings
        import tile
        from tests.native.test_launches import churned
        from tile.runtime.native.threads import pool

        warnings.simplefilter("ignore")
        with tile.device("cpu", threads=2):
            expected = churned(8, 100_000)
            if os.fork() == 0:
                print(pool._size, (churned(8, 100_000) == expected).all(), pool._size, flush=True)
                os._exit(0)
        os.wait()
    """
    assert run_python(write_script(tmp_path / "script.py", script)).split() == ["0", "True", "1"]


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
        import os, signal, threading, time, warnings
        import numpy as np
        import tile
        from tile.lowering.cpu import machine

        def slow_passes(*arguments, **options):
            has_started.set()
            time.sleep(0.1)

        @tile.kernel
        def fill(x):
            tile.store(x, 0, tile.arange(4))

        def launch():
            with tile.device("cpu"):
                fill[1](x := np.zeros(4, np.int32))
            print(x.sum(), flush=True)

        warnings.simplefilter("ignore")
        os.environ["TILE_CACHE_DIR"] = "off"
        machine.run_passes, has_started = slow_passes, threading.Event()
        threading.Thread(target=launch).start()
        has_started.wait()
        if os.fork() == 0:
            signal.alarm(20)
            launch()
            os._exit(0)
        os.wait()
    """
    assert run_python(write_script(tmp_path / "script.py", script)).count("6") == 2


def test_the_disk_cache(tmp_path, monkeypatch):
    def launch(reference=tile.abs, x=None):
        @tile.kernel
        def apply(x):
            text = "abs.f32 $0, $1;"
            y = tile.inline_ptx(
                text, "=f,f", tile.load(x, 0, 8), dtype=x.dtype, reference=reference
            )
            tile.store(x, 0, y * 2)

        apply[1](x := np.full(8, 3, np.float32) if x is None else x)
        return x[0], lower.call_count

    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    with mock.patch.object(compiler, "lower", wraps=compiler.lower) as lower:
        assert launch() == launch() == launch(x=np.full(6, 3, np.float32)[1:]) == (6, 1)
        assert launch(tile.negative) == (-6, 2)
        with compiled_for(Processor(HOST.triple, "generic")):
            assert launch() == (6, 3)


def test_tuning_times_copies_and_keeps_its_choice(tmp_path, monkeypatch, capsys):
    def bump(x, WASTE: tile.Constant[int]):
        y = tile.arange(64)
        for _ in range(WASTE):
            y = y * y + 1
        tile.store(x, 0, tile.load(x, 0, 64) + 1 + (y == 12345))

    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotuning, "SECONDS_PER_CONFIGURATION", 0)
    timed = cpu_trials.microseconds
    times = iter([3.0, 1.0, 1.0, 3.0])
    monkeypatch.setattr(cpu_trials, "microseconds", lambda *trial: 0 * timed(*trial) + next(times))
    configs, x = [{"WASTE": 2}, {"WASTE": 0}, {"WASTE": 0, "warps": 8}], np.zeros(64, np.int32)
    for threads_allowed, choice, trials in [(2, 1, 2), (2, 1, 0), (1, 0, 2)]:
        tuned = tile.autotune(configs)(tile.kernel(bump))
        with tile.device("cpu", threads=threads_allowed):
            tuned[lambda _: 1](x)
            assert tuned.tune(lambda _: 1, x) == configs[choice]
        assert capsys.readouterr().err.count("tuning bump") == trials
    assert (x == 3).all()
    assert tile.benchmark(lambda: tuned[lambda _: 1](x), seconds=0.01)[0].includes_host


def test_repeated_launches_follow_layouts_and_overlaps():
    @tile.kernel
    def double(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (16, 16)) * 2)

    cuts = [
        lambda memory: memory[:16, :16],
        lambda memory: memory[1:17, 1:17],
        lambda memory: memory[:16, :16].T,
        lambda memory: memory[:32:2, ::-2][:, :16],
    ]
    for source, target, overlaps in [*itertools.product(cuts, cuts[:3], (False, True))] * 3:
        x = np.arange(1600, dtype=np.float32).reshape(40, 40)
        out, expected = x if overlaps else x.copy(), source(x) * 2
        double[1](source(x), target(out))
        assert np.array_equal(target(out), expected)


def test_a_reference_that_changes_between_launches():
    @tile.kernel
    def apply(x):
        y = tile.load(x, 0, 8)
        y = tile.inline_ptx("", "=f,f", y, dtype=x.dtype, reference=lambda v: v * factor)
        tile.store(x, 0, y)

    for device, factor in itertools.product(("cpu", "interpreter"), (2, 3)):
        with tile.device(device):
            apply[1](x := np.ones(8, np.float32))
        assert (x == factor).all()
