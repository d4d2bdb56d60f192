"""Launches and ready kernels as operations of one graph, under `torch.compile(fullgraph=True)`."""

import functools
import runpy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, copy_2d, double, increment, run_python, write_script
from tile import kernels

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Compiler:
    """Compiles functions whole, and counts the graphs."""

    def __init__(self, backend, device, mode=None):
        self.backend, self.device, self.mode = backend, device, mode

    def __call__(self, function, fullgraph=True, **options):
        options |= {"mode": self.mode} if self.mode else {"backend": self.backend}
        return torch.compile(function, fullgraph=fullgraph, **options)

    @property
    def graphs(self):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def numbers(self, *shape, **options):
        """Small and whole, so that sums of them are exact."""
        return torch.randint(-4, 5, shape, device=self.device, dtype=torch.float32, **options)

    def agrees(self, function, *inputs, **options):
        """With the function itself, in its results and in what it leaves in its arguments."""
        compiled = self(function, **options)
        for arguments in inputs:
            ours, theirs = (
                [x.clone() if torch.is_tensor(x) else x for x in arguments] for _ in "ab"
            )
            torch.testing.assert_close(compiled(*ours), function(*theirs))
            torch.testing.assert_close(*([*filter(torch.is_tensor, x)] for x in (ours, theirs)))


def fixture_of(*kinds):
    @pytest.fixture(params=kinds)
    def fixture(request):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        backend, device, *mode = request.param.split()
        return Compiler(backend, device, *mode)

    return fixture


ON_GPU = [
    pytest.param(each, marks=pytest.mark.cuda)
    for each in ("inductor cuda", "inductor cuda reduce-overhead")
]
compiler = fixture_of("aot_eager cpu", *ON_GPU)
inductor = fixture_of("inductor cpu", *ON_GPU)  # which is slow, so few tests use it


def grid(args):
    return tile.cdiv(args["x"].shape[0], args["TILE"])


tuned_copy = tile.autotune([{"TILE": 16}, {"TILE": 64, "warps": 2}], quiet=True)(copy)
double_first_block = double[1]


@dataclass(frozen=True)
class Terms:
    arrays: list
    weight: float
    change: object = None


@tile.kernel
def add_terms(terms, out, count, *, dtype=tile.float32):
    total = tile.zeros((64,), dtype)
    for i in range(len(terms.arrays)):
        total += tile.load(terms.arrays[i], tile.bid(0), 64).astype(dtype)
    total = total if terms.change is None else terms.change(total)
    tile.store(out, tile.bid(0), (total * terms.weight + count).astype(out.dtype))


def every_kind_of_launch(x, state):
    n, stream = len(x), torch.cuda.current_stream() if x.is_cuda else None
    a, b, c, d = (torch.empty_like(x) for _ in range(4))
    copy[(n + 63) // 64](x, a)
    double_first_block(a)
    tile.launch(stream, (tile.cdiv(n, 32),), copy, (a, b, 32))
    tuned_copy[lambda args: tile.cdiv(n, args["TILE"])](b, out=c)
    increment[grid](c[3::2], np.float32(2), TILE=16)
    terms = Terms([a, c], 0.5, lambda total: total * total)
    add_terms[tile.cdiv(n, 64)](terms, d, n, dtype=torch.float64)
    with tile.scratch(x, (2, n), tile.float32) as rows:
        copy_2d[1, tile.cdiv(n, 8)](x.expand(2, n), rows)
        columns = tile.empty_like(x, (n, 2))
        copy_2d[1, tile.cdiv(n, 8)](rows, columns.T)
    increment[1](state[1], n)
    return a, c, d, columns


def test_any_size_shares_one_graph(inductor):
    inputs = [(inductor.numbers(n), inductor.numbers(3, 5)) for n in (100, 100, 100, 128, 77, 201)]
    inductor.agrees(every_kind_of_launch, *inputs, dynamic=True)
    assert inductor.graphs == 1


@tile.kernel
def multiply(x, y, out):
    i = tile.bid(0)
    tile.store(out, i, tile.load(x, i, 64) * tile.load(y, i, 64))


def times(x, y):
    out = torch.empty(x.shape, device=x.device)
    multiply[tile.cdiv(x.numel(), 64)](x.reshape(-1), y.reshape(-1), out.view(-1))
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        context.save_for_backward(x, y)
        return times(x, y)

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        return times(gradient, y), times(gradient, x)


@tile.differentiable(
    x=lambda gradient, y, k: times(gradient, y) * k, y=lambda gradient, x, k: times(gradient, x) * k
)
def product(x, y, k=2):
    return times(x, y) * k


def network(ours, theirs, x, weight, gain):
    """`ours` has the ready kernels' names, and `theirs` two products."""
    h = ours.rms_norm(ours.matmul(x, weight), (24,), gain)
    h = theirs[0](h, ours.softmax(ours.layer_norm(h, [24], gain, gain, eps=1e-3), -1))
    return ours.sum(ours.transpose(theirs[1](h, h), 1, 2), dim=(0, 2))


def test_training(compiler):
    names = {x: getattr(F, x) for x in ("rms_norm", "layer_norm", "softmax")}
    plain = SimpleNamespace(**names, matmul=torch.matmul, sum=torch.sum, transpose=torch.transpose)
    compiled = compiler(lambda *x: network(kernels, (Product.apply, product), *x), dynamic=True)
    for tokens in (7, 7, 7, 33):
        shapes = (2, tokens, 16), (16, 24), (24,)
        inputs = [torch.randn(x, device=compiler.device, requires_grad=True) for x in shapes]
        results = compiled(*inputs), network(plain, (torch.mul, lambda x, y: 2 * x * y), *inputs)
        found, expected = ((x, *torch.autograd.grad(x.square().sum(), inputs)) for x in results)
        for one, other in zip(found, expected, strict=True):
            assert (one - other).norm() <= 1e-4 * other.norm()
    assert compiler.graphs == 1


def test_inductor_trains_and_its_cache_runs_the_present_kernels(tmp_path, monkeypatch, capsys):
    """Each process has other kernels of the same names. The second imports PyTorch after us."""
    script = """
        import sys
        import tile

        GAIN = int(sys.argv[1])

        @tile.kernel
        def amplify(x, out, change):
            tile.store(out, (0, 0), change(tile.load(x, (0, 0), (4, 4))))

        def amplified(x):
            amplify[1](x, out := x.new_empty(x.shape), lambda x: x * GAIN)
            return out

        import torch

        class Amplify(torch.autograd.Function):
            forward = staticmethod(lambda context, x: amplified(x))
            backward = staticmethod(lambda context, gradient: amplified(gradient))

        @torch.compile(fullgraph=True)
        def layer(x, weight):
            return Amplify.apply(tile.kernels.matmul(x, weight))

        @torch.compile(fullgraph=True)
        def same_in_each_process(x):
            return tile.kernels.matmul(x, x, epilogue=lambda acc: acc * GAIN)

        x = torch.ones(4, 4, requires_grad=True)
        (result := layer(x, torch.eye(4))).backward(torch.ones(4, 4))
        print(result[0, 0].item(), x.grad[0, 0].item(), same_in_each_process(x.grad).max().item())
    """
    path = write_script(tmp_path / "script.py", script)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sys.argv", [path, "2"])
    runpy.run_path(str(path))
    assert capsys.readouterr().out == "2.0 2.0 32.0\n"
    assert run_python(path, 3) == "3.0 3.0 108.0\n"


def test_ready_kernels_with_options(compiler):
    def layer(x, weight, bias, total):
        h = kernels.matmul(
            x, weight, epilogue=lambda acc, b, n: acc + b + n, epilogue_args=(bias, len(x))
        )
        kernels.matmul(h.T, x, out=total[:, 1:], compute_dtype=tile.float64)
        q = h.view(1, -1, 2, 8).transpose(1, 2)
        mixed = kernels.attention(q, q, q, causal=True, scale=0.1)
        kernels.attention(mixed, q, q, out=mixed)
        return mixed, kernels.matmul(x, weight[:, 0], out_dtype=torch.float16), kernels.sum(x > 0)

    shapes = (12, 16), (16,), (16, 13)
    inputs = [[compiler.numbers(*x) for x in ((n, 12), *shapes)] for n in (5, 5, 5, 70)]
    compiler.agrees(layer, *inputs, dynamic=True)
    assert compiler.graphs == 1


@tile.kernel
def write_then_read(target, source, out):
    tile.store(target, 0, tile.full((8,), 9, target.dtype))
    tile.store(out, 0, tile.load(source, 0, 8))


def test_arguments_that_share_memory(compiler):
    def shifted(x):
        y, out = x + 1, x.new_empty(8)
        before = y.clone()
        write_then_read[1](y[:8], y[4:], out)
        write_then_read[1](x[2:], x[:8], x[8:])
        multiply[1](y, y, y)
        return before, y, out

    compiler.agrees(shifted, [compiler.numbers(16)])

    def inner(x):
        double[1](x[2:6])
        copy_2d[1, 1](x[:4].view(2, 2), x[6:].view(2, 2).T)

    compiled, whole = compiler(inner), compiler.numbers(20)
    expected = whole.clone()
    for start in (4, 0, 8):
        compiled(whole[start : start + 10])
        inner(expected[start : start + 10])
    assert torch.equal(whole, expected)

    def detached(x):
        write_then_read[1]((y := x + 1).detach(), y, x)

    with pytest.raises(Exception, match="views of one tensor"):
        compiler(detached)(compiler.numbers(8))
    compiler.agrees(detached, [compiler.numbers(8)], fullgraph=False)


def test_inductor_keeps_copies_and_old_values_apart_from_what_is_written(inductor):
    def run(x, state):
        copy_of_slice, out = x[4:12].clone(), x.new_empty(8)
        double[1](copy_of_slice)
        write_then_read[1]((source := x[:8] * 5).clone(), source, out)
        old = state * 3
        copy[1](old + 1, state)
        return copy_of_slice + x[4:12], out, old + state

    compiled, whole = inductor(run), inductor.numbers(20)
    for start in (4, 4, 0):
        x, state = whole[start : start + 16], inductor.numbers(8)
        torch.testing.assert_close(compiled(x, state.clone()), run(x, state))


SIDE, settings = 0, SimpleNamespace(value=1)


@tile.kernel
def put_on_a_side(left, right):
    tile.store(
        (left, right)[SIDE], 0, tile.full((4,), tile.static_eval(settings.value), left.dtype)
    )


def sides(x):
    put_on_a_side[1](left := x.clone(), right := x.clone())
    return left, right


def test_globals_that_change(compiler, monkeypatch):
    compiled, x = compiler(sides), compiler.numbers(4)
    for side, value in [(0, 1), (0, 5), (1, 5), (0, 1)]:
        monkeypatch.setitem(globals(), "SIDE", side)
        monkeypatch.setattr(settings, "value", value)
        for _ in range(3):
            torch.testing.assert_close(compiled(x), sides(x))
    assert compiler.graphs == 3


def set_global(x):
    global SIDE
    SIDE = 1
    found = sides(x)
    SIDE = 0
    return found


def set_attribute(x):
    settings.value = 7
    found = sides(x)
    settings.value = 1
    return found


@pytest.mark.parametrize("function", [set_global, set_attribute])
def test_a_function_that_changes_what_its_kernel_reads(compiler, function):
    compiler.agrees(function, [compiler.numbers(4)], fullgraph=False)


def test_constants_that_look_alike(compiler):
    def adding(amount):
        @tile.kernel
        def add(x):
            tile.store(x, 0, tile.load(x, 0, 4) + amount)

        return add, lambda total: total + amount

    def run(x, kernel, change):
        kernel[1](x)
        add_terms[1](Terms([x], 1.0, change), x, 0)
        return x + 0

    (one, plus_one), (two, plus_two), x = adding(1), adding(2), compiler.numbers(4)
    compiler.agrees(run, (x, one, plus_one), (x, two, plus_one), (x, one, plus_two))


@dataclass(frozen=True)
class Scaling:
    factor: float
    twice = double

    @tile.kernel
    def apply(self, x):
        tile.store(x, 0, tile.load(x, 0, 4) * self.factor)


def test_kernels_of_a_class(compiler):
    def run(x, scaling):
        scaling.apply[1](y := x + 1)
        scaling.twice[1](y)
        tile.launch(None, (1,), Scaling(5.0).apply, [y])
        return y

    compiler.agrees(run, *((compiler.numbers(4), Scaling(factor)) for factor in (2.0, 3.0)))


@tile.kernel
def put_by_constant(left, right, side: tile.Constant[int]):
    tile.store((left, right)[side - 2], 0, tile.zeros((4,), left.dtype))


def test_numbers_that_change(compiler):
    def run(x, side, amount):
        put_by_constant[1](left := x.clone(), right := x.clone(), side)
        increment[1](left, amount)
        return left, right

    x = compiler.numbers(4)
    compiler.agrees(run, *((x, 2 + step % 2, 0.1 * step) for step in range(20)))


def test_gradients_that_are_missing_fail_only_in_the_backward_pass(compiler):
    def overwritten(x):
        double[1]((y := x + 1).view(-1))
        return y

    x = compiler.numbers(1, 1, 4, 8, requires_grad=True)
    for function, reason in [
        (overwritten, "changed a tensor in place"),
        (lambda x: kernels.paged_attention(x, x, x), "no backward pass"),
    ]:
        result = compiler(function)(x)
        torch.testing.assert_close(result, function(x))
        with pytest.raises(RuntimeError, match=reason):
            result.sum().backward()


def test_a_write_to_a_saved_tensor_is_noticed(compiler):
    def spoiled(x):
        result = x * (factor := torch.ones_like(x))
        double[1](factor)
        return result

    with pytest.raises(Exception, match="modified by an inplace operation"):
        compiler(spoiled)(compiler.numbers(4, requires_grad=True)).sum().backward()


def test_a_kernel_that_only_checks_still_runs():
    @tile.kernel
    def check(x):
        tile.assert_(tile.load(x, 0, 4) > 0, "not positive")

    def checked(x):
        check[1](x)
        return x

    with pytest.raises(tile.TileAssertionError, match="not positive"):
        torch.compile(checked, fullgraph=True)(-torch.ones(4))


def test_errors_are_those_of_a_plain_call():
    def wrong(x):
        copy[1](x, x[None])

    with pytest.raises(tile.TileTypeError):
        torch.compile(wrong, backend="eager")(torch.ones(4))
    with pytest.raises(ValueError, match="inner sizes 4 and 3"):
        torch.compile(lambda x: kernels.matmul(x, x), backend="eager")(torch.ones(3, 4))


def test_a_wrapper_of_ours_is_not_passed_over():
    @functools.wraps(kernels.softmax)
    def doubled(x):
        return kernels.softmax(x) * 2

    compiled = torch.compile(lambda x: doubled(x), backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [1, 1]
    assert torch.compile(kernels.sum, backend="eager", fullgraph=True)(torch.ones(2)) == 2


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            tuned_copy[grid](x, out := torch.empty_like(x))
            increment[grid](out, x.shape[0])
            return kernels.softmax(out) + out

    sizes = [{0: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(Model(), (torch.ones(70),), dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(x := torch.randn(130)), Model()(x))


def test_compiling_for_tensors_with_no_memory():
    def arguments(**place):
        x = torch.empty(64, 130, dtype=torch.bfloat16, **place)
        return x[:, 1:], x.T

    expected = copy_2d.compile(*arguments()).ptx
    assert copy_2d.compile(*arguments(device="meta")).ptx == expected
    with torch._subclasses.FakeTensorMode():
        assert copy_2d.compile(*arguments()).ptx == expected
    apart = [torch.empty(64, device="meta") for _ in range(2)]
    assert tuned_copy.compile(*apart).ptx == tuned_copy.compile(torch.ones(64), torch.ones(64)).ptx


@pytest.mark.cuda
def test_a_cuda_graph_replays_with_no_host_code(monkeypatch):
    def layer(x, weight):
        h = kernels.matmul(x, weight)
        tuned_copy[grid](h.view(-1), flat := h.new_empty(h.numel()))
        increment[grid](flat, 0.5)
        return kernels.rms_norm(flat.view_as(h), (64,), eps=1e-3)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    weight = torch.randn(4096, 64, device="cuda", dtype=torch.bfloat16)

    def check():
        for tokens in (40, 136):
            x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(x, weight), layer(x, weight))

    for _ in range(3):
        check()
    monkeypatch.setattr("tile.runtime.tracing.operators._calls", {})
    check()


@pytest.mark.cuda
def test_streams():
    def on(stream, x):
        tile.launch(stream(), (1,), double, (y := x + 1,))
        return y

    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    current, whole = torch.cuda.current_stream(), functools.partial(torch.compile, fullgraph=True)
    for stream in (lambda: torch.cuda.current_stream().cuda_stream, lambda: current, lambda: 0):
        torch.compiler.reset()
        assert whole(on, backend="aot_eager")(stream, x).sum() == 32
    with pytest.raises(Exception, match="other than the current one"):
        whole(on, backend="aot_eager")(lambda: side, x)
    assert torch.compile(on, backend="aot_eager")(lambda: side, x).sum() == 32
    with torch.cuda.stream(side):
        assert whole(on, backend="aot_eager")(lambda: side, x).sum() == 32
