"""What the CPU back end does differently from the interpreter: fusion, buffers and vectors."""

from unittest import mock

import numpy as np
import pytest

import tile
from tests.native.support import agree, wholly_native
from tests.ops.harness import assert_same, evaluate, small_numbers
from tile.dtypes import Kind
from tile.ir.builder import emit
from tile.library.elementwise.defining import in_float64
from tile.lowering.cpu import compiler
from tile.ops.pointwise import Elementwise, Llvm, Ptx, ScalarFunction, libdevice


def test_a_load_keeps_what_it_read_when_its_array_changes():
    def shuffle(x, y, n):
        before = tile.load(x, 0, 64)
        tile.store(x, offset=1, tile=before + 1)
        kept = tile.load(x, 1, 64)
        for i in range(n):
            tile.store(y, i, kept + before[::-1])
            tile.scatter(x, tile.arange(128), i)

    agree(shuffle, 1, small_numbers(128), np.zeros(192, np.float32), 3)

    x = np.arange(130, dtype=np.float32)
    tile.kernel(lambda a, b: tile.store(b, 0, tile.load(a, 0, 128) * 2))[1](x[:128], x[2:])
    assert x.tolist() == [0, 1, *range(0, 256, 2)]


@pytest.mark.parametrize("size", [24, 100, 256])
def test_carried_tiles_change_at_once(size):
    def advance(x, n):
        a, b, c, d = tuple(tile.load(x, (k, 0), (1, size)) for k in tile.static_iter(range(4)))
        e = a
        for _ in range(n):
            grown = c + 1
            a, b, c, d, e = b, a, grown, d[:, ::-1] + c, e + e.sum()
        tile.store(x, (0, 0), tile.cat((a - b, c, d, e), 0))

    agree(advance, 1, small_numbers((4, size), np.int32), 3)


def test_a_product_may_take_its_own_sum():
    def square(x, n):
        acc = other = tile.load(x, (0, 0), (80, 80))
        for _ in range(n):
            acc, other = tile.mma(acc, acc, acc) % 3, tile.mma(other % 2, other % 2, other.T)
        tile.store(x, (0, 0), acc + other)

    agree(square, 1, small_numbers((80, 80), limit=2), 2)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 5), (7, 83, 3), (70, 1, 33), (13, 130, 20)])
@pytest.mark.parametrize("order", "CF")
def test_products_of_any_shape_and_layout(m, n, k, order):
    def multiply(a, b, c):
        x, y = tile.load(a, (0, 0), (m, k)), tile.load(b, (0, 0), (k, n))
        tile.store(c, (0, 0), tile.mma(x, y, tile.load(c, (0, 0), (m, n)) * 2))

    shapes = (m, k), (k, n), (m, n)
    agree(multiply, 1, *(np.asarray(small_numbers(each), order=order) for each in shapes))


def test_a_deep_sum_of_bytes_saturates():
    def multiply(a, out):
        x = tile.load(a, (0, 0), (2, 40000))
        tile.store(out, (0, 0), tile.mma(x, x.T, tile.full((2, 2), -(2**30), tile.int32)))

    _, out = agree(multiply, 1, np.full((2, 40000), 255, np.uint8), np.zeros((2, 2), np.int32))
    assert (out == 255 * 255 * 40000 - 2**30).all()


def test_folds_beside_a_short_axis():
    def pull(x, out):
        points = tile.load(x, (0, 0), (37, 3))
        apart = points[None] - points[:, None]
        weighted = apart * tile.sum(apart * apart, -1, keepdims=True)
        tile.store(out, (0, 0), weighted.sum(1) + tile.cumsum(points, 0) + apart.max(0))

    agree(pull, 1, small_numbers((37, 3)), np.zeros((37, 3), np.float32))


def test_a_sum_that_is_taken_in_two_dtypes():
    def total(pixels, narrow, wide):
        n = tile.load(pixels, 0, 100).sum()
        squares = (tile.arange(100) * 0.5 * tile.arange(100)).sum()
        tile.store(narrow, 0, n.astype(narrow.dtype) + squares.astype(tile.float32))
        tile.store(wide, 0, tile.where(n, n.astype(tile.float64), 1) + squares.astype(tile.float64))

    agree(total, 1, np.full(100, 201, np.uint8), np.zeros(1, np.float32), np.zeros(1))


def test_any_byte_but_zero_is_true():
    def copy(x, y, z):
        tile.store(y, 0, tile.load(x, 0, 64))
        tile.store(z, 0, tile.load(x, 0, 32))
        tile.atomic_and(x, tile.arange(64), True)

    x = np.arange(50, dtype=np.uint8).view(np.bool_)
    y, z = np.zeros(50, np.bool_), np.zeros(64, np.bool_)
    tile.kernel(copy)[1](x, y, z[::2])
    for result in (x, y, z[::2]):
        assert result.view(np.uint8).tolist() == [0] + [1] * (len(result) - 1)


@pytest.mark.parametrize("start", [-(2**62), -(2**33), -70, -3, 90, 2**31 - 5, 2**32, 2**62])
def test_positions_far_from_an_array(start):
    x, out = np.arange(1, 101, dtype=np.int32), np.zeros((3, 48), np.int32)
    far[1](x, out, start)
    expected = [i + 1 if 0 <= i < 100 else 0 for i in range(start, start + 48)]
    wrapped = (np.arange(48) + start % 2**32).astype(np.int32)
    assert out[0].tolist() == expected and out[1].tolist() == list(np.sign(expected))
    assert out[2].tolist() == np.where((wrapped >= 0) & (wrapped < 100), wrapped + 1, 0).tolist()


@tile.kernel
def far(x, out, start: tile.ScalarInt64):
    inside = tile.in_bounds(x, offset=start, shape=48)
    tile.store(out, (0, 0), tile.load(x, offset=start, shape=48, mask=inside)[None])
    tile.store(out, (1, 0), inside.astype(tile.int32)[None])
    tile.store(
        out, (2, 0), tile.gather(x, tile.wrapping_add(tile.int32(start), tile.arange(48)))[None]
    )


def test_broken_promises_touch_nothing_outside():
    def promise(x, out):
        tile.store(out, 1, tile.load(x, 9, 32, check_bounds=False) + 1, check_bounds=False)
        tile.scatter(out, tile.arange(32) * 1000, 7, check_bounds=False)

    memory = np.zeros(1 << 16, np.float32)
    tile.kernel(promise)[1](np.ones(8, np.float32), memory[:40])
    assert memory[:40].tolist() == [7] + [0] * 31 + [1] * 8 and not memory[40:].any()


@pytest.mark.parametrize("bins", [(5, 7), (300, 300)], ids=["for each thread", "shared"])
def test_a_histogram(bins):
    def count(places, weights, out):
        at, weight = (
            tile.load(places, (tile.bid(0), 0), (100, 2)),
            tile.load(weights, tile.bid(0), 100),
        )
        tile.atomic_add(out, (at[:, 0], at[:, 1]), weight, mask=weight != 3)

    places, weights = small_numbers((50000, 2), np.int32), small_numbers(50000, np.int64, seed=1)
    out, expected = np.ones(bins, np.int64).T, np.ones(bins, np.int64).T
    counted = (weights != 3) & ((places >= 0) & (places < out.shape)).all(1)
    np.add.at(expected, tuple(places[counted].T), weights[counted])
    with tile.device("cpu", threads=3):
        tile.kernel(count)[500](places, weights, out)
    assert_same(out, expected)


def _applied(function, *inputs):
    return evaluate(
        lambda *x: tile.Tile(emit(Elementwise(function, tuple(y.value for y in x)))), *inputs
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_function_needs_no_code_of_its_own(dtype):
    code = Llvm("""
        $root = call $T @__nv_cbrt$f($T $x)
        $size = call $T @llvm.fabs.$suffix($T $y)
        $is_small = fcmp olt $T $size, 2.5
        select i1 $is_small, $T $root, $T -1.0
    """)
    widened = ScalarFunction(
        "widened", lambda x, y: np.where(abs(y) < 2.5, np.cbrt(x), -1), {Kind.FLOAT: code}
    )
    gpu = {tile.float32: Ptx("sin.approx.f32 $r, $x"), tile.float64: libdevice("cbrt")}
    wide = ScalarFunction("wide", in_float64(np.cbrt), gpu)
    unknown = ScalarFunction("unknown", in_float64(np.cbrt), {Kind.FLOAT: libdevice("no_such")})
    roots = small_numbers(40, dtype)
    with wholly_native():
        assert np.allclose(_applied(widened, roots**3, roots), np.where(abs(roots) < 3, roots, -1))
        assert np.allclose(_applied(wide, roots**3), roots)
    assert np.allclose(_applied(unknown, roots**3), roots)


def test_nested_short_sums_take_little_code():
    def total(x):
        tile.store(x, 0, tile.load(x, 0, 2**11).reshape((2,) * 11).sum())

    with mock.patch.object(compiler, "compile_to_object", wraps=compiler.compile_to_object) as spy:
        agree(total, 1, small_numbers(2**11, np.int32))
    assert spy.call_args.args[0].count("\n") < 2000
