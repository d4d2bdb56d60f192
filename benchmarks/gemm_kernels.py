"""The plain matrix product, and other ways in which users write it. None has a hint."""

import tile

Int = tile.Constant[int]
Bool = tile.Constant[bool]


@tile.kernel
def matmul(a, b, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        acc = tile.mma(tile.load(a, (i, k), (TM, TK)), tile.load(b, (k, j), (TK, TN)), acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


def product(a, b, i, j, TM, TN, TK):
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        acc = tile.mma(tile.load(a, (i, k), (TM, TK)), tile.load(b, (k, j), (TK, TN)), acc)
    return acc


@tile.kernel
def streamed_matmul(a, b, c, workspace, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    tile.stream_k(workspace)
    at = tile.bid(0), tile.bid(1)
    tile.store(c, at, product(a, b, *at, TM, TN, TK).astype(c.dtype))


@tile.kernel
def matmul_by_order(a, b, c, A_T: Bool, B_T: Bool, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """With A_T, `a` is (K, M); with B_T, `b` is (N, K)."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[0 if A_T else 1], TK)):
        x = tile.load(a, (i, k), (TM, TK), order="F" if A_T else "C")
        y = tile.load(b, (k, j), (TK, TN), order="F" if B_T else "C")
        acc = tile.mma(x, y, acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


@tile.kernel
def matmul_by_transpose(a, b, c, A_T: Bool, B_T: Bool, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """The same operands as `matmul_by_order`."""
    i, j = tile.bid(0), tile.bid(1)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[0 if A_T else 1], TK)):
        x = tile.load(a, (k, i), (TK, TM)).transpose() if A_T else tile.load(a, (i, k), (TM, TK))
        y = tile.load(b, (j, k), (TN, TK)).transpose() if B_T else tile.load(b, (k, j), (TK, TN))
        acc = tile.mma(x, y, acc)
    tile.store(c, (i, j), acc.astype(c.dtype))


@tile.kernel
def batched_matmul(a, b, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """The grid is (batch, rows of tiles, columns of tiles)."""
    batch, i, j = tile.bid(0), tile.bid(1), tile.bid(2)
    acc = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[2], TK)):
        x = tile.load(a, (batch, i, k), (1, TM, TK)).reshape((TM, TK))
        y = tile.load(b, (batch, k, j), (1, TK, TN)).reshape((TK, TN))
        acc = tile.mma(x, y, acc)
    tile.store(c, (batch, i, j), acc.astype(c.dtype).reshape((1, TM, TN)))


def banded_position(block, rows, columns, band=8):
    """Walk down bands of rows, so that the blocks in flight share their operands."""
    first = block // (band * columns) * band
    height = min(rows - first, band)
    within = block % (band * columns)
    return first + within % height, within // height


@tile.kernel
def banded_matmul(a, b, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """The grid is the number of tiles."""
    i, j = banded_position(tile.bid(0), tile.cdiv(c.shape[0], TM), tile.cdiv(c.shape[1], TN))
    tile.store(c, (i, j), product(a, b, i, j, TM, TN, TK).astype(c.dtype))


@tile.kernel
def persistent_matmul(a, b, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """The grid is any number."""
    rows, columns = tile.cdiv(c.shape[0], TM), tile.cdiv(c.shape[1], TN)
    for block in range(tile.bid(0), rows * columns, tile.num_blocks(0)):
        i, j = banded_position(block, rows, columns)
        tile.store(c, (i, j), product(a, b, i, j, TM, TN, TK).astype(c.dtype))


@tile.kernel
def matmul_bias_relu(a, b, bias, c, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    i, j = tile.bid(0), tile.bid(1)
    acc = product(a, b, i, j, TM, TN, TK) + tile.load(bias, j, TN).astype(tile.float32)
    tile.store(c, (i, j), tile.maximum(acc, 0).astype(c.dtype))


@tile.kernel
def scaled_matmul(a, b, c, alpha, beta, TM: Int = 128, TN: Int = 256, TK: Int = 64):
    """c = alpha * a @ b + beta * c."""
    i, j = tile.bid(0), tile.bid(1)
    acc = product(a, b, i, j, TM, TN, TK)
    old = tile.load(c, (i, j), (TM, TN)).astype(tile.float32)
    tile.store(c, (i, j), (alpha * acc + beta * old).astype(c.dtype))


@tile.kernel
def twin_matmul(a, b, c, TM: Int = 128, TN: Int = 128, TK: Int = 64):
    """Two accumulators that share A. A block computes 2 * TN columns."""
    i, j = tile.bid(0), 2 * tile.bid(1)
    left = tile.zeros((TM, TN), tile.float32)
    right = tile.zeros((TM, TN), tile.float32)
    for k in range(tile.cdiv(a.shape[1], TK)):
        x = tile.load(a, (i, k), (TM, TK))
        left = tile.mma(x, tile.load(b, (k, j), (TK, TN)), left)
        right = tile.mma(x, tile.load(b, (k, j + 1), (TK, TN)), right)
    tile.store(c, (i, j), left.astype(c.dtype))
    tile.store(c, (i, j + 1), right.astype(c.dtype))
