"""Autograd learns of what kernels write, and gets true gradients from ready kernels or an error."""

import dataclasses
import weakref
from unittest import mock

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, double
from tile import kernels
from tile.interop.libraries import Torch
from tile.interop.view import ArrayView
from tile.runtime import definition

torch = pytest.importorskip("torch")
F = torch.nn.functional
CHANGED = "modified by an inplace operation"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request):
    torch.manual_seed(0)
    return request.param


@dataclasses.dataclass(frozen=True)
class Job:
    target: object


@tile.kernel
def clear_first(arrays):
    tile.store(arrays[0], 0, tile.zeros(1, tile.float32))


@tile.kernel
def clear_target(job):
    tile.atomic_xchg(job.target, 0, 0.0)


tuned_double = tile.autotune([{"occupancy": 1}], quiet=True)(double)
WRITES = {
    "subscript": lambda x: double[1](x),
    "launch": lambda x: tile.launch(None, (1,), double, (x,)),
    "tuned": lambda x: tuned_double[1](x),
    "view": lambda x: double[1](x[2:]),
    "list": lambda x: clear_first[1]([x, x]),
    "tuple": lambda x: clear_first[1]((x,)),
    "dataclass": lambda x: clear_target[1](Job(x)),
    "asarray": lambda x: double[1](tile.asarray(x)[1:]),
    "fill": lambda x: tile.asarray(x).fill(2),
    "copy_from": lambda x: tile.asarray(x).copy_from(np.ones(4, np.float32)),
    "out": lambda x: kernels.matmul(x.new_ones(4, 4), x.new_ones(4), out=x),
    "overlapping out": lambda x: kernels.matmul(x.new_ones(4, 4), x, out=x),
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_to_a_saved_tensor_is_noticed(where, way):
    weights, x = torch.ones(4, device=where, requires_grad=True), torch.ones(4, device=where)
    for _ in range(4):  # on a GPU, the last are repeated launches
        loss = (weights * x).sum()
        WRITES[way](x)
        with pytest.raises(RuntimeError, match=CHANGED):
            loss.backward()


def test_reading_tuning_and_compiling_are_no_writes(where):
    x, out = torch.ones(4, device=where), torch.ones(4, device=where)
    for _ in range(4):
        copy[1](x, out)
        double[0](x)
    double.compile(x)
    tile.autotune([{"TILE": 4}, {"TILE": 8}], quiet=True)(copy).tune(lambda _: 1, out, x)
    assert x._version == 0


def test_a_leaf_may_be_updated_as_by_an_optimiser(where):
    weights = torch.nn.Parameter(torch.ones(4, device=where))
    for step in range(4):
        stale = weights.square().sum()
        double[1](weights if step % 2 else weights.view(-1))
        with pytest.raises(RuntimeError, match=CHANGED):
            stale.backward()
    weights.square().sum().backward()
    assert weights.grad.tolist() == [32] * 4


def test_inference_tensors(where):
    with torch.inference_mode():
        x = torch.ones(4, device=where)
        for _ in range(4):
            double[1](x)
    double[1](x)
    assert x.tolist() == [32] * 4


def test_no_gradient_passes_a_write_unseen(where):
    x = torch.ones(4, device=where, requires_grad=True)
    for _ in range(4):
        double[1](torch.ones(4, device=where))
    for key in [...] * 4 + [slice(2)]:
        y = x + 1
        earlier = y + 1
        double[1](y if key is ... else y[key])
        assert torch.autograd.grad(earlier.sum(), x, retain_graph=True)[0].tolist() == [1] * 4
        with pytest.raises(RuntimeError, match="kernel changed a tensor in place"):
            y.sum().backward()
    double[1]((y := x + 1).detach())
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1] * 4


@pytest.mark.devices("sim", arch="sm_90")
@pytest.mark.parametrize("wrap", [lambda x: x, tile.asarray], ids=["tensor", "asarray"])
def test_repeated_launches_count_their_writes(device, monkeypatch, wrap):
    """Tensors on the host pose as the GPU's, and nothing is run."""

    def view(library, x):
        dtype = np.dtype(np.float32)
        return ArrayView(x.data_ptr(), (4,), (4,), dtype, x, ordinal=0, stream=0, library=library)

    library = tile.interop.libraries.library_of(torch.ones(1))
    monkeypatch.setattr(Torch, "view", view)
    monkeypatch.setattr(Torch, "uses_gpu", lambda _: False)
    monkeypatch.setattr(library, "current_stream", lambda _: 0)
    monkeypatch.setattr(tile.runtime.drivers.current_driver(), "launch", lambda _: None)
    fresh, x, leaf = copy.replace_hints(), torch.ones(4), torch.ones(4, requires_grad=True)
    with mock.patch.object(definition, "run", wraps=definition.run) as general:
        for needs_gradient in [False] * 4 + [True] * 4:
            out = leaf + 1 if needs_gradient else torch.ones(4)
            fresh[1](x, wrap(out))
            assert (x._version, out._version > 0) == (0, True)
            assert ("WrittenByKernel" in str(out.grad_fn)) == needs_gradient
    assert general.call_count <= 3


def product(a, b, **options):
    return (lambda a, b: kernels.matmul(a, b, **options)), torch.matmul, [a, b]


def same(name, shapes, *options, **keywords):
    def calling(module):
        return lambda x, *more: getattr(module, name)(x, *options, *more, **keywords)

    return calling(kernels), calling(F if hasattr(F, name) else torch), shapes


CASES = {
    "matrices": product((5, 6), (6, 7)),
    "dot": product((6,), (6,)),
    "row": product((6,), (2, 6, 7)),
    "column": product((2, 5, 6), (6,)),
    "shared weights": product((2, 3, 5, 6), (6, 7)),
    "broadcast": product((2, 1, 5, 6), (3, 6, 7)),
    "empty": product((0, 5, 6), (6, 7)),
    "softmax": same("softmax", [(3, 5, 4)], 1),
    "rms_norm": same("rms_norm", [(3, 8), (8,)], (8,), eps=1e-3),
    "bare rms_norm": same("rms_norm", [(3, 2, 4)], (2, 4)),
    "layer_norm": same("layer_norm", [(3, 2, 4), (2, 4), (2, 4)], (2, 4)),
    "bare layer_norm": same("layer_norm", [(8,)], [8]),
    "transpose": same("transpose", [(2, 3, 4)], 0, -1),
    "sum": same("sum", [(2, 3, 4)], (0, -1)),
    "sum that keeps axes": same("sum", [(2, 3)], 1, True),
    "whole sum": same("sum", [(2, 3)]),
    "sum of a scalar": same("sum", [()]),
}


def gradients(function, inputs, pull=None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    pull = torch.randn_like(result) if pull is None else pull.to(result.dtype)
    return torch.autograd.grad(result, inputs, pull), pull


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_gradients(where, name, dtype):
    (ours, theirs, shapes), dtype = CASES[name], getattr(torch, dtype)
    inputs = [torch.randn(shape, device=where).to(dtype) for shape in shapes]
    found, pull = gradients(ours, inputs)
    expected, _ = gradients(theirs, [x.double() for x in inputs], pull)
    for x, ours, exact in zip(inputs, found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (x.shape, dtype)
        assert (ours - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    "dtypes, options, tolerance",
    [
        ("float16 float16", {"out_dtype": tile.float32}, 2e-3),
        ("float32 float32", {"out_dtype": tile.float16}, 1e-6),
        ("float32 float32", {"compute_dtype": tile.tfloat32}, 2e-3),
        ("float32 bfloat16", {"compute_dtype": tile.bfloat16}, 2e-2),
    ],
)
def test_gradients_of_products_that_convert(where, dtypes, options, tolerance):
    inputs = [torch.randn(16, 16, device=where).to(getattr(torch, x)) for x in dtypes.split()]
    found, pull = gradients(lambda a, b: kernels.matmul(a, b, **options), inputs)
    expected, _ = gradients(torch.matmul, [x.double() for x in inputs], pull)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("name", ["shared weights", "softmax", "layer_norm", "rms_norm"])
def test_second_derivatives(name):
    ours, _, shapes = CASES[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


def block(module):
    return lambda x, w: (x + module.rms_norm(x * 2, (64,), w)).square().sum()


@pytest.mark.parametrize("way", ["eager", "compiled", "func"])
def test_a_residual_block(where, way):
    x, w = torch.randn(4, 64, device=where), torch.randn(64, device=where)
    expected, pull = gradients(block(F), [x, w], torch.ones((), device=where))
    if way == "func":
        found = torch.func.grad(block(kernels), (0, 1))(x, w)
    else:
        backend = "inductor" if where == "cuda" else "aot_eager"
        ours = torch.compile(block(kernels), backend=backend) if way != "eager" else block(kernels)
        found, _ = gradients(ours, [x, w], pull)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_operand_of_another_library():
    a, b = torch.ones(2, 3, requires_grad=True), np.full((3, 4), 2, np.float32)
    kernels.matmul(a, b).sum().backward()
    assert (a.grad == 8).all()
    with pytest.raises(TypeError, match="ndarray, which cannot carry gradients"):
        kernels.matmul(b.T, a.T)


def test_only_what_the_backward_pass_needs_is_kept():
    x, frozen = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    middle = x + 1
    results, gone = [kernels.matmul(middle, frozen), kernels.sum(middle)], weakref.ref(middle)
    del middle
    assert gone() is None
    (results[0].relu_().sum() + results[1]).backward(retain_graph=True)
    assert (x.grad == 3).all()
    frozen += 1
    with pytest.raises(RuntimeError, match=CHANGED):
        results[0].sum().backward()


def first(xs):
    return xs[0].clone()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: kernels.paged_attention(y[None, None], y[None, None], v_cache=x[None, None]),
        lambda x, y: tile.differentiable(xs=lambda gradient: gradient)(first)([x]),
        lambda x, y: tile.differentiable(xs=lambda shape: {})(lambda xs: first(xs[0]))([[x]]),
        lambda x, y: kernels.matmul(x, y, compute_dtype=tile.int8, out_dtype=tile.float32),
    ],
)
def test_no_backward_pass_is_an_error(function):
    x = torch.ones(4, 4, requires_grad=True)
    result = function(x, x.detach())
    assert torch.equal(result, function(x.detach(), x.detach()))
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        (result.sum() + x.sum()).backward()


def test_out_takes_no_gradients():
    x, out = torch.ones(2, 2, requires_grad=True), torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="no gradients with out="):
        kernels.matmul(x, x, out)
    assert not out.any()
    with torch.no_grad():
        assert (kernels.matmul(x, x, out) == 2).all()
        assert not kernels.softmax(x).requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_transforms_are_errors():
    x, forward = torch.ones(2, 2), torch.autograd.forward_ad
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(kernels.softmax, (x,), (x,))
    with forward.dual_level(), torch.no_grad():
        assert kernels.sum(x) == 4
        with pytest.raises(NotImplementedError, match="forward-mode"):
            kernels.softmax(forward.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(kernels.softmax)(x)


def test_a_function_of_the_users():
    @tile.differentiable(x=lambda gradient: doubled(gradient))
    def doubled(x):
        double[1](out := x.clone())
        return out

    x = torch.ones(4, requires_grad=True)
    doubled(x).square().sum().backward()
    assert x.grad.tolist() == [8] * 4
    with pytest.raises(TypeError, match="no parameter 'y'"):
        tile.differentiable(x=lambda gradient, y: y)(doubled)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_rules_for_calls_that_give_a_parameter(is_compiled):
    @tile.differentiable(
        x=lambda gradient: gradient, if_given={"y": {"x": lambda gradient, y: gradient * y}}
    )
    def times(x, y=None):
        return x.clone() if y is None else x * y

    def total(x):
        return times(x) + times(x, x.detach())

    x = torch.tensor(3.0, requires_grad=True)
    (torch.compile(total, fullgraph=True, backend="aot_eager") if is_compiled else total)(
        x
    ).backward()
    assert x.grad == 4
    with pytest.raises(TypeError, match="no parameter 'z'"):
        tile.differentiable(if_given={"z": {}})(times)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_second_derivative_through_a_bare_launch_is_an_error(is_mixed):
    @tile.kernel
    def multiply(x, y, out):
        tile.store(out, 0, tile.load(x, 0, 4) * tile.load(y, 0, 4))

    def times(x, y):
        multiply[1](x, y, out := torch.empty_like(x))
        return out

    def of_square(gradient, x):
        return times(x, 1 * gradient) + x * gradient if is_mixed else times(x, 2 * gradient)

    @tile.differentiable(x=of_square)
    def square(x):
        return times(x, x)

    x = torch.full((4,), 3.0, requires_grad=True)
    (first,) = torch.autograd.grad(square(x).sum(), x, create_graph=True)
    assert (first == 6).all()
    with pytest.raises(NotImplementedError, match=r"square\(\) has no second derivative"):
        (first + x).sum().backward()

    slope = torch.func.grad(lambda x: square(x).sum())
    assert (slope(x.detach()) == 6).all()
    with pytest.raises(NotImplementedError, match=r"square\(\) has no second derivative"):
        torch.func.grad(lambda x: slope(x).sum())(x.detach())


@tile.kernel
def multiply(x, y, out):
    tile.store(out, 0, tile.load(x, 0, 4) * tile.load(y, 0, 4))


def times(x, y):
    out = torch.empty_like(x)
    multiply[1](x, y, out)
    return out


@tile.differentiable(
    x=lambda gradient, y: times(gradient, y), y=lambda gradient, x: times(gradient, x)
)
def multiply_in_place(x, y, returns=True):
    multiply[1](x, y, x)
    return x if returns else x.clone()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_that_works_in_place(where, is_compiled):
    def gradient_of(function, y):
        torch.compiler.reset()
        x = torch.ones(4, device=where, requires_grad=True)
        function = torch.compile(function, backend="aot_eager") if is_compiled else function
        function(x, y).sum().backward()
        return x.grad.tolist()

    def own_name(x, y, returns=True):
        z = x * 1
        multiply_in_place(z[:2], y, returns)
        return z

    y = torch.full((4,), 3.0, device=where)
    assert gradient_of(own_name, y) == [3, 3, 1, 1]
    assert gradient_of(lambda x, y: multiply_in_place(x * 1, y), y) == [3] * 4
    with pytest.raises(RuntimeError, match="changed a tensor in place"):
        gradient_of(lambda x, y: own_name(x, y, returns=False), y)
    with pytest.raises(RuntimeError, match="changes `x` in place"):
        gradient_of(lambda x, y: multiply_in_place(x * 1, y), y.requires_grad_())


def test_a_lazily_conjugated_gradient(where):
    ours = tile.differentiable(x=lambda gradient, y: times(gradient, y.conj().resolve_conj()))(
        times
    )
    x, y = torch.randn(2, 4, dtype=torch.complex64, device=where)
    x = x.clone().requires_grad_()
    losses = ((f(x, y).conj() * y).imag.sum() for f in (ours, torch.mul))
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))
