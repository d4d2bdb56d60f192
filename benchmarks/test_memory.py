"""Kernels bound by memory, beside a device copy of 128 MiB. Bytes are those read plus written."""

from functools import cache, partial

import pytest

import tile
from benchmarks import memory_kernels as kernels
from benchmarks.harness import Problem, cost

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
F = torch.nn.functional

ELEMENTS, ROWS, WIDTH, SIDE = 64 << 20, 16384, 4096, 8192
MATRIX = ROWS, WIDTH
both_spellings = pytest.mark.parametrize("gather", [False, True], ids=["load", "gather"])

# The grid, the dtype, the shapes of the arguments, and the right result in float32.
CASES = {
    "add": (ELEMENTS // 1024, torch.bfloat16, [ELEMENTS] * 3, lambda x, y, out: x + y),
    "softmax": (ROWS, torch.bfloat16, [MATRIX] * 2, lambda x, out: x.softmax(1)),
    "rms_norm": (
        ROWS,
        torch.bfloat16,
        [MATRIX, WIDTH, MATRIX],
        lambda x, weight, out: F.rms_norm(x, [WIDTH], weight, 1e-5),
    ),
    "layer_norm": (
        ROWS,
        torch.bfloat16,
        [MATRIX, WIDTH, WIDTH, MATRIX],
        lambda x, weight, bias, out: F.layer_norm(x, [WIDTH], weight, bias),
    ),
    "transpose": ((SIDE // 64,) * 2, torch.float32, [(SIDE, SIDE)] * 2, lambda x, out: x.T),
    "total": (ELEMENTS // 8192, torch.float32, [ELEMENTS, 1], lambda x, out: out + x.sum()),
}


def problem_of(dtype, shapes, reference, **options):
    return Problem(
        lambda: tuple(torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes),
        lambda *tensors: reference(*(tensor.float() for tensor in tensors)),
        tolerance=4e-3 if dtype is torch.bfloat16 else 1e-4,
        **options,
    )


@cache
def device_copy():
    problem = problem_of(torch.float32, [32 << 20] * 2, lambda x, out: x)
    return problem.contender("copy", lambda x, out: out.copy_(x), 0.96)


@both_spellings
@pytest.mark.parametrize("name", CASES)
def test_bandwidth(race, name, gather):
    grid, *description = CASES[name]
    kernel, problem = getattr(kernels, name), problem_of(*description, in_place=name == "total")
    race(
        problem.contender("tile", partial(kernel[grid], GATHER=gather, CHECK=True)),
        device_copy(),
        problem.contender("unchecked", partial(kernel[grid], GATHER=gather, CHECK=False), 0.98),
        unit="GB/s",
        registers=cost(kernel, *problem.sets[0], gather, True),
        unchecked=cost(kernel, *problem.sets[0], gather, False),
    )


@cache
def best_triton(name, shape):
    """Triton's fastest tile size and number of warps."""
    from benchmarks import triton_kernels

    options = [(1024, 1), (1024, 2), (1024, 4)]
    if name == "long_softmax":
        options = [(4096, 8), (8192, 16), (16384, 32)]
    launch = getattr(triton_kernels, name)[shape[:1]]

    def run(size, warps, x, out):
        launch(x, out, shape[1], size, num_warps=warps)

    runs = [partial(run, *each) for each in options]
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    timings = tile.benchmark(*(partial(each, *tensors) for each in runs), seconds=0.03, rounds=3)
    return min(zip(runs, timings, strict=True), key=lambda pair: pair[1].seconds)[0]


@both_spellings
@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [("softmax", (65536, 1000), 1024), ("long_softmax", (2048, 50257), 8192)],
    ids=["1000", "50257"],
)
def test_odd_rows(race, name, shape, size, gather):
    pytest.importorskip("triton")
    kernel = getattr(kernels, name)
    problem = problem_of(torch.bfloat16, [shape] * 2, lambda x, out: x.softmax(1))
    race(
        problem.contender("tile", lambda x, out: kernel[len(x)](x, out, gather, True, size)),
        problem.contender("Triton", best_triton(name, shape), 0.95),
        problem.contender("PyTorch", lambda x, out: x.softmax(1), 0.95),
        unit="GB/s",
        registers=cost(kernel, *problem.sets[0], gather, True, size),
    )
