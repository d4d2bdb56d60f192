"""TMA loads an operand that ends anywhere, and never strays from the array's own memory."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import tile
from tests.lowering.schedules import Schedule
from tests.lowering.support import assert_agrees, product, whole, zeros

ROWS, WIDTH = 64, 1024
ENDS = [-70, 0, 1, 63, 64, 65, 190, 256]


@tile.kernel
def sum_of_first_rows(x, out, end):
    """Four trips whatever the end is, so that some tiles lie wholly past it."""
    acc = tile.zeros((64, 64), tile.float32)
    for j in range(4):
        is_used = j * ROWS + tile.arange(ROWS)[:, None] < end
        rows = tile.where(is_used, tile.load(x, (j, 0), (ROWS, 64)), 0)
        acc = tile.mma(tile.ones((64, ROWS), x.dtype), rows, acc)
    tile.store(out, (0, 0), acc)


def rows_up_to(end, count=256):
    x = np.random.default_rng(0).integers(-4, 5, (count, WIDTH)).astype(np.float16)
    x[max(end, 0) :] = np.nan
    return x


def assert_sums(x, contents, end):
    out = np.empty((64, 64), np.float32)
    sum_of_first_rows[1](x, out, end)
    assert (out == contents[: max(end, 0), :64].sum(axis=0, dtype=np.float32)).all()


def test_it_is_loaded_by_tma():
    compiled = sum_of_first_rows.compile(
        rows_up_to(0), np.empty((64, 64), np.float32), 5, arch="sm_90"
    )
    assert "cp.async.bulk.tensor.4d" in compiled.ptx


@pytest.mark.parametrize("end", ENDS)
def test_any_end(device, end):
    assert_sums(rows_up_to(end), rows_up_to(end), end)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_mask_after_another(device, is_transposed):
    @tile.kernel
    def masked_twice(a, b, out, first, second):
        rows = tile.arange(64)[:, None]
        once = tile.where(rows < first, tile.load(b, (0, 0), (64, 64)), 0)
        twice = tile.where(rows < 8 * second, once.T if is_transposed else once, 0)
        tile.store(out, (0, 0), product(tile.load(a, (0, 0), (64, 64)), twice))

    assert_agrees(masked_twice, 1, whole(64, 64), whole(64, 64, seed=1), zeros(64, 64), 29, 5)


@contextmanager
def with_no_neighbours(contents):
    """A copy on the GPU, with nothing mapped before or after it. Its size is one page."""
    from cuda.bindings import driver as cu

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == cu.CUresult.CUDA_SUCCESS
        return results[0] if results else None

    tile.to_device(np.zeros(1))  # which makes the context current
    size, kind, access = contents.nbytes, cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
    kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    reserved = call(cu.cuMemAddressReserve, 3 * size, 0, 0, 0)
    address, memory = int(reserved) + size, call(cu.cuMemCreate, size, kind, 0)
    call(cu.cuMemMap, address, size, 0, memory, 0)
    call(cu.cuMemSetAccess, address, size, [access], 1)
    call(cu.cuMemcpyHtoD, address, contents.ctypes.data, size)
    interface = contents.__array_interface__ | {"data": (address, False)}
    yield SimpleNamespace(__cuda_array_interface__=interface)
    call(cu.cuMemUnmap, address, size)
    call(cu.cuMemRelease, memory)
    call(cu.cuMemAddressFree, reserved, 3 * size)


@pytest.mark.cuda
@pytest.mark.parametrize("end", ENDS)
def test_an_array_with_no_memory_around_it(end):
    """A box that is cut short slides from before the array, where nothing may be touched."""
    contents = rows_up_to(end, 1024)
    with with_no_neighbours(contents) as x:
        assert_sums(x, contents, end)


@pytest.mark.parametrize("size", [40, 72, 24])
def test_an_inner_size_is_padded_to_whole_steps_and_loaded_once(device, size):
    @tile.kernel
    def attend(q, k, out):
        queries, acc = tile.load(q, (0, 0), (64, size)), tile.zeros((64, size), tile.float32)
        for j in range(tile.cdiv(k.shape[0], 64)):
            keys, values = (tile.load(k, (j, part), (64, size)) for part in (0, 1))
            acc = tile.mma(product(queries, keys.T).astype(k.dtype), values, acc)
        tile.store(out, (0, 0), acc)

    arguments = whole(64, 160), whole(100, 160), zeros(64, 160)
    assert_agrees(attend, 1, *arguments)
    compiled = attend.compile(*arguments, arch="sm_90")
    assert "mma.sync" not in compiled.ptx
    assert len(Schedule(compiled).main_loop.find("receive")) == 2


@pytest.mark.parametrize("rows", [3, 7, 12])
def test_a_few_odd_rows_are_padded_to_lie_in_lanes(device, rows):
    @tile.kernel
    def few(a, b, out):
        scores = product(tile.load(a, (1, 0), (rows, 32)), tile.load(b, (0, 0), (32, 16)))
        tile.store(out, (1, 0), scores - scores.max(0))

    arguments = whole(40, 32), whole(32, 16), zeros(40, 16)
    assert_agrees(few, 1, *arguments)
    assert few.compile(*arguments, arch="sm_90").ptx.count("mma.sync") <= 4
