"""Our use of NVIDIA's driver, against a fake that keeps its rules."""

import time
import weakref

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, double, increment
from tile.runtime.cuda.driver import CudaDriver
from tile.runtime.drivers import use_driver

fake_cuda = pytest.importorskip("tests.runtime.fake_cuda")


@pytest.fixture(params=[True, False], ids=["pools", "no pools"])
def cuda(request):
    fake = fake_cuda.FakeCuda(has_pools=request.param)
    with use_driver(CudaDriver(fake)), tile.device("cuda"):
        yield fake


without_pools = pytest.mark.parametrize("cuda", [False], indirect=True)


class Foreign:
    def __init__(self, stream):
        self.array = tile.to_device(np.ones(8, np.float32))
        self.__cuda_array_interface__ = self.array.__cuda_array_interface__ | {"stream": stream}


@tile.kernel
def add_all(arrays, out):
    tile.store(out, 0, tile.load(arrays[0], 0, 8) + tile.load(arrays[1], 0, 8))


def test_arrays_are_allocated_and_freed(cuda):
    x, out = tile.to_device(np.ones(8, np.float32)), np.zeros(8, np.float32)
    add_all[1]([x, x], out)
    assert set(out) == {2} and len(cuda.allocated) == 1
    del x
    assert not cuda.allocated


def test_tuning_on_a_driver_with_only_the_first_event_timer(cuda):
    x = tile.to_device(np.zeros(8, np.float32))
    tuned = tile.autotune([{"TILE": 8}, {"TILE": 16}], quiet=True)(increment)
    tuned[lambda _: 1](x)
    assert set(x.to_numpy()) == {1}
    assert tile.runtime.drivers.current_driver().time(lambda: None, 0) == 0.002


@pytest.mark.parametrize("captured", [50, 150], ids=["non-blocking", "blocking"])
def test_work_beside_a_capture(cuda, captured, capsys):
    graph, host = cuda.begin_capture(captured), np.ones(8, np.float32)
    x, own = Foreign(7), tile.empty(8, tile.float32)
    for _ in range(4):
        double[1](x)
        tile.launch(8, 1, copy, (x, own))
        double[1](host)
    tile.kernel(print_first)[1](host)
    with tile.checked():
        double[1](own)
    assert (set(own.to_numpy()), set(host)) == ({32}, {16})
    del x, own
    assert not graph.is_spoilt and not graph.nodes and not cuda.allocated


def print_first(x):
    print(tile.load(x, 0, ()))


@pytest.mark.parametrize("status", ["NOT_READY", "STREAM_CAPTURE_UNSUPPORTED"])
def test_only_success_counts_as_finished(cuda, status):
    cuda.query_status = getattr(fake_cuda.Status, f"CUDA_ERROR_{status}")
    double[1](x := Foreign(7))
    reference = weakref.ref(x)
    del x
    double[1](Foreign(7))
    assert reference() is not None

    cuda.query_status = fake_cuda.OK
    for _ in range(1000):  # with no further call of ours
        time.sleep(0.01 * bool(reference()))
    assert reference() is None


@pytest.mark.parametrize("make", [lambda: Foreign(7), lambda: Foreign(7).array])
def test_a_graph_keeps_its_arrays(cuda, make):
    x, graph = make(), cuda.begin_capture(7)
    for _ in range(4):
        tile.launch(7, 1, double, (x,))
    del x, cuda.captures[7]
    tile.synchronize()
    assert len(cuda.allocated) == 1
    graph.destroy()
    tile.synchronize()
    assert not cuda.allocated


@without_pools
def test_scratch_memory_lasts_as_long_as_its_graph(cuda):
    x, graph = Foreign(7), cuda.begin_capture(7)
    for _ in range(3):
        with tile.scratch(x, 8, tile.float32) as between:
            copy[1](x, between)
    del cuda.captures[7]
    tile.empty(1, tile.int8)
    assert len(cuda.allocated) == 2
    graph.destroy()
    tile.empty(1, tile.int8)
    assert len(cuda.allocated) == 1
