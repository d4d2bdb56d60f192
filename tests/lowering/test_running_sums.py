"""A running sum of terms that cannot cancel crosses threads only after its loop."""

import numpy as np
import pytest

import tile
from tests.lowering.support import Int, assert_agrees, product, whole, zeros


@tile.kernel
def norms(x, out, ROWS: Int, COLUMNS: Int, AXIS: Int):
    total = tile.full((1, COLUMNS) if AXIS == 0 else (ROWS, 1), 3.0, tile.float32)
    for j in range(tile.cdiv(x.shape[1], COLUMNS)):
        part = tile.load(x, (0, j), (ROWS, COLUMNS)).astype(tile.float32)
        total = (part * part).sum(AXIS, keepdims=True) + total
    tile.store(out, (0, 0), total)


@tile.kernel
def decayed(x, out):
    sizes, signed = tile.zeros(64, tile.float32), tile.zeros(64, tile.float32)
    for j in range(tile.cdiv(x.shape[1], 64)):
        scores = product(tile.load(x, (0, 0), (64, 64)), tile.load(x, (0, j), (64, 64)))
        sizes, signed = sizes * 0.5 + abs(scores).sum(1), signed + scores.sum(1)
    tile.store(out, 0, sizes)
    tile.store(out, 1, signed)


@tile.kernel
def whole_norm(x, out):
    total = 0.0
    for j in range(tile.cdiv(x.shape[0], 2048)):
        total += abs(tile.load(x, j, 2048)).sum()
    tile.store(out, 0, total)


@pytest.mark.parametrize("length", [0, 700])
@pytest.mark.parametrize(("rows", "columns", "axis"), [(1, 512, 1), (6, 96, 1), (40, 64, 0)])
def test_sums_of_squares(device, rows, columns, axis, length):
    assert_agrees(norms, 1, whole(rows, length), zeros(rows, columns), rows, columns, axis)


def test_a_sum_of_a_whole_tile(device):
    assert_agrees(whole_norm, 1, whole(5000, dtype=np.float32), zeros(1))


def test_a_sum_that_decays_beside_one_that_may_cancel(device):
    assert_agrees(decayed, 1, whole(64, 256), zeros(128))


def test_a_factor_that_is_infinite(device):
    @tile.kernel
    def grown(x, out, factor):
        total = 1.0
        for j in range(tile.cdiv(x.shape[0], 2048)):
            total = total * factor + abs(tile.load(x, j, 2048)).sum()
        tile.store(out, 0, total)

    grown[1](whole(5000, dtype=np.float32), out := zeros(1), np.inf)
    assert out[0] == np.inf


def test_only_the_terms_with_no_sign_are_left_apart():
    schedule = decayed.compile(whole(64, 256), zeros(128), arch="sm_90").schedule
    (carried, *_) = (line for line in schedule.splitlines() if " = for(" in line)
    assert "float32[64, 4]" in carried
    assert "float32[64]" in carried


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sum_of_products_uses_multiply_adds(device, dtype, axis):
    @tile.kernel
    def dots(a, b, out):
        products = tile.load(a, (0, 0), (48, 128)) * tile.load(b, (0, 0), (48, 128))
        tile.store(out, 0, products.sum(axis))

    a, b = (whole(45, 128, dtype=dtype, seed=seed) for seed in (0, 1))
    assert_agrees(dots, 1, a, b, out := np.zeros(128, dtype))
    assert "fma.rn" in dots.compile(a, b, out, arch="sm_90").ptx


@pytest.mark.parametrize("fold", ["sum", "max", "argmax"])
@pytest.mark.parametrize("shape", [(128, 96), (64, 32)])
def test_columns_of_a_product_are_folded_by_halving(device, fold, shape):
    @tile.kernel
    def columns(a, b, out, centred, M: Int, N: Int):
        x = product(tile.load(a, (0, 0), (M, 16)), tile.load(b, (0, 0), (16, N)))
        folded = getattr(x, fold)(0).astype(out.dtype)
        tile.store(out, 0, folded)
        tile.store(centred, (0, 0), x - folded)

    arrays = whole(shape[0], 16), whole(16, shape[1]), zeros(shape[1]), zeros(*shape)
    assert_agrees(columns, 1, *arrays, *shape)
    ptx = columns.compile(*arrays, *shape, arch="sm_90").ptx
    assert fold == "argmax" or ptx.count("shfl.sync.bfly") < shape[1] // 4
