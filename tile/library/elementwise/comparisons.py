"""Elementwise tests, and choosing by them. Every test but `!=` is false for a NaN."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tile.dtypes import Kind, bool_, float8_e5m3fnu, float8_e8m0fnu, float32
from tile.errors import TileTypeError
from tile.library.builtin import builtin
from tile.library.elementwise.defining import compute, elementwise
from tile.library.promotion import Operand, convert, dtype_of, fit_together, promote
from tile.library.values import Tile
from tile.ops.pointwise import FUNCTIONS, Elementwise, Llvm
from tile.ops.provisional import emit_provisional
from tile.ops.views import broadcast_together

__all__ = [
    "equal", "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal",
    "logical_not", "not_equal", "sign", "where",
]  # fmt: skip


def _comparison(compare: Callable[[Any, Any], Any], integer: str, real: str) -> dict[str, Any]:
    """The definition of a comparison, from LLVM's names for it."""
    return {
        "numpy": compare,
        "gpu": {
            Kind.INTEGER | Kind.BOOL: Llvm(f"icmp {integer} $T $x, $y"),
            Kind.ANY_FLOAT: Llvm(f"fcmp {real} $T $x, $y"),
        },
        "python": compare,
        "is_test": True,
    }


@elementwise(**_comparison(operator.eq, "eq", "oeq"))
def equal(x: Operand, y: Operand, /) -> Tile:
    """`x == y`."""
    return compute("equal", x, y)


@elementwise(**_comparison(operator.ne, "ne", "une"))
def not_equal(x: Operand, y: Operand, /) -> Tile:
    """`x != y`."""
    return compute("not_equal", x, y)


@elementwise(**_comparison(operator.lt, "${s}lt", "olt"))
def less(x: Operand, y: Operand, /) -> Tile:
    """`x < y`."""
    return compute("less", x, y)


@elementwise(**_comparison(operator.le, "${s}le", "ole"))
def less_equal(x: Operand, y: Operand, /) -> Tile:
    """`x <= y`."""
    return compute("less_equal", x, y)


@elementwise(**_comparison(operator.gt, "${s}gt", "ogt"))
def greater(x: Operand, y: Operand, /) -> Tile:
    """`x > y`."""
    return compute("greater", x, y)


@elementwise(**_comparison(operator.ge, "${s}ge", "oge"))
def greater_equal(x: Operand, y: Operand, /) -> Tile:
    """`x >= y`."""
    return compute("greater_equal", x, y)


@builtin
def logical_not(x: Operand, /) -> Tile:
    """`not x`, for each element."""
    return compute("bitwise_not", x) if dtype_of(x) is bool_ else equal(x, 0)


def _require_float(name: str, x: Operand) -> None:
    if dtype_of(x).kind not in Kind.ANY_FLOAT:
        raise TileTypeError(f"`{name}` needs a float, not {dtype_of(x)}")


@builtin
def isnan(x: Operand, /) -> Tile:
    """Whether a float is NaN."""
    _require_float("isnan", x)
    return not_equal(x, x)


@builtin
def isinf(x: Operand, /) -> Tile:
    """Whether a float is infinite."""
    _require_float("isinf", x)
    if dtype_of(x).kind is Kind.RESTRICTED:  # some have no infinity or sign to compare with
        x = Tile(convert(x, float32))
    return equal(x, math.inf) | equal(x, -math.inf)


@builtin
def isfinite(x: Operand, /) -> Tile:
    """Whether a float is neither infinite nor NaN."""
    return equal(x, x) & logical_not(isinf(x))


@elementwise(np.where, {Kind.ANY: Llvm("select i1 $x, $T $y, $T $z")})
def where(cond: Operand, x: Operand, y: Operand, /) -> Tile:
    """`x` where `cond` is true or nonzero, and `y` elsewhere. Both are always evaluated."""
    dtype = promote(x, y)
    inputs = broadcast_together(convert(cond, bool_), *fit_together((x, y), dtype))
    return Tile(emit_provisional(Elementwise(FUNCTIONS["where"], inputs)))


@builtin
def sign(x: Operand, /) -> Tile:
    """-1, 0 or 1, in the dtype of `x`. NaN and the zeros stay as they are."""
    dtype = dtype_of(x)
    is_unsigned = dtype.kind is Kind.UNSIGNED or dtype in (float8_e5m3fnu, float8_e8m0fnu)
    below = x if is_unsigned else where(less(x, 0), -1, x)
    return where(greater(x, 0), 1, below)
