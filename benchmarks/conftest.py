"""`pytest benchmarks` prints ours beside each peer, and saves benchmark-results.json.

Choose cases with -k, and time them for longer with --seconds. A missed goal is reported but does
not fail, since differences of a few percent are noise; a wrong result fails. With --publish
the figures and their plot go into docs/performance.md. test_workloads.py describes its own options.
"""

import pytest

import tile
from benchmarks.harness import Result
from benchmarks.report import case_name, describe_peer, geometric_means, publish, save
from tile.runtime.driver import DriverError
from tile.runtime.drivers import current_driver

ROWS = pytest.StashKey[list]()
PROGRESS = "benchmark-progress.json"  # the results so far, in case the process dies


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
    parser.addoption("--tune", action="store_true", help="choose workloads' configurations again")
    parser.addoption("--neighbours", action="store_true", help="halve and double workloads' tiles")
    parser.addoption("--no-triton", action="store_true", help="leave out workloads' Triton peers")
    parser.addoption("--publish", action="store_true", help="put the results in the manual")


def pytest_configure(config):
    config.stash[ROWS] = []


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=CLOCK, group=item.module.__name__))


def _gpu_name():
    try:
        return f"{current_driver().cards()[0].name}, {current_driver()}"
    except DriverError:
        return "no GPU"


@pytest.fixture
def report(benchmark, request):
    """Record our `Result` beside those of the peers. A series gets a geometric mean.

    `series` is a name, which is compared with the first peer, or a dict from names to peers.
    `details` are saved, but not shown.
    """

    def record(ours, *peers, unit, series=None, topic=None, details=None, **notes):
        samples = iter(ours.samples)
        benchmark.pedantic(CLOCK.advance, (samples,), rounds=len(ours.samples))
        benchmark.extra_info.update(
            name=case_name(request.node.name),
            gpu=_gpu_name(),
            topic=topic or request.node.path.stem.removeprefix("test_"),
            unit=unit,
            series=series,
            notes=notes,
            details=details,
            ours=ours.summary(unit),
            peers=[
                peer.summary(unit) | {"ratio": ours.rate / peer.rate, "goal": peer.goal}
                for peer in peers
            ],
        )
        rows = request.config.stash[ROWS]
        rows.append(benchmark.extra_info)
        save(rows, PROGRESS)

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
    width = max(len(row["name"]) for row in rows)
    for row in rows:
        cells = [f"{row['name']:{width}} {row['ours']['value']:8.1f} {row['unit']:7}"]
        cells += map(describe_peer, row["peers"])
        cells += [f"{key} {value}" for key, value in row["notes"].items()]
        terminalreporter.line(" | ".join(cells))
    for line in geometric_means(rows):
        terminalreporter.line(line)
    if config.getoption("publish"):
        publish(rows)
