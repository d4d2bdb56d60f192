"""A broadcast that only feeds reductions is never built, and elements that meet share a thread."""

import numpy as np
import pytest

import tile
from tests.lowering.support import Int, assert_agrees, whole

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def forces(a, b):
    apart = b[None] - a[:, None]
    return (apart * ((apart * apart).sum(-1, keepdims=True) + 1)).sum(1)[:, 0]


def separate_components(a, b):
    dx, dy = (b[None, :, k] - a[:, None, k] for k in (0, 1))
    first = (dx * (dx * dx + dy * dy)).sum(1) * 2
    return first + (dy * (dx * dx + dy * dy)).max(1)


def nearest(a, b):
    return ((a[:, None] - b) ** 2).sum(-1).argmin(1)


def one_after_another(a, b):
    scores = a[:, 0, None] * b[:, 1]
    return (scores - scores.max(1, keepdims=True)).sum(1)


def in_order(a, b):
    def later_if_odd(earlier, later):
        return tile.where(later % 2 == 1, later, earlier)

    return tile.reduce(a[:, 0, None] + b[:, 1] * tile.arange(b.shape[0]), 1, later_if_odd, 0)


def min_plus(a, b):
    best = tile.full((a.shape[0], 8), 1, a.dtype)
    best = tile.minimum(best, (a[:, 0, None, None] * b[:, 0, None] + tile.arange(8) - 3).min(1))
    return best.sum(1)


def kernel_of(function):
    @tile.kernel
    def pairs(a, b, out, M: Int, N: Int):
        result = function(tile.load(a, (0, 0), (M, 3)), tile.load(b, (0, 0), (N, 3)))
        tile.store(out, 0, result.astype(out.dtype))

    return pairs


def is_fused(kernel, *arguments):
    return "operand is never built" in kernel.compile(*arguments, arch="sm_90").explain()


@pytest.mark.parametrize(
    "function", [forces, separate_components, nearest, one_after_another, in_order, min_plus]
)
@pytest.mark.parametrize(("m", "n"), [(128, 16), (50, 22)])
def test_pairs(device, function, m, n):
    kernel = kernel_of(function)
    a, b, out = whole(m, 3, dtype=np.float32), whole(n, 3, dtype=np.float32), np.zeros(m)
    assert_agrees(kernel, 1, a, b, out, m, n)
    assert is_fused(kernel, a, b, out, m, n)


@pytest.mark.parametrize("propagate_nan", [False, True])
def test_the_first_extreme_among_nans_and_infinities(device, propagate_nan):
    @tile.kernel
    def place(a, b, out):
        products = tile.load(a, 0, 64)[:, None] * tile.load(b, 0, 16)
        tile.store(out, 0, tile.argmax(products, 1, propagate_nan=propagate_nan))

    a, b = whole(64, dtype=np.float32), whole(16, dtype=np.float32)
    a[:3], b[[3, 9]] = (np.nan, np.inf, -np.inf), np.inf
    assert_agrees(place, 1, a, b, np.zeros(64, np.int32))
    assert place.compile(a, b, np.zeros(64, np.int32), arch="sm_90").schedule.count("for(") <= 1


def test_pairs_that_are_stored_are_built_once(device):
    @tile.kernel
    def both(a, table, sums):
        x = tile.load(a, 0, 32)
        products = x[:, None] * x
        tile.store(table, (0, 0), products)
        tile.store(sums, 0, products.sum(1))

    arguments = whole(32, dtype=np.float32), np.zeros((32, 32)), np.zeros(32)
    assert_agrees(both, 1, *arguments)
    assert not is_fused(both, *arguments)


def test_a_batch_of_small_matrices_has_a_thread_each(device):
    @tile.kernel
    def eliminate(a):
        x = tile.load(a, (0, 0, 0), (32, 4, 4))
        for k in range(4):
            x += x[:, :, k, None] * x[:, None, k, :] % 3
        tile.store(a, (0, 0, 0), x)

    a = whole(32, 4, 4, dtype=np.int32)
    assert_agrees(eliminate, 1, a)
    assert "shfl" not in eliminate.compile(a, arch="sm_90").ptx


def test_butterflies_change_their_layout_only_now_and_then(device):
    @tile.kernel
    def hadamard(a):
        x = tile.load(a, (0, 0), (4, 256))[:, None]
        for stage in range(8):
            low, high = x[:, :, : 128 >> stage], x[:, :, 128 >> stage :]
            x = tile.cat((low + high, low - high), 1)
        tile.store(a, (0, 0), x[:, :, 0])

    a = whole(4, 256, dtype=np.float32)
    assert_agrees(hadamard, 1, a)
    ptx = hadamard.compile(a, arch="sm_90").ptx
    assert "shfl" not in ptx and ptx.count("add.rn.f32") + ptx.count("sub.rn.f32") == 8 * 16


def test_a_tile_that_a_loop_only_reads_is_shared_once(device):
    @tile.kernel
    def chase(links, out, steps):
        table, at = tile.load(links, 0, 512), tile.arange(512)
        for _ in range(steps):
            at = table[at]
        tile.store(out, 0, at)

    arguments = np.random.default_rng(0).permutation(512).astype(np.int32), np.zeros(512, int), 3
    assert_agrees(chase, 1, *arguments)
    ptx = chase.compile(*arguments, arch="sm_90").ptx
    assert ptx.rindex("st.shared") < ptx.index("$L__BB")


@pytest.mark.parametrize(
    ("left", "right"), [((32, 6, 6), (6, 6)), ((64, 19), (19, 3)), ((3, 3), (20, 3, 3))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_products_are_sums_of_broadcasts(device, left, right, dtype):
    @tile.kernel
    def multiply(a, b, out):
        x, y = tile.load(a, (0,) * a.ndim, left), tile.load(b, (0,) * b.ndim, right)
        tile.store(out, (0,) * out.ndim, x @ y + 1)

    a, b = whole(*left, dtype=dtype), whole(*right, dtype=dtype, seed=1)
    multiply[1](a, b, out := np.zeros_like(a @ b))
    np.testing.assert_array_equal(out, a @ b + 1)
    assert "mbarrier" not in multiply.compile(a, b, out, arch="sm_90").ptx


def test_a_small_table_of_taps_leaves_the_warps_to_the_signal():
    @tile.kernel
    def convolve(x, taps, out):
        weights = tile.load(taps, (0, 0), (8, 4))
        rows = (tile.load(x, offset=(0, t - 3), shape=(8, 512)) for t in range(4))
        tile.store(out, (0, 0), sum(weights[:, t, None] * row for t, row in enumerate(rows)))

    arrays = (np.zeros((8, 512), np.float32) for _ in range(3))
    assert convolve.compile(*arrays, arch="sm_90").program.threads >= 128


def test_split_columns_are_slices(device):
    @tile.kernel
    def running(x):
        columns = np.hsplit(tile.load(x, (0, 0), (64, 16)), 16)
        for i in range(1, 16):
            columns[i] += 2 * columns[i - 1]
        tile.store(x, (0, 0), np.concatenate(columns, axis=1))

    assert_agrees(running, 1, x := whole(64, 16, dtype=np.float32))
    assert running.compile(x, arch="sm_90").ptx.count("shfl") < 32
