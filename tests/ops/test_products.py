"""What `mma` and `matmul` compute. Their schedules are tested with the back end."""

import numpy as np
import pytest

import tile
from tests.ops.harness import FLOAT8S, assert_same, check, evaluate, small_numbers


def check_product(x_dtype, y_dtype, acc_dtype, shape):
    m, k, n = shape
    held = [np.float32 if each is tile.tfloat32 else each.numpy for each in (x_dtype, y_dtype)]
    x, y = small_numbers((m, k), held[0], limit=4), small_numbers((k, n), held[1], 1, limit=4)
    acc = small_numbers((m, n), acc_dtype.numpy, 2)
    actual = evaluate(
        lambda x, y, acc: tile.mma(x.astype(x_dtype), y.astype(y_dtype), acc), x, y, acc
    )
    assert_same(actual, (x.astype(float) @ y.astype(float) + acc).astype(acc.dtype))


@pytest.mark.parametrize(
    "dtypes",
    [
        (tile.float16, tile.float16, tile.float32),
        (tile.float16, tile.float16, tile.float16),
        (tile.bfloat16, tile.bfloat16, tile.float32),
        (tile.tfloat32, tile.tfloat32, tile.float32),
        (tile.float32, tile.float32, tile.float32),
        (tile.float64, tile.float64, tile.float64),
        (tile.int8, tile.int8, tile.int32),
        (tile.uint8, tile.int8, tile.int32),
    ],
    ids=lambda dtypes: "-".join(map(str, dtypes)),
)
def test_every_dtype(device, dtypes):
    check_product(*dtypes, (64, 32, 16))


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_float8(device, dtype):
    check_product(dtype, dtype, tile.float32, (64, 32, 16))


@pytest.mark.parametrize("warps", [1, 8])
def test_shapes_that_do_not_fill_the_tensor_cores(device, warps):
    cases = {
        "K and N": (lambda x, y: x @ y, np.full((8, 24), 40, np.float16)),
        "one column": (lambda x, y: x[:, :8] @ y[:8, :1], np.full((8, 1), 8, np.float16)),
    }
    check(
        cases, np.ones((8, 40), np.float16), np.ones((40, 24), np.float16), num_worker_warps=warps
    )


def test_vectors_and_batches(device):
    x, y = small_numbers((2, 5, 8)), small_numbers((8, 3), np.float16, 1)
    cases = {
        "batch": (lambda x, y: x @ y, x @ y),
        "both batched": (lambda x, _: x @ x.transpose(1, 2), x @ x.swapaxes(1, 2)),
        "matrix and vector": (lambda x, y: x @ y[:, 0], x @ y[:, 0]),
        "vector and matrix": (lambda x, y: x[0, 0] @ y, x[0, 0] @ y),
        "two vectors": (lambda x, y: x[0, 0] @ y[:, 0], x[0, 0] @ y[:, 0]),
    }
    check(cases, x, y)


def test_integer_sums_saturate(device):
    x = np.full((64, 32), 100, np.int8)
    acc = np.where(np.arange(64) % 2, 2**31 - 5, 0).astype(np.int32) * np.ones((64, 1), np.int32)
    actual = evaluate(lambda x, acc: tile.mma(x, x.T, acc), x, acc)
    assert_same(actual, np.where(acc, 2**31 - 1, 320000).astype(np.int32))


def test_float32_is_not_rounded_to_tfloat32(device):
    y = np.full((16, 16), 1 + 2.0**-20, np.float32)
    assert_same(evaluate(tile.matmul, np.eye(16, dtype=np.float32), y), y)


@tile.kernel
def dot(x, y, out):
    total = tile.zeros((1, 1), tile.float32)
    for k in range(tile.cdiv(x.shape[1], 256)):
        total = tile.mma(tile.load(x, (0, k), (1, 256)), tile.load(y, (k, 0), (256, 1)), total)
    tile.store(out, (0, 0), total)


def test_float16_accumulates_in_float32(device):
    out = np.zeros((1, 1), np.float32)
    dot[1](np.ones((1, 4099), np.float16), np.ones((4099, 1), np.float16), out)
    assert out.item() == 4099
