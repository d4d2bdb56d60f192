"""Matrix products."""

from __future__ import annotations

import itertools

from tile.dtypes import (
    DType,
    Kind,
    float8_e4m3fn,
    float8_e5m2,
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
    Integers of 16 bits or more wrap.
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
