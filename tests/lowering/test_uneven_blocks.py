"""Blocks that differ in their work are drawn from a counter. Each must still run exactly once."""

import numpy as np
import pytest

import tile
from tests.lowering.support import whole, zeros
from tests.sim.driver import SimulatedDriver
from tile.lowering.program import NO_COUNTER
from tile.runtime import counters

SIZE, LINE = 64, 3


def add_products(a, b, c, first, stop):
    i, acc = tile.bid(1) * tile.num_blocks(0) + tile.bid(0), tile.zeros((SIZE, SIZE), tile.float32)
    for _ in range(first, stop):
        acc = tile.mma(tile.load(a, (0, 0), (SIZE, SIZE)), tile.load(b, (0, 0), (SIZE, SIZE)), acc)
    tile.store(c, (i, 0), tile.load(c, (i, 0), (SIZE, SIZE)) + acc)


def growing(a, b, counts, c):
    add_products(a, b, c, 0, tile.bid(0))


def shrinking(a, b, counts, c):
    add_products(a, b, c, -tile.bid(0), 0)


def from_memory(a, b, counts, c):
    add_products(a, b, c, 0, tile.load(counts, tile.bid(0), ()))


def returning_early(a, b, counts, c):
    if tile.bid(0) == 0:
        return
    add_products(a, b, c, 0, 1)
    if tile.bid(0) == 2:
        add_products(a, b, c, 0, 1)


def problem(lines):
    """The arguments, and what a launch adds to the last. Block `i` of a line adds `i` products."""
    a, b, counts = whole(SIZE, SIZE), whole(SIZE, SIZE, seed=1), np.arange(LINE, dtype=np.int32)
    added = np.tile(np.kron(counts[:, None], np.float32(a) @ np.float32(b)), (lines, 1))
    return (a, b, counts, zeros(*added.shape)), added


def assert_launches_add_up(function, device):
    lines = 400 if device.kind == "cuda" else 2  # more blocks than the card holds at once
    (arrays, added), kernel = problem(lines), tile.kernel(function)
    on_device = [tile.to_device(each) for each in arrays]
    for _ in range(2):  # the second finds the counter as the first left it
        kernel[LINE, lines](*on_device)
    np.testing.assert_array_equal(on_device[-1].to_numpy(), 2 * added)
    assert "drawn from a counter" in str(kernel.compile(*arrays, arch=device.arch).explain())


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize("function", [growing, shrinking, from_memory, returning_early])
def test_each_block_runs_once(device, function):
    assert_launches_add_up(function, device)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_blocks_are_dealt_out_once_the_counters_are_used_up(device, monkeypatch):
    monkeypatch.setattr(counters, "COUNTERS", 0)
    assert_launches_add_up(growing, device)


def test_only_launches_in_turn_share_a_counter(monkeypatch):
    monkeypatch.setattr(counters, "COUNTERS", 4)
    driver, capturing = SimulatedDriver(), set()
    driver.is_capturing = capturing.__contains__
    choose = counters.Counters(driver).choose
    assert [choose(stream) for stream in (7, 8, 7)] == [0, 1, 0]
    capturing.add(7)
    assert [choose(stream) for stream in (7, 7, 7, 8, 9)] == [2, 3, NO_COUNTER, 1, NO_COUNTER]


@pytest.mark.cuda
def test_streams_and_graphs_at_the_same_time():
    cupy, lines, repeats = pytest.importorskip("cupy"), 400, 20
    ((*inputs, out), added), kernel = problem(lines), tile.kernel(growing)
    inputs, outputs = list(map(cupy.asarray, inputs)), [cupy.asarray(out) for _ in range(3)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in outputs]
    tile.synchronize()

    def launch(which, stream):
        with stream:
            kernel[LINE, lines](*inputs, outputs[which])

    for _ in range(2):
        launch(2, streams[0])
    streams[0].begin_capture()
    launch(2, streams[0])
    graph = streams[0].end_capture()
    tile.synchronize()
    for _ in range(repeats):
        launch(0, streams[0])
        launch(1, streams[1])
        graph.launch(streams[2])
    tile.synchronize()
    for output, launches in zip(outputs, (repeats, repeats, repeats + 2), strict=True):
        np.testing.assert_array_equal(output.get(), launches * added)
