"""Loading and storing tiles: places, edges, padding and awkward arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tile


@tile.kernel
def copy(source, target, shape: tile.Constant):
    index = tuple(tile.bid(axis) for axis in tile.static_iter(range(source.ndim)))
    tile.store(target, index, tile.load(source, index, shape))


def copied(source, shape, target=None):
    target = np.zeros(source.shape, source.dtype) if target is None else target
    copy[tuple(map(tile.cdiv, source.shape, shape))](source, target, shape)
    return target


def window(array, offsets, shape, fill=0):
    margin = 64
    padded = np.pad(array, margin, constant_values=fill)
    return padded[
        tuple(slice(margin + at, margin + at + n) for at, n in zip(offsets, shape, strict=True))
    ]


def test_order_transposes_the_array_first(device):
    @tile.kernel
    def reorder(a, loaded, stored, counts):
        index = tile.bid(0), tile.bid(1), tile.bid(2)
        x = tile.load(a, index=index, shape=(4, 2, 3), order=(2, 0, -2))
        tile.store(loaded, index, x)
        tile.store(stored, index=index, tile=x, order="F")
        for axis in tile.static_iter(range(3)):
            tile.store(counts, axis, tile.num_tiles(a, axis, (4, 2, 3), order=(2, 0, 1)))

    a = np.arange(3 * 7 * 13, dtype=np.float32).reshape(3, 7, 13)
    view = a.transpose(2, 0, 1)
    loaded, stored = np.zeros(view.shape, a.dtype), np.zeros(view.T.shape, a.dtype)
    counts = np.zeros(3, np.int32)
    reorder[4, 2, 3](a, loaded, stored, counts)
    assert_array_equal(loaded, view)
    assert_array_equal(stored, view.T)
    assert counts.tolist() == [4, 2, 3]


def test_scalars_and_arrays_of_rank_zero(device):
    @tile.kernel
    def scalars(matrix, single):
        tile.store(matrix, (0, 1), tile.load(single, (), ()))
        tile.store(single, (), tile.load(matrix, (2, 1), (), order="F"))
        tile.scatter(matrix, (1, 0), tile.gather(single, ()) + tile.atomic_add(single, (), 10))

    matrix, single = np.arange(6, dtype=np.int32).reshape(2, 3), np.array(40, np.int32)
    scalars[1](matrix, single)
    assert (matrix.tolist(), single) == ([[0, 40, 2], [10, 4, 5]], 15)


def test_every_padding(device):
    modes = tuple(tile.PaddingMode)

    @tile.kernel
    def pad(a, out, fill):
        for i, mode in tile.static_iter(enumerate(modes)):
            tile.store(out, i, tile.load(a, 0, 4, padding_mode=mode))
        tile.store(out, 6, tile.load(a, 0, 4, padding_mode="NEG_INF", latency=3, allow_tma=False))
        tile.store(out, 7, tile.load(a, 0, 4, padding_value=fill))

    out = np.ones((8, 4), np.float32)
    pad[1](np.full(8, 5, np.float32)[:3], out.ravel(), 2.5)
    fills = [0.0, 0.0, -0.0, np.nan, np.inf, -np.inf, -np.inf, 2.5]
    assert str(out.tolist()) == str([[5.0, 5.0, 5.0, fill] for fill in fills])


def test_padding_does_not_leak_into_reductions_or_products(device):
    @tile.kernel
    def reduce_and_multiply(v, a, b, out, c):
        tile.store(out, 0, tile.max(tile.load(v, 0, 8, padding_mode=tile.PaddingMode.NEG_INF)))
        tile.store(out, 1, tile.sum(tile.load(v, 0, 8)))
        acc = tile.zeros((16, 16), tile.float32)
        for k in range(tile.num_tiles(a, 1, (16, 16))):
            acc = tile.mma(tile.load(a, (0, k), (16, 16)), tile.load(b, (k, 0), (16, 16)), acc)
        tile.store(c, (0, 0), acc)

    v = np.array([-5, -3, -9, np.nan], np.float32)[:3]
    a, b = np.full((2, 40, 40), np.nan, np.float16)
    a, b = a[1:6, 8:27], b[2:21, 8:11]
    a[:], b[:] = 1, 1
    out, c = np.zeros(2, np.float32), np.zeros((5, 3), np.float32)
    reduce_and_multiply[1](v, a, b, out, c)
    assert out.tolist() == [-3, -17]
    assert_array_equal(c, 19)


@pytest.mark.parametrize(
    ("buffer", "view", "shape"),
    [((16, 16), np.s_[1:4, 1:6], (8, 8)), ((66, 1024), np.s_[:64, :1001], (64, 256))],
)
def test_a_store_at_the_edge_stays_inside_the_view(device, buffer, view, shape):
    marked = np.full(buffer, -1, np.float16)
    expected = marked.copy()
    expected[view] = 1
    copied(np.ones(buffer, np.float16)[view], shape, marked[view])
    assert_array_equal(marked, expected)


def test_tiles_at_any_offset_with_their_masks(device):
    @tile.kernel
    def cut(a, offsets, tiles, masks, pasted):
        i = tile.bid(0)
        at = tile.load(offsets, (i, 0), ()), tile.load(offsets, (i, 1), ())
        x = tile.load(a, offset=at, shape=(3, 8), padding_value=-1)
        tile.store(tiles, (i, 0, 0), x[None])
        tile.store(masks, (i, 0, 0), tile.in_bounds(a, offset=at, shape=(3, 8))[None])
        tile.store(pasted.slice(0, i * 5, i * 5 + 5), offset=at, tile=x + 100)

    a = np.arange(5 * 12, dtype=np.int32).reshape(5, 12)
    offsets = [(0, 0), (1, 3), (-1, -2), (3, 7), (-3, 0), (5, 0), (2, 40)]
    n = len(offsets)
    tiles, masks = np.zeros((n, 3, 8), np.int32), np.zeros((n, 3, 8), bool)
    pasted = np.zeros((n, 5, 12), np.int32)
    cut[n](a, np.array(offsets, np.int32), tiles, masks, pasted.reshape(-1, 12))
    expected = np.array([window(a, at, (3, 8), -1) for at in offsets])
    assert_array_equal(tiles, expected)
    assert_array_equal(masks, expected >= 0)
    assert_array_equal(pasted, [np.isin(a, each) * (a + 100) for each in expected])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_far_outside_never_wrap_into_the_array(device, dtype):
    @tile.kernel
    def far(a, indices, out):
        index = tile.load(indices, tile.bid(0), ())
        found = (
            tile.load(a, index, 4)
            + tile.in_bounds(a, index, 4)
            + tile.load(a, offset=index, shape=4)
        )
        tile.store(out, tile.bid(0), found)
        tile.store(a, index, tile.zeros(4, a.dtype))

    info = np.iinfo(dtype)
    indices = np.array([-5, 8, 2**30, -(2**30), info.min, info.max // 2 + 1], dtype)
    a, out = np.ones(32, np.int32), np.ones(4 * len(indices), np.int32)
    far[len(indices)](a[8:16], indices, out)
    assert a.all() and not out.any()


def test_alignment_and_strides(device):
    x = np.arange(200, dtype=np.float32)
    for view in (x[:64], x[1:65], x[::-1], x[::3]):
        assert_array_equal(copied(view, (64,)), view)
    matrix = x[:185].reshape(5, 37)
    for view in (matrix, matrix.T, np.broadcast_to(x[:3], (4, 3))):
        assert_array_equal(copied(view, (4, 16)), view)
    assert_array_equal(copied(x[:50], (64,), np.zeros(100, np.float32)[::-2]), x[:50])


def test_empty_arrays_and_grids(device):
    @tile.kernel
    def touch(a, out):
        tile.store(out, 0, tile.sum(tile.load(a, (0, 0), (4, 4), padding_value=1)))
        tile.store(a, (0, 0), tile.ones((4, 4), a.dtype))

    out = np.zeros(1, np.float32)
    touch[0](np.zeros((4, 0), np.float32), out)
    assert out == 0
    touch[1](np.zeros((4, 0), np.float32), out)
    assert out == 16


@pytest.mark.devices("cpu", "cuda")
def test_a_grid_past_the_hardware_limit(device):
    @tile.kernel
    def number(out):
        tile.store(out, tile.bid(1), tile.bid(1))

    out = np.zeros(70000, np.int32)
    number[1, 70000](out)
    assert_array_equal(out, np.arange(70000))


@pytest.mark.devices("cpu", "cuda")
def test_offsets_past_32_bits(device):
    @tile.kernel
    def fill_end(a):
        last = tile.num_tiles(a, 0, 128) - 1
        tile.store(a, last, tile.full(128, 7, a.dtype))
        tile.scatter(a, a.shape[0] - 1 - tile.arange(2, dtype=tile.int64), 9)

    big = np.zeros(2**31 + 100, np.int8)
    fill_end[1](big)
    assert big[-101:].tolist() == [0] + [7] * 98 + [9] * 2
    assert not big[:128].any()
    rows = np.lib.stride_tricks.as_strided(big, (3, 8), (2**30, 1))
    assert copied(rows, (4, 8)).tolist() == [[0] * 8, [0] * 8, [7] * 8]


def test_any_nonzero_byte_is_true(device):
    @tile.kernel
    def use_bools(flags, out, count):
        x = tile.load(flags, 0, 4)
        tile.store(out, 0, ~x)
        tile.store(out, 1, x)
        tile.store(out, 2, tile.gather(flags, tile.arange(4, dtype=tile.int32)))
        tile.store(count, 0, tile.sum(x))

    out, count = np.full(12, 9, np.uint8), np.zeros(1, np.int32)
    use_bools[1](np.array([0, 1, 2, 255], np.uint8).view(bool), out.view(bool), count)
    assert (out.tolist(), count) == ([1, 0, 0, 0] + [0, 1, 1, 1] * 2, 3)


def test_stored_values_convert_implicitly_and_promises_change_nothing(device):
    @tile.kernel
    def widen(half, out, start):
        start = tile.assume_divisible_by(start, 8)
        tile.store(out, 0, tile.load(half, offset=start, shape=8, check_bounds=False))
        tile.store(out, 1, tile.arange(8, dtype=tile.int64), check_bounds=False)
        tile.store(out, 16, True)

    out = np.zeros(17, np.float32)
    widen[1](np.arange(32, dtype=np.float16), out, 24)
    assert out.tolist() == [*range(24, 32), *range(8), 1]


def test_a_broken_promise_stays_inside_the_array_on_the_cpu():
    @tile.kernel
    def lie(a):
        tile.store(a, 0, tile.load(a, 0, 8, check_bounds=False)[::-1], check_bounds=False)
        tile.scatter(a, tile.arange(2, dtype=tile.int32) * 5 - 1, 7, check_bounds=False)

    buffer = np.ones(12, np.int32)
    lie[1](buffer[2:6])
    assert buffer.tolist() == [1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]


def test_a_stencil_with_a_halo(device):
    @tile.kernel
    def laplacian(a, out):
        i, j = tile.bid(0), tile.bid(1)
        x = tile.load(a, offset=(i * 8 - 1, j * 32 - 1), shape=(10, 34))
        around = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
        tile.store(out, (i, j), around - 4 * x[1:-1, 1:-1])

    a = np.random.default_rng(0).integers(-9, 9, (19, 45)).astype(np.float32)
    out = np.zeros_like(a)
    laplacian[3, 2](a, out)
    shifted = [window(a, at, a.shape) for at in [(-1, 0), (1, 0), (0, -1), (0, 1)]]
    assert_array_equal(out, sum(shifted) - 4 * a)
