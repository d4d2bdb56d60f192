"""Kernels inside `torch.compile` and `jax.jit`, and what a ready kernel costs the host."""

import os
import random
import time
from itertools import cycle

import pytest

import tile
from benchmarks.gemm_kernels import matmul
from benchmarks.harness import Result
from benchmarks.test_gemm import grid, normal
from benchmarks.test_host import host_times

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
F = torch.nn.functional

# Too many for any plan to be remembered until its turn comes again.
TOKENS = {"same": [256], "new_tokens": random.Random(0).sample(range(1, 4097), 4096)}
WIDTH = 128


def assert_near(result, exact):
    assert (result.float() - exact).norm() <= 6e-3 * exact.norm()


def beside_pytorch(report, ours, theirs, operands):
    """Every kind of program is compiled first. The problems are small, so the GPU keeps up."""
    for each in operands:
        ours(*each)
    turns = cycle(operands), cycle(operands)
    functions = {"tile": lambda: ours(*next(turns[0])), "PyTorch": lambda: theirs(*next(turns[1]))}
    report(*host_times(functions, {"PyTorch": 1}, rounds=15), unit="us", topic="host")


@pytest.mark.parametrize("tokens", TOKENS)
def test_call_matmul(report, tokens):
    a, b, out = normal(4096, WIDTH), normal(WIDTH, WIDTH), normal(4096, WIDTH)
    operands = [(a[:count], b, out[:count]) for count in TOKENS[tokens]]
    assert_near(tile.kernels.matmul(*operands[0]), operands[0][0].float() @ b.float())
    beside_pytorch(
        report,
        lambda a, b, out: tile.kernels.matmul(a, b, out=out),
        lambda a, b, out: torch.matmul(a, b, out=out),
        operands,
    )


@pytest.mark.parametrize("tokens", TOKENS)
def test_call_attention(report, tokens):
    """The peer is FlashAttention's back end, since cuDNN's compiles for each length."""
    q, out = normal(1, 2, 4096, WIDTH), normal(1, 2, 4096, WIDTH)
    k, v = normal(1, 2, 128, WIDTH), normal(1, 2, 128, WIDTH)
    operands = [(q[:, :, :count], k, v, out[:, :, :count]) for count in TOKENS[tokens]]
    exact = F.scaled_dot_product_attention(*(x.float() for x in operands[0][:3]))
    assert_near(tile.kernels.attention(*operands[0]), exact)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        beside_pytorch(
            report,
            lambda q, k, v, out: tile.kernels.attention(q, k, v, out=out),
            lambda q, k, v, out: F.scaled_dot_product_attention(q, k, v),
            operands,
        )


@pytest.mark.parametrize("tokens", TOKENS)
def test_call_rms_norm(report, tokens):
    x, weight = normal(4096, WIDTH), normal(WIDTH)
    operands = [(x[:count], (WIDTH,), weight, 1e-5) for count in TOKENS[tokens]]
    exact = F.rms_norm(operands[0][0].float(), (WIDTH,), weight.float(), 1e-5)
    assert_near(tile.kernels.rms_norm(*operands[0]), exact)
    beside_pytorch(report, tile.kernels.rms_norm, F.rms_norm, operands)


def beside_a_direct_launch(report, call, wait, a, b, rounds=15):
    """By the host's clock, which counts the framework too. `wait` takes the last call's result."""
    out, size = normal(len(a), len(a)), len(a)
    calls = 200 * 4096**3 // size**3  # about 40 ms, beside which starting and waiting are short
    ways = {
        "tile": (call, wait),
        "direct launch": (lambda: matmul[grid(out)](a, b, out), lambda _: torch.cuda.synchronize()),
    }
    samples = {name: [] for name in ways}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(list(ways), len(ways)):
            function, finish = ways[name]
            start = time.perf_counter()
            for _ in range(calls):
                result = function()
            finish(result)
            samples[name].append((time.perf_counter() - start) / calls)
    ours, theirs = (times[1:] for times in samples.values())
    report(
        Result("tile", ours, 2 * size**3),
        Result("direct launch", theirs, 2 * size**3, 0.98),
        unit="TFLOP/s",
        topic="gemm",
    )


@pytest.mark.parametrize("size", [4096, 8192])
def test_in_torch_compile(report, size):
    @torch.compile(fullgraph=True, dynamic=True)
    def product(a, b):
        out = a.new_empty(len(a), b.shape[1])
        matmul[grid(out)](a, b, out)
        return out

    a, b = normal(size, size), normal(size, size)
    assert_near(product(a, b), a.float() @ b.float())
    beside_a_direct_launch(report, lambda: product(a, b), lambda _: torch.cuda.synchronize(), a, b)


@pytest.mark.parametrize("size", [4096, 8192])
def test_in_jax_jit(report, size):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    from tile.jax import OutputPlaceholder, cutile_call

    @jax.jit
    def product(a, b):
        out = OutputPlaceholder((len(a), b.shape[1]), a.dtype)
        return cutile_call(grid(out), matmul, (a, b, out))

    a, b = normal(size, size), normal(size, size)
    torch.cuda.synchronize()
    x, y = jax.numpy.from_dlpack(a), jax.numpy.from_dlpack(b)
    for _ in range(2):
        assert_near(torch.from_dlpack(product(x, y)), a.float() @ b.float())
    beside_a_direct_launch(report, lambda: product(x, y), jax.block_until_ready, a, b)
