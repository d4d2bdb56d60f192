"""A power of integer scalars has Python's value where it meets a float, as `2 ** (1 - k)` may."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind, float64, int32, int64
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ops.pointwise import Cast, Elementwise
from tile.ops.provisional import IntegerPromotion, PythonPower
from tile.ops.views import Take, View
from tile.passes.dead_code import remove_dead_code
from tile.passes.widening.twins import Twins, reached, reversed_edges, sources_of

# These mean the same for fractions.
_ARITHMETIC = {"add", "sub", "mul", "negative", "abs", "minimum", "maximum", "where"}


def widen_powers(function: Function) -> None:
    """Leaves no `PythonPower`."""
    ops = list(function.body.walk())
    if not (powers := [op.result for op in ops if isinstance(op, PythonPower)]):
        return
    sources = sources_of(function, [int32, int64], _has_twin)
    fractions = reached(powers, reversed_edges(sources))
    takers = {
        op
        for op in ops
        if isinstance(op, Cast) and op.dtype.kind in Kind.ANY_FLOAT and op.x in fractions
    }
    wanted = reached((op.x for op in takers), sources, fractions.__contains__)
    Twins([int32, int64], float64, wanted, takers).add_to(function.body)
    rewrite(function.body, _as_integer)
    remove_dead_code(function)


def _has_twin(op: Op) -> bool:
    is_arithmetic = isinstance(op, Elementwise) and op.function.name in _ARITHMETIC
    return is_arithmetic or isinstance(op, View | Take | IntegerPromotion)


def _as_integer(op: Op) -> Sequence[Value] | None:
    if not isinstance(op, PythonPower):
        return None
    op.x.name = op.result.name
    return [op.x]
