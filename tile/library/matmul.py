"""Matrix products."""

from __future__ import annotations

import itertools

from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e5m3fnu,
    float8_e8m0fnu,
    float32,
    float64,
    int64,
)
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Value
from tile.library.builtin import builtin
from tile.library.constants import const_bool
from tile.library.promotion import Operand, as_tile, fit, promote
from tile.library.values import Tile
from tile.ops.matmul import Mma, accumulator_dtypes, product_shape
from tile.ops.pointwise import ImpliedCast, cast
from tile.ops.provisional import ProvisionalCast, settled
from tile.ops.views import broadcast, with_rank

_MOST_EXACT_TERMS = 2**21
# For `mma_scaled`: by the operands' dtype and then the scales', how many values may share a scale.
_SCALED_RUNS: dict[DType, dict[DType, tuple[int, ...]]] = {
    float8_e4m3fn: {float8_e8m0fnu: (32,)},
    float8_e5m2: {float8_e8m0fnu: (32,)},
    float4_e2m1fn: {float8_e8m0fnu: (16, 32), float8_e5m3fnu: (16, 32), float8_e4m3fn: (16,)},
}


def _narrowed(total: Value, dtype: DType) -> Tile:
    narrowing = ProvisionalCast if dtype.kind in Kind.INTEGER else ImpliedCast
    return Tile(total if total.dtype is dtype else emit(narrowing(total, dtype)))


def _are_long_integers(a: DType, b: DType) -> bool:
    return a.kind in Kind.INTEGER and b.kind in Kind.INTEGER and max(a.itemsize, b.itemsize) > 1


def _integer_product(x: Tile, y: Tile) -> Value:
    """The product modulo 2^64, from those of 16-bit digits, which float64 sums exactly."""
    if x.shape[-1] > _MOST_EXACT_TERMS:
        raise TileTypeError(f"a product of {x.dtype} can sum at most {_MOST_EXACT_TERMS:,} terms")
    total = Tile(fit(0, int64))
    for (i, a), (j, b) in itertools.product(enumerate(_digits(x)), enumerate(_digits(y))):
        if i + j < 4:
            total += mma(a, b, 0.0).astype(int64) << (16 * (i + j))
    return total.value


def _digits(x: Tile) -> list[Tile]:
    """From the lowest to the highest, which alone has a sign."""
    x, top = x.astype(x.dtype), max(x.dtype.bitwidth - 16, 0)
    digits = [*((x >> shift) & 0xFFFF for shift in range(0, top, 16)), x >> top]
    return [each.astype(float64) for each in digits]


@builtin
def mma(x: Tile, y: Tile, /, acc: Operand, *, use_fast_acc: bool = False) -> Tile:
    """`x @ y + acc`, in the dtype of `acc`. Leading axes are batches, which broadcast.

    float32 operands are multiplied exactly; convert them to tfloat32 to use tensor cores.
    `use_fast_acc` lets float8 products be summed with less precision. `acc` may be a number.
    Integers of 16 bits or more wrap. int8 may meet uint8, and float8_e4m3fn float8_e5m2.
    """
    a, b, total = (as_tile(each).value for each in (x, y, acc))
    shape = product_shape(a, b)
    if _are_long_integers(a.dtype, b.dtype):
        dtype = promote(x, y, acc)
        if dtype.kind not in Kind.INTEGER or total.shape not in ((), shape):
            raise TileTypeError(f"cannot add the product of {a.type} and {b.type} to {total.type}")
        return _narrowed(_integer_product(Tile(a), Tile(b)), dtype) + acc
    accumulators = accumulator_dtypes(a.dtype, b.dtype)
    if not total.shape:
        total = broadcast(fit(acc, accumulators[0], "the accumulator"), shape)
    if total.dtype not in accumulators:
        allowed = " or ".join(map(str, accumulators))
        raise TileTypeError(f"the accumulator for {a.dtype} must be {allowed}, not {total.dtype}")
    if total.shape != shape:
        raise TileTypeError(
            f"the product of {a.type} and {b.type} has shape {shape}, "
            f"but the accumulator has shape {total.shape}"
        )
    is_fast = const_bool(use_fast_acc, "use_fast_acc")
    if is_fast and a.dtype not in (float8_e4m3fn, float8_e5m2):
        raise TileTypeError(f"use_fast_acc is only for float8 operands, not {a.dtype}")
    if total.dtype is float32 and a.dtype is not float32:
        total = settled(total)  # these products have no float64 form
    a, b = with_rank(a, len(shape)), with_rank(b, len(shape))
    return _narrowed(emit(Mma(a, b, cast(total, accumulators[0]), is_fast)), total.dtype)


@builtin
def mma_scaled(x: Tile, x_scale: Tile, y: Tile, y_scale: Tile, /, acc: Operand) -> Tile:
    """`mma` with a float32 `acc`, where each run of B values along K is multiplied by a scale.

    `x_scale` has the shape `(M, K // B)`, and `y_scale` has `(K // B, N)`. An operand and its
    scales may have one batch axis. float8_e4m3fn and float8_e5m2 take float8_e8m0fnu scales, with
    B = 32. float4_e2m1fn takes float8_e8m0fnu or float8_e5m3fnu scales with B = 16 or 32, and
    float8_e4m3fn scales with B = 16.
    """
    x, x_scale, y, y_scale = map(as_tile, (x, x_scale, y, y_scale))
    product_shape(x.value, y.value)
    runs = _run_length(x, x_scale, x.ndim - 1), _run_length(y, y_scale, y.ndim - 2)
    if x.dtype.bitwidth != y.dtype.bitwidth:
        raise TileTypeError(f"`mma_scaled` cannot multiply {x.dtype} by {y.dtype}")
    if x_scale.dtype is not y_scale.dtype or runs[0] != runs[1]:
        raise TileTypeError(
            f"the scales {x_scale.value.type} and {y_scale.value.type} must have one dtype, "
            "and one extent along K"
        )
    if isinstance(acc, Tile) and acc.dtype is not float32:
        raise TileTypeError(f"the accumulator of `mma_scaled` must be float32, not {acc.dtype}")
    return mma(_scaled(x, x_scale, x.ndim - 1), _scaled(y, y_scale, y.ndim - 2), acc)


def _run_length(x: Tile, scale: Tile, k_axis: int) -> int:
    if x.ndim > 3 or x.dtype not in _SCALED_RUNS:
        raise TileTypeError(
            f"`mma_scaled` cannot take {x.value.type}",
            hint=f"Its operands have two or three axes, of {' or '.join(map(str, _SCALED_RUNS))}.",
        )
    if not (lengths := _SCALED_RUNS[x.dtype].get(scale.dtype)):
        dtypes = " or ".join(map(str, _SCALED_RUNS[x.dtype]))
        raise TileTypeError(f"the scales of {x.dtype} must be {dtypes}, not {scale.dtype}")
    before, depth, after = x.shape[:k_axis], x.shape[k_axis], x.shape[k_axis + 1 :]
    shapes = {(*before, depth // n, *after): n for n in lengths if depth % n == 0}
    if not shapes:
        raise TileTypeError(f"the inner size {depth} is not a multiple of {lengths[0]}")
    if scale.shape not in shapes:
        raise TileTypeError(
            f"the {scale.dtype} scales of {x.value.type} must have shape "
            f"{' or '.join(map(str, shapes))}, not {scale.shape}"
        )
    return shapes[scale.shape]


def _scaled(x: Tile, scale: Tile, k_axis: int) -> Tile:
    """bfloat16 has the digits for any value times any scale, and float32's range."""
    runs = (*scale.shape[: k_axis + 1], -1, *scale.shape[k_axis + 1 :])
    product = x.astype(bfloat16).reshape(runs) * scale.astype(bfloat16).reshape(runs)
    return product.reshape(x.shape)


@builtin
def matmul(x: Tile, y: Tile, /) -> Tile:
    """`x @ y` by NumPy's rules, in the promoted dtype. Use `mma` for a wider result.

    As with `sum`, a product of integers that meets a wider dtype has not wrapped.
    """
    x, y = as_tile(x), as_tile(y)
    if not (x.ndim and y.ndim):
        raise TileTypeError(f"cannot multiply {x.value.type} by {y.value.type}: one is a scalar")
    dtype = promote(x, y)
    a = Tile(fit(x[None, :] if x.ndim == 1 else x, dtype))
    b = Tile(fit(y[:, None] if y.ndim == 1 else y, dtype))
    *batch, m, n = shape = product_shape(a.value, b.value)
    if _are_long_integers(dtype, dtype):
        product = _narrowed(_integer_product(a, b), dtype)
    else:
        zero = broadcast(fit(0, accumulator_dtypes(dtype, dtype)[0]), shape)
        product = _narrowed(mma(a, b, Tile(zero)).value, dtype)
    kept = (extent for extent, operand in ((m, x), (n, y)) if operand.ndim > 1)
    return product.reshape((*batch, *kept))
