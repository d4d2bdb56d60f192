"""The real libraries, on a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.interop.test_dlpack import OnlyDLPack
from tests.runtime.common import copy, copy_2d, double, increment
from tile.runtime.launch import array_forms

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.devices(arch="sm_90"),
    pytest.mark.usefixtures("device"),
]

STALL_CYCLES = 100_000_000  # some 50 ms


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class OnlyInterface:
    def __init__(self, array):
        self.array = array

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.stream, self.on = self.module.cuda.Stream, self.module.cuda.stream

    def zeros(self, size):
        return self.module.zeros(size, device="cuda")

    def stall(self):
        self.module.cuda._sleep(STALL_CYCLES)

    def is_busy(self, stream):
        return not stream.query()

    def capture(self, work):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            work()
        return graph.replay


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        body = f"for (long long t = clock64(); clock64() - t < {STALL_CYCLES};);"
        self.spin = self.module.RawKernel(f'extern "C" __global__ void f() {{ {body} }}', "f")

    def stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def zeros(self, size):
        return self.module.zeros(size, np.float32)

    def stall(self):
        self.spin((1,), (1,), ())

    def is_busy(self, stream):
        return not stream.done

    def capture(self, work):
        with self.stream() as stream:
            stream.begin_capture()
            work()
            return stream.end_capture().launch


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return request.param()


def test_torch_dtypes_views_and_gradients(torch):
    for dtype in [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.int64]:
        x = torch.randint(0, 3, (8, 9), device="cuda").to(dtype).T[1:, ::2]
        out = tile.empty_like(x)
        assert (type(out), out.device, out.dtype) == (torch.Tensor, x.device, dtype)
        copy_2d[1](x, out)
        assert torch.equal(out.float(), x.float())
    weights, host = torch.nn.Parameter(torch.randn(64, device="cuda")), torch.zeros(64)
    copy[1](weights, host)
    assert torch.equal(host, weights.cpu())


def test_cupy_views_and_managed_memory(cupy):
    x = cupy.arange(64, dtype=np.float32)
    managed = cupy.ndarray(64, np.float32, cupy.cuda.malloc_managed(256))
    for wrap in [lambda array: array, OnlyInterface, OnlyDLPack]:
        for out in [tile.empty_like(x), managed]:
            out.fill(0)
            copy[1](wrap(x[::-1]), wrap(out))
            assert out.tolist() == list(range(63, -1, -1))


def test_jax_arrays_are_read_only(cupy):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.arange(64).astype(jax.numpy.bfloat16))
    out = tile.empty_like(x)
    copy[1](x, out)
    assert np.asarray(jax.dlpack.from_dlpack(out)).tolist() == list(range(64))
    with pytest.raises(ValueError, match="'out' is read-only"):
        copy[1](out, x)


def test_numba():
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    x = cuda.to_device(np.arange(64, dtype=np.float32), stream=stream)
    out = tile.empty_like(x)
    copy[1](x, out)
    tile.launch(stream, 1, double, (out,))
    double[1](tile_array := tile.to_device(out))
    assert cuda.as_cuda_array(tile_array).copy_to_host().tolist() == list(range(0, 256, 4))


def test_our_arrays_go_out_with_no_copy(torch, cupy):
    x = tile.to_device(np.zeros((4, 6), np.float32))
    torch.from_dlpack(x[0]).fill_(1)
    torch.as_tensor(OnlyInterface(x[1]), device="cuda").fill_(2)
    cupy.from_dlpack(x[2, ::-1]).fill(3)
    cupy.asarray(x[3]).fill(4)
    assert x.to_numpy().tolist() == [[row] * 6 for row in (1, 2, 3, 4)]
    assert torch.from_dlpack(tile.empty(3, tile.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize("has_exchange", [True, False])
def test_repeated_launches_notice_what_changes_in_a_tensor(torch, monkeypatch, has_exchange):
    x, out = torch.arange(64.0, device="cuda").view(8, 8), torch.zeros(8, 8, device="cuda")
    if not has_exchange:
        monkeypatch.setattr(array_forms, "exchange_function", lambda _: None)
    fresh = copy_2d.replace_hints()
    for source in [x, x, x, x.T, x.cpu(), x.T, x]:
        fresh[1](source, out)
        assert torch.equal(out, source.cuda())
    fresh[1](x.t_(), out)
    assert torch.equal(out, x)
    with pytest.raises(TypeError, match="lazily negated"):
        fresh[1](x._neg_view(), out)


def test_repeated_launches_notice_what_changes_in_a_cupy_array(cupy):
    x, out = cupy.arange(64, dtype=np.float32).reshape(8, 8), cupy.zeros((8, 8), np.float32)
    for source in [x, x.T, x[::-1]] * 3:
        copy_2d[1](source, out)
        assert (out == source).all()


def test_pinned_memory_may_change_as_soon_as_a_call_returns(torch):
    pinned, out = torch.zeros(64).pin_memory(), torch.zeros(64, device="cuda")
    for turn in range(1, 4):
        torch.cuda._sleep(STALL_CYCLES)
        copy[1](pinned.fill_(turn), out)
        torch.cuda._sleep(STALL_CYCLES)
        uploaded = tile.to_device(pinned.fill_(-turn))
        pinned.fill_(0)
        assert out.tolist() == [turn] * 64 and set(uploaded.to_numpy()) == {-turn}


@pytest.mark.parametrize(
    "wrap", [lambda array: array, OnlyDLPack, tile.asarray], ids=["direct", "dlpack", "borrowed"]
)
def test_stream_order(library, wrap):
    producer, other = library.stream(), library.stream()
    with library.on(producer):
        for turn in range(5):
            x = library.zeros(64)
            library.stall()
            x += 1
            tile.launch(other, 1, double, (wrap(x),))
            double[1](wrap(x))
            # The first two compile, and DLPack alone makes the host wait.
            assert turn < 2 or library.is_busy(producer) == (wrap is not OnlyDLPack)
            assert x.tolist() == [4] * 64


def test_two_libraries_on_their_own_streams(torch):
    cupy = CuPy()
    with cupy.stream(), torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(64, device="cuda")
        for turn in range(1, 4):
            x = cupy.zeros(64)
            cupy.stall()
            x += turn
            copy[1](OnlyInterface(x) if turn == 1 else x, out)
            assert out.tolist() == [turn] * 64


def test_an_input_that_is_dropped_is_not_reused(library):
    side, out = library.stream(), library.zeros(64)
    for turn in range(3):
        x = library.zeros(64) + turn
        tile.synchronize()
        with library.on(side):
            library.stall()
            copy[1](x, out)
        del x
        overwritten = [library.zeros(64) - 1 for _ in range(8)]
        tile.synchronize()
        assert out.tolist() == [turn] * 64 and overwritten[0].tolist() == [-1] * 64


def test_memory_stays_flat(torch):
    before = torch.cuda.memory_allocated()
    for _ in range(2000):
        double[1](OnlyDLPack(torch.ones(1024, device="cuda")))
    tile.synchronize()
    assert torch.cuda.memory_allocated() <= before


def test_graph_capture(library):
    @tile.kernel
    def increment_each(arrays):
        for index in range(len(arrays)):
            tile.store(arrays[index], 0, tile.load(arrays[index], 0, 64) + 1)

    x, ours = library.zeros(64), tile.empty(64, np.float32)

    def work():
        increment[1](x)
        increment[1](ours)
        increment_each[1]([x, ours])

    work()
    replay = library.capture(work)
    x *= 0
    ours.fill(0)
    for _ in range(3):
        replay()
    assert x.tolist() == ours.to_numpy().tolist() == [6] * 64


def test_dependent_products_in_a_graph(torch):
    """Such kernels start before the one in front has finished."""
    identity = torch.eye(512, dtype=torch.bfloat16, device="cuda")
    x = torch.randn_like(identity)
    chain = [x, *(torch.empty_like(x) for _ in range(6))]

    def work():
        for index in range(6):
            matmul[4, 2](chain[index], identity, chain[index + 1])

    work()
    replay = Torch().capture(work)
    for _ in range(3):
        x.normal_()
        replay()
        assert torch.equal(chain[-1], x)


def test_threads_with_no_context(library):
    arrays = [library.zeros(64) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x: [increment[1](x, float(n)) for n in range(200)], arrays))
    assert [x.tolist() for x in arrays] == [[sum(range(200))] * 64] * 8
