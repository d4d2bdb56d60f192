"""The op that multiplies matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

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
from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import Shape, Type
from tile.ops.views import broadcast_shapes

# The accumulators that each input dtype may have. The first is the one that the op uses.
_ACCUMULATORS: dict[DType, tuple[DType, ...]] = {
    **dict.fromkeys((float16, float8_e4m3fn, float8_e5m2), (float32, float16)),
    **dict.fromkeys((bfloat16, tfloat32, float32), (float32,)),
    **dict.fromkeys((int8, uint8), (int32,)),
    float64: (float64,),
}


def accumulator_dtypes(a: DType, b: DType) -> tuple[DType, ...]:
    if a is not b and {a, b} not in ({int8, uint8}, {float8_e4m3fn, float8_e5m2}):
        raise TileTypeError(
            f"cannot multiply {a} by {b} matrices: they must have the same dtype",
            hint="Convert one of them with `astype`.",
        )
    if a not in _ACCUMULATORS:
        raise TileTypeError(
            f"cannot multiply {a} matrices",
            hint="Use `mma_scaled`, or convert them with `astype(tile.bfloat16)`."
            if a.kind is Kind.RESTRICTED
            else f"The dtypes that work are {', '.join(map(str, _ACCUMULATORS))}.",
        )
    return _ACCUMULATORS[a]


def product_shape(a: Value, b: Value) -> Shape:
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
        expected = accumulator_dtypes(a.dtype, b.dtype)[0], product_shape(a, b), len(a.shape)
        if (acc.dtype, acc.shape, len(b.shape)) != expected:
            raise TileTypeError(f"cannot add the product of {a.type} and {b.type} to {acc.type}")
        return [acc.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        a, b, acc = (np.asarray(run[value], np.float64) for value in self.operands)
        total = a @ b + acc
        if self.acc.dtype.kind is Kind.SIGNED:
            total = np.clip(total, int32.integers[0], int32.integers[-1])
        return [total.astype(self.acc.dtype.numpy)]
