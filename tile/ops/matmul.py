"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.builtin import builtin
from tile.constants import const_bool
from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
)
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import Shape, Type
from tile.ops.pointwise import cast
from tile.ops.promotion import as_tile, broadcast, broadcast_shapes, convert, promote
from tile.ops.views import reshaped
from tile.values import Tile

# The accumulators that each input dtype may have. The first is the one that the op uses.
_ACCUMULATORS: dict[DType, tuple[DType, ...]] = {
    **dict.fromkeys((float16, float8_e4m3fn, float8_e5m2), (float32, float16)),
    **dict.fromkeys((bfloat16, tfloat32, float32), (float32,)),
    **dict.fromkeys((int8, uint8), (int32,)),
    float64: (float64,),
}


def _accumulators(a: DType, b: DType) -> tuple[DType, ...]:
    if a is not b and {a, b} != {int8, uint8}:
        raise TileTypeError(
            f"cannot multiply {a} by {b} matrices: they must have the same dtype",
            hint="Convert one of them with `astype`.",
        )
    if a not in _ACCUMULATORS:
        raise TileTypeError(
            f"cannot multiply {a} matrices",
            hint=f"The dtypes that work are {', '.join(map(str, _ACCUMULATORS))}.",
        )
    return _ACCUMULATORS[a]


def _product_shape(a: Value, b: Value) -> Shape:
    refusal = f"cannot multiply {a.type} by {b.type}"
    if min(len(a.shape), len(b.shape)) < 2:
        raise TileTypeError(f"{refusal}: both need at least two axes")
    (*a_batch, m, k), (*b_batch, b_rows, n) = a.shape, b.shape
    if k != b_rows:
        hint = f"Did you mean `{b.name or 'y'}.T`?" if k == n and not b_batch else ""
        raise TileTypeError(f"{refusal}: the inner sizes {k} and {b_rows} differ", hint=hint)
    return (*broadcast_shapes(tuple(a_batch), tuple(b_batch)), m, n)


@op
class Mma(Op):
    """`a @ b + acc`. The three have one rank; a batch axis of `a` or `b` may have extent 1.

    `acc` is float32, float64 or int32: a float16 accumulator is widened around the op. An int32
    sum saturates.
    """

    a: Value
    b: Value
    acc: Value
    fast_accumulation: bool = False

    def result_types(self) -> Sequence[Type]:
        a, b, acc = self.a, self.b, self.acc
        expected = _accumulators(a.dtype, b.dtype)[0], _product_shape(a, b), len(a.shape)
        if (acc.dtype, acc.shape, len(b.shape)) != expected:
            raise TileTypeError(f"cannot add the product of {a.type} and {b.type} to {acc.type}")
        return [acc.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        a, b, acc = (np.asarray(run[value], np.float64) for value in self.operands)
        total = a @ b + acc
        if self.acc.dtype.kind is Kind.SIGNED:
            total = np.clip(total, int32.integers[0], int32.integers[-1])
        return [total.astype(self.acc.dtype.numpy)]


@builtin
def mma(x: Tile, y: Tile, /, acc: Tile, *, use_fast_acc: bool = False) -> Tile:
    """`x @ y + acc`, in the dtype of `acc`. Leading axes are batches, which broadcast.

    float32 operands are multiplied exactly; convert them to tfloat32 to use tensor cores.
    `use_fast_acc` lets float8 products be summed with less precision.
    """
    a, b, total = (as_tile(each).value for each in (x, y, acc))
    shape, accumulators = _product_shape(a, b), _accumulators(a.dtype, b.dtype)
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
    a, b = (reshaped(each, (1,) * (len(shape) - len(each.shape)) + each.shape) for each in (a, b))
    return Tile(cast(emit(Mma(a, b, cast(total, accumulators[0]), is_fast)), total.dtype))


@builtin
def matmul(x: Tile, y: Tile, /) -> Tile:
    """`x @ y` by NumPy's rules, in the promoted dtype. Use `mma` for a wider result."""
    x, y = as_tile(x), as_tile(y)
    if not (x.ndim and y.ndim):
        raise TileTypeError(f"cannot multiply {x.value.type} by {y.value.type}: one is a scalar")
    dtype = promote(x, y)
    a = (x[None, :] if x.ndim == 1 else x).astype(dtype)
    b = (y[:, None] if y.ndim == 1 else y).astype(dtype)
    *batch, m, n = shape = _product_shape(a.value, b.value)
    zero = broadcast(convert(0, _accumulators(dtype, dtype)[0]), shape)
    product = mma(a, b, Tile(zero)).astype(dtype)
    return product.reshape((*batch, *[m] * (x.ndim > 1), *[n] * (y.ndim > 1)))
