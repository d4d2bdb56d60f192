"""`pytest benchmarks` prints ours beside each peer, and saves benchmark-results.json.

Choose cases with -k, and time them for longer with --seconds. A missed goal is reported but does
not fail, since differences of a few percent are noise; a wrong result fails.
"""

import statistics
from collections import defaultdict

import pytest

import tile
from benchmarks.harness import Result
from tile.runtime.driver import DriverError, current_driver

ROWS = pytest.StashKey[list]()


class ReplayedClock:
    """Gives pytest-benchmark, which would time the host, the times that were taken on the GPU."""

    __name__ = "gpu_events"
    now = 0.0

    def __call__(self):
        return self.now

    def advance(self, samples):
        self.now += next(samples)


CLOCK = ReplayedClock()


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=0.6, help="GPU time for each contender")
    parser.addoption("--rounds", type=int, default=7, help="samples for each contender")


def pytest_configure(config):
    config.stash[ROWS] = []


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=CLOCK, group=item.module.__name__))


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["gpu"] = _gpu_name()


def _gpu_name():
    try:
        return f"{current_driver().cards()[0].name}, {current_driver()}"
    except DriverError:
        return "no GPU"


@pytest.fixture
def report(benchmark, request):
    """Record our `Result` beside those of the peers. A series gets a geometric mean."""

    def record(ours, *peers, unit, series=None, **notes):
        samples = iter(ours.samples)
        benchmark.pedantic(CLOCK.advance, (samples,), rounds=len(ours.samples))
        benchmark.extra_info.update(
            unit=unit,
            series=series,
            notes=notes,
            ours=ours.summary(unit),
            peers=[
                peer.summary(unit) | {"ratio": ours.rate / peer.rate, "goal": peer.goal}
                for peer in peers
            ],
        )
        name = request.node.name.removeprefix("test_")
        request.config.stash[ROWS].append((name, benchmark.extra_info))

    return record


@pytest.fixture
def race(report, request):
    """Time `Contender`s on the GPU, ours first, and record them."""

    def run(*contenders, **details):
        options = {name: request.config.getoption(name) for name in ("seconds", "rounds")}
        timings = tile.benchmark(*(each.calls for each in contenders), **options)
        assert not any(timing.includes_host for timing in timings), timings
        pairs = zip(contenders, timings, strict=True)
        report(*(Result(c.name, t.samples, c.amount, c.goal) for c, t in pairs), **details)

    return run


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash[ROWS]
    if not rows:
        return
    terminalreporter.section(f"{_gpu_name()}: a ratio above 1 means that ours is faster")
    width = max(len(name) for name, _ in rows)
    series = defaultdict(list)
    for name, row in rows:
        cells = [f"{name:{width}} {row['ours']['value']:8.1f} {row['unit']:7}"]
        for peer in row["peers"]:
            verdict = f" MISSES {peer['goal']:.2f}" if peer["ratio"] < (peer["goal"] or 0) else ""
            cells.append(f"{peer['name']} {peer['value']:.1f}: {peer['ratio']:.3f}{verdict}")
        cells += [f"{key} {value}" for key, value in row["notes"].items()]
        terminalreporter.line(" | ".join(cells))
        if row["series"]:
            series[row["series"], row["peers"][0]["name"]].append(row["peers"][0]["ratio"])
    for (name, peer), ratios in series.items():
        mean = statistics.geometric_mean(ratios)
        spread = f"over {len(ratios)} cases, the least {min(ratios):.3f}"
        terminalreporter.line(f"{name}: geometric mean {mean:.3f} x {peer} {spread}")
