"""The ready kernels of a transformer beside float64, and under PyTorch's transforms."""

from functools import partial
from unittest import mock

import pytest

import tile
from tile import kernels

torch = pytest.importorskip("torch")

from examples import transformer  # noqa: E402
from tests.kernels.cases import CASES, exact_attention  # noqa: E402

# One for each function that has a backward pass of its own.
TRAINED = ["attention interleaved", "attention bias vector", "varlen float64", "grouped few"]
TRAINED += ["int4 float32", "cross_entropy", "rope", "swiglu halves", "topk"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def place(device):
    return "cuda" if device.kind == "cuda" else "cpu"


@pytest.mark.devices("interpreter", "cuda")
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(device, name):
    CASES[name].check(CASES[name].inputs(place(device)))


@pytest.mark.devices("sim", "cpu", arch="sm_90")
@pytest.mark.parametrize("name", ["paged", "cross_entropy"])
def test_compiled_code(device, name):
    CASES[name].check(CASES[name].inputs())


@pytest.mark.devices("interpreter", "cuda", arch="sm_90")
@pytest.mark.parametrize("name", [*TRAINED, "paged", "scaled blocks"])
def test_as_one_graph(device, name):
    torch.compiler.reset()
    compiled = torch.compile(CASES[name].ours, fullgraph=True, backend="aot_eager")
    CASES[name].check(CASES[name].inputs(place(device)), compiled)


@pytest.mark.parametrize("name", TRAINED)
def test_functional_gradients(name):
    def total(*inputs):
        result = CASES[name].ours(*inputs)
        return (result[0] if isinstance(result, tuple) else result).float().square().sum()

    first, *rest = inputs = CASES[name].inputs()
    expected = torch.autograd.grad(total(*inputs), first)[0]
    torch.testing.assert_close(torch.func.grad(total)(first.detach(), *rest), expected)


@pytest.mark.devices("interpreter", "cuda", arch="sm_90")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_under_autocast(device, is_compiled):
    """With float32 weights, and at two lengths."""
    torch.compiler.reset()
    where, sizes = place(device), transformer.TINY
    ours, plain = (transformer.new_model(x, sizes, where) for x in (kernels, transformer.Plain))
    ours, plain = ours.float(), plain.double()
    if is_compiled:
        backend = "inductor" if where == "cuda" else "aot_eager"
        ours.compile(fullgraph=True, dynamic=True, backend=backend)
    for length in (23, 19):
        batch = [x[:, :length].contiguous() for x in transformer.walks(sizes, where)]
        with (
            torch.autocast(where, torch.bfloat16),
            torch.compiler.set_stance("default" if length == 23 else "fail_on_recompile"),
        ):
            loss = ours(*batch)
        found = torch.autograd.grad(loss, list(ours.parameters()))
        expected = torch.autograd.grad(plain(*batch), list(plain.parameters()))
        for x, exact in zip(found, expected, strict=True):
            assert x.dtype == torch.float32
            assert 1e-3 < (x - exact).norm() / exact.norm() < 3e-2


def test_what_autocast_converts():
    x, ends = torch.ones(1, 1, 4, 4), torch.tensor([4])
    with torch.autocast("cpu", torch.float16):
        assert kernels.attention(x, x.bfloat16(), v=x, bias=x).dtype == torch.float16
        assert kernels.grouped_matmul(x[0, 0], x[0], ends).dtype == torch.float16
        assert kernels.matmul(x.double(), x.double()).dtype == torch.float64
        assert kernels.matmul(x, x, compute_dtype=tile.float32).dtype == torch.float32
        assert (kernels.matmul(x + 2**-20, x, torch.empty_like(x)) > 4).all()


def test_results_that_are_not_used_need_no_gradient():
    q = torch.randn(1, 2, 4, 8, dtype=torch.float64, requires_grad=True)
    k, table = torch.randn_like(q, requires_grad=True), torch.ones(4, 4)
    kernels.rope(q, k, table, 0 * table)[1].sum().backward()
    assert q.grad is None and (k.grad == 1).all()
    lse = kernels.attention(q, k, k, scale=1, return_lse=True)[1]
    found, expected = (torch.autograd.grad(x.sum(), q) for x in (lse, (q @ k.mT).logsumexp(-1)))
    torch.testing.assert_close(found, expected)


def test_a_router_may_change_the_values_of_topk():
    x = torch.tensor([[1.0, 3.0, 2.0]], requires_grad=True)
    kernels.topk(x, 2).values.mul_(2).sum().backward()
    assert x.grad.tolist() == [[0, 2, 2]]


def test_a_second_derivative_is_an_error():
    x = torch.ones(1, 1, 4, 4, requires_grad=True)
    (first,) = torch.autograd.grad(kernels.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"attention_backward\(\) has no backward pass"):
        first.sum().backward()


@pytest.mark.parametrize(("name", "option"), [("softmax", -1), ("layer_norm", (3,))])
def test_a_batch_of_gradients(name, option):
    def jacobian(module):
        function = getattr(module, name)
        return torch.autograd.functional.jacobian(lambda x: function(x, option), x, vectorize=True)

    x = torch.randn(2, 3)
    torch.testing.assert_close(jacobian(kernels), jacobian(torch.nn.functional))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_users_function_with_two_results(is_compiled):
    def of_both(gradient, saved, y, wanted):
        assert wanted == ("x", "y")
        return {"x": gradient[0] * y + gradient[1], "y": gradient[0] * saved[0]}

    def saving(x, y):
        return (x * y, x + 1), (x.clone(),)

    @tile.differentiable(autocast=("x", "y"), forward=saving, x=of_both, y=of_both)
    def pair(x, y):
        return x * y, x + 1

    def total(x, y):
        with torch.autocast("cpu"):
            return sum(pair(x, y))

    x, y = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
    result = (torch.compile(total, fullgraph=True, backend="aot_eager") if is_compiled else total)(
        x, y
    )
    assert result.dtype == torch.bfloat16
    assert torch.autograd.grad(result, (x, y)) == (4, 2)


def test_the_example(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that it is tiny
    monkeypatch.setattr(transformer, "TINY", transformer.Sizes(16, 2, 1, 16, 8, 2, 4))
    transformer.main(["--steps", "12"])
    assert capsys.readouterr().out.count("100% right") == 2


@pytest.mark.devices("interpreter", "cuda")
@pytest.mark.parametrize("name", ["attention bias", "varlen unlike"])
def test_gradients_that_must_repeat(device, name):
    inputs = CASES[name].inputs(place(device))
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch("tile.kernels.attention_backward.narrow", None):  # which follows atomics
            CASES[name].check(inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def padded(dtype, bias_dtype, where="cpu"):
    """Inputs whose bias has rows of each fill: whole, in part, and beside a lesser one."""
    q, k, v, bias = (torch.randn(1, 1, n, m) for n, m in ((12, 16), (70, 16), (70, 16), (12, 70)))
    bias, least = bias.to(bias_dtype), torch.finfo(bias_dtype).min
    for row, fill in enumerate((least, max(least, -1e9), -least, -torch.inf)):
        bias[..., row, :] = bias[..., row + 4, :40] = fill
    bias[..., 8, :], bias[..., 8, 1::2] = least, least / 2
    return [x.to(where).requires_grad_() for x in (q.to(dtype), k.to(dtype), v.to(dtype), bias)]


def check_padded(inputs, ours=kernels.attention, **options):
    """Beside plain attention in the dtype of the sums, since a huge fill rounds the scores away."""
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    *plain, bias = exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    limited = bias.detach().clamp(torch.finfo(wide).min, torch.finfo(wide).max)
    limited = torch.where(bias.isinf(), bias, limited + (bias - bias.detach()))
    expected = exact_attention(*(x.to(wide) for x in (*plain, limited)), return_lse=True, **options)
    found = ours(*inputs[:3], bias=inputs[3], return_lse=True, **options)
    torch.testing.assert_close(found[1].cpu(), expected[1])
    pulls = [torch.randn_like(x) for x in found]
    found = found[0], *torch.autograd.grad(found, inputs, pulls)
    expected = expected[0], *torch.autograd.grad(expected, exact, [x.cpu().to(wide) for x in pulls])
    for x, y in zip(found, expected, strict=True):
        eps = max(torch.finfo(x.dtype).eps, torch.finfo(inputs[0].dtype).eps)
        assert (x.cpu() - y).norm() <= eps * (2 if eps > 1e-4 else 16) * y.norm()


@pytest.mark.devices("interpreter", "cuda", arch="sm_90")
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "options"),
    [
        (torch.float32, torch.float32, {}),
        (torch.float32, torch.float64, {"softcap": 3.0}),
        (torch.float16, torch.bfloat16, {"window": (2, 50)}),
        (torch.float64, torch.float64, {"causal": True}),
        (torch.float64, torch.float16, {}),
    ],
)
def test_a_finite_bias_may_fill_a_row(device, dtype, bias_dtype, options):
    check_padded(padded(dtype, bias_dtype, place(device)), **options)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_filled_rows_in_compiled_code(device):
    torch.use_deterministic_algorithms(True)
    try:
        check_padded(padded(torch.bfloat16, torch.bfloat16, place(device)))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.devices("interpreter")
def test_filled_rows_under_transforms(device):
    def total(q, k, v, bias, function=kernels.attention):
        return function(q, k, v, bias=bias).square().sum()

    torch.compiler.reset()
    inputs = padded(torch.float32, torch.float32)
    check_padded(inputs, torch.compile(kernels.attention, fullgraph=True, backend="aot_eager"))
    totals = total, partial(total, function=exact_attention)
    torch.testing.assert_close(*(torch.func.grad(x, (0, 1, 2, 3))(*inputs) for x in totals))


@pytest.mark.devices("interpreter", "cuda", arch="sm_90")
@pytest.mark.parametrize(("classes", "smoothing"), [(10, 0.0), (17001, 0.1)])
def test_cross_entropy_of_huge_logits(device, classes, smoothing):
    fills = torch.tensor([0, -1e4, -1e9, torch.finfo().min, 3e38])[:, None]
    x = (torch.randn(5, classes).sort().values + fills).to(place(device)).requires_grad_()
    target, options = torch.arange(5).to(x.device), {"label_smoothing": smoothing}
    found = kernels.cross_entropy(x, target, **options)
    expected = torch.nn.functional.cross_entropy(x.double(), target, **options).float()
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each, x)[0] for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-10)
