"""Which engines can multiply a pair of tiles."""

from __future__ import annotations

from tile.dtypes import DType, Kind, bfloat16, float32, float64, int32, tfloat32
from tile.ir.core import Function
from tile.lowering.layouts import products
from tile.lowering.target import Feature, Target
from tile.ops.matmul import Mma

DEEPEST_UNROLLED = 2048  # tensor cores unroll all of K; multiply-adds run in a loop


def has_tensor_cores(dtype: DType, target: Target) -> bool:
    if dtype in (bfloat16, tfloat32, float64):
        return target.has(Feature.DEEP_MMA)
    return dtype not in (float32, int32)


def suits_tensor_cores(op: Mma, target: Target) -> bool:
    half_depth = products.depth(op.a.dtype.itemsize) // 2
    k = op.a.shape[-1]
    return has_tensor_cores(op.a.dtype, target) and k % half_depth == 0 and k <= DEEPEST_UNROLLED


def suits_warpgroups(op: Mma, target: Target, rows: int = 0) -> bool:
    """`rows` stands in for the product's own."""
    (m, k), n, dtype = op.a.shape[-2:], op.b.shape[-1], op.a.dtype
    n_multiple = 16 if dtype.kind in Kind.INTEGER else 8
    is_whole = (rows or m) % 64 == n % n_multiple == k % products.depth(dtype.itemsize) == 0
    # `wgmma` takes int8 with uint8 only in a later PTX version.
    is_mixed = op.b.dtype.kind is not dtype.kind
    return (
        target.has(Feature.WGMMA)
        and is_whole
        and not is_mixed
        and suits_tensor_cores(op, target)
        and dtype is not float64
    )


def products_of(function: Function) -> list[Mma]:
    return [op for op in function.body.walk() if isinstance(op, Mma)]
