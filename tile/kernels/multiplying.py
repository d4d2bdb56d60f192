"""The host side of `matmul`: shapes and dtypes, aligned copies, and the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

import tile
from tile.interop.arrays import is_array, view_of
from tile.interop.view import ArrayView
from tile.kernels.arrays import (
    Shape,
    check_output,
    chosen_dtype,
    describe,
    dtype_of,
    may_overlap,
    scratch,
)
from tile.kernels.copying import copy
from tile.kernels.matmul_kernels import Epilogue, add_parts, multiply, sum_dtype
from tile.kernels.matmul_plans import KINDS, choose_plan

# An operand that tensor cores cannot be fed from directly is copied first, if each of its
# elements takes part in this many products, and there are this many in all.
COPY_REUSE, COPY_PRODUCTS = 256, 2**27
PARTS_TILE = 16, 64
CACHE_LINE = 128  # bytes


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    out_dtype: Any = None,
    epilogue: Epilogue = None,
    epilogue_args: Sequence[Any] = (),
    compute_dtype: Any = None,
) -> Any:
    """`a @ b` by NumPy's rules for vectors and batches, summed in float32, float64 or int32.

    The result has the operands' dtype, but bfloat16 for float8 and int32 for 8-bit integers.
    `compute_dtype` converts both operands first: `tile.tfloat32` puts float32 on tensor cores.

    `epilogue(acc, *tiles)` maps each finished tile of sums to the tile to store. It is given the
    matching tile of each array in `epilogue_args`, broadcast to the result, and each number.
    """
    left, right = describe(a, "a"), describe(b, "b")
    shape = _result_shape(left.shape, right.shape)
    convert_to = None if compute_dtype is None else chosen_dtype(compute_dtype)
    result_dtype = _result_dtype(dtype_of(left), dtype_of(right), convert_to)
    extras = _checked_extras(epilogue, epilogue_args, shape)
    if out is None:
        out = tile.empty_like(
            a, shape, result_dtype if out_dtype is None else chosen_dtype(out_dtype)
        )
    target = check_output(out, shape)
    if out_dtype is not None and dtype_of(target) is not chosen_dtype(out_dtype):
        raise TypeError(
            f"out has dtype {dtype_of(target)}, but out_dtype is {chosen_dtype(out_dtype)}"
        )

    # A vector is a matrix of one column, or of one row.
    column, row = len(right.shape) == 1, len(left.shape) == 1
    result, *extras = (_with_matrix_axes(x, row, column) for x in (out, *extras))
    if not shape:
        result = out[None, None]
    a, b = a[None] if row else a, b[:, None] if column else b

    if not _is_read_by_other_blocks(view_of(result), (left, right), extras):
        _launch(a, b, result, convert_to, epilogue, extras)
        return out
    with scratch(a, view_of(result).shape, dtype_of(target)) as fresh:
        _launch(a, b, fresh, convert_to, epilogue, extras)
        copy(fresh, result)
    return out


def _launch(
    a: Any, b: Any, out: Any, convert_to: tile.DType | None, epilogue: Epilogue, extras: list[Any]
) -> None:
    left, right, shape = view_of(a), view_of(b), view_of(out).shape
    batch, (m, n), k = math.prod(shape[:-2]), shape[-2:], left.shape[-1]
    dtype = convert_to or dtype_of(left)
    straddles = any(max(view.strides[-2:]) % CACHE_LINE for view in (left, right))
    tiles, parts = choose_plan(batch, m, n, k, dtype, straddles)
    rows, columns = tile.cdiv(m, tiles.rows), tile.cdiv(n, tiles.columns)
    repeats = tuple(
        tuple(n == 1 for n in view_of(x).shape) if is_array(x) else None for x in extras
    )
    ending = epilogue, tuple(extras), repeats

    with ExitStack() as stack:
        # Tensor cores can transpose only 16-bit elements.
        needs_k_inner = dtype.itemsize == 1 or dtype is tile.tfloat32
        is_large, b_transposed = batch * m * n * k >= COPY_PRODUCTS, False
        if (
            is_large
            and n >= COPY_REUSE
            and not _is_aligned(left, (-1,) if needs_k_inner else (-1, -2))
        ):
            a = _aligned_copy(stack, a, transposed=False)
        if (
            is_large
            and m >= COPY_REUSE
            and not _is_aligned(right, (-2,) if needs_k_inner else (-1, -2))
        ):
            b, b_transposed = _aligned_copy(stack, b, needs_k_inner), needs_k_inner

        if parts == 1:
            multiply[rows, columns, batch](
                a, b, out, tiles, convert_to, b_transposed, False, *ending
            )
            return
        sums = stack.enter_context(scratch(out, (parts, *shape), sum_dtype(dtype)))
        multiply[rows, columns, parts * batch](a, b, sums, tiles, convert_to, b_transposed, True)
        grid = tile.cdiv(m, PARTS_TILE[0]), tile.cdiv(n, PARTS_TILE[1]), batch
        add_parts[grid](sums, out, PARTS_TILE, *ending)


def _is_aligned(view: ArrayView, inner_axes: Shape) -> bool:
    """Whether it is made of runs along one of `inner_axes`, which start on 16 bytes."""
    for axis in inner_axes:
        strides = list(view.strides)
        if strides.pop(axis) == view.itemsize:
            return all(n >= 0 and n % 16 == 0 for n in (view.address, *strides))
    return False


def _aligned_copy(stack: ExitStack, x: Any, transposed: bool) -> Any:
    """Its rows are padded with zeros, which add nothing to the product."""
    view = view_of(x)
    *batch, first, second = range(len(view.shape))
    order = (*batch, second, first) if transposed else (*batch, first, second)
    *outer, inner = (view.shape[axis] for axis in order)
    line = 128 // view.itemsize
    padded = stack.enter_context(
        scratch(x, (*outer, tile.cdiv(inner, line) * line), dtype_of(view))
    )
    copy(x, padded, order)
    return padded


def _with_matrix_axes(x: Any, row: bool, column: bool) -> Any:
    """`x`, which broadcasts to the result, with the axes that vector operands took out of it."""
    if not is_array(x) or not view_of(x).shape:
        return x
    x = x[..., None] if column else x
    return x[..., None, :] if row else x


def _is_read_by_other_blocks(
    out: ArrayView, operands: Sequence[ArrayView], extras: list[Any]
) -> bool:
    """An epilogue array that is `out` itself is safe: each block reads only what it then writes."""
    views = [view_of(x) for x in extras if is_array(x)]
    layout = out.address, out.shape, out.strides
    others = [view for view in views if (view.address, view.shape, view.strides) != layout]
    return any(may_overlap(out, view) for view in (*operands, *others))


def _result_shape(a: Shape, b: Shape) -> Shape:
    refusal = f"cannot multiply arrays of shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{refusal}: one is a scalar")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"{refusal}: the inner sizes {a[-1]} and {b[-2:][0]} differ")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{refusal}: their batch axes do not broadcast") from None
    return *batch, *a[-2:-1], *b[1:][-1:]


def _result_dtype(a: tile.DType, b: tile.DType, convert_to: tile.DType | None) -> tile.DType:
    if convert_to is None and a is not b and {a, b} != {tile.int8, tile.uint8}:
        raise TypeError(f"cannot multiply {a} by {b}; give compute_dtype to convert them to one")
    dtype = convert_to or a
    if dtype not in KINDS:
        raise TypeError(f"cannot multiply {dtype}; the dtypes are {', '.join(map(str, KINDS))}")
    if dtype in (tile.float8_e4m3fn, tile.float8_e5m2):
        return tile.bfloat16
    return dtype if dtype.itemsize == 2 else sum_dtype(dtype)


def _checked_extras(epilogue: Epilogue, extras: Sequence[Any], shape: Shape) -> list[Any]:
    if not isinstance(extras, tuple | list):
        raise TypeError("epilogue_args must be a tuple; write (x,) for one array")
    if extras and epilogue is None:
        raise TypeError("epilogue_args were given without an epilogue")
    for position, x in enumerate(extras):
        own = view_of(x).shape if is_array(x) else ()
        pairs = zip(reversed(own), reversed(shape), strict=False)
        if len(own) > len(shape) or any(n not in (1, extent) for n, extent in pairs):
            raise ValueError(
                f"epilogue_args[{position}] has shape {own}, which does not broadcast to {shape}"
            )
    return list(extras)
