"""The Triton kernels that ours are timed beside."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax(x, out, width, TILE: tl.constexpr):
    start, columns = tl.program_id(0).to(tl.int64) * width, tl.arange(0, TILE)
    row = tl.load(x + start + columns, columns < width, float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + start + columns, weights / tl.sum(weights), columns < width)


@triton.jit
def long_softmax(x, out, width, TILE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    top, total = float("-inf"), 0.0
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        part = tl.load(x + start + columns, columns < width, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(part))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(part - new_top))
        top = new_top
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        part = tl.load(x + start + columns, columns < width).to(tl.float32)
        tl.store(out + start + columns, tl.exp(part - top) / total, columns < width)


@triton.jit
def matmul(a, b, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TM, TK])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [TK, TN])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [TM, TN])
    row, column = tl.program_id(0) * TM, tl.program_id(1) * TN
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(0, k, TK):
        acc = tl.dot(left.load([row, step]), right.load([step, column]), acc)
    result.store([row, column], acc.to(c.dtype.element_ty))


@triton.jit
def attention(q, k, v, out, length, D: tl.constexpr, TILE: tl.constexpr):
    """Causal, for one head of each grid row."""
    rows, dims = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, D)[None, :]
    head = tl.program_id(1).to(tl.int64) * length * D
    queries = tl.load(q + head + rows[:, None] * D + dims, rows[:, None] < length)
    top, total = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    acc = tl.zeros((TILE, D), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        columns = first + tl.arange(0, TILE)
        at, is_real = head + columns[:, None] * D + dims, columns[:, None] < length
        scores = tl.dot(queries, tl.load(k + at, is_real).T) * (D**-0.5 * 1.442695)
        scores = tl.where(columns[None, :] <= rows[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(tl.float16), tl.load(v + at, is_real), acc * shrink[:, None])
    result = (acc / total[:, None]).to(tl.float16)
    tl.store(out + head + rows[:, None] * D + dims, result, rows[:, None] < length)
