"""Inside `torch.compile`, our host code runs as it does outside, in the graph or between two."""

import sys

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, increment, run_python, write_script

torch = pytest.importorskip("torch")


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.cuda)])
def place(request):
    """A backend, and a device for the tensors."""
    torch.compiler.reset()
    return request.param, "cuda" if request.param == "inductor" else "cpu"


def grid(args):
    return tile.cdiv(len(args["x"]), args["TILE"])


def plain(x):
    out = torch.empty_like(x)
    copy[tile.cdiv(len(x), 64)](x * 2, out)
    return out + 1


def with_launch(x):
    out = tile.empty_like(x)
    tile.launch(None, (tile.cdiv(len(x), 64),), copy, (x * 2, out, 64))
    return out + 1


tuned_increment = tile.autotune([{"TILE": 64}, {"TILE": 128}], quiet=True)(increment)
kept = increment.replace_hints()[grid]


def tuned(x):
    tuned_increment[grid](y := x * 2, amount=1)
    return y


def in_a_loop(x):
    y = x * 2 - 2
    for _ in range(3):
        kept(y)
    return y


def defined_within(x):
    @tile.kernel
    def add_one(x):
        tile.store(x, tile.bid(0), tile.load(x, tile.bid(0), 64) + 1)

    add_one[tile.cdiv(len(x), 64)](y := x * 2)
    return y


def through_our_arrays(x):
    y = x * 2
    with tile.scratch(y, y.shape, tile.float32) as between:
        copy[grid](tile.asarray(y)[::-1], between)
        increment[grid](between)
        tile.asarray(y)[::-1].copy_from(between)
    tile.synchronize()
    return y


def checked(x):
    with tile.checked():
        increment[grid](y := x * 2)
    return y


@pytest.mark.parametrize(
    "function",
    [plain, with_launch, tuned, in_a_loop, defined_within, through_our_arrays, checked],
)
def test_launches(place, function):
    backend, where = place
    compiled = torch.compile(function, backend=backend)
    for size in [100, 100, 100, 100, 200]:
        x = torch.randn(size, device=where).mul(8).round()
        assert torch.equal(compiled(x), x * 2 + 1)


def test_a_launch_on_numpy_arrays():
    def add_ones(x):
        increment[grid](ones := np.zeros(len(x), np.float32))
        return x + torch.from_numpy(ones)

    assert torch.compile(add_ones, backend="eager")(torch.ones(2)).tolist() == [2, 2]


def test_the_code_around_a_launch_is_still_compiled():
    operations = []

    def recording(graph, inputs):
        operations.extend(x.target.__name__ for x in graph.graph.nodes if x.op == "call_function")
        return graph

    torch.compiler.reset()
    torch.compile(defined_within, backend=recording)(torch.ones(8))
    assert "mul" in operations


def test_kernels_that_are_older_than_the_import_of_pytorch(tmp_path):
    script = """
        from tests.runtime.common import double

        launch = double[1]
        import torch

        def twice(x):
            for _ in range(2):
                launch(x)
            return x + 1

        print(torch.compile(twice, backend="eager")(torch.ones(1)).item())
    """
    assert run_python(write_script(tmp_path / "script.py", script)) == "5.0\n"


def test_an_older_pytorch_runs_launches_between_graphs(monkeypatch):
    def both(x):
        return tile.kernels.sum(plain(x) + with_launch(x))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    monkeypatch.setitem(sys.modules, "tile.runtime.tracing.dynamo", None)
    assert torch.compile(both, backend="eager")(torch.ones(4)) == 24
