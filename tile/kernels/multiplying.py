"""The host side of `matmul`: shapes and dtypes, aligned copies, and the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import tile
from tile.kernels import gradients
from tile.kernels.arrays import (
    PLANS,
    Shape,
    check_output,
    chosen_dtype,
    describe,
    dtype_of,
    locate,
)
from tile.kernels.cards import Family, family_of
from tile.kernels.copying import copy
from tile.kernels.matmul_costs import LINE, Problem
from tile.kernels.matmul_kernels import Epilogue, add_parts, multiply, multiply_vector, sum_dtype
from tile.kernels.matmul_plans import (
    KINDS,
    Card,
    Tiles,
    choose_plan,
    least_parts,
    rounded,
    vector_tiles,
)
from tile.kernels.tiling import power_of_two

# An operand that tensor cores cannot be fed from directly is copied first, if each of its
# elements takes part in this many products, and the tiles come to this many in all.
COPY_REUSE, COPY_PRODUCTS = 256, 2**27
MOST_PARTS_AT_ONCE, PARTS_WIDTH = 16, 64
_BY_VECTOR = multiply_vector.replace_hints(warps=2)  # so that a card holds more blocks at once


@dataclass(slots=True)
class _Plan:
    kernel: tile.kernel
    tiles: Tiles
    parts: int  # of K
    grid: Shape
    copies_a: bool = False
    copies_b: bool = False
    b_transposed: bool = False  # in its copy
    streamed_sums: int = 0  # that the workspace must hold


class _Runs(NamedTuple):
    """How a matrix lies in memory."""

    along_rows: bool  # or else along columns, if along either
    is_aligned: bool = True  # it is made of runs that start on multiples of 16 bytes
    has_tma: bool = True  # it is that, and no axis is broadcast
    straddles: float = 0  # the share of its runs that do not start on a cache line


def _result(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    out_dtype: Any = None,
    epilogue: Epilogue = None,
    epilogue_args: Sequence[Any] = (),
    compute_dtype: Any = None,
) -> Any:
    """Check the arguments, and return the array for the result."""
    left, right = describe(a, "a"), describe(b, "b")
    shape = _result_shape(left.shape, right.shape)
    convert_to = None if compute_dtype is None else chosen_dtype(compute_dtype)
    default = _result_dtype(dtype_of(left), dtype_of(right), convert_to)
    _check_extras(epilogue, epilogue_args, shape)
    if out is None:
        return tile.empty_like(a, shape, default if out_dtype is None else chosen_dtype(out_dtype))
    target = describe(out, "out")
    check_output(target, shape)
    if out_dtype is not None and dtype_of(target) is not chosen_dtype(out_dtype):
        raise TypeError(
            f"out has dtype {dtype_of(target)}, but out_dtype is {chosen_dtype(out_dtype)}"
        )
    return out


def _again(*args: Any, **options: Any) -> Any:
    """`matmul`, for its own backward pass."""
    return matmul(*args, **options)


@tile.differentiable(
    autocast=("a", "b"),
    a=partial(gradients.of_left_factor, _again),
    b=partial(gradients.of_right_factor, _again),
    if_given={"epilogue": gradients.through_epilogue(_again)},
)
@tile.opaque(_result)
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
    # `_plan` checks the factors and `out`, and only once for like arrays.
    if out is None or out_dtype is not None or type(epilogue_args) is not tuple or epilogue_args:
        options = {"out_dtype": out_dtype, "epilogue": epilogue, "compute_dtype": compute_dtype}
        out = _result(a, b, out, epilogue_args=epilogue_args, **options)
    convert_to = None if compute_dtype is None else chosen_dtype(compute_dtype)
    _multiply(a, b, out, convert_to, epilogue, tuple(epilogue_args))
    return out


def _multiply(
    a: Any, b: Any, out: Any, convert_to: tile.DType | None, epilogue: Epilogue, extras: Any
) -> None:
    left, at_a = locate(a, "a")
    right, at_b = locate(b, "b")
    target, at = locate(out, "out")
    starts_aligned = not at_a % 16, not at_b % 16, not at % 16
    plan = _plan(left, right, target, convert_to, starts_aligned, epilogue is not None)
    if plan is None:
        a, b, out, extras = _as_matrices(a, b, out, extras)
        return _multiply(a, b, out, convert_to, epilogue, extras)
    repeats, is_shared = _read_extras(extras, target, at) if extras else ((), False)
    if is_shared or target.overlaps(left, at_a - at) or target.overlaps(right, at_b - at):
        with tile.scratch(a, target.shape, dtype_of(target)) as fresh:
            _multiply(a, b, fresh, convert_to, epilogue, extras)
            return copy(fresh, out)

    kernel, tiles, grid, transposed = plan.kernel, plan.tiles, plan.grid, plan.b_transposed
    if kernel is _BY_VECTOR:
        return kernel[grid](a, b, out, tiles, epilogue, extras, repeats)
    if plan.parts == 1 and not (plan.copies_a or plan.copies_b or plan.streamed_sums):
        return kernel[grid](a, b, out, tiles, convert_to, False, False, epilogue, extras, repeats)
    with ExitStack() as stack:
        a = _aligned_copy(stack, a, left, transposed=False) if plan.copies_a else a
        b = _aligned_copy(stack, b, right, transposed) if plan.copies_b else b
        ending = epilogue, extras, repeats
        dtype, (*_, m, n) = sum_dtype(convert_to or left.dtype), target.shape
        if plan.parts == 1:
            size = plan.streamed_sums
            room = stack.enter_context(tile.scratch(out, size, dtype)) if size else None
            return kernel[grid](a, b, out, tiles, convert_to, transposed, False, *ending, room)
        sums = stack.enter_context(tile.scratch(out, (plan.parts, *target.shape), dtype))
        kernel[grid[0], grid[1], plan.parts * grid[2]](
            a, b, sums, tiles, convert_to, transposed, True
        )
        at_once = min(power_of_two(plan.parts), MOST_PARTS_AT_ONCE)
        shape = at_once, PARTS_WIDTH // at_once, PARTS_WIDTH
        add_parts[-(-m // shape[1]), -(-n // shape[2]), grid[2]](sums, out, shape, *ending)


@cache
def _kernel(cluster: int, neighbours: tuple[int, int]) -> tile.kernel:
    """A plan stays right for a target that has no clusters."""
    if cluster > 1:
        return multiply.replace_hints(cluster=tile.ByTarget(sm_90=cluster, default=1))
    return multiply if neighbours == (1, 1) else multiply.replace_hints(multicast=neighbours)


@lru_cache(maxsize=PLANS)
def _plan(
    a: tile.ArrayLayout,
    b: tile.ArrayLayout,
    out: tile.ArrayLayout,
    convert_to: tile.DType | None,
    starts_aligned: tuple[bool, bool, bool],
    has_epilogue: bool,
) -> _Plan | None:
    """None if a factor is a vector."""
    shape = _result_shape(a.shape, b.shape)
    _result_dtype(dtype_of(a), dtype_of(b), convert_to)
    check_output(out, shape)
    if len(a.shape) == 1 or len(b.shape) == 1:
        return None
    batch, m, n, k = math.prod(shape[:-2]), shape[-2], shape[-1], a.shape[-1]
    dtype, card = convert_to or a.dtype, _card(out.card)
    left, right, target = map(_runs, (a, b, out), starts_aligned)
    is_vector = n == 1 and left.along_rows and convert_to is None
    if is_vector and (tiles := vector_tiles(batch * m, k, dtype, card)):
        return _Plan(_BY_VECTOR, tiles, 1, (-(-m // tiles.rows), 1, batch))

    # Tensor cores can transpose only 16-bit elements.
    needs_k_inner = dtype.itemsize == 1 or dtype is tile.tfloat32
    a_suits = left.is_aligned and (left.along_rows or not needs_k_inner)
    b_suits = right.is_aligned and not (right.along_rows and needs_k_inner)
    copies_a = copies_b = transposed = False
    if not (a_suits and b_suits) and batch * max(m, 64) * max(n, 64) * k >= COPY_PRODUCTS:
        if copies_a := n >= COPY_REUSE and not a_suits:
            left = _Runs(along_rows=True)
        if copies_b := m >= COPY_REUSE and not b_suits:
            transposed = needs_k_inner or n * b.dtype.itemsize < LINE  # or most would be padding
            right = _Runs(along_rows=not transposed)
    is_direct = left.has_tma and right.has_tma and target.has_tma and target.along_rows
    problem = Problem(
        batch or 1,
        rounded(m) or 1,
        rounded(n) or 1,
        (rounded(k) or 1) * dtype.itemsize,
        dtype.itemsize,
        out.dtype.itemsize,
        left.along_rows,
        not right.along_rows,
        left.straddles,
        right.straddles,
        target.straddles,
    )
    plan = choose_plan(problem, dtype, card, is_direct and convert_to is None, has_epilogue)
    tiles, kernel = plan.tiles, _kernel(plan.cluster, plan.neighbours)
    parts = max(plan.parts, least_parts(k, tiles.depth, dtype, convert_to or b.dtype))
    grid = -(-m // tiles.rows), -(-n // tiles.columns), batch
    sums = plan.is_streamed * card.processors * tiles.rows * tiles.columns
    return _Plan(kernel, tiles, parts, grid, copies_a, copies_b, transposed, sums)


@cache
def _card(own: Any) -> Card:
    if own is None:
        return Card()
    rate = own.bytes_per_second or Card().bytes_per_second  # an integrated GPU may not know
    is_hopper = family_of(own) is Family.HOPPER
    return Card(is_hopper, own.processors, own.shared_bytes, own.cache_bytes, rate)


def _runs(layout: tile.ArrayLayout, starts_aligned: bool) -> _Runs:
    return _runs_of(layout.strides, layout.dtype.itemsize, layout.shape[-1] == 1, starts_aligned)


@lru_cache(maxsize=PLANS)
def _runs_of(strides: Shape, itemsize: int, is_column: bool, starts_aligned: bool) -> _Runs:
    *others, down, across = strides
    along_rows = across == itemsize and not (is_column and down == itemsize)
    inner, outer = (across, down) if along_rows else (down, across)
    keeps_aligned = inner == itemsize and min(strides) >= 0 and math.gcd(outer, *others) % 16 == 0
    is_aligned = starts_aligned and keeps_aligned
    straddles = 1 - math.gcd(outer, LINE) / LINE
    return _Runs(along_rows, is_aligned, is_aligned and 0 not in strides, straddles)


def _aligned_copy(stack: ExitStack, x: Any, layout: tile.ArrayLayout, transposed: bool) -> Any:
    """Its rows are padded with zeros, which add nothing to the product."""
    *batch, first, second = range(len(layout.shape))
    order = (*batch, second, first) if transposed else (*batch, first, second)
    *outer, inner = (layout.shape[axis] for axis in order)
    line = LINE // layout.dtype.itemsize
    shape = *outer, tile.cdiv(inner, line) * line
    padded = stack.enter_context(tile.scratch(x, shape, layout.dtype))
    copy(x, padded, order, ours_is_next=True)
    return padded


def _as_matrices(a: Any, b: Any, out: Any, extras: Any) -> tuple[Any, Any, Any, Any]:
    """A vector is a matrix of one row, or of one column. The result gets that axis too."""
    row, column = len(describe(a, "a").shape) == 1, len(describe(b, "b").shape) == 1
    a, b = _indexed(a, None) if row else a, _indexed(b, np.s_[:, None]) if column else b
    if row and column:
        return a, b, _indexed(out, (None, None)), extras
    key = np.s_[..., None] if column else np.s_[..., None, :]
    extras = tuple(_indexed(x, key) if _shape_if_array(x) else x for x in extras)
    return a, b, _indexed(out, key), extras


def _indexed(array: Any, key: Any) -> Any:
    """Not every array can be indexed, but one that can keeps its library and stream."""
    return (array if hasattr(array, "__getitem__") else tile.asarray(array))[key]


def _read_extras(extras: Any, out: tile.ArrayLayout, address: int) -> tuple[Any, bool]:
    """The axes along which each repeats, and whether a block would read what another writes.

    An epilogue array that is `out` itself is safe: each block reads only what it then writes.
    """
    repeats, is_shared = list[Any](), False
    for layout, at in map(_locate_if_array, extras):
        repeats.append(layout and tuple([n == 1 for n in layout.shape]))
        if layout and out.overlaps(layout, at - address):
            is_shared |= (at, layout.shape, layout.strides) != (address, out.shape, out.strides)
    return tuple(repeats), is_shared


def _result_shape(a: Shape, b: Shape) -> Shape:
    if len(a) == len(b) == 2 and a[1] == b[0]:
        return a[0], b[1]
    if not a or not b:
        problem = "one is a scalar"
    elif a[-1] != b[-2:][0]:
        problem = f"the inner sizes {a[-1]} and {b[-2:][0]} differ"
    elif (batch := _broadcast(a[:-2], b[:-2])) is None:
        problem = "their batch axes do not broadcast"
    else:
        return *batch, *a[-2:-1], *b[1:][-1:]
    raise ValueError(f"cannot multiply arrays of shapes {a} and {b}: {problem}")


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    """NumPy's own function would turn a tracer's symbols into numbers."""
    if not a or not b:
        return a or b
    rest = _broadcast(a[:-1], b[:-1])
    if rest is None or not (a[-1] == b[-1] or a[-1] == 1 or b[-1] == 1):
        return None
    return *rest, b[-1] if a[-1] == 1 else a[-1]


@cache
def _result_dtype(a: tile.DType, b: tile.DType, convert_to: tile.DType | None) -> tile.DType:
    if convert_to is None and a is not b and {a, b} != {tile.int8, tile.uint8}:
        raise TypeError(f"cannot multiply {a} by {b}; give compute_dtype to convert them to one")
    dtype = convert_to or a
    if dtype not in KINDS:
        raise TypeError(f"cannot multiply {dtype}; the dtypes are {', '.join(map(str, KINDS))}")
    if dtype in (tile.float8_e4m3fn, tile.float8_e5m2):
        return tile.bfloat16
    return dtype if dtype.itemsize == 2 else sum_dtype(dtype)


def _check_extras(epilogue: Epilogue, extras: Sequence[Any], shape: Shape) -> None:
    if not isinstance(extras, tuple | list):
        raise TypeError("epilogue_args must be a tuple; write (x,) for one array")
    if extras and epilogue is None:
        raise TypeError("epilogue_args were given without an epilogue")
    for position, own in enumerate(map(_shape_if_array, extras)):
        if own and _broadcast(own, shape) != shape:
            raise ValueError(
                f"epilogue_args[{position}] has shape {own}, which does not broadcast to {shape}"
            )


def _locate_if_array(x: Any) -> tuple[tile.ArrayLayout | None, int]:
    try:
        return (None, 0) if isinstance(x, int | float) else tile.locate(x)
    except TypeError:  # the launch will take it as it is, or say why not
        return None, 0


def _shape_if_array(x: Any) -> Shape:
    layout = _locate_if_array(x)[0]
    return layout.shape if layout else ()
