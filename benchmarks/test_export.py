"""The exported GEMM, built with the C compiler, beside the same kernel launched from Python."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from benchmarks.harness import Problem
from tests.export.stand_in import DRIVER, call, run, shared_library

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.skipif(tile.current_device() != "cuda", reason="needs a GPU"),
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the kernel as a library, and the C example as a program."""
    folder = tmp_path_factory.mktemp("export")
    matmul.export(folder, *[np.zeros((16, 16), np.float16)] * 3, name="gemm")
    main = Path(__file__).parent.parent / "examples" / "export" / "main.c"
    run(folder, "cc", "-O2", "-I.", main, "gemm.c", *DRIVER, "-o", "gemm")
    return folder


@pytest.mark.parametrize("size", [4096, 4097])
def test_exported_gemm(race, folder, size):
    """Both are timed in one process, which gives them the same clocks. The note is the example's
    own figure, with no Python in its process, on values of -1, 0 and 1 and a warm cache."""
    alone = re.fullmatch(r"right, at (.*)\n", run(folder, "./gemm", size, size, size, 100))[1]
    gemm, grid = shared_library(folder, "gemm.c").gemm, (-(-size // 128), -(-size // 256))

    def exported(*matrices):
        stream = torch.cuda.current_stream().cuda_stream
        assert call(gemm, grid, *map(tile.asarray, matrices), stream=stream) == 0

    problem = Problem(
        lambda: [torch.randn(size, size, dtype=torch.float16, device="cuda") for _ in range(3)],
        lambda a, b, _: a.float() @ b.float(),
        amount=2 * size**3,
    )
    race(
        problem.contender("C", exported),
        problem.contender("Python", matmul[grid], goal=0.98),
        unit="TFLOP/s",
        alone=alone,
    )
