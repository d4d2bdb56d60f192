"""Whole kernels, written and launched the way cuTile's users do."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tile as ct
from tile import RoundingMode

ConstInt = ct.Constant[int]
ConstBool = ct.Constant[bool]

ZERO = ct.PaddingMode.ZERO
LOG2_E = 1.0 / math.log(2)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True), dtype=float)
    return weights / weights.sum(-1, keepdims=True)


def grouped_position(tile_id, rows: int, columns: int, group: int = 2) -> tuple:
    """Walk the output in bands of `group` rows."""
    band = tile_id // (group * columns)
    height = min(rows - band * group, group)
    return band * group + tile_id % height, tile_id % (group * columns) // height


@ct.kernel(num_ctas=ct.ByTarget(sm_100=2), occupancy=2)
def persistent_matmul(A, B, C, tm: ConstInt, tn: ConstInt, tk: ConstInt):
    rows, columns = ct.cdiv(A.shape[0], tm), ct.cdiv(B.shape[1], tn)
    dtype = ct.tfloat32 if A.dtype == ct.float32 else A.dtype
    for tile_id in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
        i, j = grouped_position(tile_id, rows, columns)
        acc = ct.full((tm, tn), 0, dtype=ct.float32)
        for k in range(ct.num_tiles(A, axis=1, shape=(tm, tk))):
            a = ct.load(A, index=(i, k), shape=(tm, tk), padding_mode=ZERO).astype(dtype)
            b = ct.load(B, index=(k, j), shape=(tk, tn), padding_mode=ZERO).astype(dtype)
            acc = ct.mma(a, b, acc=acc)
        ct.store(C, index=(i, j), tile=ct.astype(acc, C.dtype))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_persistent_matmul(device, dtype):
    a, b = normal(150, 72).round().astype(dtype), normal(72, 104).round().astype(dtype)
    c = np.zeros((150, 104), dtype)
    ct.launch(None, (4, 1, 1), persistent_matmul, (a, b, c, 64, 64, 32))
    assert_array_equal(c, a @ b)


@ct.kernel
def batched_matmul(A, B, C, tm: ConstInt, tk: ConstInt, transposed: ConstBool):
    batch, i = ct.bid(0), ct.bid(1)
    acc = ct.zeros((tm, tm), dtype=np.float32)
    for k in range(ct.cdiv(A.shape[2], tk)):
        a = ct.reshape(ct.load(A, (batch, i, k), (1, tm, tk), padding_mode=ZERO), (tm, tk))
        if transposed:
            b = ct.load(B, (batch, 0, k), (1, tm, tk), padding_mode=ZERO, latency=3)
            b = ct.permute(b, (0, 2, 1))
        else:
            b = ct.load(B, (batch, k, 0), (1, tk, tm), padding_mode=ZERO)
        acc = ct.mma(a, b.reshape((tk, tm)), acc)
    ct.store(C, (batch, i, 0), ct.expand_dims(acc, 0).astype(C.dtype))


def test_batched_matmul(device):
    a, b = normal(2, 100, 80, dtype=np.float16).round(), normal(2, 56, 80, dtype=np.float16).round()
    c = np.zeros((2, 100, 56), np.float16)
    ct.launch(None, (2, 2), batched_matmul, (a, b, c, 64, 32, True))
    assert_array_equal(c, a @ b.swapaxes(1, 2))


@ct.kernel
def grouped_matmul(As, Bs, Cs, size: ConstInt, blocks: ConstInt):
    mine, first = ct.bid(0), 0
    for group in range(len(As)):
        A, B, C = As[group], Bs[group], Cs[group]
        rows, columns = ct.num_tiles(C, 0, (size, size)), ct.num_tiles(C, 1, (size, size))
        while mine >= first and mine < first + rows * columns:
            i, j = (mine - first) // columns, (mine - first) % columns
            acc = ct.zeros((size, size), ct.float32)
            for k in range(ct.num_tiles(A, 1, (size, size))):
                acc = ct.mma(
                    ct.load(A, (i, k), (size, size)), ct.load(B, (k, j), (size, size)), acc
                )
            ct.store(C, (i, j), acc)
            mine += blocks
        first += rows * columns


def test_grouped_matmul(device):
    shapes = [(40, 32, 64), (8, 72, 24), (70, 16, 40)]
    As = [normal(m, k, dtype=np.float16).round() for m, k, _ in shapes]
    Bs = [normal(k, n, dtype=np.float16).round() for _, k, n in shapes]
    Cs = [np.zeros((m, n), np.float32) for m, _, n in shapes]
    ct.launch(None, (3,), grouped_matmul, (As, Bs, Cs, 32, 3))
    for a, b, c in zip(As, Bs, Cs, strict=True):
        assert_array_equal(c, a @ b)


@ct.kernel(occupancy=2)
def attention(Q, K, V, Out, scale: float, D: ConstInt, M: ConstInt, N: ConstInt, CAUSAL: ConstBool):
    row_tile, batch, head = ct.bid(0), ct.bid(1) // Q.shape[1], ct.bid(1) % Q.shape[1]
    kv_head = head // (Q.shape[1] // K.shape[1])
    scale = scale * LOG2_E
    rows = (row_tile * M + ct.arange(M, dtype=np.int32))[:, None]
    peak = ct.full((M, 1), -np.inf, dtype=np.float32)
    total = ct.full((M, 1), 0.0, dtype=np.float32)
    acc = ct.full((M, D), 0.0, dtype=np.float32)
    q = ct.load(Q, index=(batch, head, row_tile, 0), shape=(1, 1, M, D)).reshape((M, D))
    length = K.shape[2]
    if CAUSAL:
        first_masked = min(row_tile * M // N, length // N)
        steps = ct.cdiv(min((row_tile + 1) * M, length), N)
    else:
        first_masked, steps = length // N, ct.cdiv(length, N)
    for j in range(0, steps):  # noqa: PIE808
        k = ct.load(K, (batch, kv_head, 0, j), (1, 1, D, N), order=(0, 1, 3, 2), latency=2)
        scores = ct.mma(q, k.reshape((D, N)), ct.full((M, N), 0.0, dtype=np.float32))
        if j >= first_masked:
            columns = j * N + ct.arange(N, dtype=np.int32)[None, :]
            mask = ct.full((M, N), True, dtype=np.bool_) & (columns < length)
            if CAUSAL:
                mask = mask & (rows >= columns)
            scores += ct.where(mask, 0.0, -math.inf)
        new_peak = max(peak, ct.max(scores, axis=-1, keepdims=True) * scale)
        p = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
        shrink = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * shrink + ct.sum(p, axis=-1, keepdims=True)
        v = ct.load(V, (batch, kv_head, j, 0), (1, 1, N, D), latency=4).reshape((N, D))
        acc = ct.mma(p.astype(Q.dtype), v, acc * shrink)
        peak = new_peak
    acc = ct.truediv(acc, total, flush_to_zero=True, rounding_mode=RoundingMode.APPROX)
    ct.store(Out, (batch, head, row_tile, 0), acc.reshape((1, 1, M, D)).astype(Out.dtype))


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(device, causal):
    q = normal(1, 2, 150, 64, dtype=np.float16)
    k, v = normal(2, 1, 1, 150, 64, dtype=np.float16)
    out = np.zeros_like(q)
    ct.launch(None, (3, 2, 1), attention, (q, k, v, out, 0.125, 64, 64, 64, causal))
    scores = q.astype(float) @ k.swapaxes(2, 3) * 0.125
    visible = np.tri(150, dtype=bool) | (not causal)
    assert_allclose(out, softmax(np.where(visible, scores, -np.inf)) @ v, atol=3e-3)


@ct.kernel
def paged_decode(Q, Keys, Values, table, lengths, Out, H: ConstInt, D: ConstInt, PAGE: ConstInt):
    sequence = ct.bid(0)
    length = ct.load(lengths, (sequence,), (1,)).item()
    if length == 0:
        return
    q = ct.load(Q, (sequence, 0, 0), (1, H, D)).reshape((H, D))
    peak, total = ct.full((H,), float("-inf"), ct.float32), ct.zeros((H,), ct.float32)
    acc = ct.zeros((D, H), ct.float32)
    for start in range(0, length, PAGE):
        page = ct.gather(table, (sequence, start // PAGE))
        scores = ct.load(Keys, (page, 0), (PAGE, D), allow_tma=True) @ ct.transpose(q)
        valid = (start + ct.arange(PAGE, dtype=ct.int32) < length)[:, None]
        scores = ct.where(valid, scores.astype(ct.float32), -1e6)
        new_peak = ct.maximum(peak, ct.max(scores, 0))
        p, shrink = ct.exp(scores - new_peak[None, :]), ct.exp(peak - new_peak)
        total, peak = total * shrink + ct.sum(p, 0), new_peak
        v = ct.load(Values, (0, page), (D, PAGE), order="F")
        acc = ct.mma(v, ct.astype(p, v.dtype), acc * shrink)
    ct.store(Out, (sequence, 0, 0), ct.transpose(acc / total)[None].astype(Out.dtype))


def test_paged_decoding(device):
    q = normal(3, 8, 32, dtype=np.float16) / 4
    keys, values = normal(2, 5 * 16, 32, dtype=np.float16)
    table = np.array([[3, 0, 4], [0, 0, 0], [2, 1, 0]], np.int32)
    lengths, out = np.array([37, 0, 16], np.int32), np.zeros_like(q)
    ct.launch(None, (3,), paged_decode, (q, keys, values, table, lengths, out, 8, 32, 16))
    assert not out[1].any()
    for i in (0, 2):
        rows = (table[i, :, None] * 16 + np.arange(16)).ravel()[: lengths[i]]
        assert_allclose(
            out[i], softmax(q[i].astype(float) @ keys[rows].T) @ values[rows], atol=5e-3
        )


@ct.kernel
def routed_experts(X, W, Out, gates, tokens, experts, count: int, top_k: ConstInt, T: ConstInt):
    slots = ct.gather(tokens, ct.bid(0) * T + ct.arange(T, dtype=ct.int32))
    expert = ct.load(experts, index=ct.bid(0), shape=())
    acc = ct.full((T, T), 0.0, dtype=ct.float32)
    for k in range(ct.cdiv(X.shape[1], T)):
        x = ct.gather(X, ((slots // top_k)[:, None], (k * T + ct.arange(T, dtype=ct.int32))[None]))
        w = ct.load(W, (expert, k, ct.bid(1)), (1, T, T), order=(0, 2, 1), padding_mode=ZERO)
        acc = ct.mma(x, w.reshape((T, T)), acc)
    acc *= ct.gather(gates, slots, mask=slots < count)[:, None]
    columns = ct.bid(1) * T + ct.arange(T, dtype=ct.int32)
    ct.scatter(Out, (slots[:, None], columns[None, :]), ct.astype(acc, Out.dtype))


def test_mixture_of_experts(device):
    x, w = normal(10, 40, dtype=np.float16).round(), normal(2, 24, 40, dtype=np.float16).round()
    routes, gates = (normal(20) > 0).astype(int), normal(20)
    tokens = np.full((2, 32), 20, np.int32)
    for expert in range(2):
        tokens[expert, : np.sum(routes == expert)] = np.flatnonzero(routes == expert)
    out = np.zeros((20, 24), np.float32)
    arguments = x, w, out, gates, tokens.ravel(), np.arange(2, dtype=np.int32), 20, 2, 32
    ct.launch(None, (2, 1), routed_experts, arguments)
    assert_array_equal(out, np.einsum("tk,tnk->tn", x.repeat(2, 0), w[routes]) * gates[:, None])


@ct.kernel
def layer_norm(X, W, Y, Mean, Rstd, eps, N: ConstInt):
    row, steps, width = ct.bid(0), ct.num_tiles(X, axis=1, shape=(1, N)), X.shape[1]
    mean = ct.full((1, N), 0, dtype=ct.float32)
    for j in range(steps):
        mean += ct.load(X, index=(row, j), shape=(1, N), padding_mode=ZERO)
    mean = ct.sum(mean, axis=1) / width
    spread = ct.full((1, N), 0, dtype=ct.float32)
    for j in range(steps):
        x = ct.load(X, index=(row, j), shape=(1, N), padding_mode=ZERO)
        spread += ct.where(j * N + ct.arange(N, dtype=ct.int32) < width, x - mean, 0) ** 2
    rstd = 1 / ct.sqrt(ct.sum(spread, axis=1) / width + eps)
    ct.store(Mean, index=(row,), tile=mean)
    ct.store(Rstd, index=(row,), tile=rstd)
    for j in range(steps):
        x = (ct.load(X, index=(row, j), shape=(1, N)) - mean) * rstd
        ct.store(Y, index=(row, j), tile=(x * ct.load(W, (j,), (N,))).astype(Y.dtype))


@ct.kernel
def layer_norm_weight_gradient(X, DY, DW, Mean, Rstd, Locks, N: ConstInt):
    row = ct.bid(0)
    group = row % DW.shape[0]
    mean, rstd = ct.load(Mean, (row,), (1,)), ct.load(Rstd, (row,), (1,))
    for j in range(ct.num_tiles(X, 1, (1, N))):
        x = ct.load(X, (row, j), (1, N), padding_mode=ZERO)
        share = (ct.load(DY, (row, j), (1, N)) * (x - mean) * rstd).astype(DW.dtype)
        while ct.atomic_cas(Locks, group, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) == 1:
            pass
        share += ct.load(DW, (group, j), (1, N), padding_mode=ZERO)
        ct.store(DW, (group, j), share)
        ct.atomic_xchg(Locks, group, 0, memory_order=ct.MemoryOrder.RELEASE)


def test_layer_norm_and_its_gradient_under_locks(device):
    (x, dy), w = normal(2, 6, 300, dtype=np.float16), normal(300, dtype=np.float16)
    y, (mean, rstd), dw = np.zeros_like(x), np.zeros((2, 6), np.float32), np.zeros((2, 300), "f")
    ct.launch(None, (6,), layer_norm, (x, w, y, mean, rstd, 1e-5, 128))
    locks = np.zeros(2, np.int32)
    ct.launch(None, (6,), layer_norm_weight_gradient, (x, dy, dw, mean, rstd, locks, 128))
    x = x.astype(float)
    scaled = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_allclose(y, scaled * w, rtol=1e-3, atol=1e-4)
    assert_allclose(dw.sum(0), (dy * scaled).sum(0), atol=1e-4)


@ct.kernel(occupancy=4)
def gathered_softmax(out, x, rows: ConstInt, TILE: ConstInt, EXPERIMENTAL: ConstBool):
    offsets = ct.arange(TILE, dtype=ct.int32)
    for row in range(ct.bid(0), rows, ct.num_blocks(0)):
        values = ct.gather(x, (row, offsets), check_bounds=True, padding_value=-math.inf)
        values = ct.astype(values, ct.float32)
        if EXPERIMENTAL:
            values = ct.not_yet_written(values)
        weights = ct.exp(ct.sub(values, ct.max(values, 0, keepdims=True)))
        result = ct.truediv(weights, ct.sum(weights, 0, keepdims=True))
        ct.scatter(out, (row, offsets), ct.astype(result, x.dtype), check_bounds=True)


def test_softmax_by_gather(device):
    x = normal(5, 200, dtype=np.float16)
    out = np.zeros_like(x)
    ct.launch(None, (2,), gathered_softmax, (out, x, 5, 256, False))
    assert_allclose(out, softmax(x.astype(float)), rtol=1e-3, atol=1e-7)


@ct.kernel
def rotate_in_place(Q, Cos, Sin, length: ConstInt, HEADS: ConstInt, HALF: ConstInt):
    batch, position = ct.bid(0) // length, ct.bid(0) % length
    cos = ct.load(Cos, (position, 0), (1, HALF), padding_mode=ZERO)
    sin = ct.load(Sin, (position, 0), (1, HALF), padding_mode=ZERO)
    shape = 1, HEADS, 1, 1, HALF
    low = ct.load(Q, (batch, 0, position, 0, 0), shape).reshape((HEADS, HALF))
    high = ct.load(Q, (batch, 0, position, 1, 0), shape).reshape((HEADS, HALF))
    ct.store(Q, (batch, 0, position, 0, 0), (low * cos - high * sin).reshape(shape))
    ct.store(Q, (batch, 0, position, 1, 0), (high * cos + low * sin).reshape(shape))


def test_rotary_embedding(device):
    q, angles = normal(2, 3, 4, 2, 12), normal(4, 12)
    expected = (q[..., 0, :] + 1j * q[..., 1, :]) * np.exp(1j * angles)
    ct.launch(None, (8,), rotate_in_place, (q, np.cos(angles), np.sin(angles), 4, 4, 16))
    assert_allclose(q[..., 0, :] + 1j * q[..., 1, :], expected, atol=1e-5)


def load_complex(array, index, shape):
    pairs = ct.load(array, (*index, 0), (*shape, 2))
    zeros = (0,) * len(shape)
    return (
        ct.extract(pairs, (*zeros, 0), (*shape, 1)).reshape(shape),
        ct.extract(pairs, (*zeros, 1), (*shape, 1)).reshape(shape),
    )


def complex_product(x, y, multiply):
    (a, b), (c, d) = x, y
    return multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c)


@ct.kernel
def fft(X, Y, W0, W1, Twiddles, BATCH: ConstInt, F0: ConstInt, F1: ConstInt):
    x = load_complex(X, (ct.bid(0), 0, 0), (BATCH, F0, F1))
    x = complex_product(load_complex(W0, (0, 0), (F0, F0)), x, ct.matmul)
    x = complex_product(x, load_complex(Twiddles, (0, 0), (F0, F1)), ct.mul)
    real, imag = complex_product(x, load_complex(W1, (0, 0), (F1, F1)), ct.matmul)
    y = ct.permute(ct.cat((real[..., None], imag[..., None]), axis=-1), (0, 2, 1, 3))
    ct.store(Y, (ct.bid(0), 0), ct.reshape(y, (BATCH, -1)))


def test_fft(device):
    def roots(rows, columns, n):
        angles = -2 * np.pi * np.outer(range(rows), range(columns)) / n
        return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)

    x, y = normal(4, 8, 4, 2), np.zeros((4, 64), np.float32)
    ct.launch(None, (2,), fft, (x, y, roots(8, 8, 8), roots(4, 4, 4), roots(8, 4, 32), 2, 8, 4))
    assert_allclose(
        y.view(np.complex64), np.fft.fft(x.reshape(4, 64).view(np.complex64)), atol=1e-4
    )


@ct.kernel
def cross_entropy(logits, labels, losses, ignored: int, V: ConstInt):
    row = ct.bid(0)
    label = ct.gather(labels, row)
    if label == ignored:
        ct.scatter(losses, row, 0.0)
        return
    peak, total = ct.float32(-math.inf), 0.0
    for j in range(ct.num_tiles(logits, 1, (1, V))):
        x = ct.load(logits, (row, j), (1, V), padding_mode=ct.PaddingMode.NEG_INF)
        new_peak = max(peak, ct.max(x))
        total = total * ct.exp(peak - new_peak) + ct.sum(ct.exp(x - new_peak))
        peak = new_peak
    ct.scatter(losses, row, peak + ct.log(total) - ct.gather(logits, (row, label)))


def test_cross_entropy(device):
    logits, labels, losses = normal(3, 300), np.array([299, -100, 7]), np.ones(3, np.float32)
    ct.launch(None, (3,), cross_entropy, (logits, labels, losses, -100, 128))
    assert_allclose(losses, -np.log(softmax(logits)[range(3), labels]) * (labels >= 0), rtol=1e-5)


@ct.kernel
def segment_sums(X, starts, Out, ROWS: ConstInt, D: ConstInt):
    segment = ct.bid(0)
    start, stop = ct.gather(starts, segment), ct.gather(starts, segment + 1)
    rows = X.slice(axis=0, start=start, stop=stop)
    acc = ct.zeros((1, D), X.dtype)
    for i in range(ct.cdiv(X.shape[0], ROWS)):
        if i * ROWS >= rows.shape[0]:
            continue
        acc += ct.sum(ct.load(rows, (i, 0), (ROWS, D), padding_mode=ZERO), 0, keepdims=True)
    ct.store(Out, (segment, 0), acc)


def test_ragged_segments(device):
    x, starts = normal(50, 24).round(), np.array([0, 3, 3, 41, 50], np.int32)
    out = np.ones((4, 24), np.float32)
    ct.launch(None, (4,), segment_sums, (x, starts, out, 16, 32))
    assert_array_equal(out, [part.sum(0) for part in np.split(x, starts[1:-1])])
