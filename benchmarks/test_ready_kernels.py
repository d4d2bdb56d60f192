"""The memory-bound functions of `tile.kernels`, beside a device copy and PyTorch's own."""

import pytest

import tile
from benchmarks.harness import Problem
from benchmarks.test_memory import ELEMENTS, MATRIX, SIDE, WIDTH, device_copy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
F = torch.nn.functional

# PyTorch's function, the dtype, and the arguments. A list is the shape of a tensor.
CASES = {
    "softmax": (F.softmax, torch.bfloat16, [*MATRIX], 1),
    "rms_norm": (F.rms_norm, torch.bfloat16, [*MATRIX], (WIDTH,), [WIDTH], 1e-5),
    "layer_norm": (F.layer_norm, torch.bfloat16, [*MATRIX], (WIDTH,), [WIDTH], [WIDTH]),
    "transpose": (lambda *x: torch.transpose(*x).contiguous(), torch.float32, [SIDE, SIDE], 0, 1),
    "sum": (torch.sum, torch.float32, [ELEMENTS]),
    "sum-columns": (torch.sum, torch.float32, [*MATRIX], 0),
}


@pytest.mark.parametrize("name", CASES)
def test_ready(race, name):
    peer, dtype, *arguments = CASES[name]
    ours = getattr(tile.kernels, name.partition("-")[0])

    def call(function, tensors):
        rest = iter(tensors)
        return function(*(next(rest) if isinstance(each, list) else each for each in arguments))

    def make():
        """The last tensor only stands for the result, so that its bytes are counted."""
        shapes = [each for each in arguments if isinstance(each, list)]
        inputs = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
        return *inputs, call(peer, inputs)

    problem = Problem(make, lambda *tensors: call(peer, [each.float() for each in tensors]))
    race(
        problem.contender("tile", lambda *tensors: call(ours, tensors)),
        device_copy(),
        problem.contender("PyTorch", lambda *tensors: call(peer, tensors)),
        unit="GB/s",
    )
