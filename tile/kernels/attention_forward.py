"""Attention on batches or packed sequences, in program order. The compiler pipelines it.

Arrays are (batch, heads, length, head size), or else (tokens, heads, head size) with a vector of
`ends` each for queries and keys. The grid is (tiles of rows, heads, batch).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import tile
from tile.kernels.arrays import Shape
from tile.kernels.scoring import Mask, is_natural, online_softmax, positions, scores_of
from tile.kernels.segments import find_segment, first_number, span, tile_numbers


@dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for."""

    queries: int  # in a tile
    keys: int
    size: int  # of a head, padded
    value_size: int
    mask: Mask
    bias_repeats: tuple[bool, ...]  # for each of the bias's axes, whether its extent is 1


def grid_of(shape: Shape, ends: int | None, rows: int) -> Shape:
    if ends is None:
        return -(-shape[2] // rows), shape[1], shape[0]
    return tile_numbers(shape[0], ends, rows), shape[1], 1


@dataclass(frozen=True)
class Sequence:
    """The queries or the keys of one item of the batch. `start` is None unless they are packed."""

    number: Any
    start: Any
    length: Any

    def own(self, x: Any, axis: int = 0) -> Any:
        return x.slice(axis, self.start, self.start + self.length)

    def load(self, x: Any, head: Any, i: Any, shape: Shape) -> Any:
        if self.start is None:
            return tile.load(x, (self.number, head, i, 0), (1, 1, *shape)).reshape(shape)
        return tile.load(self.own(x), (i, head, 0), (shape[0], 1, shape[1])).reshape(shape)

    def store(self, x: Any, head: Any, i: Any, rows: Any) -> None:
        if self.start is None:
            tile.store(x, (self.number, head, i, 0), rows.astype(x.dtype)[None, None])
        else:
            tile.store(self.own(x), (i, head, 0), rows.astype(x.dtype)[:, None])

    def statistics(self, x: Any, head: Any) -> Any:
        """The part of an array like the log-sum-exp that is this head's, and an index into it."""
        return (x, (self.number, head)) if self.start is None else (self.own(x, 1), (head,))

    def first_tile(self, size: int) -> Any:
        """In a numbering of the tiles of all the sequences."""
        if self.start is None:
            return self.number * tile.cdiv(self.length, size)
        return first_number(self.start, self.number, size)


def packed_sequence(x: Any, ends: Any, number: Any) -> Sequence:
    start, end = span(ends, number, x.shape[0])
    return Sequence(number, start, end - start)


def block_rows(x: Any, ends: Any, size: int) -> tuple[Sequence, Any]:
    """The sequence of this block's rows of `x`, and which of its tiles they are."""
    if ends is None:
        return Sequence(tile.bid(2), None, x.shape[2]), tile.bid(0)
    own = packed_sequence(x, ends, find_segment(ends, tile.bid(0), size))
    return own, tile.bid(0) - own.first_tile(size)


def partner(own: Sequence, x: Any, ends: Any) -> Sequence:
    """The rows of `x` that `own` meets. Tokens before or after the packed sequences meet none."""
    if ends is None:
        return Sequence(own.number, None, x.shape[2])
    other, is_real = packed_sequence(x, ends, own.number), 0 < own.number < ends.shape[0]
    return Sequence(own.number, other.start, other.length if is_real else 0)


def bias_place(repeats: tuple[bool, ...], index: Any, shape: Shape) -> tuple[Any, Shape]:
    """The index and shape in the bias, which may lack axes, of a tile of scores."""
    axes = tile.static_eval(tuple(range(-len(repeats), 0)))
    return (
        tuple(0 if repeats[i] else index[i] for i in axes),
        tuple(1 if repeats[i] else (1, 1, *shape)[i] for i in axes),
    )


def bias_tile(bias: Any, form: Form, index: Any, transposed: bool = False) -> Any:
    """With a row for each query, or one for all. If `transposed`, those are columns."""
    if bias is None:
        return None
    own = tile.load(bias, *bias_place(form.bias_repeats, index, (form.queries, form.keys)))
    own = own.reshape((1, 1, *own.shape)[-2:])
    return own.T if transposed else own


@tile.kernel
def attend(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    q_ends: Any,
    k_ends: Any,
    out: Any,
    lse: Any,
    residuals: Any,
    scale: float,
    cap: Any,
    form: tile.Constant[Form],
) -> None:
    TM, TN, head = form.queries, form.keys, tile.bid(1)
    rows, i = block_rows(q, q_ends, TM)
    if q_ends is not None:
        i = tile.cdiv(rows.length, TM) - 1 - i  # the tiles that see most go first
        if i < 0:
            return
    columns, kv_head = partner(rows, k, k_ends), head // (q.shape[1] // k.shape[1])
    queries = rows.load(q, head, i, (TM, form.size))
    place = i * TM + form.mask.shift(rows.length, columns.length)
    places = place + positions(0, TM)[:, None]

    def scores(j: Any) -> Any:
        keys = columns.load(k, kv_head, j, (TN, form.size))
        load_bias = partial(bias_tile, bias, form, (rows.number, head, i, j))
        found, _ = scores_of(queries, keys, scale, cap, load_bias)
        visible = form.mask.visible(places, positions(j, TN)[None, :], columns.length)
        return tile.where(visible, found, -math.inf)

    def values(j: Any) -> Any:
        return columns.load(v, kv_head, j, (TN, form.value_size))

    tiles, shape = form.mask.tiles(place, TM, columns.length, TN), (TM, form.value_size)
    result, *statistics = online_softmax(tiles, scores, values, shape, v.dtype, is_natural(bias))
    rows.store(out, head, i, result)
    for array, column in zip((lse, residuals), statistics, strict=True):
        if array is not None:
            own, at = rows.statistics(array, head)
            tile.store(own, (*at, i), column.reshape((1,) * len(at) + (TM,)))
