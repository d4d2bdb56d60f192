"""Computes a value again in a wider dtype where it meets one, if its own was only a default.

`arange(8) * 0.1` is a float32 tile, but stored in a float64 array it has float64's digits. The sum
of uint8s is a uint8, but stored in an int64 array it has not wrapped. Whatever uses the value in
its own dtype keeps the bits that it had, and so does a kernel in which nothing meets a wider one.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ops.creation import Literal
from tile.ops.pointwise import Cast, Elementwise, cast, may_skip_rounding
from tile.ops.provisional import (
    IntegerPromotion,
    Position,
    Promotion,
    ProvisionalCast,
    ProvisionalLiteral,
    PythonInt,
    TableItem,
    is_settling,
)
from tile.passes.dead_code import remove_dead_code
from tile.passes.widening.floats import widen_floats
from tile.passes.widening.integers import widen_integers
from tile.passes.widening.powers import widen_powers


def widen(function: Function, *, has_large_arrays: bool) -> None:
    """Widen what needs it, and leave none of the ops in `ops/provisional.py`."""
    widen_powers(function)
    changed = widen_floats(function)  # before the next, as it converts integers to float64
    changed |= widen_integers(function, has_large_arrays)
    rewrite(function.body, _ordinary)
    if changed:
        remove_dead_code(function)


def _ordinary(op: Op) -> Sequence[Value] | None:
    if isinstance(op, ProvisionalLiteral | TableItem):
        value = emit(Literal(op.bits, op.dtype))
    elif isinstance(op, ProvisionalCast | Position | Promotion | IntegerPromotion | PythonInt) or (
        isinstance(op, Cast) and is_settling(op) and not may_skip_rounding(op.x)
    ):
        value = cast(op.x, op.dtype)
    elif isinstance(op, Elementwise) and _is_unsigned_abs(op):
        (value,) = op.inputs
    else:
        return None
    value.name = value.name or op.result.name
    return [value]


def _is_unsigned_abs(op: Elementwise) -> bool:
    return op.function.name == "abs" and op.result.dtype.kind is Kind.UNSIGNED
