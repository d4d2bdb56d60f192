"""What the host pays: launches, copies, compiles and start-up."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from benchmarks.harness import Result

needs_gpu = pytest.mark.skipif(tile.current_device() != "cuda", reason="needs a GPU")


@tile.kernel
def add(x, y, out):
    i = tile.bid(0)
    tile.store(out, i, tile.load(x, i, 128) + tile.load(y, i, 128))


def host_times(functions, goals, rounds=41, calls=200, amount=1):
    """Batches of calls in shuffled order, each started with an empty queue."""
    samples = {name: [] for name in functions}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(list(functions), len(functions)):
            function = functions[name]
            tile.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - start) / calls)
    return [Result(name, times[1:], amount, goals.get(name)) for name, times in samples.items()]


def bare_launch():
    """`cuLaunchKernel` on three pointers that are already packed."""
    import cupy
    from cuda.bindings import driver

    source = 'extern "C" __global__ void f(float* x, float* y, float* z) { *z = *x + *y; }'
    function, x = cupy.RawKernel(source, "f").kernel, cupy.zeros(1, cupy.float32)
    pointer = np.array([x.data.ptr], np.uint64)
    table = np.array([pointer.ctypes.data] * 3, np.uint64)
    arguments = driver.CUfunction(function.ptr), 1, 1, 1, 128, 1, 1, 0, driver.CUstream(0)
    launch = partial(driver.cuLaunchKernel, *arguments, table.ctypes.data, 0)
    launch.memory = function, x, pointer, table
    assert not launch()[0]
    return launch


def ones(library, shape, dtype):
    data = np.ones(shape, dtype)
    if library == "torch":
        return pytest.importorskip("torch").from_numpy(data).cuda()
    return pytest.importorskip("cupy").asarray(data) if library == "cupy" else tile.to_device(data)


@needs_gpu
@pytest.mark.parametrize("form", ["subscript", "launch"])
@pytest.mark.parametrize("library", ["torch", "cupy", "tile"])
def test_launch(report, library, form):
    from benchmarks import triton_kernels

    x, y, out = (ones(library, 128, np.float32) for _ in range(3))
    a, b, c = (ones("torch", 128, np.float32) for _ in range(3))
    forms = {
        "subscript": lambda: add[1](x, y, out),
        "launch": lambda: tile.launch(0, (1,), add, (x, y, out)),
    }
    functions = {
        "tile": forms[form],
        "Triton": lambda: triton_kernels.add[(1,)](a, b, c, 128, 128),
        "cuLaunchKernel": bare_launch(),
    }
    report(*host_times(functions, {"cuLaunchKernel": 1 / 1.3, "Triton": 1 / 0.6}), unit="us")
    assert (tile.to_device(out).to_numpy() == 2).all()


WIDTH, GAIN = 128, 2.0


def amplified(x):
    return x * GAIN


@needs_gpu
def test_check_of_globals(report):
    """What each launch pays to learn that a kernel's globals and helpers are as they were."""

    @tile.kernel
    def amplify(x, out):
        for i in range(tile.cdiv(x.shape[0], WIDTH)):
            tile.store(out, i, amplified(tile.load(x, i, WIDTH)))

    x, out = (ones("tile", 128, np.float32) for _ in range(2))
    is_current = amplify._launch(1, None, (x, out)).is_current
    (ours,) = host_times({"tile": is_current}, {}, calls=2000)
    report(ours, unit="us")
    assert is_current() and (out.to_numpy() == 2).all()


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_launch_gemm(report, library):
    a, b, c = (ones(library, (256, 256), np.float16) for _ in range(3))
    functions = {"tile": lambda: matmul[2, 1](a, b, c), "cuLaunchKernel": bare_launch()}
    report(*host_times(functions, {"cuLaunchKernel": 1 / 2}), unit="us")
    assert (tile.to_device(c).to_numpy() == 256).all()


@needs_gpu
def test_launch_tuned(report):
    @tile.autotune([{"TM": 64}, {"TM": 128}], quiet=True)
    @tile.kernel
    def tuned(x, y, out, TM: tile.Constant[int]):
        tile.store(out, tile.bid(0), tile.load(x, tile.bid(0), TM) + tile.load(y, tile.bid(0), TM))

    x, y, out = (ones("torch", 128, np.float32) for _ in range(3))
    functions = {
        "tile": lambda: tuned[lambda args: 128 // args["TM"]](x, y, out),
        "cuLaunchKernel": bare_launch(),
    }
    report(*host_times(functions, {"cuLaunchKernel": 1 / 2}), unit="us")
    assert (out == 2).all()


@needs_gpu
@pytest.mark.parametrize("way", ["torch-current", "cupy-current", "torch-given"])
def test_launch_on_another_stream(report, way):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    library, _, how = way.partition("-")
    x, y, out = (ones(library, 128, np.float32) for _ in range(3))
    stream = torch.cuda.Stream() if library == "torch" else cupy.cuda.Stream()
    ours, scope = lambda: add[1](x, y, out), stream
    if how == "given":
        ours, scope = lambda: tile.launch(stream, (1,), add, (x, y, out)), nullcontext()
    elif library == "torch":
        scope = torch.cuda.stream(stream)
    functions = {"tile": ours, "cuLaunchKernel": bare_launch()}
    with scope:
        report(
            *host_times(functions, {"cuLaunchKernel": 1 / 2} if how == "current" else {}), unit="us"
        )
    tile.synchronize()
    assert (out == 2).all()


@needs_gpu
def test_launch_new_shapes(report):
    """No length comes twice within 8,000 launches."""
    from benchmarks import triton_kernels

    x, y, out = (ones("torch", 1 << 17, np.float32) for _ in range(3))
    firsts, rest = cycle([x[:length] for length in range(128, len(x), 16)]), out[128:]
    functions = {
        "tile": lambda: add[1](next(firsts), y, out),
        "Triton": lambda: triton_kernels.add[(1,)](next(firsts), y, rest, 128, 128),
    }
    report(*host_times(functions, {"Triton": 1 / 0.6}, rounds=19), unit="us")
    assert (out[:128] == 2).all()


@needs_gpu
def test_launch_new_shapes_gemm(report):
    """Each launch has another number of rows. Triton's kernel makes its tensor maps on the GPU."""
    from benchmarks import triton_kernels
    from benchmarks.peers.common import allocate_descriptors_with_torch

    allocate_descriptors_with_torch()
    a, c = (ones("torch", (8192, 64), np.float16) for _ in range(2))
    b, rows = a[:64].clone(), cycle([(a[:m], c[:m], m) for m in range(2, len(a))])

    def ours():
        left, out, m = next(rows)
        matmul[(m + 63) // 64, 1](left, b, out, 64, 64, 64)

    def theirs():
        left, out, m = next(rows)
        triton_kernels.matmul[(m + 63) // 64, 1](left, b, out, m, 64, 64, 64, 64, 64)

    report(*host_times({"tile": ours, "Triton": theirs}, {"Triton": 1 / 0.6}, rounds=19), unit="us")
    c.zero_()
    ours()
    assert (c[0] == 64).all()


@tile.kernel
def increment_first(x):
    tile.store(x, 0, tile.load(x, 0, 128) + 1)


@needs_gpu
@pytest.mark.parametrize("way", ["to_device", "staged"])
def test_round_trip(report, way):
    cupy = pytest.importorskip("cupy")
    x = np.random.default_rng(0).random(64 << 20, np.float32)
    assert np.array_equal(tile.to_device(x).to_numpy(), x)
    ways = {
        "to_device": lambda: tile.to_device(x).to_numpy(),
        "staged": lambda: increment_first[1](x),
    }
    functions = {"tile": ways[way], "CuPy": lambda: cupy.asarray(x).get()}
    report(*host_times(functions, {"CuPy": 1}, 3, 1, 2 * x.nbytes), unit="GB/s")


def cold_start(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.cold_start", *arguments]
    root = Path(__file__).parent.parent
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
    return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | environment))


@cache
def compile_times(library, first):
    """From three processes with empty caches, in which `first` is the first kernel."""

    def once(_):
        with tempfile.TemporaryDirectory() as empty:
            names = [first, *{"add": ["gemm"], "gemm": ["add"]}.get(first, [])]
            return cold_start(
                "compile", library, *names, TILE_CACHE_DIR=empty, TRITON_CACHE_DIR=empty
            )

    with ThreadPoolExecutor(max(1, os.cpu_count() // 4)) as pool:
        return list(pool.map(once, range(3)))


@pytest.mark.parametrize(
    "name, position", [*product(["add", "gemm"], ["first", "later"]), ("attention", "first")]
)
def test_compile(report, name, position):
    pytest.importorskip("triton")
    first = name if position == "first" else {"add": "gemm", "gemm": "add"}[name]
    ours, theirs = (
        [run[name] for run in compile_times(each, first)] for each in ("tile", "triton")
    )
    goal = 1 / 0.7 if position == "first" and name != "attention" else 1
    report(Result("tile", ours), Result("Triton", theirs, goal=goal), unit="ms")


@needs_gpu
def test_start_with_warm_cache(report, tmp_path):
    runs = [cold_start("first_launch", TILE_CACHE_DIR=str(tmp_path)) for _ in range(3)][1:]
    assert not any(run["loaded LLVM"] for run in runs)
    ours = Result("tile", [run["seconds"] for run in runs])
    report(ours, unit="ms")


def test_import(report):
    """On top of NumPy's."""
    ours = Result("tile", [cold_start("import")["seconds"] for _ in range(5)])
    report(ours, unit="ms")
