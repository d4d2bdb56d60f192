"""Products with a fused epilogue, and many uneven products in one launch. None has a hint."""

import math

import tile
from benchmarks.gemm_kernels import Int, product


def bias_gelu(acc, bias):
    """The tanh form of GELU."""
    x = acc + bias.astype(tile.float32)
    inner = x * (math.sqrt(2 / math.pi) + math.sqrt(2 / math.pi) * 0.044715 * (x * x))
    half = 0.5 * x
    return half + half * tile.tanh(inner, rounding_mode=tile.RoundingMode.APPROX)


@tile.kernel
def matmul_bias_gelu(a, b, bias, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    i, j = tile.bid(0), tile.bid(1)
    result = bias_gelu(product(a, b, i, j, TM, TN, TK), tile.load(bias, j, TN))
    tile.store(c, (i, j), result.astype(c.dtype))


def find_rows(starts, i, TM):
    """The expert that owns row tile `i`, the tile's first row, and the end of the expert's rows."""
    expert, first, end, tiles_before = 0, 0, 0, 0
    for each in range(starts.shape[0] - 1):
        start, stop = tile.load(starts, each, ()), tile.load(starts, each + 1, ())
        if i >= tiles_before:
            expert, first, end = each, start + (i - tiles_before) * TM, stop
        tiles_before += tile.cdiv(stop - start, TM)
    return expert, first, end


@tile.kernel
def grouped_matmul(a, weights, starts, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """Rows `starts[e]` to `starts[e + 1]` of `a` are multiplied by `weights[e]`."""
    expert, first, end = find_rows(starts, tile.bid(0), TM)
    j, acc = tile.bid(1), tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK) if first < end else 0):
        x = tile.load(a, offset=(first, k * TK), shape=(TM, TK))
        acc = tile.mma(x, tile.load(weights, (expert, k, j), (1, TK, TN)).reshape((TK, TN)), acc)
    tile.store(c.slice(0, 0, end), offset=(first, j * TN), tile=acc.astype(c.dtype))


def grouped_grid(weights, c, rows=128, columns=256):
    """Enough for any split of the rows, so that the host need not read `starts`."""
    return c.shape[0] // rows + weights.shape[0], tile.cdiv(c.shape[1], columns)
