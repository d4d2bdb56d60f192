"""`explain()` says what was done and what to change, and draws the layouts that were used."""

import numpy as np

from benchmarks.gemm_kernels import matmul
from tile.runtime.compiling.drawing import threads_of


def explained(columns, dtype=np.float16, **options):
    a, b, c = (np.zeros((256, columns), dtype) for _ in range(3))
    return matmul.compile(a, b, c, arch="sm_90", **options).explain()


def test_the_fast_path_needs_no_advice():
    text = explained(256)
    for fact in ("no spills", "consumer: 8 warps", "4 stages", "pipelined by TMA", "by wgmma"):
        assert fact in text
    assert "->" not in text


def test_a_slow_path_has_a_reason_and_a_way_out():
    text = explained(257)
    assert "no TMA: the array's rows, or the tile in them, do not start at multiples of 16" in text
    assert "-> Make the array contiguous" in text
    assert "astype(tile.tfloat32)" in explained(256, np.float32, TM=64, TN=64, TK=16)


def test_a_notebook_gets_pictures():
    explanation = explained(256)
    (owners,) = [layout for _, layouts in explanation.sections for layout in layouts]
    threads = threads_of(owners, range(128), range(256))
    assert threads[0, :10].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 0, 0]
    assert threads[[1, 8, 16, 127], 0].tolist() == [4, 0, 32, 252]
    assert "Warps, over all of 128 x 256" in explanation._repr_html_()
