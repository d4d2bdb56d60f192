"""New values at every launch take bounded memory, and no program is unloaded too early."""

import gc
import weakref

import numpy as np
import pytest

import tile
from tests.sim.driver import SimulatedDriver
from tile.runtime import definition, modules
from tile.runtime.drivers import use_driver
from tile.runtime.launch import launchers

LIMIT, SIDE_STREAM = 2, 7
GAIN = 0.0


class SlowDriver(SimulatedDriver):
    """Launches stay in flight, and graphs alive, until the test says otherwise."""

    def __init__(self):
        super().__init__()
        self.loads, self.loaded, self.needed = 0, set(), set()
        self.is_busy = self.has_graph = self.captures = False

    def load(self, *arguments):
        self.loaded.add(function := super().load(*arguments))
        self.loads += 1
        return function

    def unload(self, function):
        assert function not in self.needed and not self.captures
        self.loaded.remove(function)
        super().unload(function)

    def launch(self, launch):
        if self.is_busy or self.is_capturing(launch.stream):
            self.needed.add(launch.function)
        super().launch(launch)

    def mark(self, stream):
        return lambda: not (self.is_busy and stream == self.busy_stream)

    def mark_graph(self, stream):
        return lambda: not self.has_graph

    def is_capturing(self, stream):
        return self.captures and stream == SIDE_STREAM

    def finish(self):
        self.is_busy = self.has_graph = False
        self.needed.clear()


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(definition, "MAX_TRANSLATIONS", LIMIT)
    monkeypatch.setattr(launchers, "MAX_PROGRAMS", LIMIT)
    monkeypatch.setattr(modules, "RECENT", 1)
    monkeypatch.setattr(modules, "MAX_PERMANENT", 1)


@pytest.fixture
def driver():
    with use_driver(slow := SlowDriver()), tile.device("cuda"):
        yield slow


def settle():
    for _ in range(2):  # what the streams let go may be in a cycle
        gc.collect()
        tile.synchronize()


def launcher(way, out, stream=None):
    """A function that has `out` set to a value, which is compiled in."""

    @tile.kernel
    def put(out, constant: tile.Constant[float], function):
        tile.store(out, 0, tile.full((1,), constant + function() + GAIN, out.dtype))

    def launch(value):
        globals()["GAIN"] = float(value * (way == "global"))
        captured = float(value * (way == "closure"))
        chosen = put.replace_hints() if way == "kernel" else put
        constant = float(value * (way in ("constant", "kernel")))
        for _ in range(3):  # the last is a repeated launch
            tile.launch(stream, 1, chosen, (out, constant, lambda: captured))

    return launch


@pytest.mark.parametrize("way", ["constant", "closure", "global", "kernel"])
def test_memory_is_bounded(driver, way, monkeypatch):
    alive, make = weakref.WeakSet(), definition.Translation
    monkeypatch.setattr(definition, "Translation", lambda *given: alive.add(x := make(*given)) or x)
    launch = launcher(way, out := tile.empty(1, tile.float32))
    for value in [*range(10), 1]:
        launch(value)
        assert out.to_numpy()[0] == value
    settle()
    assert len(alive) <= LIMIT
    assert len(driver.loaded) <= 2 * LIMIT + 1 < driver.loads


def test_the_least_recently_used_goes():
    @tile.kernel
    def put(out, value: tile.Constant[int]):
        tile.store(out, 0, tile.full((1,), value, out.dtype))

    out = np.zeros(1, np.int32)
    first = put.compile(out, 0).program
    for value in range(1, 4):
        put[1](out, value)
        assert put.compile(out, 0).program is first


def test_a_kernel_that_is_defined_at_each_call_is_loaded_once(driver):
    launch = launcher("kernel", tile.empty(1, tile.float32))
    for _ in range(2):
        launch(1)
        settle()
    assert driver.loads == 1


@pytest.mark.parametrize("stream", [0, SIDE_STREAM])
def test_a_launch_in_flight_keeps_its_program(driver, stream):
    driver.is_busy, driver.busy_stream = True, stream
    launch = launcher("kernel", tile.empty(1, tile.float32), stream)
    for value in range(5):
        launch(value)
        gc.collect(1)
    settle()
    assert len(driver.loaded) == 5
    driver.finish()
    settle()
    assert len(driver.loaded) <= 2


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_graph_keeps_its_programs(driver, is_repeated):
    launch = launcher("constant", tile.empty(1, tile.float32), SIDE_STREAM)
    driver.has_graph = True
    for value in range(4):
        if is_repeated:
            launch(value)
        driver.captures = True
        launch(value)
        driver.captures = False
    del launch
    settle()
    assert len(driver.loaded) == 4
    driver.finish()
    settle()
    assert len(driver.loaded) <= 2


@pytest.mark.cuda
def test_a_real_graph_outlives_the_kernels_that_it_captured():
    torch = pytest.importorskip("torch")
    outs, graph = torch.zeros(4, 4, device="cuda"), torch.cuda.CUDAGraph()
    launches = [launcher("constant", out) for out in outs]
    for value, launch in enumerate(launches):
        launch(100 + value)
    with torch.cuda.graph(graph):
        for value, launch in enumerate(launches):
            launch(100 + value)
    del launches, launch
    launch = launcher("kernel", other := torch.zeros(1, device="cuda"))
    for value in range(200, 200 + 40):  # more than the GPU remembers
        launch(value)
    settle()
    outs.zero_()
    graph.replay()
    assert outs[:, 0].tolist() == [100, 101, 102, 103]
    launch(200)
    assert other.item() == 200
