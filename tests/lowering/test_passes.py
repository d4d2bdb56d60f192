"""Each pass from tile IR to tile IR keeps the executor's results, and makes the change it names."""

import copy
import math

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tile
from tests.lowering.support import product, staged, whole, zeros
from tile.ir.builder import new_region
from tile.ir.printer import format_function
from tile.ir.types import TileType
from tile.lowering.analysis.facts import Facts
from tile.lowering.notes import Notes
from tile.lowering.passes.assertions import describe_assertions
from tile.lowering.passes.exponentials import cheapen_exponentials, shorten_exponentials
from tile.lowering.passes.gathers import recognise_boxes
from tile.lowering.passes.masks import guard_masks
from tile.lowering.passes.padding import pad_extents
from tile.lowering.passes.prefetch import prefetch_loads
from tile.lowering.passes.products import legalise_products
from tile.lowering.passes.records import merge_records
from tile.lowering.passes.slices import separate_inner_stores
from tile.lowering.passes.splitting import split_oversized
from tile.lowering.schedule.distribution import Distribution
from tile.lowering.target import SM_86, SM_90
from tile.ops.creation import literal
from tile.passes.dead_code import remove_dead_code
from tile.passes.verifier import verify
from tile.runtime.cpu.executor import Block, execute

LARGEST = 2**31 - 1


def after(run_pass, kernel, *arguments, rtol=0.0):
    """The printed IR after `run_pass(ir, specialisation)`, which must keep its meaning."""
    ir, specialisation = staged(kernel, *arguments)
    expected = copy.deepcopy(arguments)
    execute(ir, (2, 1, 1), expected)
    run_pass(ir, specialisation)
    remove_dead_code(ir)
    verify(ir)
    execute(ir, (2, 1, 1), arguments)
    for result, reference in zip(arguments, expected, strict=True):
        np.testing.assert_allclose(np.float64(result), np.float64(reference), rtol=rtol)
    return format_function(ir)


def plain(run_pass, *options):
    return lambda ir, _: run_pass(ir, *options)


def with_facts(run_pass):
    return lambda ir, specialisation: run_pass(ir, Facts(ir, specialisation))


@pytest.mark.parametrize("first", [3, -5, LARGEST - 2])
@pytest.mark.parametrize(
    ("indices", "is_box"),
    [
        (lambda n, i, j: (n + i, j - 2), True),
        (lambda n, i, j: (j + n, i), True),
        (lambda n, i, j: (3 * i - 2 * i + 2 * n, j), True),
        (lambda n, i, j: (n - i, j), False),
        (lambda n, i, j: (2 * i, j), False),
        (lambda n, i, j: (i + j, j), False),
    ],
    ids=["shifted", "transposed", "cancelling", "reversed", "strided", "sheared"],
)
def test_boxes(indices, is_box, first):
    def kernel(x, out, n):
        at = indices(n, tile.arange(8)[:, None], tile.arange(6)[None, :])
        tile.scatter(out, at, tile.gather(x, at, padding_value=9) + 1)

    text = after(recognise_boxes, kernel, whole(9, 7), whole(9, 7, seed=1), first)
    assert ("gather(" not in text) == ("scatter(" not in text) == is_box


@pytest.mark.parametrize("shift", [0, 31, 32, 64, -64, -63, LARGEST - 70, -LARGEST + 10])
def test_guarded_masks(shift):
    def kernel(x, out, n):
        a, rows = tile.load(x, (0, 0), (64, 64)), tile.arange(64)[:, None] + n
        for j in range(4):
            columns = j * 32 + tile.arange(64)[None, :]
            scores = tile.where((rows >= columns) & (columns < 100), product(a, a), -9)
            tile.store(out, (j, 0), tile.where(~(rows - 40 <= columns), 9, scores))

    assert (
        after(
            plain(lambda ir: guard_masks(ir, Notes())), kernel, whole(64, 64), zeros(256, 64), shift
        ).count("if(")
        == 3
    )


def test_a_masked_load_is_not_hidden_behind_a_guard():
    def kernel(x, out, n):
        for j in range(n):
            a = tile.where(tile.arange(64) + j < n, tile.load(x, (0, 0), (64, 64)), 0)
            tile.store(out, (j, 0), product(a, a))

    assert "if(" not in after(
        plain(lambda ir: guard_masks(ir, Notes())), kernel, whole(64, 64), zeros(128, 64), 2
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.max(0) + x.min(1, keepdims=True) + x.sum(),
        lambda x: tile.cumsum(x, 0, reverse=True) + tile.argmax(-x, 1)[:, None],
        lambda x: product(product(x, x.T), x),
        lambda x: x.T.reshape(100, 9) + x.reshape(900)[::-1].reshape(100, 9),
        lambda x: tile.take_along_axis(x, x.astype(tile.int32) * 30, 0),
    ],
    ids=["reductions", "scans", "products", "reshapes", "takes"],
)
def test_padding_never_gets_out(function):
    def kernel(x, out):
        result = function(tile.load(x, (tile.bid(0), 0), (100, 9)))
        tile.store(out, (tile.bid(0), 0), result)
        tile.atomic_add(out, (tile.arange(100)[:, None] + 200, tile.arange(9)), result)

    x = whole(256, 16, dtype=np.float32) - 3
    x[:, 9:] = np.nan
    text = after(plain(lambda function: pad_extents(function, Notes())), kernel, x, zeros(328, 16))
    assert "[128, 16]" in text
    assert "[100" not in text


@pytest.mark.parametrize(("target", "operand"), [(SM_90, "float8_e4m3fn"), (SM_86, "float16")])
def test_float8_products(target, operand):
    def kernel(x, out):
        a = tile.load(x, (0, 0), (64, 32))
        tile.store(out, (0, 0), tile.mma(a, a.T, tile.load(out, (0, 0), (64, 64))))

    x = whole(64, 32, dtype=float8_e4m3fn)
    text = after(plain(legalise_products, target), kernel, x, whole(64, 64, dtype=np.float32))
    assert ("function=add" in text) == (target is SM_90)
    assert f"{operand}[32, 64]" in text


@pytest.mark.parametrize(
    ("epilogue", "shape"),
    [
        (lambda x, i: tile.where(i[:, None] >= i, x, i.astype(x.dtype)), "[128, 256]"),
        (lambda x, i: x - x.max(1, keepdims=True), "[128, 256]"),
        (lambda x, i: x - x.max(0), "[256, 128]"),
        (lambda x, i: x - x.max(), "[256, 256]"),
        (lambda x, i: x + x.T, "[256, 256]"),
    ],
    ids=["mask", "rows", "columns", "everything", "symmetric"],
)
def test_splitting(epilogue, shape):
    def kernel(a, b, c):
        acc = tile.load(c, (tile.bid(0), 0), (256, 256))
        for k in range(a.shape[1] // 16):
            acc = tile.mma(tile.load(a, (0, k), (256, 16)), tile.load(b, (k, 0), (16, 256)), acc)
        tile.store(c, (tile.bid(0), 0), epilogue(acc, tile.arange(256)))

    def split(ir, specialisation):
        split_oversized(ir, specialisation, SM_90, Notes())

    text = after(split, kernel, whole(250, 32), whole(32, 250), whole(500, 250, dtype=np.float32))
    assert f"float32{shape} = mma(" in text


@pytest.mark.parametrize(("start", "stop"), [(3, 40), (-4, 20), (50, 9), (30, 99), (70, 99)])
def test_inner_stores(start, stop):
    def kernel(x, out, start, stop):
        a = tile.load(x, (0, 0), (16, 16))
        view = out.slice(0, start, stop).slice(0, 2, 36)
        tile.store(view, offset=(tile.bid(0) * 16, start), tile=product(a, a))

    arguments = whole(16, 16), zeros(60, 64), start, stop
    assert after(with_facts(separate_inner_stores), kernel, *arguments).count("store(") == 2


def test_the_scale_of_scores_joins_the_exponential():
    def kernel(x, out):
        a = tile.load(x, (0, 0), (16, 16))
        scores = tile.where(tile.arange(16) < 9, product(a, a) * 0.3, -math.inf)
        weights = tile.exp(scores - scores.max(1, keepdims=True))
        tile.store(out, (0, 0), product(weights.astype(a.dtype), abs(a)))

    text = after(plain(cheapen_exponentials), kernel, whole(16, 16), zeros(16, 16), rtol=2**-10)
    assert "scaled_difference(" in text
    assert "function=exp2, rounding=None, flush_to_zero=True" in text


def test_an_exponential_that_may_flush_is_not_squared():
    def kernel(a, out):
        x = tile.load(a, (0, 0), (16, 16))
        weights = tile.exp2(x, flush_to_zero=True).astype(tile.float16)
        tile.store(out, (0, 0), tile.mma(weights, weights, tile.zeros((16, 16), tile.float32)))

    text = after(plain(cheapen_exponentials), kernel, zeros(16, 16), zeros(16, 16))
    assert text.count("function=mul") <= 1  # by 1, which is dropped later


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_exponentials_are_shortened_only_for_narrow_results(dtype):
    def kernel(x, out):
        tile.store(out, 0, tile.exp(tile.load(x, 0, 64)).astype(out.dtype))

    x, out = np.linspace(-9, 9, 64, dtype=np.float32), np.zeros(64, dtype)
    text = after(plain(shorten_exponentials), kernel, x, out, rtol=2**-10)
    assert ("function=exp2" in text) == (dtype is np.float16)


def test_an_assertion_reports_its_block(capsys):
    def kernel(x):
        assert tile.bid(0) < x.shape[0], "too few"

    ir, _ = staged(kernel, zeros(1))
    describe_assertions(ir)
    with pytest.raises(tile.TileAssertionError):
        execute(ir, (2, 1, 1), [zeros(1)])
    assert capsys.readouterr().out.endswith("assertion failed in block (1, 0, 0): too few\n")


def test_short_rows_move_as_records():
    def kernel(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (256, 3)) + tile.load(x, (0, 1), (256, 3)))

    ir, specialisation = staged(kernel, zeros(300, 3), zeros(300, 3))
    merge_records(ir, Facts(ir, specialisation))
    verify(ir)
    text = format_function(ir)
    assert (text.count("load_records("), text.count("store_records(")) == (1, 1)


@pytest.mark.parametrize(("width", "prefetches"), [(1024, 1), (16, 0)])
def test_large_tiles_that_a_loop_folds_are_prefetched(width, prefetches):
    def kernel(x, out):
        for j in range(tile.cdiv(x.shape[1], width)):
            tile.store(out, j, tile.load(x, (tile.bid(0), j), (1, width)).max())

    ir, _ = staged(kernel, whole(2, 4097), whole(5))
    prefetch_loads(ir)
    verify(ir)
    assert format_function(ir).count("prefetch(") == prefetches


@pytest.mark.parametrize(
    "order",
    [
        Distribution((2, 0, 1)),
        Distribution((0, 1, 2), band=4),
        Distribution((1, 0, 2), trend=1, waves_per_group=2),
        Distribution((0, 1, 2), trend=-1, waves_per_group=2),
    ],
    ids=["plain", "banded", "growing", "shrinking"],
)
@pytest.mark.parametrize(("grid", "resident"), [((9, 3, 2), 4), ((1, 7, 1), 5), ((2, 5, 3), 30)])
def test_every_block_is_visited_once(order, grid, resident):
    total = math.prod(grid)
    with new_region(TileType(tile.uint32)) as region:
        *counts, all_blocks, launched = (literal(n, tile.uint32) for n in (*grid, total, resident))
        region.yields = tuple(order.emit_ids(region.arguments[0], counts, all_blocks, launched))
    run = Block((0, 0, 0), grid)
    visited = [tuple(map(int, run.call(region, np.uint32(at)))) for at in range(total)]
    assert sorted(visited) == list(np.ndindex(grid))


@pytest.mark.parametrize("shift", [-70, 0, 2**31 - 100])
@pytest.mark.parametrize(
    "rows",
    [
        lambda start: start + tile.arange(64) // 4,
        lambda start: 3 - ((tile.arange(64) - start) >> 1),
        lambda start: tile.broadcast_to(start + tile.arange(16)[:, None], (16, 4)).reshape(64),
    ],
)
def test_masks_of_divided_positions_are_guarded(rows, shift):
    def kernel(a, out, shift):
        x = tile.load(a, (0, 0), (64, 64))
        for k in range(4):
            seen = tile.arange(64) + (shift - 64) <= rows(40 * k + shift - 60)[:, None]
            tile.store(out, (k, 0), tile.where(seen, product(x, x), -1))

    arguments = whole(64, 64), zeros(256, 64), shift
    assert after(plain(lambda ir: guard_masks(ir, Notes())), kernel, *arguments).count("if(") == 1
