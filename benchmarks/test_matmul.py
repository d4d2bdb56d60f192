"""`tile.kernels.matmul` over shapes and dtypes, and fused and grouped products, beside cuBLAS."""

import itertools

import pytest

import tile
from benchmarks import matmul_kernels as kernels
from benchmarks.harness import Problem
from benchmarks.test_gemm import SHAPES, N, cublas, dimensions, exact, gemm, grid, normal

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MISALIGNED = 4095, 4097, 4093
MORE_SHAPES = [(1024,) * 3, (128, 8192, 8192), (16, 8192, 8192), (1000,) * 3, MISALIGNED]
EXPERT_SHARES = [1900, 310, 1250, 77, 2600, 640, 1015, 400]  # of 8192 rows


def ours(*arrays, **options):
    tile.kernels.matmul(*arrays, **options)


@pytest.fixture
def beside(race):
    def run(problem, function, peer, goal, **details):
        contenders = problem.contender("tile", function), problem.contender("cuBLAS", peer, goal)
        race(*contenders, unit="TFLOP/s", **details)

    return run


@pytest.mark.parametrize("shape", SHAPES + MORE_SHAPES, ids=dimensions)
def test_shape(beside, shape):
    goal = 2.5 if shape == MISALIGNED else 0.93
    beside(gemm(*shape), ours, cublas, goal, series="tile.kernels.matmul")


@pytest.mark.parametrize(
    "shape", [(256, 256, 65536), (1, 8192, 8192), (8192, 1, 8192)], ids=dimensions
)
def test_thin_shape(beside, shape):
    beside(gemm(*shape), ours, cublas, 0.98)


def square(operand, result_dtype, k_contiguous, tolerance):
    def make():
        b = operand().T if k_contiguous else operand()
        return operand(), b, torch.empty(N, N, dtype=result_dtype, device="cuda")

    return Problem(
        make, lambda a, b, c: a.double() @ b.double(), amount=2 * N**3, tolerance=tolerance
    )


def test_dtype_float8(beside):
    problem = square(lambda: normal(N, N).to(torch.float8_e4m3fn), torch.bfloat16, True, 4e-3)
    one = torch.ones((), device="cuda")
    beside(problem, ours, lambda a, b, c: torch._scaled_mm(a, b, one, one, out_dtype=c.dtype), 0.92)


@pytest.mark.parametrize(
    ("k_contiguous", "goal"), [(True, 0.92), (False, 3)], ids=["k_contiguous", "row_major"]
)
def test_dtype_int8(beside, k_contiguous, goal):
    def operand():
        return torch.randint(-128, 128, (N, N), dtype=torch.int8, device="cuda")

    problem = square(operand, torch.int32, k_contiguous, 0)
    beside(problem, ours, lambda a, b, c: torch._int_mm(a, b, out=c), goal)


def test_dtype_tfloat32(beside, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    problem = square(lambda: normal(N, N, dtype=torch.float32), torch.float32, True, 1e-3)
    beside(problem, lambda *x: ours(*x, compute_dtype=tile.tfloat32), cublas, 0.92)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)], ids=["f32", "f64"]
)
def test_dtype_exact(beside, name, tolerance):
    dtype = getattr(torch, name)
    beside(square(lambda: normal(N, N, dtype=dtype), dtype, False, tolerance), ours, cublas, 0.75)


@pytest.mark.parametrize("how", ["kernel", "epilogue"])
def test_bias_gelu(race, how):
    problem, bias = gemm(), normal(N)

    def gelu(x):
        return torch.nn.functional.gelu(x, approximate="tanh")

    def fused(a, b, c):
        if how == "kernel":
            return kernels.matmul_bias_gelu[grid(c)](a, b, bias, c)
        return ours(a, b, c, epilogue=kernels.bias_gelu, epilogue_args=(bias,))

    def cublas_lt(a, b, c):
        return torch._addmm_activation(bias, a, b, use_gelu=True)

    problem.reference = lambda a, b, c: gelu(exact(a, b, c) + bias)
    race(
        problem.contender("tile", fused),
        problem.contender("cuBLASLt", cublas_lt, 1.0),
        problem.contender("three calls", lambda a, b, c: gelu(a @ b + bias), 1.3),
        unit="TFLOP/s",
    )


@pytest.mark.parametrize("tokens", [4096, 8192, 16384])
@pytest.mark.parametrize("width", [2048, 4096], ids="width{}".format)
def test_grouped(beside, width, tokens):
    """Each expert's weights are square."""
    sizes = [share * tokens // 8192 for share in EXPERT_SHARES]
    edges = [0, *itertools.accumulate(sizes)]
    starts, rows = torch.tensor(edges, dtype=torch.int32, device="cuda"), edges[-1]

    def each_expert(a, weights, c):
        return zip(a.split(sizes), weights, c.split(sizes), strict=True)

    def one_launch(a, weights, c):
        kernels.grouped_matmul[kernels.grouped_grid(weights, c)](a, weights, starts, c)

    def loop(*arrays):
        for operands in each_expert(*arrays):
            cublas(*operands)

    problem = Problem(
        lambda: (normal(rows, width), normal(len(sizes), width, width), normal(rows, width)),
        lambda *arrays: torch.cat([exact(*operands) for operands in each_expert(*arrays)]),
        amount=2 * rows * width * width,
    )
    beside(problem, one_launch, loop, 1.0, series="grouped")
