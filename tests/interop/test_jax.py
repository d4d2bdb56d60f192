"""`tile.jax`, on JAX's CPU back end and on its GPU."""

import ctypes
import os
from dataclasses import dataclass

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, increment, run_python, write_script

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU too
jax = pytest.importorskip("jax")
jnp = jax.numpy

from tile.jax import InputOutput, OutputPlaceholder, cutile_call  # noqa: E402
from tile.runtime.launch.general import Launched  # noqa: E402
from tile.runtime.launch.native import Start  # noqa: E402
from tile.runtime.xla.calls import Call  # noqa: E402

pytestmark = pytest.mark.usefixtures("platform")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]), tile.device("cpu"):  # for host arrays
        yield request.param


def like(x):
    return OutputPlaceholder(x.shape, x.dtype)


def numbers(*shape, dtype=np.float32, seed=0):
    """Small and whole, so that sums of them are exact."""
    return jnp.asarray(np.random.default_rng(seed).integers(-4, 5, shape), dtype)


@tile.kernel
def multiply(x, y, out, scale=1):
    i = tile.bid(0)
    tile.store(out, i, tile.load(x, i, 64) * tile.load(y, i, 64) * scale)


def times(x, y, scale=1):
    return cutile_call((tile.cdiv(len(x), 64),), multiply, (x, y, like(x), scale))


def test_subnormals_are_kept_though_xla_drops_them():
    x = np.full(64 * 64, 2.0**-140, np.float32)
    doubled = jax.jit(times)
    for _ in range(3):  # the first run takes another path
        np.testing.assert_array_equal(doubled(jnp.asarray(x), jnp.full(x.shape, 2.0)), 2 * x)


def test_inside_and_outside_jit():
    compiled = jax.jit(lambda x, y: times(x + 1, y, 0.5) - times(y, y, 3))
    for seed, size in enumerate([100, 100, 100, 7, 0]):
        x, y = numbers(size, seed=seed), numbers(size, seed=seed + 9)
        np.testing.assert_array_equal(compiled(x, y), (x + 1) * y / 2 - 3 * y * y)
        np.testing.assert_array_equal(times(x, np.asarray(y)), x * y)


@tile.kernel
def matmul(a, b, c, TM: tile.Constant[int]):
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, 64), tile.float32)
    for k in range(tile.cdiv(a.shape[1], 64)):
        acc = tile.mma(tile.load(a, (i, k), (TM, 64)), tile.load(b, (k, j), (64, 64)), acc)
    tile.store(c, (i, j), acc)


@pytest.mark.parametrize("m, n, k", [(256, 128, 192), (65, 70, 33)])
def test_a_tuned_product_of_transposed_arrays(m, n, k):
    tuned = tile.autotune([{"TM": 64}, {"TM": 128}], quiet=True)(matmul)

    def grid(args):
        return tile.cdiv(args["c"].shape[0], args["TM"]), tile.cdiv(n, 64)

    @jax.jit
    def product(a, b):
        return cutile_call(grid, tuned, (a.T, b, OutputPlaceholder((m, n), tile.float32))).T

    for seed in range(3):
        a, b = (numbers(k, x, dtype=jnp.bfloat16, seed=seed) for x in (m, n))
        expected = np.asarray(b, np.float32).T @ np.asarray(a, np.float32)
        np.testing.assert_array_equal(product(a, b), expected)


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
def test_the_handler_gives_machine_code_its_words(monkeypatch):
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
    def start(words, table):
        seen.append([table, *words[:14]])
        return 0

    def run(translation, arguments, *_):
        return Launched(
            translation,
            arguments,
            lambda: Start(ctypes.cast(start, ctypes.c_void_p).value, 5, start),
        )

    monkeypatch.setattr("tile.runtime.xla.calls.run", run)
    compiled, x, y = jax.jit(lambda x, y: times(x, y, -13)), numbers(130), numbers(130, seed=1)
    compiled(y, x).block_until_ready()
    out = compiled(x, y).block_until_ready()
    arrays = [word for each in (x, y, out) for word in (each.unsafe_buffer_pointer(), 130, 4)]
    assert seen == [[5, 3, 1, 1, 0, *arrays, -13]]


def test_later_runs_need_no_python(monkeypatch):
    compiled, x = jax.jit(lambda x: times(x, x, 11)), numbers(300)
    compiled(x).block_until_ready()
    monkeypatch.delattr(Call, "serve")
    np.testing.assert_array_equal(compiled(x + 1), (x + 1) ** 2 * 11)


@dataclass(frozen=True)
class Pair:
    total: object
    largest: object


@tile.kernel
def summarise(arrays, outputs, count):
    pair, (step,) = outputs
    total, largest = tile.load(pair.total, 0, 8), tile.full((8,), -99, tile.float32)
    for i in range(len(arrays)):
        total += tile.load(arrays[i], 0, 8) * tile.load(step, (), ())
        largest = tile.maximum(largest, tile.load(arrays[i], 0, 8))
    tile.store(pair.total, 0, total)
    tile.store(pair.largest, 0, largest + count)


def test_groups_and_updates():
    def run(x, y, step):
        return cutile_call(1, summarise, ([x, y], (Pair(InputOutput(x), like(x)), (step,)), 2))

    x, y = numbers(8), numbers(8, seed=1)
    expected = x + 3 * (x + y), jnp.maximum(x, y) + 2
    for function in [run, *[jax.jit(run)] * 2]:
        np.testing.assert_array_equal(function(x, y, jnp.float32(3)), expected)
    np.testing.assert_array_equal(x, numbers(8))


@tile.kernel
def write_then_read(target, source, out):
    tile.store(target, 0, tile.full((8,), 9, target.dtype))
    tile.store(out, 0, tile.load(source, 0, 8))


def test_an_input_keeps_its_value_while_its_update_is_written():
    def run(x):
        y = x + 1
        return cutile_call(1, write_then_read, (InputOutput(y), y, like(y)))

    for _ in range(2):
        np.testing.assert_array_equal(jax.jit(run)(numbers(8)), [np.full(8, 9), numbers(8) + 1])


def test_loops_and_donation():
    def step(_, x):
        return cutile_call(2, increment, (InputOutput(x), 2))

    run = jax.jit(lambda x: jax.lax.fori_loop(0, 5, step, x), donate_argnums=0)
    np.testing.assert_array_equal(run(numbers(100)), numbers(100) + 10)


def test_custom_vjp_and_vmap():
    product = jax.custom_vjp(lambda x, y: times(x, y))
    product.defvjp(
        lambda x, y: (times(x, y), (x, y)), lambda s, g: (times(g, s[1]), times(g, s[0]))
    )
    x, y = numbers(3, 70), numbers(70, seed=1)

    def gradients(function):
        loss = jax.grad(lambda x, y: (function(x, y) ** 2).sum(), (0, 1))
        return jax.jit(jax.vmap(loss, (0, None)))(x, y)

    np.testing.assert_array_equal(gradients(product), gradients(jnp.multiply))
    bumped = jax.vmap(lambda row: cutile_call(1, increment, (InputOutput(row),)), 1, 1)(x)
    np.testing.assert_array_equal(bumped, x + 1)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: times(x, x).sum())(y)


GAIN = 1


def test_each_trace_has_the_globals_of_its_time(monkeypatch):
    @tile.kernel
    def amplify(x, out):
        tile.store(out, 0, tile.load(x, 0, 8) * GAIN)

    def run(x):
        return cutile_call(1, amplify, (x, like(x)))

    x = numbers(8)
    early = jax.jit(run).lower(x).compile()
    monkeypatch.setitem(globals(), "GAIN", 3)
    np.testing.assert_array_equal([run(x), early(x)], [3 * x, x])


def test_mistakes():
    x = numbers(8)
    with pytest.raises(ValueError, match="argument 'out' is a JAX array, which cannot change"):
        cutile_call(1, copy, (x, x))
    with pytest.raises(TypeError, match="grid must be an integer"):
        jax.jit(lambda n: cutile_call(n, copy, (x, like(x))))(1)
    with pytest.raises(TypeError, match="argument 'TILE'"):
        jax.jit(lambda n: cutile_call(1, copy, (x, like(x), n)))(8)
    with pytest.raises(TypeError, match="not a kernel"):
        cutile_call(1, print, ())
    with pytest.raises(TypeError, match="not a DeviceArray"):
        cutile_call(1, copy, (tile.empty(8, np.float32), like(x)))


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
def test_a_failed_assertion_is_an_error_of_the_computation():
    @tile.kernel
    def check(x, out):
        tile.assert_(tile.load(x, 0, 4) > 0, "not positive")
        tile.store(out, 0, tile.load(x, 0, 4))

    run = jax.jit(lambda x: cutile_call(1, check, (x, like(x))))
    for _ in range(2):
        with pytest.raises(Exception, match="not positive"):
            run(-jnp.ones(4)).block_until_ready()
        assert run(jnp.ones(4)).sum() == 4


@pytest.mark.parametrize("platform", ["cpu"], indirect=True)
@pytest.mark.timeout(120)
def test_a_program_may_end_with_launches_pending(tmp_path):
    script = """
        import jax
        from tests.runtime.common import copy
        from tile.jax import OutputPlaceholder, cutile_call

        @jax.jit
        def late(a):
            return cutile_call(1, copy, ((a @ a @ a)[0], OutputPlaceholder(64, a.dtype)))

        late(jax.numpy.ones((1000, 1000)))
        print("ended")
    """
    assert (
        run_python(write_script(tmp_path / "script.py", script), JAX_PLATFORMS="cpu") == "ended\n"
    )
