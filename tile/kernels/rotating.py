"""Rotary position embeddings, for queries and keys in one launch."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tile
from tile.kernels.arrays import (
    PLANS,
    Shape,
    describe,
    describe_if_given,
    dtype_of,
    host_values,
    order_like,
    require_floats,
    require_integers,
    wide_float,
)
from tile.kernels.tiling import power_of_two

Layout = tile.ArrayLayout
TILE_SIZE, MOST_HEADS = 4096, 8


@dataclass(frozen=True)
class Rotation:
    """All that a kernel is compiled for."""

    order: Shape  # in which the axes are (batch, length, heads, head size)
    tokens: int  # in a tile
    heads: int
    pairs: int  # that turn, in a head
    rest: int  # of a head's elements, which are copied
    has_halves: bool  # a table has an angle for each element, not for each pair
    interleaved: bool


_rotation = lru_cache(maxsize=PLANS)(Rotation)


def _members(load: Any, turn: Rotation) -> tuple[Any, Any]:
    """The first and second of each pair. `load` takes an offset and a width along the last axis."""
    if not turn.interleaved:
        return load(0, turn.pairs), load(turn.pairs, turn.pairs)
    both = load(0, 2 * turn.pairs)
    both = both.reshape((*both.shape[:-1], turn.pairs, 2))
    return both[..., 0], both[..., 1]


def _angles(table: Any, positions: Any, turn: Rotation, dtype: tile.DType) -> tuple[Any, Any]:
    def rows_of(x: Any, rank: int, *last: Any) -> tuple[Any, ...]:
        """This block's offsets. The batch axis may be missing, or be one for all."""
        batch = (min(tile.bid(2), x.shape[0] - 1),) if x.ndim == rank else ()
        return *batch, tile.bid(1) * turn.tokens, *last

    def load(start: int, width: int) -> Any:
        if positions is None:
            shape = (1, turn.tokens, width)[-table.ndim :]
            found = tile.load(table, offset=rows_of(table, 3, start), shape=shape)
        else:
            shape = (1, turn.tokens)[-positions.ndim :]
            at = tile.load(positions, offset=rows_of(positions, 2), shape=shape).reshape((-1, 1))
            found = tile.gather(table, (at, start + tile.arange(width)), padding_value=float("nan"))
        return found.reshape((1, turn.tokens, 1, width)).astype(dtype)

    return _members(load, turn) if turn.has_halves else (load(0, turn.pairs),) * 2


def _turn_heads(x: Any, out: Any, h: Any, tables: Any, turn: Rotation, BACKWARD: bool) -> None:
    at, wide = (
        (tile.bid(2), tile.bid(1) * turn.tokens, h * turn.heads),
        tile.static_eval(wide_float(x.dtype)),
    )

    def load(start: int, width: int) -> Any:
        shape = 1, turn.tokens, turn.heads, width
        return tile.load(x, offset=(*at, start), shape=shape, order=turn.order).astype(wide)

    def store(start: int, values: Any) -> None:
        tile.store(out, offset=(*at, start), tile=values.astype(out.dtype), order=turn.order)

    cos, sin, positions = tables
    (a, b), (cos_a, cos_b) = _members(load, turn), _angles(cos, positions, turn, wide)
    sin_a, sin_b = _angles(sin, positions, turn, wide)
    if BACKWARD:
        sin_a, sin_b = -sin_b, -sin_a
    a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    if turn.interleaved:
        store(0, tile.stack((a, b), -1).reshape((*a.shape[:-1], -1)))
    else:
        store(0, a)
        store(turn.pairs, b)
    if turn.rest:
        store(2 * turn.pairs, load(2 * turn.pairs, turn.rest))


@tile.kernel
def rotate(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    q_out: Any,
    k_out: Any,
    turn: tile.Constant[Rotation],
    BACKWARD: tile.Constant[bool],
) -> None:
    """The grid is (tiles of the heads of `q` and then of `k`, tiles of tokens, batch)."""
    of_q, tables = tile.cdiv(q.shape[turn.order[2]], turn.heads), (cos, sin, positions)
    if k is None or tile.bid(0) < of_q:
        _turn_heads(q, q_out, tile.bid(0), tables, turn, BACKWARD)
    else:
        _turn_heads(k, k_out, tile.bid(0) - of_q, tables, turn, BACKWARD)


def _checked(
    layouts: tuple[Any, ...], unsqueeze_dim: int, rotary_dim: int | None
) -> tuple[Shape, int]:
    """The order of the axes, and how many of a head's elements turn."""
    q, k, cos, sin, positions = layouts
    for each in filter(None, (q, k, cos, sin)):
        require_floats(dtype_of(each), "rope")
    if unsqueeze_dim not in (1, 2):
        raise ValueError(
            f"unsqueeze_dim, the axis of the heads, must be 1 or 2, not {unsqueeze_dim}"
        )
    if len(q.shape) != 4:
        raise ValueError(
            f"q has shape {q.shape}, but must have axes for the batch, heads, length and head size"
        )
    order = (0, 2, 1, 3) if unsqueeze_dim == 1 else (0, 1, 2, 3)
    batch, length, _, size = (q.shape[axis] for axis in order)
    if k and (
        len(k.shape) != 4 or (k.shape[0], k.shape[order[1]], k.shape[3]) != (batch, length, size)
    ):
        raise ValueError(
            f"q and k have shapes {q.shape} and {k.shape}, but only their heads may differ"
        )
    turning = size if rotary_dim is None else rotary_dim
    if turning % 2 or not 0 < turning <= size:
        raise ValueError(f"an even number of a head's {size} elements must turn, not {turning}")
    if cos.shape != sin.shape or not cos.shape or cos.shape[-1] not in (turning, turning // 2):
        raise ValueError(
            f"cos and sin have shapes {cos.shape} and {sin.shape}, but must have one that ends "
            f"in {turning} or {turning // 2}. To turn only a part of each head, give rotary_dim"
        )
    name, rows = "cos", cos.shape[:-1]
    if positions:
        require_integers(positions, "position_ids")
        if len(rows) != 1:
            raise ValueError(
                f"with position_ids, cos must have a row for each position, not shape {cos.shape}"
            )
        name, rows = "position_ids", positions.shape
    if rows not in ((length,), (1, length), (batch, length)):
        raise ValueError(f"{name} is for tokens of shape {rows}, but q has {(batch, length)}")
    return order, turning


@lru_cache(maxsize=PLANS)
def _plan(
    layouts: tuple[Any, ...], unsqueeze_dim: int, rotary_dim: int | None, interleaved: bool
) -> Any:
    (q, k, cos, *_), (order, turning) = layouts, _checked(layouts, unsqueeze_dim, rotary_dim)
    batch, length, q_heads, size = (q.shape[axis] for axis in order)
    k_heads = k.shape[order[2]] if k else 0
    heads = min((q_heads | k_heads) & -(q_heads | k_heads) or 1, MOST_HEADS)
    tokens = min(max(TILE_SIZE // (heads * power_of_two(size)), 1), power_of_two(length))
    turning = operator.index(turning)
    turn = _rotation(
        order,
        tokens,
        heads,
        turning // 2,
        size - turning,
        cos.shape[-1] == turning,
        bool(interleaved),
    )
    grid = (q_heads + k_heads) // heads, tile.cdiv(length, tokens), batch
    return grid, turn, order_like(q), k and order_like(k)


def _described(q: Any, k: Any, cos: Any, sin: Any, positions: Any) -> tuple[Any, ...]:
    tables = (
        describe(cos, "cos"),
        describe(sin, "sin"),
        describe_if_given(positions, "position_ids"),
    )
    return describe(q, "q"), describe_if_given(k, "k"), *tables


def _results(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    position_ids: Any = None,
    unsqueeze_dim: int = 1,
    *,
    rotary_dim: int | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    layouts = _described(q, k, cos, sin, position_ids)
    _checked(layouts, unsqueeze_dim, rotary_dim)
    q_out = tile.empty_like(q, order=order_like(layouts[0]))
    return q_out, None if k is None else tile.empty_like(k, order=order_like(layouts[1]))


def _turned(arrays: tuple[Any, ...], backward: bool, *options: Any) -> tuple[Any, Any]:
    (q, k, *_, position_ids), layouts = arrays, _described(*arrays)
    grid, turn, q_order, k_order = _plan(layouts, *options)
    if position_ids is not None and layouts[4].on_host:
        values, count = host_values(position_ids), layouts[2].shape[0]
        for bad in values[(values < 0) | (values >= count)][:1]:
            raise IndexError(f"position_ids has {bad}, but cos has {count} rows")
    results = (
        tile.empty_like(q, order=q_order),
        None if k is None else tile.empty_like(k, order=k_order),
    )
    rotate[grid](*arrays, *results, turn, backward)
    return results


@tile.differentiable()
@tile.opaque(_results)
def rope_backward(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    position_ids: Any,
    unsqueeze_dim: int,
    *,
    rotary_dim: int | None,
    interleaved: bool,
) -> tuple[Any, Any]:
    return _turned((q, k, cos, sin, position_ids), True, unsqueeze_dim, rotary_dim, interleaved)


def _of_both(
    gradient: Any,
    cos: Any,
    sin: Any,
    position_ids: Any,
    unsqueeze_dim: int,
    rotary_dim: Any,
    interleaved: bool,
) -> dict[str, Any]:
    names, (first, second) = ("kq", gradient[::-1]) if gradient[0] is None else ("qk", gradient)
    options = {"rotary_dim": rotary_dim, "interleaved": interleaved}
    found = rope_backward(first, second, cos, sin, position_ids, unsqueeze_dim, **options)
    return dict(zip(names, found, strict=True))


@tile.differentiable(q=_of_both, k=_of_both)
@tile.opaque(_results)
def rope(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    position_ids: Any = None,
    unsqueeze_dim: int = 1,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> tuple[Any, Any]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k`, as in Liger and Transformers.

    They are (batch, heads, length, head size), or with `unsqueeze_dim=2` (batch, length, heads,
    head size). `k` may be None. The tables are ([batch,] length, angles), or else `position_ids`
    picks their rows. There is an angle for each element or for each pair. The first `rotary_dim`
    elements turn; with `interleaved`, a pair is two neighbours.
    """
    return _turned((q, k, cos, sin, position_ids), False, unsqueeze_dim, rotary_dim, interleaved)
