"""Time native CPU code beside its peers, on all the cores, and save benchmark-cpu.json.

    python -m benchmarks.cpu [--publish] [WORD ...]

Words choose cases. With --publish the figures go into docs/performance.md. It needs Numba and
PyTorch, and a quiet machine.
"""

import os

# Each library chooses for itself, and nothing comes from an earlier run.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "TILE_NUM_THREADS"):
    os.environ.pop(variable, None)
os.environ.update(TILE_DEVICE="cpu", TILE_CACHE_DIR="off")

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import tile
from benchmarks.cpu import kernels, peers
from benchmarks.cpu.cases import CASES
from benchmarks.harness import Result
from benchmarks.report import CPU_TOPIC, describe_peer, geometric_means, publish, save
from tile.lowering.cpu.machine import this_processor
from tile.runtime.native.threads import thread_limit

ROUNDS = 5
TURN_SECONDS = 0.1
REST_SECONDS = 0.15  # in which the last contender's idle threads stop spinning
SCALED = "Monte Carlo, 2^22", "GEMM, 2048^3"  # which are bound by arithmetic


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(*calls):
    """For each, the median time of a call in each round. They take turns."""
    samples = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, samples, strict=True):
            time.sleep(REST_SECONDS)
            call()
            times = [seconds_of(call)]
            while sum(times) < TURN_SECONDS:
                times.append(seconds_of(call))
            own.append(statistics.median(times))
    return [tuple(each) for each in samples]


def row(ours, peer, series=None):
    ours, unit = Result("tile", ours), "us" if min(ours) < 0.01 else "ms"
    return {
        "gpu": machine(),
        "topic": CPU_TOPIC,
        "unit": unit,
        "series": series,
        "notes": {},
        "ours": ours.summary(unit),
        "peers": [peer.summary(unit) | {"ratio": ours.rate / peer.rate, "goal": peer.goal}],
    }


def machine():
    information = Path("/proc/cpuinfo")
    lines = information.read_text().splitlines() if information.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{thread_limit()} cores of {(models or ['a CPU'])[0]} ({this_processor().name})"


def on_one_thread(call):
    with tile.device("cpu", threads=1):
        call()


def first_calls(name, case):
    """The seconds that each takes to compile and run. Their results must agree."""
    ours, theirs, returned = case.result.copy(), case.result.copy(), []
    seconds = seconds_of(partial(case.ours, ours))
    their_seconds = seconds_of(lambda: returned.append(case.theirs(theirs)))
    expected = theirs if returned[0] is None else returned[0]
    error = np.linalg.norm(ours - expected) / np.linalg.norm(expected)
    assert error <= case.tolerance, f"{name} is wrong: its relative error is {error}"
    return seconds, their_seconds


def measure(names):
    compiles = []
    for name in names:
        case = CASES[name]()
        first = first_calls(name, case)
        calls = [partial(each, case.result) for each in (case.ours, case.theirs)]
        if name in SCALED:
            calls.append(partial(on_one_thread, calls[0]))
        ours, theirs, *alone = race(*calls)
        series = "Kernels beside Numba" if case.peer == "Numba" else None
        yield name, row(ours, Result(case.peer, theirs, goal=case.goal), series=series)
        for samples in alone:
            goal = 0.9 * thread_limit()
            yield f"{name}, scaling", row(ours, Result("one thread", samples, goal=goal))
        if series:
            compiles.append((first[0] - min(ours), first[1] - min(theirs)))

    if compiles:
        ours, theirs = max(compiles, key=lambda pair: pair[0] / pair[1])
        yield "compiling, our worst", row((ours,), Result("Numba", (theirs,), goal=1))
    small = np.ones((3, 1024), np.float32)
    x, y, out = small

    def launches():
        for _ in range(1000):
            kernels.add[1](x, y, out, 1024)

    def calls():
        for _ in range(1000):
            peers.add(x, y, out)

    ours, theirs = (tuple(each / 1000 for each in samples) for samples in race(launches, calls))
    yield "a repeated small launch", row(ours, Result("Numba", theirs))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--publish", action="store_true")
    options, rows = parser.parse_args(), []
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    print(f"{machine()}: a ratio above 1 means that ours is faster")
    for name, result in measure(names):
        rows.append({"name": name} | result)
        ours = f"{result['ours']['value']:8.1f} {result['unit']}"
        print(f"{name:28} {ours} | {describe_peer(result['peers'][0])}", flush=True)
    print(*geometric_means(rows), sep="\n")
    save(rows, "benchmark-cpu.json")
    if options.publish:
        publish(rows)


if __name__ == "__main__":
    main()
