"""Attention as a user writes it: online softmax in program order, with no hints.

Arrays are (batch, heads, length, head size). The grid is (tiles of rows, heads, batch).
"""

import math

import tile

Int = tile.Constant[int]
Bool = tile.Constant[bool]
Float = tile.Constant[float]

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # finite, so that a row whose first keys are all masked gives no NaN


def load_rows(x, i, rows, D):
    return tile.load(x, (tile.bid(2), tile.bid(1), i, 0), (1, 1, rows, D)).reshape((rows, D))


def store_rows(x, i, rows):
    tile.store(x, (tile.bid(2), tile.bid(1), i, 0), rows.astype(x.dtype)[None, None])


def positions(i, size):
    return i * size + tile.arange(size, dtype=tile.int32)


def product(a, b):
    return tile.mma(a, b, tile.zeros((a.shape[0], b.shape[1]), tile.float32))


def start(TM, D):
    """The running maximum of each row's scores, the sum of its weights, and its output."""
    top = tile.full((TM, 1), LOWEST, tile.float32)
    return top, tile.zeros((TM, 1), tile.float32), tile.zeros((TM, D), tile.float32)


def absorb(top, total, acc, scores, values):
    """One step of online softmax. The scores are in powers of two."""
    new_top = tile.maximum(top, tile.max(scores, axis=1, keepdims=True))
    weights, shrink = tile.exp2(scores - new_top), tile.exp2(top - new_top)
    total = total * shrink + tile.sum(weights, axis=1, keepdims=True)
    return new_top, total, tile.mma(weights.astype(values.dtype), values, acc * shrink)


def attend(q, k, v, D, CAUSAL, WINDOW, CAP, TM, TN):
    """A tile of the output, and the base-2 logarithm of each row's sum of weights."""
    i, length, scale = tile.bid(0), k.shape[2], D**-0.5
    queries, rows = load_rows(q, i, TM, D), positions(i, TM)[:, None]
    first = max(i * TM - WINDOW + 1, 0) // TN if WINDOW else 0
    last = min((i + 1) * TM, length) if CAUSAL else length
    top, total, acc = start(TM, D)
    for j in range(first, tile.cdiv(last, TN)):
        scores = product(queries, load_rows(k, j, TN, D).T)
        if CAP:
            scores = tile.tanh(scores * (scale / CAP), rounding_mode=tile.RoundingMode.APPROX)
        columns = positions(j, TN)[None, :]
        visible = columns < length
        if CAUSAL:
            visible &= columns <= rows
        if WINDOW:
            visible &= columns > rows - WINDOW
        scores = tile.where(visible, scores * ((CAP if CAP else scale) * LOG2_E), -math.inf)
        top, total, acc = absorb(top, total, acc, scores, load_rows(v, j, TN, D))
    return acc / total, top + tile.log2(total)


@tile.kernel
def attention(
    q,
    k,
    v,
    out,
    D: Int,
    CAUSAL: Bool = False,
    WINDOW: Int = 0,
    CAP: Float = 0.0,
    TM: Int = 128,
    TN: Int = 128,
):
    """With WINDOW, a query sees no key that far behind it. CAP bounds the scores, softly."""
    result, _ = attend(q, k, v, D, CAUSAL, WINDOW, CAP, TM, TN)
    store_rows(out, tile.bid(0), result)


@tile.kernel
def paged_attention(q, k, v, pages, lengths, out, D: Int, PAGE: Int = 128, TM: Int = 128):
    """`k` and `v` are (page, heads, PAGE, head size), and `pages[batch]` lists a sequence's."""
    i, head, batch = tile.bid(0), tile.bid(1), tile.bid(2)
    queries, length = load_rows(q, i, TM, D), tile.load(lengths, batch, ())
    top, total, acc = start(TM, D)
    for j in range(tile.cdiv(length, PAGE)):
        at = tile.load(pages, (batch, j), ()), head, 0, 0
        keys = tile.load(k, at, (1, 1, PAGE, D)).reshape((PAGE, D))
        scores = product(queries, keys.T) * (D**-0.5 * LOG2_E)
        scores = tile.where(positions(j, PAGE)[None, :] < length, scores, -math.inf)
        values = tile.load(v, at, (1, 1, PAGE, D)).reshape((PAGE, D))
        top, total, acc = absorb(top, total, acc, scores, values)
    store_rows(out, i, acc / total)


# The backward pass. `log_sums` and `deltas` are float32, (batch, heads, length).


def load_statistic(x, i, size):
    return tile.load(x, (tile.bid(2), tile.bid(1), i), (1, 1, size)).reshape((size,))


def store_statistic(x, i, values):
    tile.store(x, (tile.bid(2), tile.bid(1), i), values.reshape((1, 1, values.shape[0])))


@tile.kernel
def attention_for_training(
    q, k, v, out, log_sums, D: Int, CAUSAL: Bool, TM: Int = 128, TN: Int = 128
):
    result, log_sum = attend(q, k, v, D, CAUSAL, 0, 0.0, TM, TN)
    store_rows(out, tile.bid(0), result)
    store_statistic(log_sums, tile.bid(0), log_sum)


@tile.kernel
def query_gradient(
    q, k, v, out, d_out, log_sums, deltas, d_q, D: Int, CAUSAL: Bool, TM: Int = 128, TN: Int = 64
):
    """Also writes `deltas`, which `key_and_value_gradients` reads."""
    i, length, scale = tile.bid(0), k.shape[2], D**-0.5
    queries, d_result = load_rows(q, i, TM, D), load_rows(d_out, i, TM, D)
    result = load_rows(out, i, TM, D).astype(tile.float32)
    delta = tile.sum(result * d_result.astype(tile.float32), axis=1, keepdims=True)
    log_sum, rows = load_statistic(log_sums, i, TM)[:, None], positions(i, TM)[:, None]
    acc = tile.zeros((TM, D), tile.float32)
    for j in range(tile.cdiv(min((i + 1) * TM, length) if CAUSAL else length, TN)):
        keys, columns = load_rows(k, j, TN, D), positions(j, TN)[None, :]
        visible = (columns < length) & (columns <= rows) if CAUSAL else columns < length
        weights = tile.exp2(product(queries, keys.T) * (scale * LOG2_E) - log_sum)
        d_weights = product(d_result, load_rows(v, j, TN, D).T)
        d_scores = tile.where(visible, weights, 0) * (d_weights - delta)
        acc = tile.mma(d_scores.astype(keys.dtype), keys, acc)
    store_rows(d_q, i, acc * scale)
    store_statistic(deltas, i, delta)


@tile.kernel
def key_and_value_gradients(
    q, k, v, d_out, log_sums, deltas, d_k, d_v, D: Int, CAUSAL: Bool, TN: Int = 128, TM: Int = 64
):
    """A block owns TN keys, so its scores are transposed. Queries past the end add zeros."""
    j, scale = tile.bid(0), D**-0.5
    keys, values = load_rows(k, j, TN, D), load_rows(v, j, TN, D)
    d_keys, d_values = tile.zeros((TN, D), tile.float32), tile.zeros((TN, D), tile.float32)
    for i in range(j * TN // TM if CAUSAL else 0, tile.cdiv(q.shape[2], TM)):
        queries, d_result = load_rows(q, i, TM, D), load_rows(d_out, i, TM, D)
        scores = product(keys, queries.T) * (scale * LOG2_E)
        weights = tile.exp2(scores - load_statistic(log_sums, i, TM))
        if CAUSAL:
            weights = tile.where(positions(j, TN)[:, None] <= positions(i, TM), weights, 0)
        d_values = tile.mma(weights.astype(q.dtype), d_result, d_values)
        d_scores = weights * (product(values, d_result.T) - load_statistic(deltas, i, TM))
        d_keys = tile.mma(d_scores.astype(q.dtype), queries, d_keys)
    store_rows(d_k, j, d_keys * scale)
    store_rows(d_v, j, d_values)


def grid(x, rows=128):
    batch, heads, length, _ = x.shape
    return tile.cdiv(length, rows), heads, batch


def backward(q, k, v, out, log_sums, d_out, d_q, d_k, d_v, causal):
    deltas, size = tile.empty_like(log_sums), q.shape[3]
    query_gradient[grid(q)](q, k, v, out, d_out, log_sums, deltas, d_q, size, causal)
    key_and_value_gradients[grid(k)](q, k, v, d_out, log_sums, deltas, d_k, d_v, size, causal)
