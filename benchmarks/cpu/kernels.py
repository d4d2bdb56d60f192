"""The kernels, as the manual would write them. They run on a GPU too."""

import math

import tile

Int = tile.Constant[int]

SOFTENING = 0.01
ESCAPE_STEPS = 256


@tile.kernel
def add(x, y, out, TILE: Int = 4096):
    i = tile.bid(0)
    tile.store(out, i, tile.load(x, i, TILE) + tile.load(y, i, TILE))


@tile.kernel
def softmax(x, out, WIDTH: Int):
    row = tile.load(x, (tile.bid(0), 0), (1, WIDTH), padding_value=-math.inf)
    weights = tile.exp(row - row.max())
    tile.store(out, (tile.bid(0), 0), weights / weights.sum())


@tile.kernel
def stencil(a, out, TM: Int = 4, TN: Int = 256):
    i, j = tile.bid(0), tile.bid(1)
    x = tile.load(a, offset=(i * TM - 1, j * TN - 1), shape=(TM + 2, TN + 2))
    around = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    tile.store(out, (i, j), (x[1:-1, 1:-1] + around) * 0.2)


@tile.kernel
def nbody(position, mass, out, OURS: Int = 128, THEIRS: Int = 128):
    ours = tile.load(position, (tile.bid(0), 0), (OURS, 3))
    pull = tile.zeros((OURS, 3), tile.float32)
    for j in range(tile.cdiv(mass.shape[0], THEIRS)):
        apart = tile.load(position, (j, 0), (THEIRS, 3))[None] - ours[:, None]
        nearness = tile.rsqrt(tile.sum(apart * apart, -1) + SOFTENING)
        pull += tile.sum(apart * (tile.load(mass, j, THEIRS) * nearness**3)[..., None], 1)
    tile.store(out, (tile.bid(0), 0), pull)


@tile.kernel
def histogram(values, bins, TILE: Int = 1024):
    is_real = tile.in_bounds(values, tile.bid(0), TILE)
    tile.atomic_add(bins, tile.load(values, tile.bid(0), TILE), 1, mask=is_real)


@tile.kernel
def spmv(starts, columns, values, x, out, ROWS: Int = 16, STEP: Int = 32):
    first = tile.load(starts, tile.bid(0), ROWS)
    stop = tile.load(starts, offset=tile.bid(0) * ROWS + 1, shape=ROWS)
    total = tile.zeros(ROWS, tile.float32)
    for k in range(0, (stop - first).max(), STEP):
        at = first[:, None] + k + tile.arange(STEP)
        is_real = at < stop[:, None]
        factors = tile.gather(x, tile.gather(columns, at, mask=is_real), mask=is_real)
        total += tile.sum(tile.gather(values, at, mask=is_real) * factors, 1)
    tile.store(out, tile.bid(0), total)


@tile.kernel
def mandelbrot(out, TILE: Int = 32):
    step = 3 / out.shape[0]
    real = (tile.bid(1) * TILE + tile.arange(TILE)) * step - 2
    imaginary = tile.bid(0) * step - 1.5
    x, y = tile.zeros(TILE, tile.float32), tile.zeros(TILE, tile.float32)
    count, is_bound, steps = tile.zeros(TILE, tile.int32), tile.full(TILE, True, tile.bool_), 0
    while steps < ESCAPE_STEPS and tile.any(is_bound):
        x, y = x * x - y * y + real, 2 * x * y + imaginary
        count += is_bound
        is_bound &= x * x + y * y <= 4
        steps += 1
    tile.store(out, (tile.bid(0), tile.bid(1)), count[None])


@tile.kernel
def monte_carlo(seed, out, TILE: Int = 1024):
    """The payoff of a European call, summed over each block's paths."""
    normal = tile.random_normal(seed, tile.bid(0) * TILE + tile.arange(TILE))
    price = 100 * tile.exp(0.03 + 0.2 * normal)
    tile.store(out, tile.bid(0), tile.maximum(price - 100, 0).sum())


@tile.kernel
def attention(q, k, v, out, D: Int, TM: Int = 128, TN: Int = 128):
    i, head = tile.bid(0), tile.bid(1)
    queries = tile.load(q, (head, i, 0), (1, TM, D))[0] * (math.log2(math.e) / math.sqrt(D))
    top, total = tile.full((TM, 1), -math.inf, tile.float32), tile.zeros((TM, 1), tile.float32)
    acc = tile.zeros((TM, D), tile.float32)
    for j in range(tile.cdiv(k.shape[1], TN)):
        scores = queries @ tile.load(k, (head, j, 0), (1, TN, D))[0].T
        new_top = tile.maximum(top, tile.max(scores, axis=1, keepdims=True))
        weights, shrink = tile.exp2(scores - new_top), tile.exp2(top - new_top)
        top, total = new_top, total * shrink + tile.sum(weights, axis=1, keepdims=True)
        acc = tile.mma(weights, tile.load(v, (head, j, 0), (1, TN, D))[0], acc * shrink)
    tile.store(out, (head, i, 0), (acc / total)[None])
