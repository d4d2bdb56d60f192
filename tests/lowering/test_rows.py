"""Gathers, scatters and atomics move rows in vectors, and pay only for the fences they need."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tile
from tests.devices import assemble
from tests.lowering.support import assert_agrees, product, whole, zeros


def accesses(ptx, name):
    """The distinct forms of an instruction on global memory, such as "v4.b32"."""
    return set(re.findall(rf"\b{name}\.[\w.]*global\.([\w.]+)", ptx))


def scatter_rows(out, rows, columns, x):
    tile.scatter(out, (rows, columns), x)


def scatter_masked(out, rows, columns, x):
    tile.scatter(out, (rows, columns), x, mask=(rows % 5 != 0) & (columns < 48))


def scatter_flat(out, rows, columns, x):
    flat = (rows % 70) * 80 + columns
    out.get_raw_memory().store_offset(flat, x, mask=(rows >= 0) & (rows < 70))


def add_to_rows(out, rows, columns, x):
    tile.scatter(out, (rows, columns), x + tile.gather(out, (rows, columns), padding_value=1))


def add_atomically(out, rows, columns, x):
    tile.atomic_add(out, (rows // 2, columns), x)


def add_tile(out, rows, columns, x):
    out.tiled_view((64, 64)).atomic_store_add((0, 0), x)
    out.tiled_view((64, 64)).atomic_store_add((1, 1), x)


def rows_kernel(finish, is_product, dtype):
    @tile.kernel
    def kernel(a, b, order, out):
        x = tile.load(a, (0, 0), (64, 64))
        x = product(x, tile.load(b, (0, 0), (64, 64))) if is_product else x
        rows, columns = tile.load(order, 0, 64)[:, None], tile.arange(64)[None, :] + 16
        finish(out, rows, columns, x.astype(out.dtype))

    order = np.random.default_rng(0).permutation(80)[:64].astype(np.int32) - 4
    return kernel, (whole(64, 64), whole(64, 64, seed=1) % 2, order, whole(70, 80, dtype=dtype))


CASES = [
    (scatter_rows, True, bfloat16),
    (scatter_masked, True, np.float32),
    (scatter_masked, False, np.float16),
    (scatter_flat, True, np.float16),
    (add_to_rows, True, np.float16),
    (add_atomically, True, np.float32),
    (add_atomically, True, np.float16),
    (add_atomically, False, np.float32),
    (add_tile, False, np.float16),
]


@pytest.mark.parametrize(("finish", "is_product", "dtype"), CASES)
def test_rows(device, finish, is_product, dtype):
    kernel, arguments = rows_kernel(finish, is_product, dtype)
    assert_agrees(kernel, 1, *arguments)


@pytest.mark.parametrize(("finish", "is_product", "dtype"), [*CASES, (add_tile, False, bfloat16)])
def test_rows_move_sixteen_bytes_at_a_time(finish, is_product, dtype):
    kernel, arguments = rows_kernel(finish, is_product, dtype)
    ptx = kernel.compile(*arguments, arch="sm_90").ptx
    work = ptx.rpartition("bar.sync 0;")[0] if "cta.shared" in ptx else ptx  # not the bins' end
    (form,) = accesses(work, "st") | accesses(work, "red") | accesses(work, "atom")
    assert re.search(r"v4\.(b32|f32|b?f16x2)$", form)
    assert assemble(ptx).spill_bytes == 0


def test_ampere_adds_float16_in_pairs():
    kernel, arguments = rows_kernel(add_atomically, True, np.float16)
    assert accesses(kernel.compile(*arguments, arch="sm_80").ptx, "red") == {"add.noftz.f16x2"}


def histogram(x, bins, flag):
    tile.atomic_add(bins, tile.load(x, tile.bid(0), 1024), 1)


def deposit(x, bins, flag):
    for k in range(flag.shape[0]):
        cells = tile.load(x, k, 1024)
        tile.atomic_add(bins, cells, 1)
        tile.atomic_add(bins, cells + 1, 2)


def ticket(x, bins, flag):
    tile.store(bins, tile.atomic_add(flag, 0, 1), tile.arange(1024))


def ticket_to_read(x, bins, flag):
    tile.store(bins, tile.bid(0), tile.load(x, tile.atomic_add(flag, 0, 1), 1024))


def signal(x, bins, flag):
    tile.store(bins, tile.bid(0), tile.arange(1024))
    tile.atomic_add(flag, 0, 1)


def signal_after_adding(x, bins, flag):
    tile.atomic_add(bins, tile.arange(1024), 1)
    tile.atomic_add(bins, 1024, 1)


def last_block_finishes(x, bins, flag):
    tile.atomic_add(bins, tile.arange(1024), 1, memory_order="RELAXED")
    if tile.atomic_add(flag, 0, 1) == tile.num_blocks(0) - 1:
        tile.store(x, 0, tile.load(bins, 0, 1024))


def histogram_for_the_host(x, bins, flag):
    tile.atomic_add(bins, tile.load(x, tile.bid(0), 1024), 1, memory_scope="SYS")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (histogram, "red"),
        (deposit, "red"),
        (ticket, "atom"),
        (ticket_to_read, "atom fence"),
        (signal, "fence red"),
        (signal_after_adding, "red fence red"),
        (last_block_finishes, "red fence atom fence"),
        (histogram_for_the_host, "fence red"),
    ],
)
def test_fences(function, expected):
    arguments = (zeros(2048).astype(np.int32) for _ in range(3))
    ptx = tile.kernel(function).compile(*arguments, arch="sm_90").ptx
    steps = " ".join(re.findall(r"\b(red|atom|fence)\.(?:relaxed|acq_rel)", ptx))
    assert re.sub(r"red( red)+", "red", steps) == expected


@pytest.mark.parametrize(("length", "dtype"), [(33, np.uint8), (9, np.float32)])
def test_short_rows_whose_extent_is_padded(device, length, dtype):
    @tile.kernel
    def double(x, out, length: tile.Constant[int]):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (64, length)) * 2)

    x = (np.arange(64 * length) % 100).astype(dtype).reshape(64, length)
    double[1](x, out := np.zeros_like(x), length)
    np.testing.assert_array_equal(out, x * 2)


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize(("shape", "shift"), [((4, 128), -1), ((8, 32), 5), ((2, 64), 11)])
def test_a_roll_within_a_warp_needs_no_shared_memory(device, shape, shift):
    @tile.kernel
    def roll(x):
        tile.store(x, (0, 0), tile.roll(tile.load(x, (0, 0), shape), shift, 1))

    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert not roll.compile(x, arch=device.arch).program.shared_bytes
    assert_agrees(roll, 1, x)


@pytest.mark.devices("sim", "cuda")
def test_a_thread_holds_all_of_a_few_rows_that_are_summed(device):
    @tile.kernel(warps=8)
    def sum_columns(x, out):
        total = tile.zeros(5120, tile.float32)
        for i in range(x.shape[0] // 2):
            total += tile.load(x, (i, 0), (2, 5120)).astype(tile.float32).sum(0)
        tile.store(out, 0, total)

    arrays = whole(6, 5120), zeros(5120)
    assert "in each trip" not in sum_columns.compile(*arrays, arch=device.arch).explain()
    assert_agrees(sum_columns, 1, *arrays)


@pytest.mark.devices("sim", "cuda")
def test_warps_take_columns_where_only_rows_are_summed(device):
    @tile.kernel(warps=4)
    def combine(x, weights, out):
        rows = tile.load(x, (0, 0), (8, 1024)).astype(tile.float32)
        tile.store(out, 0, (rows * tile.load(weights, 0, 8)[:, None]).sum(0))

    arrays = whole(8, 1024), whole(8, seed=1), zeros(1024)
    assert "exchange" not in combine.compile(*arrays, arch=device.arch).explain()
    assert_agrees(combine, 1, *arrays)


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize(("shape", "shared_rows"), [((8, 1024), 0), ((32, 128), 8)])
def test_a_thread_scans_neighbouring_rows(device, shape, shared_rows):
    @tile.kernel(warps=4)
    def down_columns(x):
        tile.store(x, (0, 0), tile.cumsum(tile.load(x, (0, 0), shape), 0))

    x = whole(*shape, dtype=np.float32)
    program = down_columns.compile(x, arch=device.arch).program
    assert program.shared_bytes <= shared_rows * x[0].nbytes
    assert_agrees(down_columns, 1, x)


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize("shape", [(1, 4096), (2, 5120), (3, 768)])
def test_the_readers_of_long_rows_share_their_copies(device, shape):
    @tile.kernel
    def doubled(x, out):
        for i in range(tile.bid(0), tile.cdiv(x.shape[0], shape[0]), tile.num_blocks(0)):
            tile.store(out, (i, 0), tile.load(x, (i, 0), shape) * 2)

    x = whole(13, shape[1] - 8)
    assert 0 < doubled.compile(x, x.copy(), arch="sm_90").ptx.count("bulk.tensor") <= 12
    assert_agrees(doubled, 2, x, np.zeros_like(x))


def test_a_long_sort_is_shared_among_many_warps():
    @tile.kernel
    def order(x, out):
        tile.store(out, 0, tile.argsort(tile.load(x, 0, 4096)))

    assert order.compile(zeros(8), np.zeros(8, np.int32), arch="sm_90").program.threads == 512


def test_an_assignment_at_many_positions_keeps_the_last_of_each(device):
    @tile.kernel
    def assign(rows, columns, values, out):
        x = tile.load(out, (0, 0, 0), (5, 2, 12))
        x[tile.load(rows, 0, 100), :, tile.load(columns, 0, 100)] = tile.load(
            values, (0, 0), (100, 2)
        )
        tile.store(out, (0, 0, 0), x)

    rng = np.random.default_rng(0)
    rows, columns = rng.integers(-5, 7, 100), rng.integers(-14, 12, 100)
    values, out = np.arange(200, dtype=np.float32).reshape(100, 2), zeros(5, 2, 12) - 1
    expected, inside = out.copy(), (rows < 5) & (columns >= -12)
    expected[rows[inside], :, columns[inside]] = values[inside]
    assign[1](rows, columns, values, out)
    np.testing.assert_array_equal(out, expected)
