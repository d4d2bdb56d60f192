"""The gradients of products with an epilogue, with scales or in float8, beside float64's."""

from functools import partial

import pytest

import tile
from tile.kernels import matmul, scaled_matmul

torch = pytest.importorskip("torch")

from tests.kernels.cases import Case, spread  # noqa: E402

F = torch.nn.functional
E4, E5, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
pytestmark = pytest.mark.devices("interpreter", "cuda", arch="sm_90")


@pytest.fixture
def where(device):
    torch.manual_seed(0)
    return "cuda" if device.kind == "cuda" else "cpu"


def normal(where, shape, dtype=torch.float32, size=1.0):
    x = (torch.randn(shape, dtype=torch.float64) * size).to(dtype).to(where)
    return x.requires_grad_(dtype.is_floating_point)


def doubled(inputs):
    return [x.detach().double().requires_grad_() for x in inputs]


def gradients(way, function, inputs, pull):
    """Of the inputs that require them."""
    places = tuple(k for k, x in enumerate(inputs) if x.requires_grad)
    if way == "func":
        with torch.autocast(pull.device.type, torch.float16):  # which the backward pass must ignore
            total = torch.func.grad(lambda *x: (function(*x).float() * pull.float()).sum(), places)
            return total(*(x.detach() for x in inputs))
    if way == "compiled":
        torch.compiler.reset()
        backend = "inductor" if pull.is_cuda else "aot_eager"
        function = torch.compile(function, fullgraph=True, backend=backend)
    return torch.autograd.grad(function(*inputs), [inputs[k] for k in places], pull)


def assert_rounded_once(found, exact, slack):
    """`found` is a number within `slack` of `exact`, rounded to its dtype."""
    info = torch.finfo(found.dtype)
    rounding = info.eps / 2 * (exact.abs() + slack).clamp(min=info.tiny)
    assert found.shape == exact.shape
    assert ((found.double() - exact).abs() <= slack + rounding).all()


def gelu(acc, bias):
    x = acc + bias
    return 0.5 * x * (1 + tile.erf(x * 0.5**0.5))


def gated(acc, gate, slope, residual):
    return tile.where(acc > 0, acc, acc * slope) * tile.sigmoid(gate) + residual


def with_gelu(a, b, bias, **options):
    return matmul(a, b, epilogue=gelu, epilogue_args=(bias,), **options)


def exact_gelu(a, b, bias):
    return F.gelu(a @ b + bias)


GELU = partial(Case, with_gelu, exact_gelu)
EPILOGUES = {
    "gelu": GELU([(37, 24), (24, 50), (50,)], "bfloat16"),
    "batches": GELU([(2, 1, 5, 6), (3, 6, 7), (3, 5, 1)], "float64"),
    "row": GELU([(6,), (2, 6, 7), (7,)], "float32"),
    "column": GELU([(5, 64), (64,), (5,)], "float16"),
    "dot": GELU([(6,), (6,), ()], "float64"),
    "empty": GELU([(0, 6), (6, 7), (7,)]),
    "builtin": Case(partial(matmul, epilogue=tile.sin), lambda a, b: (a @ b).sin(), [(9, 9)] * 2),
    "a list with a number": Case(
        lambda a, b, gate, x: matmul(a, b, epilogue=gated, epilogue_args=[gate, 0.25, x]),
        lambda a, b, gate, x: F.leaky_relu(a @ b, 0.25) * gate.sigmoid() + x,
        [(20, 16), (16, 24), (20, 1), (20, 24)],
    ),
    "one tensor throughout": Case(
        lambda x: with_gelu(x, x, x), lambda x: exact_gelu(x, x, x), [(8, 8)], "float64"
    ),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(where, name):
    EPILOGUES[name].check(EPILOGUES[name].inputs(where))


@pytest.mark.devices("sim", "cpu", arch="sm_90")
def test_an_epilogue_in_compiled_code(where):
    EPILOGUES["gelu"].check(EPILOGUES["gelu"].inputs(where))


@pytest.mark.parametrize("way", ["eager", "func", "compiled"])
def test_an_epilogue_under_autocast(where, way):
    def layer(a, b, bias):
        with torch.autocast(where, BF16):
            return with_gelu(a, b, bias)

    inputs = [normal(where, shape) for shape in [(20, 16), (16, 24), (24,)]]
    pull = normal(where, (20, 24), BF16, 1e-9).detach()
    wide = doubled([inputs[0].to(BF16), inputs[1].to(BF16), inputs[2]])
    expected = gradients("eager", exact_gelu, wide, pull.double())
    found = gradients(way, layer, inputs, pull)
    for x, exact, limit in zip(found, expected, (2**-7, 2**-7, 1e-5), strict=True):
        assert x.dtype == torch.float32
        assert (x - exact).norm() <= limit * exact.norm()


def test_a_second_derivative_through_an_epilogue(where):
    inputs = [normal(where, shape, torch.float64) for shape in [(3, 4), (4, 2), (2,)]]

    def second(function):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    torch.testing.assert_close(second(with_gelu), second(exact_gelu), rtol=1e-11, atol=1e-11)


def test_the_arrays_of_an_epilogue_are_saved_as_tensors(where):
    a, bias = normal(where, (4, 4)), torch.ones(4, device=where)
    result = with_gelu(a, a, bias)
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_epilogue_with_no_derivative_fails_only_where_that_is_needed(where):
    a, bias = normal(where, (4, 4)), normal(where, 4)
    options = {"epilogue": lambda acc, bias: tile.lgamma(acc) + bias, "epilogue_args": (bias,)}
    matmul(a.detach(), a.detach(), **options).sum().backward()
    assert (bias.grad == 4).all()
    result = matmul(a, a, **options)
    with pytest.raises(tile.TileError, match=r"`lgamma` has no derivative(.|\n)*test_product_grad"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("way", "dtype", "float8"),
    [
        ("eager", torch.float32, E4),
        ("eager", torch.float16, E5),
        ("func", torch.float32, E5),
        ("compiled", BF16, E4),
    ],
)
def test_computing_in_float8(where, way, dtype, float8):
    """Some operands saturate, and the result's gradient is too small for any float8."""
    inputs = [normal(where, (2, 20, 32), dtype, 300), normal(where, (32, 24), dtype, 300)]
    pull, most = normal(where, (2, 20, 24), BF16, 1e-6).detach(), torch.finfo(float8).max
    wide = doubled(x.clamp(-most, most).to(float8) for x in inputs)
    found = gradients(way, lambda a, b: matmul(a, b, compute_dtype=float8), inputs, pull)
    for x, exact in zip(found, gradients("eager", torch.matmul, wide, pull.double()), strict=True):
        assert x.dtype == dtype
        assert_rounded_once(x, exact, 1e-5 * exact.abs().max())


def test_a_second_derivative_in_float8_is_not_rounded_to_it(where):
    a, b = normal(where, (4, 16)), normal(where, (16, 8))
    (first,) = torch.autograd.grad(matmul(a, b, compute_dtype=E4).sum(), a, create_graph=True)
    assert (torch.autograd.grad(first.sum() * 2**-20, b)[0] == 2**-18).all()


@pytest.mark.parametrize(
    ("dtypes", "options"),
    [
        ((E4, E4), {}),
        ((E5, E5), {"out_dtype": torch.float16}),
        ((E4, E4), {"out_dtype": E5}),
        ((BF16, BF16), {"out_dtype": E4}),
        ((BF16, E4), {"compute_dtype": BF16}),
        ((BF16, torch.int8), {"compute_dtype": BF16}),
    ],
)
def test_8_bit_operands_and_results(where, dtypes, options):
    inputs = [normal(where, (2, 20, 32), dtypes[0]), normal(where, (32, 24), dtypes[1], 3)]
    pull = normal(where, (2, 20, 24), options.get("out_dtype", BF16)).detach()
    found = gradients("eager", partial(matmul, **options), inputs, pull)
    expected = gradients("eager", torch.matmul, doubled(inputs), pull.double())
    for x, exact in zip(found, expected[: len(found)], strict=True):
        assert_rounded_once(x, exact, 1e-5 * exact.abs().max())


def test_an_epilogue_in_float8(where):
    inputs = [normal(where, shape) for shape in [(20, 32), (32, 24), (24,)]]
    inputs[:2] = [(x.detach() * 2).round().div(4).requires_grad_() for x in inputs[:2]]  # exact
    Case(partial(with_gelu, compute_dtype=E4), exact_gelu, []).check(inputs, dtype=BF16)


def exact_scaled(a, b, scale_a, scale_b, bias):
    return (a * spread(scale_a, a.shape)) @ (b * spread(scale_b, b.shape)) + bias


@pytest.mark.parametrize(
    ("way", "sizes", "scales", "kinds", "out"),
    [
        ("eager", (20, 24, 48), [(), (1,)], (E4, E4), BF16),
        ("eager", (20, 24, 144), [(20, 1), (1, 24)], (E5, E4), torch.float16),
        ("eager", (130, 200, 272), [(130, 3), (3, 2)], (E4, E4), BF16),
        ("eager", (130, 24, 150), [(2, 2), (2, 24)], (E4, E5), torch.float32),
        ("eager", (20, 130, 144), [(1, 2), (2, 2)], (torch.int8,) * 2, BF16),
        ("eager", (20, 24, 48), [(1, 1), (1, 24)], (E4, E4), E5),
        ("eager", (0, 24, 48), [(0, 1), ()], (E4, E4), BF16),
        ("func", (20, 24, 48), [(20, 1), ()], (E4, E4), BF16),
        ("compiled", (20, 130, 144), [(20, 2), (2, 2)], (E4, E4), BF16),
    ],
)
def test_scaled_matmul(where, way, sizes, scales, kinds, out):
    (m, n, k), ours = sizes, partial(scaled_matmul, out_dtype=out)
    a, b = normal(where, (m, k), kinds[0], 3), normal(where, (n, k), kinds[1], 3).T
    inputs = [a, b, *(normal(where, shape, size=0.5) for shape in (*scales, n))]
    pull = normal(where, (m, n), out).detach()
    found = gradients(way, ours, inputs, pull)
    expected = gradients("eager", exact_scaled, doubled(inputs), pull.double())
    # Each sum's terms are rounded, so its error follows the root of the sum of their squares.
    squares = [x.detach().square().requires_grad_() for x in doubled(inputs)]
    norms = gradients("eager", exact_scaled, squares, pull.double().square())
    eps = 2**-7 if out in (BF16, E5) else 2**-10
    for place in range(-len(found), 0):
        assert found[place].dtype == inputs[place].dtype
        assert_rounded_once(found[place], expected[place], 2 * eps * norms[place].sqrt())


def test_only_a_scale_needs_a_gradient(where):
    a, scale = torch.ones(4, 16, device=where).to(E4), torch.ones((), device=where)
    scaled_matmul(a, a.T, scale * 2, scale.requires_grad_()[None]).sum().backward()
    assert scale.grad == 2 * 4 * 4 * 16
