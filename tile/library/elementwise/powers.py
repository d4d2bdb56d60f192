"""Raising to a power."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import DType, Kind, float32, float64, int32, int64
from tile.ir.builder import emit
from tile.library.elementwise.arithmetic import abs, wrapping_mul
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.defining import (
    MOST_CONSTANT_BITS,
    compute,
    elementwise,
    in_float64,
    require,
)
from tile.library.promotion import (
    Number,
    Operand,
    as_tile,
    constant_of,
    convert,
    dtype_of,
    fit,
    operand,
    promote,
)
from tile.library.values import Tile
from tile.ops.pointwise import FUNCTIONS, libdevice
from tile.ops.provisional import PythonPower
from tile.ops.rounding import is_narrow
from tile.ops.views import broadcast

__all__ = [
    "pow",
]  # fmt: skip

# Up to here, multiplying floats out is as accurate as the library's `pow`.
_MOST_FLOAT_FACTORS = 4
_EXPONENT_BITS = 11  # with more, a power of any integer but 0, 1 and -1 is beyond float64


def _python_power(x: Number, y: Number) -> Any:
    if isinstance(x, int) and isinstance(y, int) and x not in (-1, 0, 1) and y > MOST_CONSTANT_BITS:
        raise OverflowError
    result = x**y
    if isinstance(result, complex):
        raise ValueError
    return result


# `np.power` takes a square root for the exponent 0.5, which differs at -0.0 and -inf.
@elementwise(in_float64(np.float_power), {Kind.FLOAT: libdevice("pow", 2)}, python=_python_power)
def pow(x: Operand, y: Operand, /) -> Tile:
    """`x ** y`. Integer powers wrap, and those with a negative exponent round toward zero."""
    x, y = operand(x), operand(y)
    if not isinstance(x, Tile) and not isinstance(y, Tile):
        return compute("pow", x, y)
    dtype = promote(x, y)
    require(FUNCTIONS["mul"], dtype, "pow")
    base, count = _as_dtype(x, dtype), constant_of(y)
    is_constant = count is not None and constant_of(x) is not None
    if dtype.kind in Kind.INTEGER:
        if count is not None and count >= 0:
            return _multiplied_out(base, int(count))
        return _integer_power(base, _as_dtype(y, dtype))

    if is_narrow(dtype):
        base = base.astype(float32)
    if is_constant:
        result = compute("pow", base, y)
    elif count is not None and count in range(_MOST_FLOAT_FACTORS + 1):
        result = _multiplied_out(base, int(count))
    elif dtype_of(y).kind in Kind.INTEGER:
        # As a float, a large exponent is always even.
        is_odd = (as_tile(y) & 1) == 1
        result = compute("pow", where(is_odd, base, abs(base)), y)
        result = where(is_odd & (base < 0), -abs(result), result)
    elif is_narrow(dtype):
        result = compute("pow", base, _as_dtype(y, dtype))
    else:
        result = compute("pow", x, y)
    return result.astype(dtype) if is_narrow(dtype) else result


def python_power(x: Operand, y: Operand, /) -> Tile:
    """The operator. A power of integer scalars keeps its exact value too, for floats to take."""
    result = pow(x, y)
    if not isinstance(result, Tile) or result.shape or result.dtype not in (int32, int64):
        return result
    if constant_of(result) is not None or ((count := constant_of(y)) is not None and count >= 0):
        return result
    base, y, most = Tile(convert(x, float64)), _as_dtype(y, result.dtype), 2**_EXPONENT_BITS - 2
    size = abs(where(y > most, most, where(y < -most, most, y))) | (y & 1)
    exact = Tile(convert(1, float64))
    for bit in reversed(range(_EXPONENT_BITS)):
        exact = exact * exact * where((size >> bit) & 1, base, 1)
    exact = where(y < 0, 1 / exact, exact)
    return Tile(emit(PythonPower(result.value, result.dtype, exact=exact.value)))


def _as_dtype(x: Operand, dtype: DType) -> Tile:
    return x if isinstance(x, Tile) and x.dtype is dtype else Tile(fit(x, dtype))


def _multiplied_out(x: Tile, count: int) -> Tile:
    if count == 0:
        return Tile(broadcast(fit(1, x.dtype), x.shape))
    result = x
    for digit in f"{count:b}"[1:]:
        result = result * result
        if digit == "1":
            result = result * x
    return result


def _integer_power(x: Tile, y: Tile) -> Tile:
    result = Tile(convert(1, x.dtype))
    for bit in reversed(range(x.dtype.bitwidth)):
        result = wrapping_mul(wrapping_mul(result, result), where((y >> bit) & 1, x, 1))
    return where((y < 0) & (abs(x) != 1), 0, result)
