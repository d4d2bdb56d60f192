"""The ops that tell dtypes which a kernel asked for from those which it got by default.

Only the front end emits them, and `passes/widening/` turns them into ordinary ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from tile.dtypes import DType, Kind, float32, float64
from tile.enums import RoundingMode
from tile.ir.builder import emit
from tile.ir.core import Op, Value, op
from tile.ir.rewrite import applied_to
from tile.ops.control import Control
from tile.ops.creation import Literal
from tile.ops.matmul import Mma
from tile.ops.pointwise import Cast, Elementwise, Pointwise, emit_folded, folded, may_skip_rounding
from tile.ops.reductions import Fold
from tile.ops.views import Take, View


@op
class ProvisionalLiteral(Literal):
    """A float32 that stands for the Python float `exact`."""

    exact: float


@op
class TableItem(Literal):
    """An item of a NumPy table, whose dtype is more likely NumPy's default than a choice."""


@op
class ProvisionalCast(Cast):
    """A conversion to a dtype that the language chose, such as float32 for `1 / n`."""


@op
class Promotion(Cast):
    """A widening to a dtype that the kernel did not name, as of float16 beside a float32."""


@op
class IntegerPromotion(Cast):
    """An int32 beside an int64. Unlike `astype`, it does not ask for a whole number."""


@op
class PythonInt(Cast):
    """An integer that keeps its dtype, but has Python's value wherever a sum has its true one."""


@op
class PythonPower(Cast):
    """A power of integers, which has wrapped or lost its fraction. The float64 `exact` has not."""

    exact: Value = field(kw_only=True)


@op
class Position(Cast):
    """An int32 index or offset as an int64, with no wrapping in the arithmetic that led to it."""


def settled(value: Value) -> Value:
    """The same value, which is never to be computed in a wider dtype. Its op is a `Cast`."""
    if isinstance(value.op, ProvisionalLiteral | TableItem):
        return emit(Literal(value.op.bits, value.dtype))
    can_widen = value.dtype is float32 or value.dtype.kind in Kind.INTEGER
    if not (can_widen or may_skip_rounding(value)) or type(value.op) in (Literal, Cast):
        return value
    result = emit(Cast(value, value.dtype))
    result.name = value.name
    return result


def is_short(dtype: DType) -> bool:
    return dtype.kind in Kind.INTEGER and dtype.bitwidth < 32


def totals(op: Op | None) -> Iterator[Value]:
    """The results of an op whose true values their dtype may be too narrow for."""
    if isinstance(op, ProvisionalCast | PythonInt):
        yield op.result
    elif isinstance(op, Fold):
        yield from (x for lane, x in enumerate(op.results) if op.step(lane) in ("add", "mul"))


def is_short_total(value: Value) -> bool:
    """Whether `value` is a sum or product of 8 or 16 bits, or arithmetic on one."""
    return is_short(value.dtype) and any(x in totals(x.op) for x, _ in _ancestors(value))


def origins(value: Value) -> Iterator[Value]:
    """Where the arithmetic that gives `value` in its dtype starts: loads, casts and constants."""
    return (each for each, is_origin in _ancestors(value) if is_origin)


def _ancestors(value: Value) -> Iterator[tuple[Value, bool]]:
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if each in seen or each.dtype is not value.dtype:
            continue
        seen.add(each)
        is_origin = False
        match each.op:
            case Control() as control:
                holders, inputs = next(pair for pair in control.merges() if each in pair[0])
                seen.update(holders)
                pending += inputs
            case Fold(tiles=tiles):
                pending += tiles
            case View(x=source) | Take(x=source) | PythonInt(x=source) | PythonPower(x=source):
                pending.append(source)
            case Elementwise(inputs=inputs):
                pending += inputs
            case _:
                is_origin = True
        yield each, is_origin


def is_wide_by_default(value: Value, narrow: DType) -> bool:
    """Whether `value` would have the dtype `narrow`, but for the Python numbers in it."""

    def fits(dtype: DType) -> bool:
        if dtype.kind in Kind.INTEGER and narrow.kind in Kind.INTEGER:
            return dtype.integers[0] in narrow.integers and dtype.integers[-1] in narrow.integers
        return dtype is narrow

    is_promoted = False
    for origin in origins(value):
        match origin.op:
            case Promotion(x=source) if fits(source.dtype):
                is_promoted = True
            case ProvisionalCast() | ProvisionalLiteral():
                pass
            case Cast(x=source) if fits(source.dtype) and narrow.kind in Kind.INTEGER:
                pass
            case Literal() if narrow.kind in Kind.INTEGER:
                pass
            case _:
                return False
    return is_promoted


def is_settling(op: Op) -> bool:
    return type(op) is Cast and op.x.dtype is op.dtype


def has_float64_form(op: Op) -> bool:
    """Whether an op on float32 would mean the same on float64."""
    if isinstance(op, Elementwise):
        is_plain = op.rounding in (None, RoundingMode.RN, RoundingMode.FULL)
        return is_plain and not op.flush_to_zero and bool(op.function.code(float64))
    return isinstance(op, View | Take | Mma)


def in_dtype(op: Op, operands: list[Value], dtype: DType) -> Op:
    """An op like this one, whose operands have been widened to `dtype`."""
    if isinstance(op, ProvisionalCast):
        return (ProvisionalCast if op.x.dtype.bitwidth > dtype.bitwidth else Cast)(op.x, dtype)
    if isinstance(op, Elementwise):
        return Elementwise(op.function, tuple(operands))
    return applied_to(op, operands)


def emit_provisional(op: Pointwise) -> Value:
    """As `emit_folded`, but a result of provisional literals is one too."""
    if op.result.dtype is not float32 or (rounded := folded(op)) is None:
        return emit_folded(op)
    operands = [
        Literal.of(each.op.exact, float64).result
        if isinstance(each.op, ProvisionalLiteral)
        else each
        for each in op.operands
    ]
    is_provisional = isinstance(op, ProvisionalCast) or has_float64_form(op)
    if not is_provisional or any(each.dtype is float32 for each in operands):
        return emit_folded(op)
    wide = in_dtype(op, operands, float64)
    assert isinstance(wide, Pointwise)
    exact = folded(wide)
    assert exact is not None
    return emit(ProvisionalLiteral(Literal.of(rounded, float32).bits, float32, float(exact)))
