"""Shortens the softened distances that fill the loops over pairs.

    fma(y, y, x * x) + c   ->   fma(y, y, fma(x, x, c))        for a constant c > 0

No term is negative, so no order can cancel. The sum is no subnormal, so `rsqrt` need not test it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind, float32, float64
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.passes.building import is_plain_call
from tile.ops.pointwise import FUNCTIONS, Elementwise, Llvm, Ptx, ScalarFunction, apply
from tile.ops.rounding import LEAST_NORMAL, is_narrow
from tile.ops.views import Reshape, reshaped
from tile.passes.dead_code import remove_dead_code
from tile.passes.identities import uniform_literal

_MOST_TERMS = 4
# The estimate has over 20 bits, and one step of the third order triples those. Only that of an
# infinity is zero.
_REFINED = Llvm("""
    $guess = call double @llvm.nvvm.rsqrt.approx.ftz.d(double $x)
    $root = fmul double $x, $guess
    $minus = fneg double $root
    $error = call double @llvm.fma.f64(double $minus, double $guess, double 1.0)
    $series = call double @llvm.fma.f64(double $error, double 0.375, double 0.5)
    $scaled = fmul double $error, $guess
    $refined = call double @llvm.fma.f64(double $series, double $scaled, double $guess)
    $pattern = bitcast double $guess to i64
    $high = lshr i64 $pattern, 32
    $word = trunc i64 $high to i32
    $is_zero = icmp eq i32 $word, 0
    select i1 $is_zero, double 0.0, double $refined
""")
_RSQRT_OF_NORMAL = ScalarFunction(
    "rsqrt_of_normal",
    FUNCTIONS["rsqrt"].numpy,
    {float32: Ptx("rsqrt.approx.ftz.f32 $r, $x"), float64: _REFINED},
)


def shorten_squares(function: Function) -> None:
    normal: set[Value] = set()

    def shorten(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Elementwise) or op.result.dtype.kind is not Kind.FLOAT:
            return None
        if (
            op.function.name == "rsqrt"
            and op.inputs[0] in normal
            and not is_narrow(op.result.dtype)
        ):
            return [emit(Elementwise(_RSQRT_OF_NORMAL, op.inputs))]
        for squares, total in (
            (op.inputs, op.inputs[::-1]) if is_plain_call(op.result, "add") else ()
        ):
            constant = uniform_literal(total)
            if constant and constant.number >= LEAST_NORMAL and (roots := _roots(squares)):
                for root in (reshaped(each, total.shape) for each in roots):
                    total = apply("fma", root, root, total)
                normal.add(total)
                return [total]
        return None

    rewrite(function.body, shorten)
    remove_dead_code(function)


def _roots(total: Value) -> list[Value]:
    """What a sum of a few squares is the squares of."""
    roots: list[Value] = []
    for _ in range(_MOST_TERMS):
        total = total.op.x if isinstance(total.op, Reshape) else total
        if not total.op or not is_plain_call(total, "mul", "fma"):
            break
        root, other, *rest = total.op.operands
        if root is not other:
            break
        roots.insert(0, root)
        if not rest:
            return roots
        (total,) = rest
    return []
