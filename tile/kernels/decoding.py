"""Attention of a few new tokens over a cache.

Reading the cache is the cost. So the query heads that share keys also share a tile, and a long
cache is split between blocks, whose results a second kernel merges.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

import tile
from tile.kernels.arrays import (
    PLANS,
    PROCESSORS,
    Shape,
    describe,
    describe_if_given,
    host_values,
    order_like,
    require_integers,
    wide_float,
)
from tile.kernels.cards import Family, family_of
from tile.kernels.scoring import (
    Mask,
    check_operands,
    factors,
    hashable,
    mask_of,
    online_softmax,
    padded_head,
    positions,
    scores_of,
)
from tile.kernels.tiling import power_of_two, unravel

Layout = tile.ArrayLayout

# Orders in which an array's axes are (batch, length, heads, head size).
TOKENS_FIRST, HEADS_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)
TILE_BYTES = 16384  # of keys
SHORTEST_RUN = 8  # of rows from one page that are loaded whole. Shorter ones are gathered
PAGES_AT_ONCE = 256
SETUP_TRIPS, MOST_PARTS = 4, 64  # starting and ending a block costs about so many trips


@dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for."""

    tokens: int  # in a tile of queries
    heads: int
    keys: int  # in a tile
    size: int  # of a head, padded
    value_size: int
    page: int | None
    mask: Mask
    order: Shape


_form = lru_cache(maxsize=PLANS)(Form)


def cached_rows(cache: Any, table: Any, form: Form, head: Any, j: Any, size: int) -> Any:
    """Tile `j` of the keys or values of this block's sequence."""
    TN, PAGE, batch = form.keys, form.page, tile.bid(2)
    if PAGE is None:
        rows = tile.load(cache, (batch, j, head, 0), (1, TN, 1, size), order=form.order)
        return rows.reshape((TN, size))
    RUN = math.gcd(PAGE, TN)
    if RUN < SHORTEST_RUN:
        tokens = positions(j, TN)[:, None]
        pages = tile.gather(table, (batch, tokens // PAGE)).astype(tile.int32)
        return tile.gather(cache, (pages, tokens % PAGE, head, tile.arange(size)[None, :]))

    def run(token: Any) -> Any:
        page = tile.load(table, (batch, token // PAGE), ()).astype(tile.int32)
        rows = tile.load(cache, (page, token % PAGE // RUN, head, 0), (1, RUN, 1, size))
        return rows.reshape((RUN, size))

    runs = tuple(run(j * TN + n) for n in tile.static_iter(range(0, TN, RUN)))
    return tile.cat(runs, axis=0) if len(runs) > 1 else runs[0]


def _lacks_pages(table: Any, pages: Any, start: Any, stop: Any, form: Form) -> Any:
    """Whether the cache has no page for some of these tokens of this block's sequence."""
    lacks, last = tile.zeros(PAGES_AT_ONCE, tile.bool_), tile.cdiv(stop, form.page) * (start < stop)
    for first in range(start // form.page, last, PAGES_AT_ONCE):
        numbers = tile.load(table, offset=(tile.bid(2), first), shape=(1, PAGES_AT_ONCE))[0]
        numbers = numbers.astype(tile.int64)
        lacks |= (first + positions(0, PAGES_AT_ONCE) < last) & ((numbers < 0) | (numbers >= pages))
    return tile.any(lacks)


@tile.kernel
def decode(
    q: Any,
    k: Any,
    v: Any,
    lengths: Any,
    table: Any,
    out: Any,
    lse: Any,
    scale: float,
    cap: Any,
    form: tile.Constant[Form],
) -> None:
    """The grid is (tiles of queries, parts, batch). Each part has its own batch in the results."""
    TQ, TH, TN, batch = form.tokens, form.heads, form.keys, tile.bid(2)
    tokens, kv_heads = q.shape[form.order[1]], k.shape[form.order[2]]
    group = q.shape[form.order[2]] // kv_heads
    kv_head, h, i = unravel(tile.bid(0), (kv_heads, tile.cdiv(group, TH), tile.cdiv(tokens, TQ)))
    length, is_bad = k.shape[form.order[1]] * (1 if table is None else table.shape[1]), False
    if isinstance(lengths, tile.Array):
        given = tile.load(lengths, batch, ()).astype(tile.int64)
        is_bad, length = not 0 <= given <= length, min(given.astype(tile.int32), length)
    elif lengths is not None:
        length = lengths

    token, head = i * TQ, kv_head * group + h * TH
    queries = tile.load(
        q, offset=(batch, token, head, 0), shape=(1, TQ, TH, form.size), order=form.order
    )
    queries = queries.reshape((TQ * TH, form.size))
    place = token + form.mask.shift(tokens, length)
    places = place + positions(0, TQ * TH)[:, None] // TH if TQ > 1 else place

    def scores(j: Any) -> Any:
        keys = cached_rows(k, table, form, kv_head, j, form.size)
        visible = form.mask.visible(places, positions(j, TN)[None, :], length)
        return tile.where(visible, scores_of(queries, keys, scale, cap)[0], -math.inf)

    def values(j: Any) -> Any:  # an unused slot may hold NaN
        rows = cached_rows(v, table, form, kv_head, j, form.value_size)
        return tile.where(positions(j, TN)[:, None] < length, rows, 0)

    first, last = form.mask.tiles(place, TQ, length, TN)
    share = tile.cdiv(max(last - first, 0), tile.num_blocks(1))
    first += tile.bid(1) * share
    tiles, shape = (first, min(first + share, last)), (TQ * TH, form.value_size)
    if table is not None:
        start, stop = form.mask.tiles(place, TQ, length, 1)  # pages behind a window may be gone
        is_bad |= _lacks_pages(
            table, k.shape[0], max(first * TN, start), min(tiles[1] * TN, stop), form
        )
    result, log_sums, _ = online_softmax(tiles, scores, values, shape, v.dtype)
    result, log_sums = tile.where(is_bad, math.nan, result), tile.where(is_bad, math.nan, log_sums)

    item, is_own = batch * tile.num_blocks(1) + tile.bid(1), (positions(h, TH) < group)[:, None]
    result = result.astype(out.dtype).reshape((1, TQ, TH, -1))
    tile.store(out, offset=(item, token, head, 0), tile=result, order=form.order, mask=is_own)
    if lse is not None:
        log_sums = log_sums.reshape((TQ, TH)).T[None]
        tile.store(lse, offset=(item, head, token), tile=log_sums, mask=is_own)


@tile.kernel
def merge(
    results: Any,
    log_sums: Any,
    out: Any,
    lse: Any,
    PARTS: tile.Constant[int],
    form: tile.Constant[Form],
) -> None:
    """The grid is (tokens, heads, batch)."""
    token, head, batch = tile.bid(0), tile.bid(1), tile.bid(2)
    parts = log_sums.shape[0] // out.shape[0]
    own = log_sums.slice(0, batch * parts, (batch + 1) * parts)
    shares = tile.load(own, (0, head, token), (PARTS, 1, 1), padding_value=-math.inf)
    top = tile.max(shares)
    shares = tile.exp(shares - tile.where(top == -math.inf, 0, top))
    own, total = results.slice(0, batch * parts, (batch + 1) * parts), tile.sum(shares)
    rows = tile.load(own, (0, token, head, 0), (PARTS, 1, 1, form.value_size), order=form.order)
    result = tile.sum(rows * shares[..., None], 0, keepdims=True) * tile.where(
        total == 0, 0, 1 / total
    )
    tile.store(out, (batch, token, head, 0), result.astype(out.dtype), order=form.order)
    if lse is not None:
        tile.store(lse, (batch, head, token), top + tile.log(total))


def _parts(blocks: int, trips: int) -> int:
    """A multiprocessor runs one block at a time, so the parts should fill whole waves."""
    most = min(trips // SETUP_TRIPS, MOST_PARTS)
    options = (max(min(waves * PROCESSORS // blocks, most), 1) for waves in (1, 2, 3))
    return min(options, key=lambda n: -(-blocks * n // PROCESSORS) * (trips / n + SETUP_TRIPS))


def plan_of(
    q: Layout, v: Layout, table: Layout | None, mask: Mask, order: Shape
) -> tuple[Shape, Form]:
    batch, tokens, heads, size = (q.shape[axis] for axis in order)
    _, page, kv_heads, value_size = (v.shape[axis] for axis in order)
    sizes, group = (padded_head(size), padded_head(value_size)), heads // (kv_heads or 1)
    row_bytes = power_of_two(max(*sizes, 64)) * q.dtype.itemsize
    most_rows = min(4 * TILE_BYTES // row_bytes, 128) // (q.dtype.itemsize // 2)
    tile_heads = min(power_of_two(group), most_rows)
    tile_tokens = min(power_of_two(tokens), most_rows // tile_heads)
    keys = max(TILE_BYTES // row_bytes, 32 * 2 // q.dtype.itemsize)
    if (tile_tokens * tile_heads, keys) == (128, 64) and family_of(q.card) is Family.BLACKWELL:
        keys = 128  # for eight warps, as four would spill
    tiles = kv_heads * tile.cdiv(group, tile_heads) * tile.cdiv(tokens, tile_tokens)

    length = page * (table.shape[1] if table else 1)
    if mask.ahead is not None and not mask.from_end:
        length = min(length, tokens + mask.ahead)
    if mask.behind is not None and (mask.from_end or mask.ahead is not None):
        length = min(length, mask.behind + tokens + (mask.ahead or 0))
    form = _form(
        tile_tokens, tile_heads, keys, *sizes, max(page, 1) if table else None, mask, order
    )
    return (tiles, _parts(max(tiles * batch, 1), tile.cdiv(length, keys)), batch), form


def launch(grid: Shape, form: Form, *arguments: Any) -> None:
    """The arguments are those of `decode`."""
    if (parts := grid[1]) == 1:
        return decode[grid](*arguments, form)
    *inputs, out, lse, scale, cap = arguments
    batch, *rest = shape = describe(out, "out").shape
    tokens, heads = shape[form.order[1]], shape[form.order[2]]
    wide = wide_float(describe(inputs[0], "q").dtype)
    with (
        tile.scratch(out, (batch * parts, *rest), wide) as results,
        tile.scratch(out, (batch * parts, heads, tokens), wide) as log_sums,
    ):
        decode[grid](*inputs, results, log_sums, scale, cap, form)
        merge[tokens, heads, batch](results, log_sums, out, lse, max(power_of_two(parts), 8), form)


def _described(q: Any, k: Any, v: Any, lengths: Any, table: Any) -> tuple[Any, ...]:
    is_array = hasattr(lengths, "__len__") or not hasattr(lengths, "__index__")
    return (
        describe(q, "q"),
        describe(k, "k_cache"),
        describe(v, "v_cache"),
        describe_if_given(lengths if is_array else None, "cache_seqlens"),
        describe_if_given(table, "block_table"),
    )


def _checked(
    q: Layout, k: Layout, v: Layout, lengths: Layout | None, table: Layout | None
) -> Shape:
    shape = check_operands(
        q, k, v, ("batch or pages" if table else "batch", "length", "heads", "head size")
    )
    for name, layout, rank in (("cache_seqlens", lengths, 1), ("block_table", table, 2)):
        if layout:
            require_integers(layout, name)
            if len(layout.shape) != rank or layout.shape[0] != shape[0]:
                raise ValueError(
                    f"{name} has shape {layout.shape}, but must be "
                    f"({shape[0]},{' pages' if rank == 2 else ''}) for this batch"
                )
    return shape


def _result(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    cache_seqlens: Any = None,
    block_table: Any = None,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    layouts = _described(q, k_cache, v_cache, cache_seqlens, block_table)
    batch, tokens, heads, _ = shape = _checked(*layouts)
    out, wide = (
        tile.empty_like(q, shape, None, order_like(layouts[0])),
        wide_float(layouts[0].dtype),
    )
    return (out, tile.empty_like(q, (batch, heads, tokens), wide)) if return_lse else out


@lru_cache(maxsize=PLANS)
def _plan(layouts: tuple[Any, ...], mask: Mask) -> tuple[Shape, Shape | None, Shape, Form]:
    (q, _, v, _, table), shape = layouts, _checked(*layouts)
    return shape, order_like(q), *plan_of(q, v, table, mask, TOKENS_FIRST)


def _check_on_host(lengths: Any, table: Any, layouts: tuple[Any, ...], mask: Mask) -> None:
    """`lengths` is a number or a NumPy vector."""
    (pages, page, *_), listed = layouts[1].shape, layouts[4]
    room = page * (listed.shape[1] if listed else 1)
    is_number = isinstance(lengths, int)
    if not (0 <= lengths <= room if is_number else ((lengths >= 0) & (lengths <= room)).all()):
        raise ValueError(f"cache_seqlens must lie between 0 and {room}, which a sequence can hold")
    if listed and listed.on_host:
        starts, ends = np.arange(listed.shape[1]) * page, np.reshape(lengths, (-1, 1)).astype(int)
        is_used = starts < ends
        if mask.behind is not None:
            is_used &= starts + page > ends - layouts[0].shape[1] - mask.behind
        numbers = host_values(table)
        for bad in numbers[is_used & ((numbers < 0) | (numbers >= pages))][:1]:
            raise IndexError(f"block_table has the page {bad}, but the cache has {pages} pages")


@tile.differentiable()
@tile.opaque(_result)
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    cache_seqlens: Any = None,
    block_table: Any = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of `q`, (batch, new tokens, heads, head size), over caches that already hold them.

    The arguments are those of FlashAttention's `flash_attn_with_kvcache`. The caches are (pages,
    page size, heads, head size), and `block_table[i]` lists the pages of sequence `i`; with no
    table, each has one page. `cache_seqlens` is a length for all, or a vector. Masks align the last
    query with the last key. The log-sum-exp is (batch, heads, new tokens).
    """
    layouts = queries, _, _, lengths, _ = _described(
        q, k_cache, v_cache, cache_seqlens, block_table
    )
    shape, order, grid, form = _plan(layouts, mask_of(causal, hashable(window_size), True))
    scale, cap = factors(softmax_scale, softcap, queries.shape[3])
    if lengths is None and cache_seqlens is not None:
        _check_on_host(cache_seqlens := int(cache_seqlens), block_table, layouts, form.mask)
    elif lengths and lengths.on_host:
        _check_on_host(host_values(cache_seqlens), block_table, layouts, form.mask)
    out, lse = tile.empty_like(q, shape, None, order), None
    if return_lse:
        lse = tile.empty_like(q, (shape[0], shape[2], shape[1]), wide_float(queries.dtype))
    launch(grid, form, q, k_cache, v_cache, cache_seqlens, block_table, out, lse, scale, cap)
    return (out, lse) if return_lse else out
