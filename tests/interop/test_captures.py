"""Graphs on a GPU: what they keep alive, and what other threads may do while one is captured."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, in_new_process, increment
from tile.runtime.cuda.memory import PlainMemory
from tile.runtime.drivers import current_driver

cupy = pytest.importorskip("cupy")
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.devices(arch="sm_90"),
    pytest.mark.usefixtures("device"),
]


def on_a_side_stream(x, side):
    with side:
        for _ in range(5):
            increment[1](x)


def with_a_new_kernel(x, side):
    with side:
        increment[1](x, 5, 128)


def through_the_host(x, side):
    with side:
        for size in (64, 5 << 20):
            increment[1](host := np.zeros(size, np.float32), 4)
        copy[1](tile.to_device(tile.to_device(host).to_numpy() + 1), x)


def checked(x, side):
    with side, tile.checked():
        increment[1](x, 5)


def tuned(x, side):
    with side:
        tile.autotune([{"TILE": 64}, {"TILE": 256}], quiet=True)(increment)[lambda _: 1](x, 5)


def benchmarked(x, side):
    on_a_side_stream(x, side)
    with side:
        tile.benchmark(lambda: increment[1](x, 0), seconds=0.01, rounds=1)


def capture_beside(work, non_blocking):
    x, y = cupy.zeros(64, np.float32), cupy.zeros(64, np.float32)
    captured, side = (
        cupy.cuda.Stream(non_blocking=non_blocking),
        cupy.cuda.Stream(non_blocking=True),
    )
    increment[1](y)
    tile.synchronize()
    with captured, ThreadPoolExecutor(1) as pool:
        captured.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            increment[1](y)
            pool.submit(work, x, side).result()
            increment[1](y)
        finally:
            graph = captured.end_capture()
        graph.launch()
    tile.synchronize()
    return x.tolist(), y.tolist()


@pytest.mark.parametrize("non_blocking", [True, False])
@pytest.mark.parametrize(
    "work", [on_a_side_stream, with_a_new_kernel, through_the_host, checked, tuned, benchmarked]
)
def test_work_while_another_thread_captures(work, non_blocking):
    # Once JAX has run, a thread of its own polls its streams, which breaks a global capture.
    assert in_new_process(capture_beside, work, non_blocking) == ([5] * 64, [3] * 64)


@pytest.mark.parametrize("has_pools", [True, False])
def test_a_graph_keeps_its_arrays(has_pools, monkeypatch):
    driver, stream = current_driver(), cupy.cuda.Stream(non_blocking=True)
    x, out = tile.to_device(np.ones(64, np.float32)), cupy.zeros(64, np.float32)
    copy[1](x, out)
    tile.synchronize()
    with stream, monkeypatch.context() as patch:
        if not has_pools:
            patch.setitem(driver._memories, 0, PlainMemory(driver._call, driver._lifetimes))
        stream.begin_capture()
        with tile.scratch(out, 64, tile.float32) as between:
            copy[1](x, between)
            increment[1](between)
            copy[1](between, out)
        graph = stream.end_capture()
    memory = weakref.ref(x._view.owner)
    del x
    graph.launch(stream)
    tile.synchronize()
    assert memory() is not None and out.tolist() == [2] * 64
    del graph
    for _ in range(500):
        sleep(0.01 * bool(memory()))
    assert memory() is None
