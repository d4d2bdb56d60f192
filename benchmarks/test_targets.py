"""The code of other cards, run on this one.

Ampere's stands beside peers that are held to `mma.sync` too, and the others beside Ampere's. Each
contender is the quickest of a few configurations.
"""

import functools
import os
from unittest import mock

import pytest

import tile
from benchmarks import attention_kernels, gemm_kernels, test_attention, test_gemm
from benchmarks.workloads.workload import table

torch = pytest.importorskip("torch")
mma_sync = pytest.importorskip("benchmarks.peers.mma_sync")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The head size of attention, and whether it is causal.
WORK = {
    "gemm": None,
    "attention-d128": (128, False),
    "attention-d128-causal": (128, True),
    "attention-d64": (64, False),
    "attention-d64-causal": (64, True),
}
ATTENTION_TILES = table("TM TN", (128, 64), (128, 32), (128, 128), (256, 64))


def problem_of(work):
    return test_attention.problem_of(*WORK[work]) if WORK[work] else test_gemm.gemm()


def quickest(problem, name, runs, goal=None):
    contenders = [problem.contender(name, run, goal) for run in runs]
    timings = tile.benchmark(*(each.calls for each in contenders), seconds=0.05, rounds=3)
    return min(zip(timings, contenders, strict=True), key=lambda each: each[0].seconds)[1]


@functools.cache
def launchers(work, arch):
    """Each has a kernel of its own, which has no launches for another architecture to repeat."""

    def launcher(shared, grid, **constants):
        kernel = shared.replace_hints()

        def launch(*arrays):
            with mock.patch.dict(os.environ, TILE_ARCH=arch):
                kernel[grid(arrays[-1])](*arrays, **constants)

        return launch

    if not WORK[work]:
        return [launcher(gemm_kernels.matmul, test_gemm.grid)]
    kernel, grid, (size, causal) = attention_kernels.attention, attention_kernels.grid, WORK[work]
    return [
        launcher(kernel, functools.partial(grid, rows=tiles["TM"]), D=size, CAUSAL=causal, **tiles)
        for tiles in ATTENTION_TILES
    ]


@pytest.mark.parametrize("work", WORK)
def test_ampere(race, work):
    problem = problem_of(work)
    if WORK[work]:
        causal = WORK[work][1]
        triton, configs = (
            functools.partial(mma_sync.attention, causal=causal),
            mma_sync.ATTENTION_CONFIGS,
        )

        def flash(q, k, v, out):
            return test_attention.pytorch("FLASH_ATTENTION", q, k, v, causal)

        library = problem.contender("FlashAttention-2", flash, 1.0)
    else:
        triton, configs = mma_sync.matmul, mma_sync.GEMM_CONFIGS
        library = problem.contender("cuBLAS, with wgmma", test_gemm.cublas)
    race(
        quickest(problem, "tile", launchers(work, "sm_80")),
        quickest(problem, "Triton", [functools.partial(triton, **x) for x in configs], 1.0),
        library,
        unit="TFLOP/s",
        series="sm_80",
    )


@pytest.mark.parametrize("arch", ["sm_86", "sm_100", "sm_120"])
@pytest.mark.parametrize("work", ["gemm", "attention-d128"])
def test_other_card(race, work, arch):
    problem = problem_of(work)
    race(
        quickest(problem, "tile", launchers(work, arch)),
        quickest(problem, "sm_80", launchers(work, "sm_80"), 0.95),
        unit="TFLOP/s",
    )


def test_turing(race):
    problem = test_gemm.gemm(dtype=torch.float16)
    race(
        quickest(problem, "tile", launchers("gemm", "sm_75")),
        quickest(problem, "sm_80", launchers("gemm", "sm_80")),
        unit="TFLOP/s",
    )
