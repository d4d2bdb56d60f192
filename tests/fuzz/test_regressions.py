"""The faults that random kernels have found, each cut down to its core."""

import numpy as np
import pytest

import tile
from tests.ops.harness import check


def test_a_clamp_that_becomes_one_instruction(device):
    x = np.int32([-5, 0, 3, 99])
    check({"clip": (lambda x: tile.clip(x, 0, 7), np.int32([0, 0, 3, 7]))}, x)


@tile.kernel
def largest_negated_product(a, b, out):
    acc = tile.zeros((64, 128), tile.int32)
    for k in range(tile.cdiv(a.shape[1], 64)):
        acc = tile.mma(tile.load(a, (0, k), (64, 64)), tile.load(b, (k, 0), (64, 128)), acc)
    tile.store(out, 0, (-acc).max(1))


def test_negations_survive_a_tree_of_maxima(device):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 128, 128), np.int8)
    a, out = a[:64], np.zeros(64, np.int32)
    largest_negated_product[1](a, b, out)
    np.testing.assert_array_equal(out, (-(a.astype(np.int32) @ b)).max(1))
    assert "neg.s32" not in largest_negated_product.compile(a, b, out, arch="sm_80").ptx


def test_the_least_int16_wraps_when_negated(device):
    x = np.int16([-32768, -5, 0, 32767])
    cases = {
        "negative": (lambda x: (-x).astype(tile.int32), np.int32([-32768, 5, 0, -32767])),
        "abs": (lambda x: (abs(x) > 0).astype(tile.int32), np.int32([0, 1, 0, 1])),
    }
    check(cases, x)


@tile.kernel
def product_that_cannot_be_split(a, b, out, count):
    x, y = tile.load(a, (0, 0), (256, 32)), tile.load(b, (0, 0), (32, 256))
    tile.store(out, (0, 0), tile.mma(x, y, tile.zeros((256, 256), tile.float32)))
    tile.store(count, 0, tile.load(count, 0, ()) + 1)


@pytest.mark.devices(arch="sm_90")
def test_a_float8_product_too_large_for_the_registers(device):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, n).astype(tile.float8_e4m3fn.numpy) for n in ((256, 32), (32, 256)))
    out, count = np.zeros((256, 256), np.float32), np.zeros(1, np.int32)
    product_that_cannot_be_split[1](a, b, out, count)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32))
    assert count[0] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_atomic_whose_update_is_zero(device, dtype):
    """Zero is also the result for elements outside, and the two must not share a register."""

    @tile.kernel
    def clamp(lowered, raised):
        tile.atomic_min(lowered, tile.arange(2), 0.0)
        tile.atomic_max(raised, tile.arange(2), 0.0)

    lowered, raised = np.array([[-3, 3]] * 2, dtype)
    clamp[1](lowered, raised)
    assert (lowered.tolist(), raised.tolist()) == ([-3, 0], [0, 3])


@pytest.mark.parametrize(("channels", "has_tma"), [(8, False), (32, False), (64, True)])
def test_a_reshape_that_joins_short_rows_into_one_panel(device, channels, has_tma):
    """TMA swizzles a box row by row, so each row must be as wide as the swizzle."""

    @tile.kernel
    def taps(a, b, out, channels: tile.Constant[int]):
        acc = tile.zeros((64, 16), tile.float32)
        for k in range(2):
            x = tile.load(a, (0, k, 0), (64, 128 // channels, channels)).reshape((64, 128))
            acc = tile.mma(x, tile.load(b, (k, 0), (128, 16)), acc)
        tile.store(out, (0, 0), acc)

    (a, b), out = small_matrices((64, 256), (256, 16)), np.zeros((64, 16), np.float32)
    arguments = a.reshape(64, -1, channels), b, out, channels
    taps[1](*arguments)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b)
    assert ("tensor.3d" in taps.compile(*arguments, arch="sm_90").ptx) == has_tma


def small_matrices(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float16) for shape in shapes]


def test_a_while_whose_test_is_one_of_a_loops_results(device):
    def has_more(k, n):
        found, total = False, 0
        for j in range(n):
            total += j
            found |= total > k
        return found

    @tile.kernel
    def summed(a, b, out, n):
        acc, k = tile.zeros((64, 16), tile.float32), 0
        while has_more(k, n):
            acc = tile.mma(tile.load(a, (0, k), (64, 16)), tile.load(b, (k, 0), (16, 16)), acc)
            k += 1
        tile.store(out, (0, 0), acc)

    (a, b), out = small_matrices((64, 64), (64, 16)), np.zeros((64, 16), np.float32)
    summed[1](a, b, out, 3)
    np.testing.assert_array_equal(out, a[:, :48].astype(np.float32) @ b[:48])


@pytest.mark.devices(arch="sm_90")
def test_a_crowded_loop_that_carries_a_view_of_an_earlier_tile(device):
    @tile.kernel
    def scaled(a, b, small, out, n):
        acc = zeros = tile.zeros((256, 256), tile.float32)
        earlier = carried = tile.load(small, (0, 0), (16, 16)) + 1
        for k in range(n):
            x, y = tile.load(a, (0, k), (256, 32)), tile.load(b, (k, 0), (32, 256))
            acc += tile.mma(x, y, zeros) * tile.load(a, (0, k), (256, 1))
            carried = earlier.T
        tile.store(out, (0, 0), acc)
        tile.store(small, (0, 0), carried)

    a, b, small = small_matrices((256, 32), (32, 256), (16, 16))
    out, expected = np.zeros((256, 256), np.float32), small.T + 1
    scaled[1](a, b, small, out, 1)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b * a[:, :1])
    np.testing.assert_array_equal(small, expected)


def test_an_update_in_place_is_seen_by_the_next_trip_and_by_a_later_product(device):
    @tile.kernel
    def updated(a, b, total, out, n):
        zeros = tile.zeros((128, 128), tile.float32)
        for k in range(n):
            z = tile.mma(tile.load(a, (0, k), (128, 16)), tile.load(b, (k, 0), (16, 128)), zeros)
            z = z * 2 + tile.load(total, (0, 0), (128, 128))
            tile.store(total, (0, 0), z.astype(total.dtype))
        x, y = tile.load(total, (0, 0), (128, 16)), tile.load(b, (0, 0), (16, 128))
        tile.store(out, (0, 0), tile.mma(x, y, zeros))

    a, b, total = small_matrices((128, 48), (48, 128), (128, 128))
    out, expected = np.zeros((128, 128), np.float32), total + 2 * a.astype(np.float32) @ b
    updated[1](a, b, total, out, 3)
    np.testing.assert_array_equal(total, expected)
    np.testing.assert_array_equal(out, expected[:, :16] @ b[:16])


def test_an_index_from_a_table_that_is_written_later(device):
    @tile.kernel
    def chosen(a, b, table, flag, out):
        acc = tile.zeros((64, 16), tile.float32)
        tile.atomic_xchg(flag, 0, 1)
        for k in range(len(table)):
            j = tile.load(table, k, ())
            acc = tile.mma(tile.load(a, (0, j), (64, 16)), tile.load(b, (j, 0), (16, 16)), acc)
        tile.store(table, 0, 0)
        tile.store(out, (0, 0), acc)

    (a, b), out = small_matrices((64, 64), (64, 16)), np.zeros((64, 16), np.float32)
    chosen[1](a, b, np.int32([3, 1, 2]), np.zeros(1, np.int32), out)
    np.testing.assert_array_equal(out, a[:, 16:].astype(np.float32) @ b[16:])


@tile.kernel
def two_shallow_products(q, k, v, out, trips):
    queries, acc = tile.load(q, (0, 0), (128, 16)), tile.zeros((128, 32), tile.float32)
    zeros = tile.zeros((128, 48), tile.float32)
    for j in range(trips):
        scores = tile.mma(queries, tile.load(k, (j, 0), (48, 16)).T, zeros)
        weights = (scores.astype(tile.int32) & 3).astype(tile.float32).astype(q.dtype)
        acc = tile.mma(weights, tile.load(v, (j, 0), (48, 32)), acc)
    tile.store(out, (0, 0), acc)


@pytest.mark.devices("sim", "cuda", arch=("sm_89", "sm_120"))
def test_the_padding_of_shallow_float8_products_is_zero(device):
    rng = np.random.default_rng(0)
    q, k, v = (rng.integers(-3, 4, shape) for shape in ((128, 16), (96, 16), (96, 32)))
    arguments = *(x.astype(tile.float8_e4m3fn.numpy) for x in (q, k, v)), np.zeros((128, 32), "f4")
    two_shallow_products[1](*arguments, 2)
    np.testing.assert_array_equal(arguments[-1], (q @ k.T & 3) @ v)
    assert "ld.const" in two_shallow_products.compile(*arguments, 2, arch=device.arch).ptx
