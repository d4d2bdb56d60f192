"""Rewrites matrix products into forms that the engines have."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import DType, Kind, bfloat16, float16, float32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.engines import suits_tensor_cores, suits_warpgroups
from tile.lowering.analysis.free import is_zero
from tile.lowering.analysis.registers import fits_warpgroups
from tile.lowering.passes.building import splat
from tile.lowering.target import Feature, Target
from tile.ops.matmul import Mma
from tile.ops.pointwise import Cast, apply
from tile.ops.views import View


def legalise_products(function: Function, target: Target, warps: int | None = None) -> None:
    """Widen operands that no tensor core takes, and keep float8 sums out of the tensor core.

    `wgmma` adds float8 products with too few bits for a long sum, so unless the user asked for
    speed,  mma(a, b, acc)  becomes  acc + mma(a, b, 0). Unless `mma.sync` takes float8, a
    product that does not suit `wgmma`, or is too large for it on so many `warps`, runs in float16.
    """

    def legalise(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Mma):
            return None
        if (narrow := _widened_from(op.a)) and narrow is _widened_from(op.b):
            op.a, op.b = _unwidened(op.a), _unwidened(op.b)
        if _is_float8(op.a) and not target.has(Feature.FLOAT8_MMA):
            if not (fits_warpgroups(op, warps, target) if warps else suits_warpgroups(op, target)):
                op.a, op.b = emit(Cast(op.a, float16)), emit(Cast(op.b, float16))
            elif needs_wider_sum(op):
                return [apply("add", op.acc, emit(Mma(op.a, op.b, splat(0, op.acc))))]
        if not suits_tensor_cores(op, target):
            op.a, op.b = (
                x if x.dtype is op.acc.dtype else emit(Cast(x, op.acc.dtype)) for x in (op.a, op.b)
            )
        return None

    rewrite(function.body, legalise)


def needs_wider_sum(op: Mma) -> bool:
    return _is_float8(op.a) and not op.fast_accumulation and not is_zero(op.acc)


def _is_float8(operand: Value) -> bool:
    return operand.dtype.kind is Kind.RESTRICTED and operand.dtype.itemsize == 1


def _widened_from(operand: Value) -> DType | None:
    """The 16-bit dtype that a float32 operand came from. Products of those are exact anyway."""
    while isinstance(operand.op, View):
        operand = operand.op.x
    is_widened = isinstance(operand.op, Cast) and operand.dtype is float32
    source = operand.op.operands[0].dtype if operand.op and is_widened else None
    return source if source in (float16, bfloat16) else None


def _unwidened(operand: Value) -> Value:
    assert operand.op is not None
    if not isinstance(operand.op, View):
        return operand.op.operands[0]
    source = _unwidened(operand.op.x)
    view = emit(clone(operand.op, {operand.op.x: source}))
    view.type = TileType(source.dtype, view.shape)
    return view
