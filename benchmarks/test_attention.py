"""Attention beside cuDNN, and its variants beside our own plain kernel."""

import pytest

import tile
from benchmarks import attention_kernels as kernels
from benchmarks.attention_kernels import grid
from benchmarks.harness import Problem
from benchmarks.test_gemm import normal

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HEADS, TOKENS, LENGTH = 16, 16384, 4096
sizes = pytest.mark.parametrize("size", [64, 128], ids=["d64", "d128"])
causality = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def pytorch(backend, q, k, v, causal):
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def exact(q, k, v, causal):
    return pytorch("EFFICIENT_ATTENTION", q.float(), k.float(), v.float(), causal)


def exact_variant(q, k, v, change_scores):
    """A sequence at a time, since the scores are large."""
    scores = (x.float() @ y.float().mT * q.shape[3] ** -0.5 for x, y in zip(q, k, strict=True))
    results = (change_scores(s).softmax(-1) @ z.float() for s, z in zip(scores, v, strict=True))
    return torch.stack(list(results))


def operations(size, length, share=1.0):
    """`share` is the part of the scores that is visible."""
    return 4 * TOKENS * HEADS * length * size * share


def problem_of(size, causal=False, length=LENGTH):
    return Problem(
        lambda: tuple(normal(TOKENS // length, HEADS, length, size) for _ in "qkvo"),
        lambda q, k, v, out: exact(q, k, v, causal),
        amount=operations(size, length, 0.5 if causal else 1),
        tolerance=5e-3,
    )


def ours(**options):
    return lambda q, *rest: kernels.attention[grid(q)](q, *rest, q.shape[3], **options)


def cudnn(causal):
    return lambda q, k, v, out: pytorch("CUDNN_ATTENTION", q, k, v, causal)


@causality
@sizes
@pytest.mark.parametrize("length", [LENGTH, 1024, 16384])
def test_forward(race, length, size, causal):
    problem, goal = problem_of(size, causal, length), 0.93 if length == LENGTH else None
    race(
        problem.contender("tile", ours(CAUSAL=causal)),
        problem.contender("cuDNN", cudnn(causal), goal),
        unit="TFLOP/s",
        series=f"attention, length {length}",
    )


@causality
@pytest.mark.parametrize("size", [64, 128, 256], ids="d{}".format)
def test_ready_kernel(race, size, causal):
    problem = problem_of(size, causal)
    race(
        problem.contender("tile", lambda *x: tile.kernels.attention(*x, causal=causal)),
        problem.contender("cuDNN", cudnn(causal)),
        unit="TFLOP/s",
    )


@pytest.mark.parametrize("window", [1024, 2048])
def test_sliding_window(race, window, size=128):
    """Beside our causal kernel. Both count only the visible scores."""
    problem = problem_of(size, causal=True)
    plain = problem.contender("plain", ours(CAUSAL=True), 0.85)
    hidden = ~torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril().triu(1 - window)
    problem.amount = operations(size, LENGTH, 1 - float(hidden.float().mean()))
    problem.reference = lambda q, k, v, out: exact_variant(
        q, k, v, lambda s: s.masked_fill(hidden, -torch.inf)
    )
    race(problem.contender("tile", ours(CAUSAL=True, WINDOW=window)), plain, unit="TFLOP/s")


def test_score_cap(race, size=128, cap=5.0):
    problem = problem_of(size)
    plain = problem.contender("plain", ours(), 0.85)
    problem.reference = lambda q, k, v, out: exact_variant(
        q, k, v, lambda s: cap * (s / cap).tanh()
    )
    race(problem.contender("tile", ours(CAP=cap)), plain, unit="TFLOP/s")


def test_paged_cache(race, size=128, page=128):
    problem, batch = problem_of(size), TOKENS // LENGTH
    plain = problem.contender("plain", ours(), 0.85)
    pages = torch.randperm(TOKENS // page, device="cuda", dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), LENGTH, device="cuda", dtype=torch.int32)

    def as_cache(x):
        return x.view(-1, HEADS, page, size)

    def in_order(x):
        return as_cache(x)[pages].transpose(1, 2).reshape(x.shape)

    def paged(q, k, v, out):
        kernels.paged_attention[grid(q)](q, as_cache(k), as_cache(v), pages, lengths, out, size)

    problem.reference = lambda q, k, v, out: exact(q, in_order(k), in_order(v), False)
    race(problem.contender("tile", paged), plain, unit="TFLOP/s")


@causality
@sizes
def test_backward(race, size, causal):
    """Forward and backward together, since a graph cannot capture PyTorch's backward alone."""
    shape = TOKENS // LENGTH, HEADS, LENGTH, size

    def gradients(attend, inputs, d_out):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(attend(*inputs), inputs, d_out)

    def reference(q, k, v, d_out, results):
        inputs = [x.float() for x in (q, k, v)]
        return torch.stack(gradients(lambda *x: exact(*x, causal), inputs, d_out.float()))

    def tiles(q, k, v, d_out, results):
        out, log_sums = torch.empty_like(q), tile.empty_like(q, shape[:3], tile.float32)
        kernels.attention_for_training[grid(q)](q, k, v, out, log_sums, size, causal)
        kernels.backward(q, k, v, out, log_sums, d_out, *results, causal)

    def peer(q, k, v, d_out, results):
        return gradients(lambda *x: pytorch("CUDNN_ATTENTION", *x, causal), (q, k, v), d_out)

    problem = Problem(
        lambda: (*(normal(*shape) for _ in range(4)), normal(3, *shape)),
        reference,
        amount=3.5 * operations(size, LENGTH, 0.5 if causal else 1),
        tolerance=8e-3,
    )
    race(problem.contender("tile", tiles), problem.contender("cuDNN", peer), unit="TFLOP/s")
