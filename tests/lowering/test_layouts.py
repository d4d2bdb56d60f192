"""The layout algebra, against tables of every thread's elements and addresses."""

import itertools
import math
import random

import numpy as np
import pytest

import tile
from tests.lowering.support import assert_agrees, whole
from tile.dtypes import int32
from tile.ir.core import Value
from tile.ir.types import TileType
from tile.lowering.emit.context import operand_registers
from tile.lowering.emit.shared import _matrix_transfer, vector_transfer
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import all_digits, radices
from tile.lowering.layouts.registers import blocked, complete, deal
from tile.lowering.layouts.shared import exchange, panels
from tile.lowering.layouts.views import operand_digits
from tile.lowering.schedule.routes import choose_routes
from tile.ops.views import Broadcast, Permute, Reshape

SHAPES = [(64, 64), (192, 32), (24, 40), (8, 8), (3, 64, 16), (1, 128), (7, 5)]
WARPS = [1, 4, 12]


def random_layout(rng, shape, warps):
    digits = rng.sample(all_digits(shape), len(all_digits(shape)))
    thread = deal(digits, [2] * 5 + radices(warps))
    return complete(shape, tuple(d for d in digits if d not in thread), thread[:5], thread[5:])


def addresses(shared):
    """The byte offset of each element, by flat index."""
    return shared.swizzled(shared.offset(tuple(np.indices(shared.shape)))).ravel()


def worst_conflict(starts, size):
    """The most words in one bank, among lanes served together that each move `size` bytes."""
    words = np.add.outer(starts // 4, np.arange(max(1, size // 4))).reshape(-1, 32)
    return max(np.bincount(np.unique(group) % 32).max() for group in words)


@pytest.mark.parametrize(("shape", "warps"), list(itertools.product(SHAPES, WARPS)), ids=str)
def test_every_element_is_held_equally_often(shape, warps):
    layouts = [blocked(shape, warps, axis, 8) for axis in range(len(shape))]
    layouts += [products.scalar_accumulator(shape, warps)]
    layouts += [products.warp_accumulator(shape, warps, width) for width in (1, 3, 1024)]
    for layout in layouts:
        holders = np.bincount(layout.elements.ravel(), minlength=math.prod(shape))
        assert layout.elements.shape == (32 * warps, layout.registers)
        assert holders.min() == holders.max() >= 1
        assert layout.has_copies == (holders[0] > 1)


def test_the_accumulator_is_that_of_the_instruction_set():
    thread, register = np.indices((384, 12))
    row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    column = register // 4 * 8 + thread % 4 * 2 + register % 2
    layout = products.warpgroup_accumulator((192, 24), 12)
    np.testing.assert_array_equal(layout.elements, row * 24 + column)


def test_a_16_bit_result_is_already_a_left_operand():
    result = products.warpgroup_accumulator((128, 64), 8)
    assert products.left_operand(result, (128, 64), 2) == result


def views(shape):
    x, size = Value(TileType(int32, shape)), math.prod(shape)
    flat = np.arange(size).reshape(shape)
    for axes in itertools.permutations(range(len(shape))):
        yield Permute(x, axes), flat.transpose(axes)
    for other in ((size,), (size // shape[-1], 1, shape[-1]), shape[::-1]):
        yield Reshape(x, other), flat.reshape(other)
    stretched = tuple(6 if extent == 1 else extent for extent in shape)
    yield Broadcast(x, stretched), np.broadcast_to(flat, stretched)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_views_only_rename_registers(shape):
    rng = random.Random(0)
    for (view, expected), warps in itertools.product(views(shape), WARPS):
        if operand_digits(view) is None:
            assert isinstance(view, Reshape)
            continue
        layout = random_layout(rng, view.result.shape, warps)
        source, registers = operand_registers(view, layout)
        assert (source.elements[:, registers] == expected.ravel()[layout.elements]).all()


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_exchanges_are_dense_and_have_no_bank_conflicts(itemsize):
    rng = random.Random(itemsize)
    for shape, warps, _ in itertools.product(SHAPES[:5], WARPS, range(4)):
        source, target = (random_layout(rng, shape, warps) for _ in range(2))
        shared = exchange(source, target, itemsize, ())
        table = addresses(shared)
        assert sorted(table) == list(range(0, shared.bytes, itemsize))
        for layout in (source, target):
            vector = layout.groups(vector_transfer(layout, shared).digits)[-1]
            places = table[layout.elements[:32, vector]]
            assert (np.diff(places) == itemsize).all()
            assert not (places[:, 0] % (len(vector) * itemsize)).any()
            assert worst_conflict(places[:, 0], len(vector) * itemsize) == 1


@pytest.mark.parametrize("row_bytes", [32, 64, 128])
def test_panels_have_the_hardware_swizzle(row_bytes):
    shape = (24, 3 * row_bytes // 2)
    row, column = np.indices(shape)
    plain = (column * 2 // row_bytes * 24 + row) * row_bytes + column * 2 % row_bytes
    expected = plain ^ (plain >> 3 & row_bytes - 16)
    np.testing.assert_array_equal(addresses(panels(shape, 2, 1)), expected.ravel())


@pytest.mark.parametrize("operand", [products.left_operand, products.right_operand])
@pytest.mark.parametrize(("itemsize", "minor"), [(2, 0), (2, 1), (1, None), (4, None)])
def test_ldmatrix_delivers_operands_without_conflicts(operand, itemsize, minor):
    """Only 16-bit data can be transposed on the way, so the others have K contiguous."""
    shape = (64, 64)
    minor = int(operand is products.left_operand) if minor is None else minor
    layout = operand(products.warp_accumulator(shape, 4, 1), shape, itemsize)
    shared = panels(shape, itemsize, minor)
    transfer, table = _matrix_transfer(layout, shared), addresses(shared)
    for group in layout.groups(transfer.digits):
        rows = table[transfer.addressing.elements[:, group[0]]].reshape(-1, 4, 8)
        assert worst_conflict(rows.ravel(), 16) == 1
        # By warp, matrix, row and element; a row goes to four lanes, unless transposed.
        matrices = rows[..., None] + np.arange(0, 16, itemsize)
        matrices = matrices.swapaxes(2, 3) if "trans" in transfer.matrices else matrices
        received = matrices.reshape(4, 4, 32, -1).swapaxes(1, 2).reshape(128, -1)
        np.testing.assert_array_equal(received, table[layout.elements[:, group]])


@pytest.mark.devices("sim", arch="sm_90")
@pytest.mark.parametrize(
    ("shape", "warps", "dtype"),
    [
        ((48, 32), 12, np.int16),
        ((16, 40), 1, np.int8),
        ((6, 16), 12, np.int64),
        ((32, 32), 4, "i4"),
    ],
    ids=str,
)
def test_tiles_in_any_layout_are_converted_and_folded(device, monkeypatch, shape, warps, dtype):
    """Each load and store is made to choose a layout at random."""
    rng = random.Random(warps)
    monkeypatch.setattr("tile.lowering.schedule.scheduler.choose_warps", lambda *_: warps)

    def choose_at_random(*arguments):
        routes = choose_routes(*arguments).items()
        return {
            op: x._replace(layout=random_layout(rng, x.layout.shape, warps)) for op, x in routes
        }

    monkeypatch.setattr("tile.lowering.schedule.plan.choose_routes", choose_at_random)

    @tile.kernel
    def kernel(x, out):
        for axis in tile.static_iter(range(2)):
            a, b = tile.load(x, (0, 0), shape), tile.load(x, (1, 0), shape)
            tile.store(out, (axis, 0), a + b.T.reshape(shape))
            tile.store(out, (axis, 1), a - a.max(axis, keepdims=True))
            tile.store(out, (axis, 2), tile.cumsum(b, axis, reverse=axis == 0).astype(out.dtype))

    rows, columns = shape
    x, out = whole(2 * rows, columns, dtype=dtype), np.zeros((2 * rows, 3 * columns), dtype)
    assert_agrees(kernel, 1, x, out)
