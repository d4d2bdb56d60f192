"""Matrix products beside cuBLAS, which is `torch.matmul` with its defaults."""

import math

import pytest

import tile
from benchmarks import gemm_kernels as kernels
from benchmarks.harness import Problem

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

N = 4096
SHAPES = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (8192, 1024, 8192),
]


def dimensions(shape):
    return "x".join(map(str, shape))


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def grid(c, rows=128, columns=256):
    return tile.cdiv(c.shape[-2], rows), tile.cdiv(c.shape[-1], columns)


def exact(a, b, c):
    return a.float() @ b.float()


def cublas(a, b, c):
    torch.matmul(a, b, out=c)


def plain(a, b, c):
    kernels.matmul[grid(c)](a, b, c)


def gemm(m=N, n=N, k=N, dtype=torch.bfloat16):
    def make():
        return normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(m, n, dtype=dtype)

    return Problem(make, exact, amount=2 * m * n * k)


@pytest.fixture
def beside_cublas(race):
    def run(problem, ours, goal, peer=cublas, series=None):
        contenders = problem.contender("tile", ours), problem.contender("cuBLAS", peer, goal)
        race(*contenders, unit="TFLOP/s", series=series)

    return run


@pytest.mark.parametrize("shape", SHAPES, ids=dimensions)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"], ids=["bf16", "fp16"])
def test_plain(beside_cublas, dtype, shape):
    beside_cublas(gemm(*shape, getattr(torch, dtype)), plain, 0.93, series=f"plain {dtype}")


@pytest.mark.parametrize("which", ["A", "B", "AB"])
@pytest.mark.parametrize("how", ["order", "array", "transpose"])
def test_transposed(beside_cublas, how, which):
    a_t, b_t = "A" in which, "B" in which

    def flipped(a, b):
        return a.T if a_t else a, b.T if b_t else b

    def ours(a, b, c):
        if how == "array":
            return plain(a, b, c)
        kernel = kernels.matmul_by_order if how == "order" else kernels.matmul_by_transpose
        return kernel[grid(c)](*flipped(a, b), c, a_t, b_t)

    def make():
        return *flipped(normal(N, N), normal(N, N)), normal(N, N)

    beside_cublas(Problem(make, exact, amount=2 * N**3), ours, 0.90)


def test_spelling_batched(beside_cublas, batch=2):
    def ours(a, b, c):
        kernels.batched_matmul[batch, *grid(c)](a, b, c)

    def make():
        return tuple(normal(batch, N, N) for _ in range(3))

    beside_cublas(Problem(make, exact, amount=2 * batch * N**3), ours, 0.90)


def test_spelling_own_block_order(beside_cublas):
    beside_cublas(gemm(), lambda a, b, c: kernels.banded_matmul[math.prod(grid(c))](a, b, c), 0.90)


def test_spelling_own_persistent_loop(beside_cublas):
    processors = torch.cuda.get_device_properties().multi_processor_count
    beside_cublas(gemm(), kernels.persistent_matmul[processors], 0.90)


def test_spelling_two_accumulators(beside_cublas):
    beside_cublas(gemm(), lambda a, b, c: kernels.twin_matmul[grid(c)](a, b, c), 0.90)


def test_spelling_bias_relu(race):
    """The peer computes the product alone."""
    problem, bias = gemm(), normal(N)
    peer = problem.contender("cuBLAS", cublas, 0.90)
    problem.reference = lambda a, b, c: (exact(a, b, c) + bias).relu()
    ours = problem.contender(
        "tile", lambda a, b, c: kernels.matmul_bias_relu[grid(c)](a, b, bias, c)
    )
    race(ours, peer, unit="TFLOP/s")


def test_spelling_alpha_beta(race, alpha=0.02, beta=0.5):
    problem = gemm()
    alone = problem.contender("cuBLAS", cublas, 0.90)
    problem.in_place = True
    problem.reference = lambda a, b, c: alpha * exact(a, b, c) + beta * c.float()
    race(
        problem.contender("tile", lambda *x: kernels.scaled_matmul[grid(x[2])](*x, alpha, beta)),
        alone,
        problem.contender("addmm", lambda a, b, c: c.addmm_(a, b, alpha=alpha, beta=beta)),
        unit="TFLOP/s",
    )


@pytest.mark.parametrize("size", [(128, 128), (256, 128), (128, 192)], ids=dimensions)
def test_tile_size(beside_cublas, size):
    beside_cublas(gemm(), lambda a, b, c: kernels.matmul[grid(c, *size)](a, b, c, *size), 0.80)


@pytest.mark.parametrize("shape", [(2304, 2304, 8192), (3072, 3072, 4096)], ids=dimensions)
def test_stream_k(race, shape):
    problem, processors = gemm(*shape), torch.cuda.get_device_properties().multi_processor_count
    workspace = torch.empty(processors * 128 * 256, device="cuda")
    race(
        problem.contender("tile", lambda *x: kernels.streamed_matmul[grid(x[2])](*x, workspace)),
        problem.contender("cuBLAS", cublas),
        problem.contender("plain", plain),
        unit="TFLOP/s",
    )
