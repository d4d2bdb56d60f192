"""The ready kernels of a transformer, each beside the faster of PyTorch's call and `torch.compile`.

There are many cases, so each contender gets a tenth of --seconds.
"""

import statistics

import pytest

from benchmarks.harness import Result

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

from benchmarks.ready.cases import CASES  # noqa: E402
from benchmarks.ready.timing import measure  # noqa: E402

KERNELS = [name for name in CASES if name != "training_step"]
INFERENCE = "paged_attention", "scaled_matmul", "int4_matmul", "topk-50"


@pytest.fixture(scope="module")
def compare(request):
    """All the chosen cases are measured at once."""
    items = [item for item in request.session.items if item.module is request.module]
    chosen = {item.callspec.params["name"] for item in items}
    seconds, rounds = map(request.config.getoption, ("seconds", "rounds"))
    torch.cuda.empty_cache()  # other processes need the room
    found = measure({x: case for x, case in CASES.items() if x in chosen}, seconds / 10, rounds)

    def record(report, name, phase, series):
        assert not isinstance(found[name], str), found[name]
        goal, samples = found[name]
        ours, *peers = (Result(*each) for each in samples[phase].items())
        peers.sort(key=lambda peer: statistics.median(peer.samples))
        peers[0].goal = goal
        report(ours, *peers, unit="us", series=series)

    return record


@pytest.mark.parametrize("name", KERNELS)
def test_forward_of(compare, report, name):
    compare(report, name, "forward", "ready kernels, forward")


@pytest.mark.parametrize("name", [name for name in KERNELS if not name.startswith(INFERENCE)])
def test_backward_of(compare, report, name):
    compare(report, name, "backward", "ready kernels, backward")


@pytest.mark.parametrize("name", ["training_step"])
def test_example(compare, report, name):
    compare(report, name, "both", None)
