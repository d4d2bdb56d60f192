"""Attention's backward pass: a block owns a tile of keys, and adds to the queries' gradients.

Those sums come in any order. Where they must repeat, a second pass computes them instead.

The scratch arrays are (heads, rows, ...), where each sequence has whole tiles of rows to itself.
"""

from __future__ import annotations

import math
import sys
from functools import lru_cache, partial
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    PROCESSORS,
    Shape,
    describe,
    describe_if_given,
    order_like,
    wide_float,
)
from tile.kernels.attention_forward import Form, bias_place, bias_tile, block_rows, grid_of, partner
from tile.kernels.attention_tiles import backward_tiles
from tile.kernels.scoring import (
    LOG2_E,
    Mask,
    factors,
    hashable,
    is_natural,
    mask_of,
    padded_head,
    positions,
    product,
    scores_of,
)
from tile.kernels.summing import sum_into

LARGEST_FOR_ONE_PASS = 192  # of head sizes. A larger one leaves no room to stage the atomics
ENOUGH_BLOCKS = 1.8 * PROCESSORS  # with fewer, the heads that share keys go to several blocks


@tile.kernel
def prepare(
    out: Any,
    d_out: Any,
    lse: Any,
    residuals: Any,
    d_lse: Any,
    ends: Any,
    statistics: Any,
    sums: Any,
    form: tile.Constant[Form],
) -> None:
    """Clears `sums`. A row's statistics are what its scores, and their gradients, are less.

    Natural scores have `residuals` too, which become a third, negated and in powers of two.
    """
    tile.grid_dependency_control_launch_dependents()
    TM, head = form.queries, tile.bid(1)
    rows, i = block_rows(out, ends, TM)

    def of_rows(x: Any) -> Any:
        own, at = rows.statistics(x, head)
        return tile.load(own, (*at, i), (1,) * len(at) + (TM,)).reshape((TM,))

    result, pull = (rows.load(x, head, i, (TM, form.value_size)) for x in (out, d_out))
    deltas = tile.sum(result.astype(statistics.dtype) * pull.astype(statistics.dtype), axis=1)
    if d_lse is not None:
        deltas -= of_rows(d_lse)
    log_sums = of_rows(lse)
    has_keys = (log_sums != -math.inf) & (positions(i, TM) < rows.length)
    log_sums = log_sums * LOG2_E if residuals is None else log_sums
    log_sums, at = tile.where(has_keys, log_sums, math.inf), rows.first_tile(TM) + i
    tile.store(statistics, (head, 0, at), log_sums[None, None])
    tile.store(statistics, (head, 1, at), deltas[None, None])
    if residuals is not None:
        rest = tile.where(has_keys, of_rows(residuals) * -LOG2_E, 0)
        tile.store(statistics, (head, 2, at), rest[None, None])
    if sums is not None:
        tile.store(sums, (head, at, 0), tile.zeros((1, TM, form.size), sums.dtype))


def _weights(scores: Any, bias: Any, log_sums: Any, rest: Any) -> Any:
    if is_natural(bias):
        power = tile.fma(scores - log_sums, LOG2_E, rest)
        return tile.exp2(power, flush_to_zero=power.dtype is tile.float32)
    return tile.exp2(scores - log_sums)


@tile.kernel
def differentiate(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    q_ends: Any,
    k_ends: Any,
    d_out: Any,
    statistics: Any,
    sums: Any,
    d_k: Any,
    d_v: Any,
    d_bias: Any,
    scale: float,
    cap: Any,
    form: tile.Constant[Form],
    GROUP: tile.Constant[int],
) -> None:
    """Scores are transposed, with a row for each key. A block takes GROUP heads of `q`, which share
    one of `k`, and `d_k` and `d_v` have a head for each such group.
    """
    TM, TN, group = form.queries, form.keys, tile.bid(1)
    kv_head = group * GROUP // (q.shape[1] // k.shape[1])
    columns, j = block_rows(k, k_ends, TN)
    if k_ends is not None and j * TN >= columns.length:
        return
    rows = partner(columns, q, q_ends)
    shift, base = form.mask.shift(rows.length, columns.length), rows.first_tile(TM)
    keys = columns.load(k, kv_head, j, (TN, form.size))
    values = columns.load(v, kv_head, j, (TN, form.value_size))
    d_keys, d_values = (
        tile.zeros(keys.shape, statistics.dtype),
        tile.zeros(values.shape, statistics.dtype),
    )
    first, last = form.mask.mirrored().tiles(j * TN - shift, TN, rows.length, TM)
    # Going up, blocks with several heads would reach a tile too far apart to find it in the cache.
    for trip in range(
        *((first, last) if GROUP == 1 else (last * GROUP - 1, first * GROUP - 1, -1))
    ):
        i, head = trip // GROUP, group * GROUP + trip % GROUP
        queries = rows.load(q, head, i, (TM, form.size))
        pull = rows.load(d_out, head, i, (TM, form.value_size))
        load_bias = partial(bias_tile, bias, form, (rows.number, head, i, j), transposed=True)
        scores, slope = scores_of(keys, queries, scale, cap, load_bias)
        log_sums, rest = (tile.load(statistics, (head, n, base + i), (1, 1, TM))[0] for n in (0, 2))
        weights = _weights(scores, bias, log_sums, rest)
        places, own_keys = shift + positions(i, TM)[None, :], positions(j, TN)[:, None]
        weights = tile.where(form.mask.visible(places, own_keys, columns.length), weights, 0)
        d_values = tile.mma(weights.astype(q.dtype), pull, d_values)
        sloped = weights if cap is None else weights * slope
        deltas = tile.load(statistics, (head, 1, base + i), (1, 1, TM))[0]
        d_weights = product(values, pull.T) - deltas
        if d_bias is not None:
            _add_to_bias(d_bias, form, (rows.number, head, i, j), (weights * d_weights).T)
        d_scores = (sloped * d_weights).astype(q.dtype)
        d_keys = tile.mma(d_scores, queries, d_keys)
        if sums is not None:
            d_queries = product(d_scores.T, keys)[None]
            sums.tiled_view(d_queries.shape).atomic_store_add((head, base + i, 0), d_queries)
    columns.store(d_k, group, j, d_keys * scale)
    columns.store(d_v, group, j, d_values)


def _add_to_bias(d_bias: Any, form: Form, index: Any, d_scores: Any) -> None:
    at, shape = bias_place(form.bias_repeats, index, d_scores.shape)
    repeated = tile.static_eval(tuple(i for i in (0, 1) if (1, 1, *shape)[i - 2] == 1))
    total = tile.sum(d_scores, repeated, keepdims=True) if repeated else d_scores
    d_bias.tiled_view(shape).atomic_store_add(at, total.reshape(shape))


@tile.kernel(blocks_per_sm=1)  # or ptxas may spill, to fit more
def narrow(sums: Any, ends: Any, d_q: Any, scale: float, form: tile.Constant[Form]) -> None:
    TM, head = form.queries, tile.bid(1)
    rows, i = block_rows(d_q, ends, TM)
    total = tile.load(sums, (head, rows.first_tile(TM) + i, 0), (1, TM, form.size))[0]
    rows.store(d_q, head, i, total * scale)


@tile.kernel
def differentiate_queries(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    q_ends: Any,
    k_ends: Any,
    d_out: Any,
    statistics: Any,
    d_q: Any,
    scale: float,
    cap: Any,
    form: tile.Constant[Form],
    PREPARED: tile.Constant[int],
) -> None:
    """Computes the scores again, and so needs no atomics. `prepare` had tiles of PREPARED rows."""
    TM, TN, head = form.queries, form.keys, tile.bid(1)
    rows, i = block_rows(q, q_ends, TM)
    columns, kv_head = partner(rows, k, k_ends), head // (q.shape[1] // k.shape[1])
    queries = rows.load(q, head, i, (TM, form.size))
    pull = rows.load(d_out, head, i, (TM, form.value_size))
    place, start = (
        i * TM + form.mask.shift(rows.length, columns.length),
        rows.first_tile(PREPARED) * PREPARED + i * TM,
    )
    log_sums, deltas, rest = (
        tile.load(statistics, offset=(head, n, start), shape=(1, 1, TM)).reshape((TM, 1))
        for n in (0, 1, 2)
    )
    acc = tile.zeros(queries.shape, statistics.dtype)
    for j in range(*form.mask.tiles(place, TM, columns.length, TN)):
        keys = columns.load(k, kv_head, j, (TN, form.size))
        load_bias = partial(bias_tile, bias, form, (rows.number, head, i, j))
        scores, slope = scores_of(queries, keys, scale, cap, load_bias)
        places, own_keys = place + positions(0, TM)[:, None], positions(j, TN)[None, :]
        visible = form.mask.visible(places, own_keys, columns.length)
        weights = tile.where(visible, _weights(scores, bias, log_sums, rest), 0)
        sloped = weights if cap is None else weights * slope
        d_weights = product(pull, columns.load(v, kv_head, j, (TN, form.value_size)).T) - deltas
        acc = tile.mma((sloped * d_weights).astype(q.dtype), keys, acc)
    rows.store(d_q, head, i, acc * scale)


def _empty_gradients(
    q: Any, k: Any, v: Any, bias: Any, wants_bias: bool, lse: Any, *rest: Any
) -> tuple[Any, ...]:
    d_bias = lse.new_zeros(tuple(bias.shape)) if wants_bias else None
    return *(tile.empty_like(x, order=order_like(describe(x, "x"))) for x in (q, k, v)), d_bias


@tile.differentiable()
@tile.opaque(_empty_gradients)
def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    wants_bias: bool,
    lse: Any,
    residuals: Any,
    d_lse: Any,
    result: Any,
    d_out: Any,
    q_ends: Any,
    k_ends: Any,
    options: tuple[Any, ...],
) -> tuple[Any, ...]:
    """The gradients of `q`, `k`, `v` and `bias`, which are PyTorch's tensors."""
    causal, window, scale, softcap = options
    layouts = describe(q, "q"), describe(v, "v"), describe_if_given(bias, "bias")
    count = None if q_ends is None else describe(q_ends, "cu_seqlens_q").shape[0]
    mask, repeats = (
        mask_of(causal, hashable(window), count is not None),
        sys.modules["torch"].are_deterministic_algorithms_enabled(),
    )
    form, group, q_grid, k_grid, second_pass = _plan(*layouts, count, mask, repeats)
    scale, cap = factors(scale, softcap, q.shape[-1])
    d_q, d_k, d_v, d_bias = _empty_gradients(q, k, v, bias, wants_bias, lse)
    if d_out.stride(-1) != 1:  # as from `sum`, and slow to load
        d_out = d_out.contiguous()
    heads, rows, wide = (
        q_grid[1],
        q_grid[0] * q_grid[2] * form.queries,
        wide_float(layouts[0].dtype),
    )
    statistics = tile.empty_like(q, (heads, 2 if residuals is None else 3, rows), wide)
    sums = None if second_pass else tile.empty_like(q, (heads, rows, form.size), wide)
    prepare[q_grid](result, d_out, lse, residuals, d_lse, q_ends, statistics, sums, form)
    parts = k_grid[1] // max(k.shape[1], 1)
    d_keys, d_values = (
        x if parts == 1 else tile.empty_like(x, (x.shape[0], k_grid[1], *x.shape[2:]), wide)
        for x in (d_k, d_v)
    )
    inputs = q, k, v, bias, q_ends, k_ends, d_out, statistics
    differentiate[k_grid](*inputs, sums, d_keys, d_values, d_bias, scale, cap, form, group)
    if second_pass:
        differentiate_queries[second_pass[0]](
            *inputs, d_q, scale, cap, second_pass[1], form.queries
        )
    else:
        narrow[q_grid](sums, q_ends, d_q, scale, form)
    if parts != 1:
        for shares, total in ((d_keys, d_k), (d_values, d_v)):
            sum_into(shares.unflatten(1, (k.shape[1], parts)), total, (2,), wide)
    return d_q, d_k, d_v, d_bias


@lru_cache(maxsize=PLANS)
def _plan(
    q: tile.ArrayLayout,
    v: tile.ArrayLayout,
    bias: tile.ArrayLayout | None,
    ends: int | None,
    mask: Mask,
    must_repeat: bool,
) -> tuple[Form, int, Shape, Shape, tuple[Shape, Form] | None]:
    """The last is the grid and form of `differentiate_queries`, if that is to run."""
    sizes = _padded(q.shape[-1]), _padded(v.shape[-1])
    own, other = backward_tiles(q, max(sizes), bias is not None)
    repeats = tuple(extent == 1 for extent in bias.shape) if bias else ()
    (tiles, kv_heads, batch), heads = grid_of(v.shape, ends, own[1]), q.shape[1]
    group = max(heads // max(kv_heads, 1), 1)
    while group % 2 == 0 and tiles * batch * (heads // group) < ENOUGH_BLOCKS:
        group //= 2
    grids = grid_of(q.shape, ends, own[0]), (tiles, heads // group, batch)
    second_pass = grid_of(q.shape, ends, other[0]), Form(*other, *sizes, mask, repeats)
    has_two = must_repeat or max(sizes) > LARGEST_FOR_ONE_PASS
    return Form(*own, *sizes, mask, repeats), group, *grids, second_pass if has_two else None


def _padded(size: int) -> int:
    """Two warpgroups can share the product for the queries only in pieces of 64 columns."""
    return padded_head(size) if size <= 96 else tile.cdiv(size, 64) * 64
