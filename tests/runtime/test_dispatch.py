"""The machine code of the quick path: any shape, every kind of array, and no leaks."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tile
from benchmarks.gemm_kernels import matmul
from tests.runtime.common import copy, increment, run_python, write_script
from tests.sim.errors import SimulationError
from tile.interop.libraries import Library
from tile.runtime import definition, holding
from tile.runtime.binding import bounding
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.parameters import Rule, parameter_rules
from tile.runtime.cuda.driver import CudaDriver
from tile.runtime.drivers import current_driver, use_driver
from tile.runtime.gpu import find_gpu
from tile.runtime.launch import array_forms, forms
from tile.runtime.launch.general import Launched
from tile.runtime.launch.launchers import Launchers
from tile.runtime.launch.native import Start, words_of
from tile.runtime.launch.ordering import Ordering
from tile.runtime.launch.packing import operand_of
from tile.runtime.launch.recipes import Inputs
from tile.runtime.tuning import autotuning

on_a_gpu = pytest.mark.devices("sim", "cuda", arch="sm_90")
on_the_simulator = pytest.mark.devices("sim", arch="sm_90")


@pytest.fixture
def general(monkeypatch):
    """Has an item for each launch that took the general path."""
    launches, run = [], definition.run
    monkeypatch.setattr(definition, "run", lambda *given: launches.append(1) or run(*given))
    return launches


class Mirror:
    """A launcher for host arrays that runs nothing. Each launch checks that the machine code found
    the program, and the words, that the general path would have."""

    def __init__(self, function):
        self.rules, self.quick, self._seen = parameter_rules(function), 0, []
        self._entry = Launchers(function, self._general, takes_stream=False).entry

    def _meaning(self, grid, values):
        binding, grid = Binding(self.rules, values), (*np.ravel(grid).tolist(), 1, 1)[:3]
        words = words_of(Inputs(list(map(operand_of, binding.arguments)), grid), 0)
        return binding, (binding.key, specialise(binding.arguments, grid)), words

    def _general(self, grid, stream, values):
        binding, program, words = self._meaning(grid, values)
        count = len(words)

        @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p)
        def start(given, _):
            self._seen.append((program, given[:count]))
            return 0

        address = ctypes.cast(start, ctypes.c_void_p).value
        nothing_written = type("Translation", (), {"written": ()})
        return Launched(nothing_written, binding.arguments, lambda: Start(address, 0, start))

    def __call__(self, grid, *values):
        self._entry(grid, *values)
        if self._seen:
            assert self._seen.pop() == self._meaning(grid, values)[1:]
            self.quick += 1


def random_view(rng, memory, huge):
    extents = [0, 1, 2, 8, 16, 17, *[2**30, 2**31 - 2**24, 2**31] * huge]
    steps = [0, 4, 4, 4, -4, 6, 16, 64, *[2**33, -(2**33) - 4, 2**40] * huge]
    shape = rng.choice(extents), rng.choice(extents[:6])
    strides = rng.choice(steps[:8] if shape[0] > 17 else steps, 2)
    return as_strided(memory[rng.choice([0, 0, 1, 4, 512]) :], shape, strides)


@pytest.mark.parametrize("huge", [False, True])
def test_the_key_tells_apart_all_that_the_compiler_does(huge):
    rng, memory = np.random.default_rng(0), np.zeros(1024, np.float32)
    arrays, pairs = Mirror(lambda x, y: None), Mirror(lambda x, y: None)
    for _ in range(1500):
        arrays(1, random_view(rng, memory, huge), memory[1000:])
        (i, j), (m, n) = rng.integers(0, 6, 2) * 4, rng.integers(0, 3, 2) * 4
        pairs([1, (2, 65536), (1, 2, 3)][m // 4], memory[i : i + m], memory[j : j + n][::-1])
    assert arrays.quick > 300 and pairs.quick > 1400


def test_integers_at_every_edge():
    mirror, x = Mirror(lambda x, n: None), np.zeros(1)
    for edge in [0, 2**31, -(2**31), 2**40, 2**63 - 20, 20 - 2**63]:
        for step in range(-19, 19):
            mirror(1, x, edge + step)
    assert mirror.quick > 200
    for value in [np.uint64(2**64 - 8), np.uint64(8), np.int8(-16), np.float32(-1), np.True_] * 4:
        mirror(np.int64(3), x, value)
    assert mirror.quick > 208


@tile.struct
class Pair:
    first: tile.int16
    second: tile.float32


@tile.struct
class Twin:
    first: tile.int16
    second: tile.float32


@dataclass(frozen=True)
class Job:
    array: object
    gain: object


Fixed = Annotated[
    tile.Array, tile.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))
]


def test_annotations_constants_and_records():
    def signature(x: Fixed, anything, constant: tile.Constant):
        pass

    def capturing(value):
        return lambda: value

    mirror, memory = Mirror(signature), np.zeros((8, 64), np.float32)
    records = np.zeros(16, Pair)
    anything = [records[1:], records[1::3], records.view(Twin.dtype)[1:], Pair(-1, 2), Twin(-1, 2)]
    anything += [Job(memory[0], 0.5), Job(memory[0], 2), (), ((1,), 2), (1, (2,))]
    constants = [0.0, -0.0, 1, True, "a", "b", tile.int8, tile.int16, np.int8(1), Pair(1, 2), None]
    constants += [
        (1, 2),
        (1, 2.0),
        Job(1, 2),
        Job(1, 3),
        capturing(1),
        capturing(2),
        tile.exp,
        2**63,
    ]
    cases = [(x, None, 0) for x in (memory[:, :16], memory[:, :32], memory[::2, :16])]
    cases += [(memory, x, 0) for x in anything] + [(memory, None, x) for x in constants]
    for case in cases * 3:
        mirror(1, *case)
    assert mirror.quick >= len(cases) - 1


@pytest.mark.parametrize("has_exchange", [True, False])
def test_tensors(monkeypatch, has_exchange):
    torch = pytest.importorskip("torch")
    if not has_exchange:
        monkeypatch.setattr(array_forms, "exchange_function", lambda _: None)
    mirror, x = Mirror(lambda x: None), torch.zeros(8, 8)
    views = [x, x[:4], x.T, x[1:2, 1::2], x[:0], x[0], x[0, 0], x.view(torch.int32), x.bfloat16()]
    views += [torch.nn.Parameter(x), x.to(torch.complex64), x[0].expand(3, 8), tile.asarray(x)]
    for view in views * 3:
        mirror(1, view)
    assert mirror.quick >= len(views)
    for _ in range(2):
        mirror(1, x._lazy_clone())  # which gets memory of its own once it is given out
    for bad in x._neg_view(), views[10].conj(), x.to_sparse(), x.to("meta"):
        with pytest.raises((TypeError, ValueError), match="argument 'x'") as raised:
            mirror(1, bad)
        assert "DLPack" not in str(raised.value)


@pytest.mark.cuda
@pytest.mark.parametrize("has_vectors", [True, False])
def test_cupy_arrays(monkeypatch, general, has_vectors):
    cupy, fresh = pytest.importorskip("cupy"), copy.replace_hints()
    assert array_forms._vector_offsets(cupy)
    if not has_vectors:
        monkeypatch.setattr(array_forms, "_vector_offsets", lambda _: None)
    x = cupy.arange(512, dtype=np.float32)
    for step in (4, 8, 12, 16):
        fresh[2](x[::step], out := cupy.zeros(128, np.float32))
        assert out[: len(x[::step])].tolist() == list(range(0, 512, step))
    assert len(general) == 2


def test_a_fault_in_reading_is_raised(monkeypatch):
    def faulty(value):
        raise KeyError("ours")

    monkeypatch.setattr(forms, "constant_key", faulty)
    mirror = Mirror(lambda x, function: None)
    mirror(1, np.zeros(1), abs)
    with pytest.raises(KeyError, match="ours"):
        mirror(1, np.zeros(1), abs)


@on_a_gpu
def test_new_shapes_grids_streams_and_settings_are_quick(device, general):
    fresh, expected = increment.replace_hints(), np.zeros(1024, np.float32)
    x, driver = tile.to_device(expected), current_driver()
    for length in range(176, 1024, 80):  # all more blocks than the simulator has processors
        with tile.device("cuda"), tile.compiler_timeout(length), driver.activate(0):
            tile.launch(driver.create_stream(), (-(-length // 64), 1), fresh, (x[:length], 1.0))
        expected[:length] += 1
    np.testing.assert_array_equal(x.to_numpy(), expected)
    assert len(general) == 2
    for _ in range(4):
        tile.launch(None, 0, fresh, (x, 1.0))
    assert len(general) == 3
    for grid, error in [(-1, ValueError), (1.0, TypeError), ((2**16, 2**16), ValueError)]:
        with pytest.raises(error, match="grid"):
            tile.launch(None, grid, fresh, (x, 1.0))
    np.testing.assert_array_equal(x.to_numpy(), expected)


@on_a_gpu
def test_tensor_maps_follow_the_shapes(device, general):
    fresh = matmul.replace_hints()
    for m, n, k in [(64, 64, 64), (64, 32, 32), (70, 16, 96), (9, 80, 16)]:
        a, b = (np.random.default_rng(m).integers(-2, 3, shape) for shape in [(m, k), (k, n)])
        arrays = [tile.to_device(each.astype(np.float16)) for each in (a, b, 0 * (a @ b))]
        fresh[-(-m // 64), -(-n // 64)](*arrays, 64, 64, TK=32)
        np.testing.assert_array_equal(arrays[2].to_numpy(), a @ b)
    assert len(general) == 2


@on_a_gpu
def test_a_tuned_kernel_recalls_its_choice_for_each_bucket(device, monkeypatch):
    @tile.kernel
    def fill(x, TILE: tile.Constant[int], value=0):
        tile.store(x, tile.bid(0), tile.full(TILE, TILE + value, x.dtype))

    def prefer_small_tiles_for_small_arrays(clock, gpu, candidate):
        return candidate.position == (candidate.binding.views[0].size <= 128)

    monkeypatch.setattr(autotuning, "_microseconds", prefer_small_tiles_for_small_arrays)
    tuned = tile.autotune([{"TILE": 16}, {"TILE": 64}], quiet=True)(fill)
    choose, x = mock.Mock(wraps=tuned.choose), tile.empty(256, tile.int32)
    monkeypatch.setattr(tuned, "choose", choose)
    for length in (80, 96, 144, 256, 112, 128, 160, 240):
        for given in [(), (32, 1)]:
            tile.launch(
                None, lambda args: -(-len(args["x"]) // args["TILE"]), tuned, (x[:length], *given)
            )
            assert set(x.to_numpy()[:length]) == {33 if given else 16 if length <= 128 else 64}
    assert choose.call_count == 8


def test_changing_shapes_cause_few_programs():
    rng, memory = np.random.default_rng(0), np.zeros((6, 4096), np.float16)
    known, chosen = bounding.Specialisations([2] * 6 + [4]), set()

    def facts(lengths, number):
        values = [*(row[:length] for row, length in zip(memory, lengths, strict=True)), number]
        return specialise(Binding(dict.fromkeys("abcdefg", Rule()), values).arguments)

    for _ in range(500):
        exact = facts(rng.integers(1, 64, 6), int(rng.integers(1, 64)))
        chosen.add(weaker := known.choose(exact))
        assert tuple(map(bounding._common, weaker.arguments, exact.arguments)) == weaker.arguments
    assert len(chosen) <= bounding.MAX_ROUNDED + 2
    assert known.choose(facts([64] * 6, 3)).arguments[5].extent_divisors == (8,)


@on_the_simulator
def test_a_launch_leaks_no_reference(device):
    @tile.kernel
    def nothing(x, job, name, function):
        pass

    x, name, function = tile.empty(8, tile.float32), "name", lambda: 0
    job = Job(x, np.float32(1))
    watched = [x, x._view, x._view.shape, x._kind, job, job.gain, name, function]

    def launch():
        tile.launch(7, (1, 1), nothing, (x, job, name, function))
        with pytest.raises(TypeError):
            tile.launch(7, "1", nothing, (x, job, name, function))

    counts = []
    for _ in range(3):
        for _ in range(200):
            launch()
        tile.synchronize()
        gc.collect()
        sys._clear_type_cache()  # which keeps the names that it was asked for
        counts.append([*map(sys.getrefcount, watched), sys.getallocatedblocks()])
    assert counts[1][:-1] == counts[2][:-1] and counts[2][-1] - counts[1][-1] < 100


@on_the_simulator
def test_a_kernel_and_its_machine_code_can_be_collected(device):
    fresh, x = increment.replace_hints(), tile.empty(8, tile.float32)
    for _ in range(3):
        fresh[1](x)
    reference = weakref.ref(fresh)
    del fresh
    gc.collect()
    assert reference() is None


@on_the_simulator
def test_a_fault_of_the_kernel_is_raised_and_it_runs_once(device):
    @tile.kernel
    def stray(x, at):
        tile.store(x, 0, tile.load(x, 0, ()) + 1)
        tile.store(x, at, 0, check_bounds=False)

    x = tile.to_device(np.zeros(4, np.int32))
    for _ in range(3):
        stray[1](x, 3)
    with pytest.raises(SimulationError):
        stray[1](x, 2**20 + 1)
    assert x.to_numpy()[0] == 4


@on_a_gpu
def test_threads_share_the_machine_code(device, general):
    fresh = increment.replace_hints()
    arrays = [tile.to_device(np.zeros(16 * n, np.float32)) for n in range(1, 5)]
    for _ in range(2):
        fresh[1](arrays[0], 0.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: [fresh[1](x, float(x.size)) for _ in range(10)], arrays))
    assert [set(x.to_numpy()) for x in arrays] == [{10 * x.size} for x in arrays]
    assert len(general) <= 2 + len(arrays)  # a new thread has the default settings


def test_launches_close_together_are_held_as_one_unless_the_stream_changes(monkeypatch):
    fake = pytest.importorskip("tests.runtime.fake_cuda")
    cuda = fake.FakeCuda()
    cuda.query_status = fake.Status.CUDA_ERROR_NOT_READY
    monkeypatch.setattr(holding, "BATCH_SECONDS", 1000)
    with use_driver(CudaDriver(cuda)), tile.device("cuda"):
        view = replace(tile.empty(1, tile.int8)._view, stream=7, library=Library())
        follow, held = Ordering(find_gpu(), 7, [view]).follower(), find_gpu()._held._queues
        for owner in "abc":
            follow(owner)
        cuda.stream_ids[7] = 8
        follow("d")
        graph = cuda.begin_capture(7)
        follow("e")
        assert [[x.owners for x in queue] for queue in held.values()] == [
            [["a", "b", "c"], ["d"]],
            [["e"]],
        ]
        assert not graph.is_spoilt


def test_a_stream_that_can_be_kept_gets_one_event_for_a_batch(monkeypatch):
    class Keeper(Library):
        def stream_keeper(self, stream, ordinal):
            return self

    fake = pytest.importorskip("tests.runtime.fake_cuda")
    cuda = fake.FakeCuda()
    monkeypatch.setattr(holding, "_watch", lambda _: None)
    with use_driver(CudaDriver(cuda)), tile.device("cuda"):
        view = replace(tile.empty(1, tile.int8)._view, stream=7, library=Keeper())
        follow, held = Ordering(find_gpu(), 7, [view]).follower(), find_gpu()._held

        def batches():
            return ["".join(each.owners) for each in held._queues.get(7, ())]

        cuda.query_status = fake.Status.CUDA_ERROR_NOT_READY
        for owner, seconds in zip("abcd", (0, 0, 1000, 1000), strict=True):
            monkeypatch.setattr(holding, "BATCH_SECONDS", seconds)
            follow(owner)
        assert batches() == ["a", "b", "cd"] and cuda.records.count(7) == 2

        cuda.query_status, graph = fake.OK, cuda.begin_capture(7)
        with find_gpu().active():
            held.let_go()
        assert batches() == ["cd"] and cuda.records.count(7) == 2 and not graph.is_spoilt
        del cuda.captures[7]
        tile.synchronize()
        assert not batches() and cuda.records.count(7) == 3


def test_repeated_launches_order_streams_but_never_across_a_capture():
    cuda, fresh = (
        pytest.importorskip("tests.runtime.fake_cuda").FakeCuda(),
        increment.replace_hints(),
    )
    with use_driver(CudaDriver(cuda)), tile.device("cuda"):
        x = tile.to_device(np.zeros(8, np.float32))
        for _ in range(4):
            tile.launch(7, 1, fresh, (x, 1, 64))
        graph = cuda.begin_capture(7)
        tile.launch(7, 1, fresh, (x, 1, 64))
        assert (
            cuda.waits == [(7, 0), (0, 7)] * 4 and len(graph.nodes) == len(graph.destructors) == 1
        )


def test_a_warm_cache_serves_repeated_launches_without_llvm(tmp_path):
    script = """
        import sys
        import numpy as np, tile
        from tests.runtime.common import double
        from tests.sim.driver import SimulatedDriver
        from tile.runtime.drivers import use_driver

        with use_driver(SimulatedDriver()), tile.device("cuda"):
            x = tile.to_device(np.ones(4, np.float32))
            for _ in range(4):
                double[1](x)
            print(x.to_numpy()[0], "llvmlite.binding" in sys.modules)
    """
    path, folder = write_script(tmp_path / "script.py", script), str(tmp_path / "cache")
    outputs = [run_python(path, TILE_CACHE_DIR=folder) for _ in range(2)]
    assert outputs == ["16.0 True\n", f"16.0 {sys.platform != 'linux'}\n"]


@pytest.mark.cuda
def test_arrays_outlive_a_cupy_stream_that_is_dropped_while_it_runs():
    from tests.interop.test_libraries import CuPy

    library = CuPy()
    out, fresh = library.zeros(64), copy.replace_hints()
    for turn in range(6):
        inputs = [library.zeros(64) + turn for _ in range(3)]
        tile.synchronize()
        with library.stream():
            library.stall()
            for x in inputs:
                fresh[1](x, out)
        last = weakref.ref(x)
        del x, inputs
        overwritten = [library.zeros(64) - 1 for _ in range(8)]
        tile.synchronize()
        assert out.tolist() == [turn] * 64 and overwritten[0].tolist() == [-1] * 64
        assert last() is None


@pytest.mark.devices("sim", arch="sm_90")
def test_a_library_guards_its_arrays_at_every_launch_on_its_side_stream(device):
    class Guarding(Library):
        def current_stream(self, ordinal):
            return stream

        def guard(self, stream, ordinal):
            return guarded.append

    stream, guarded, library = 7, [], Guarding()
    x, out = (
        tile.DeviceArray(replace(each._view, stream=stream, library=library), find_gpu())
        for each in (tile.to_device(np.ones(64)), tile.to_device(np.zeros(64)))
    )
    fresh = copy.replace_hints()
    for _ in range(4):
        fresh[1](x, out)
    assert len(guarded) == 8 and guarded[-2:] == [x, out] and (out.to_numpy() == 1).all()
