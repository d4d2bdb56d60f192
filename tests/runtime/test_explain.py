"""`explain()` says what was done and what to change, and draws the layouts that were used."""

import re

import numpy as np
import pytest

import tile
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


def by_line(kernel, *args):
    """The notes on each line that has any, by the line's source."""
    _, *sections = kernel.compile(*args, arch="sm_90").explain().split("\n\n")
    return dict(each.partition("  ")[2].split("\n", 1) for each in sections)


SQUARE = np.zeros((256, 256), np.float32)


def test_barriers_and_conversions_are_counted_at_their_lines():
    @tile.kernel(warps=4)
    def kernel(a, out, n):
        x = tile.load(a, (0, 0), (64, 64))
        for _ in range(n):
            x = x + x.T
        total = x.sum()
        tile.store(out, (0, 0), x / total)

    arguments = SQUARE, SQUARE.copy(), 3
    lines = by_line(kernel, *arguments)
    assert "1 layout conversion in each trip, through shared memory" in lines["x = x + x.T"]
    assert "2 barriers in each trip, around shared memory" in lines["x = x + x.T"]
    assert "for warps to combine their parts" in lines["total = x.sum()"]
    counted = sum(map(int, re.findall(r"(\d+) barrier", "".join(lines.values()))))
    assert counted == kernel.compile(*arguments, arch="sm_90").ptx.count("bar.sync")


def test_atomics_have_their_fences_and_loops_named():
    @tile.kernel
    def kernel(a, count, most):
        x = tile.load(a, (0, 0), (8, 32))
        row = tile.atomic_add(count, 0, 1)
        tile.atomic_max(
            most, (row + tile.arange(8)[:, None], tile.arange(32)), x, memory_order="RELAXED"
        )

    lines = by_line(kernel, SQUARE, np.zeros(1, np.int32), SQUARE.copy())
    _, counter, maximum = lines.values()
    assert "atomic add of 1 int32 element" in counter and '"RELAXED"' in counter
    assert "a fence before and one after" in counter
    assert "256 float32 elements, each by a loop of compare-and-swap" in maximum
    assert "fence" not in maximum


@pytest.mark.parametrize(("width", "is_advised"), [(1000, False), (72, False), (68, True)])
def test_padding_is_shown_and_much_of_it_has_a_cure(width, is_advised):
    @tile.kernel
    def kernel(a):
        x = tile.load(a, (0, 0), (4, width))
        tile.store(a, (0, 0), x + 1)

    first = next(iter(by_line(kernel, SQUARE).values()))
    assert (f"a tile of (4, {width}) is padded" in first) == (width != 72)
    assert ("(4, 64) and (4, 128) need no padding" in first) == is_advised


def test_alignment_is_advised_only_where_it_can_be_had():
    @tile.kernel
    def kernel(starts, a, ragged, z, out):
        start, i = tile.load(starts, 0, ()), tile.bid(0)
        total = tile.load(a, offset=(0, i * 128 - 1), shape=(8, 128))
        total += tile.gather(a, (0, total.astype(tile.int32)[:, :1] + tile.arange(128)))
        total += tile.load(z, (0, i), (8, 128)).real
        total += tile.load(ragged, (0, i), (1, 128))
        total += tile.load(a, offset=(0, start), shape=(8, 128))
        total += tile.load(ragged, (0, i), (8, 128))
        tile.store(out, (0, i), total)

    arrays = np.zeros(1, np.int32), SQUARE, SQUARE[:, 1:], SQUARE.astype(np.complex64)
    notes = by_line(kernel, *arrays, SQUARE.copy()).values()
    offset, rows = (each.partition("->")[2] for each in notes if "->" in each)
    assert "assume_divisible_by" in offset and "Make the array contiguous" in rows


def test_a_notebook_gets_pictures():
    explanation = explained(256)
    (owners,) = [layout for _, layouts in explanation.sections for layout in layouts]
    threads = threads_of(owners, range(128), range(256))
    assert threads[0, :10].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 0, 0]
    assert threads[[1, 8, 16, 127], 0].tolist() == [4, 0, 32, 252]
    assert "Warps, over all of 128 x 256" in explanation._repr_html_()
