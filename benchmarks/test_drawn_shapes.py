"""`tile.kernels.matmul` beside cuBLAS on drawn shapes, with no tuning. A row is one family."""

import statistics

import pytest

import tile
from benchmarks.drawn_shapes import FAMILIES, REPORTED_SEED, compile_all, draw
from benchmarks.harness import Problem, Result
from benchmarks.test_gemm import cublas, exact, normal
from benchmarks.test_matmul import ours

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHARE_OF_SECONDS = 0.1  # for each shape, since there are so many


@pytest.fixture(scope="module")
def shapes():
    drawn = {family: draw(family, REPORTED_SEED) for family in FAMILIES}
    compile_all([shape for family in drawn.values() for shape in family])
    return drawn


def seconds_beside_cublas(shape, seconds):
    problem = Problem(lambda: shape.arrays(normal), exact)
    contenders = problem.contender("tile", ours), problem.contender("cuBLAS", cublas)
    timings = tile.benchmark(*(each.calls for each in contenders), seconds=seconds, rounds=3)
    assert not any(timing.includes_host for timing in timings), timings
    return [timing.seconds for timing in timings]


@pytest.mark.parametrize("family", FAMILIES)
def test_drawn(report, request, shapes, family):
    seconds = SHARE_OF_SECONDS * request.config.getoption("seconds")
    times = {shape: seconds_beside_cublas(shape, seconds) for shape in shapes[family]}
    ratios = {shape: theirs / own for shape, (own, theirs) in times.items()}
    own, theirs = map(statistics.geometric_mean, zip(*times.values(), strict=True))
    amount = statistics.geometric_mean(shape.operations for shape in times)
    worst = min(ratios, key=ratios.get)
    report(
        Result("tile", (own,), amount),
        Result("cuBLAS", (theirs,), amount, goal=1.0),
        unit="TFLOP/s",
        series=None if family == "odd_sizes" else "the families but odd sizes",
        details={str(shape): pair for shape, pair in times.items()},
        ahead=f"in {sum(ratio > 1 for ratio in ratios.values())} of {len(ratios)}",
        least=f"{ratios[worst]:.2f} at {worst}",
    )
