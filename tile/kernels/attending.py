"""The host side of `attention` and `varlen_attention`: checks, launches and gradients."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import tile
from tile.kernels import decoding
from tile.kernels.arrays import (
    FLOATS,
    PLANS,
    Shape,
    check_output,
    describe,
    describe_if_given,
    dtype_of,
    locate,
    order_like,
    wide_float,
)
from tile.kernels.attention_backward import attention_backward
from tile.kernels.attention_forward import Form, attend, grid_of
from tile.kernels.attention_tiles import choose_form
from tile.kernels.copying import copy
from tile.kernels.scoring import (
    Mask,
    check_operands,
    factors,
    hashable,
    is_natural,
    mask_of,
)
from tile.kernels.segments import check_ends, check_rising, spoil_unless_rising

Layout = tile.ArrayLayout
Window = int | tuple[int | None, int | None] | None

FEW_QUERIES = 16  # which the decoding kernel takes


_order = lru_cache(maxsize=PLANS)(order_like)


def _kept(return_lse: bool, out: Any, lse: Any, *residuals: Any) -> Any:
    """The result, and what else the backward pass needs."""
    return ((out, lse), residuals) if return_lse else (out, (lse, *residuals))


def _pulled_back(
    operands: Any, wanted: Any, result: Any, saved: Any, gradient: Any, *rest: Any
) -> Any:
    results, (d_out, d_lse) = (
        (result, gradient) if isinstance(result, tuple) else ((result,), (gradient, None))
    )
    kept: Any = (*results, *saved, None)
    out, lse, residuals = kept[:3]
    d_out = out.new_zeros(out.shape) if d_out is None else d_out
    arguments: Any = (*operands, "bias" in wanted, lse, residuals, d_lse, out, d_out, *rest)
    found = attention_backward(*arguments)
    return dict(zip(("q", "k", "v", "bias"), found, strict=True))


# Batches.


def _checked(q: Layout, k: Layout, v: Layout, bias: Layout | None) -> Shape:
    shape = check_operands(q, k, v, ("batch", "heads", "length", "head size"))
    if bias:
        scores = *shape[:3], k.shape[2]
        if dtype_of(bias) not in (*FLOATS, tile.bool_):
            raise TypeError(f"bias must hold floats or bools, not {bias.dtype}")
        pairs = zip(bias.shape[::-1], scores[::-1], strict=False)
        if len(bias.shape) > 4 or any(own != 1 and own != extent for own, extent in pairs):
            raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to {scores}")
    return shape


def _result(
    q: Any, k: Any, v: Any, out: Any = None, *, bias: Any = None, return_lse: bool = False, **_: Any
) -> Any:
    queries = describe(q, "q")
    shape = _checked(queries, describe(k, "k"), describe(v, "v"), describe_if_given(bias, "bias"))
    if out is None:
        out = tile.empty_like(q, shape, None, order_like(queries))
    else:
        check_output(describe(out, "out"), shape)
    return (out, tile.empty_like(q, shape[:3], wide_float(queries.dtype))) if return_lse else out


@lru_cache(maxsize=PLANS)
def _plan(
    q: Layout, k: Layout, v: Layout, bias: Layout | None, mask: Mask, has_cap: bool
) -> tuple[Shape, Shape, Form | decoding.Form]:
    """The result's shape, the grid, and what to compile."""
    shape = _checked(q, k, v, bias)
    if shape[2] <= FEW_QUERIES and not bias:
        return shape, *decoding.plan_of(q, v, None, mask, decoding.HEADS_FIRST)
    form = choose_form(q, v, bias, mask, has_cap, shape[2])
    return shape, grid_of(shape, None, form.queries), form


def _biased_result(q: Any, k: Any, v: Any, out: None = None, *, bias: Any, **_: Any) -> Any:
    result, lse = _result(q, k, v, bias=bias, return_lse=True)
    return result, lse, tile.empty_like(lse)


@tile.opaque(_biased_result)
def biased_attention(
    q: Any,
    k: Any,
    v: Any,
    out: None = None,
    *,
    bias: Any,
    causal: bool | str = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
) -> Any:
    """Also gives what rounding drops from the log-sum-exp, which a large bias makes matter."""
    layouts = describe(q, "q"), describe(k, "k"), describe(v, "v"), describe(bias, "bias")
    _, grid, form = _plan(*layouts, mask_of(causal, hashable(window), False), softcap is not None)
    results = _biased_result(q, k, v, bias=bias)
    attend[grid](q, k, v, bias, None, None, *results, *factors(scale, softcap, q.shape[3]), form)
    return results


def _train_batches(*args: Any, return_lse: bool = False, **options: Any) -> Any:
    if is_natural(describe_if_given(options.get("bias"), "bias")):
        return _kept(return_lse, *biased_attention(*args, **options))
    return _kept(return_lse, *attention(*args, return_lse=True, **options))


def _of_batches(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    wanted: Any,
    result: Any,
    saved: Any,
    gradient: Any,
) -> Any:
    options = causal, window, scale, softcap
    return _pulled_back((q, k, v, bias), wanted, result, saved, gradient, None, None, options)


@tile.differentiable(
    autocast=("q", "k", "v"),
    forward=_train_batches,
    **dict.fromkeys(("q", "k", "v", "bias"), _of_batches),
)
@tile.opaque(_result)
def attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    bias: Any = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T + bias) @ v`, on arrays of (batch, heads, length, head size).

    `k` and `v` may have fewer heads, each shared by a run of query heads. With `causal`, query
    `i` sees keys 0 to `i`; with "bottom_right", the last query sees up to the last key. A `window`
    hides the keys that are so far away or further, and a pair gives how many are seen on each
    side. `softcap * tanh(x / softcap)` limits the scaled scores. `bias` broadcasts to them; if it
    holds bools, it says which keys are seen. `scale` is `1 / sqrt(head size)` by default.
    """
    (queries, at_q), (keys, at_k), (values, at_v) = locate(q, "q"), locate(k, "k"), locate(v, "v")
    added, at_bias = (None, 0) if bias is None else locate(bias, "bias")
    mask = mask_of(causal, hashable(window), False)
    shape, grid, form = _plan(queries, keys, values, added, mask, softcap is not None)
    scale, cap = factors(scale, softcap, queries.shape[3])
    lse = tile.empty_like(q, shape[:3], wide_float(queries.dtype)) if return_lse else None
    if out is None:
        out = tile.empty_like(q, shape, None, _order(queries))
    else:
        target, at = locate(out, "out")
        check_output(target, shape)
        overlaps = target.overlaps
        if (
            overlaps(queries, at_q - at)
            or overlaps(keys, at_k - at)
            or overlaps(values, at_v - at)
            or (added and overlaps(added, at_bias - at))
        ):
            with tile.scratch(q, shape, dtype_of(target)) as fresh:
                _launch(grid, form, q, k, v, bias, fresh, lse, scale, cap)
                copy(fresh, out)
            return (out, lse) if return_lse else out
    _launch(grid, form, q, k, v, bias, out, lse, scale, cap)
    return (out, lse) if return_lse else out


def _launch(grid: Shape, form: Any, q: Any, k: Any, v: Any, bias: Any, *rest: Any) -> None:
    if type(form) is Form:
        out, lse, scale, cap = rest
        attend[grid](q, k, v, bias, None, None, out, lse, None, scale, cap, form)
    else:
        decoding.launch(grid, form, q, k, v, None, None, *rest)


# Packed sequences.


def _checked_packed(q: Layout, k: Layout, v: Layout, q_ends: Layout, k_ends: Layout) -> Shape:
    check_ends(q_ends, "cu_seqlens_q")
    check_ends(k_ends, "cu_seqlens_k")
    if q_ends.shape != k_ends.shape or not q_ends.shape[0]:
        raise ValueError(
            f"cu_seqlens_q and cu_seqlens_k have shapes {q_ends.shape} and {k_ends.shape}, "
            "but each must have one more element than there are sequences"
        )
    return check_operands(q, k, v, ("tokens", "heads", "head size"))


def _described(q: Any, k: Any, v: Any, q_ends: Any, k_ends: Any) -> tuple[Layout, ...]:
    ends = describe(q_ends, "cu_seqlens_q"), describe(k_ends, "cu_seqlens_k")
    return describe(q, "q"), describe(k, "k"), describe(v, "v"), *ends


def _packed_result(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *lengths: Any,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    layouts = _described(q, k, v, cu_seqlens_q, cu_seqlens_k)
    shape, wide = _checked_packed(*layouts), wide_float(layouts[0].dtype)
    out = tile.empty_like(q, shape, None, order_like(layouts[0]))
    return (out, tile.empty_like(q, (shape[1], shape[0]), wide)) if return_lse else out


@lru_cache(maxsize=PLANS)
def _packed_plan(
    layouts: tuple[Layout, ...], mask: Mask, has_cap: bool
) -> tuple[Shape, Shape | None, Shape, Form]:
    (q, _, v, ends, _), shape = layouts, _checked_packed(*layouts)
    form = choose_form(q, v, None, mask, has_cap, shape[0] // max(ends.shape[0] - 1, 1))
    return shape, order_like(q), grid_of(shape, ends.shape[0], form.queries), form


def _train_packed(*args: Any, return_lse: bool = False, **options: Any) -> Any:
    return _kept(return_lse, *varlen_attention(*args, return_lse=True, **options))


def _of_packed(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    causal: Any,
    window_size: Any,
    softmax_scale: Any,
    softcap: Any,
    result: Any,
    saved: Any,
    gradient: Any,
) -> Any:
    ends, options = (cu_seqlens_q, cu_seqlens_k), (causal, window_size, softmax_scale, softcap)
    return _pulled_back((q, k, v, None), (), result, saved, gradient, *ends, options)


@tile.differentiable(
    autocast=("q", "k", "v"),
    forward=_train_packed,
    **dict.fromkeys(("q", "k", "v"), _of_packed),
)
@tile.opaque(_packed_result)
def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of many sequences, which are packed as (tokens, heads, head size).

    The arguments are FlashAttention's. Sequence `i` has the tokens from `cu_seqlens[i]` up to
    `cu_seqlens[i + 1]`, and masks align its last query with its last key. Tokens that are in no
    sequence get zeros. The longest lengths are not needed. The log-sum-exp is (heads, tokens).
    """
    layouts = queries, keys, _, q_ends, k_ends = _described(q, k, v, cu_seqlens_q, cu_seqlens_k)
    mask = mask_of(causal, hashable(window_size), True)
    shape, order, grid, form = _packed_plan(layouts, mask, softcap is not None)
    scale, cap = factors(softmax_scale, softcap, queries.shape[2])
    if q_ends.on_host:
        check_rising(cu_seqlens_q, shape[0], "cu_seqlens_q")
    if k_ends.on_host:
        check_rising(cu_seqlens_k, keys.shape[0], "cu_seqlens_k")
    out = tile.empty_like(q, shape, None, order)
    lse = tile.empty_like(q, shape[1::-1], wide_float(queries.dtype)) if return_lse else None
    attend[grid](q, k, v, None, cu_seqlens_q, cu_seqlens_k, out, lse, None, scale, cap, form)
    if not (q_ends.on_host and k_ends.on_host):
        cuts = (cu_seqlens_q, shape[0]), (cu_seqlens_k, keys.shape[0])
        spoil_unless_rising[1]((out, lse) if return_lse else (out,), cuts)
    return (out, lse) if return_lse else out
