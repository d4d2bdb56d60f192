"""Special functions, and those that take floats apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tile.dtypes import DType, Kind, float32, float64, int32, integer_dtype
from tile.errors import TileTypeError
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.elementwise.arithmetic import abs, clip, mod, wrapping_add
from tile.library.elementwise.comparisons import isfinite, where
from tile.library.elementwise.defining import compute, elementwise, in_float64, require
from tile.library.promotion import Operand, as_tile, convert, dtype_of, fit, operand, promote
from tile.library.values import Tile
from tile.ops.pointwise import FUNCTIONS, Bitcast, Llvm, emit_folded, libdevice

__all__ = [
    "cbrt", "copysign", "erfc", "erfinv", "fmod", "frexp", "hypot", "ldexp", "lgamma", "nextafter",
    "signbit",
]  # fmt: skip


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return in_float64(np.vectorize(function, otypes=[np.float64]))


@elementwise(in_float64(np.hypot), {Kind.FLOAT: libdevice("hypot", 2)}, commutes=True)
def hypot(x: Operand, y: Operand, /) -> Tile:
    """`sqrt(x * x + y * y)`, with no overflow or underflow on the way."""
    return compute("hypot", x, y, real=True)


@elementwise(in_float64(np.cbrt), {Kind.FLOAT: libdevice("cbrt")})
def cbrt(x: Operand, /) -> Tile:
    """The cube root."""
    return compute("cbrt", x, real=True)


@elementwise(_each(math.erfc), {Kind.FLOAT: libdevice("erfc")})
def erfc(x: Operand, /) -> Tile:
    """`1 - erf(x)`, accurate for large `x`."""
    return compute("erfc", x, real=True)


def _erfinv(y: float) -> float:
    from statistics import NormalDist  # slow to load

    size = math.fabs(y)
    if not size < 1:
        return math.copysign(math.inf, y) if size == 1 else math.nan
    x = -NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    for _ in range(2):  # Newton's steps restore the digits that `1 - size` lost
        excess = math.erf(x) - size if size < 0.5 else (1 - size) - math.erfc(x)
        x -= excess * math.exp(x * x) * math.sqrt(math.pi) / 2
    return math.copysign(x, y)


@elementwise(_each(_erfinv), {Kind.FLOAT: libdevice("erfinv")})
def erfinv(x: Operand, /) -> Tile:
    """The inverse of `erf`. It is infinite at -1 and 1, and NaN beyond."""
    return compute("erfinv", x, real=True)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


@elementwise(_each(_lgamma), {Kind.FLOAT: libdevice("lgamma")})
def lgamma(x: Operand, /) -> Tile:
    """The logarithm of the magnitude of the gamma function. It is infinite at the poles."""
    return compute("lgamma", x, real=True)


@elementwise(np.copysign, {Kind.FLOAT: Llvm("call $T @llvm.copysign.$suffix($T $x, $T $y)")})
def copysign(x: Operand, y: Operand, /) -> Tile:
    """The magnitude of `x` with the sign of `y`."""
    return compute("copysign", x, y, real=True)


@builtin
def signbit(x: Operand, /) -> Tile:
    """Whether the sign is negative, as it is for -0.0."""
    return copysign(1.0, x) < 0


@builtin
def fmod(x: Operand, y: Operand, /) -> Tile:
    """The remainder of `x / y` with the sign of `x`, as in C."""
    if promote(x, y).kind in Kind.ANY_FLOAT:
        return copysign(mod(abs(x), abs(y)), x)
    rest = mod(x, y)
    is_past_zero = (rest != 0) & ((operand(x) < 0) != (operand(y) < 0))
    if not isinstance(rest, Tile):
        return rest - y * is_past_zero
    return rest - where(is_past_zero, Tile(fit(y, rest.dtype)), 0)


def _floats(name: str, *operands: Operand) -> list[Tile]:
    """Operands in their float dtype. Python's numbers alone keep all their digits."""
    dtype = promote(*operands)
    if not any(isinstance(operand(x), Tile) for x in operands):
        dtype = float64
    dtype = dtype if dtype.kind in Kind.ANY_FLOAT else float32
    require(FUNCTIONS["copysign"], dtype, name)
    return [Tile(fit(x, dtype)) for x in operands]


def _as_bits(x: Tile, dtype: DType) -> Tile:
    return Tile(emit_folded(Bitcast(x.value, dtype)))


def _like_operands(result: Tile, *operands: Operand) -> Any:
    """Python's numbers alone give one."""
    if any(isinstance(operand(x), Tile) for x in operands):
        return result
    return float(result) if result.dtype.kind is Kind.FLOAT else int(result)


@builtin
def nextafter(x: Operand, y: Operand, /) -> Tile:
    """The float next to `x` in the direction of `y`."""
    start, goal = _floats("nextafter", x, y)
    bits = _as_bits(start, integer_dtype(start.dtype.bitwidth))
    step = where((start < goal) == (start > 0), 1, -1).astype(bits.dtype)
    least = copysign(_as_bits(Tile(convert(1, bits.dtype)), start.dtype), goal)
    moved = where(start == 0, least, _as_bits(wrapping_add(bits, step), start.dtype))
    result = where((start < goal) | (start > goal), moved, where(start != start, start, goal))
    return _like_operands(result, x, y)  # type: ignore[no-any-return]


def _bias(dtype: DType) -> int:
    return (1 << (dtype.bitwidth - dtype.fraction_bits - 2)) - 1


@builtin
def frexp(x: Operand, /) -> tuple[Tile, Tile]:
    """`m` and the int32 `e` for which `x` is `m * 2**e` and `0.5 <= abs(m) < 1`.

    Zero, an infinity and NaN give themselves and 0.
    """
    (whole,) = _floats("frexp", x)
    wide = whole if whole.dtype is float64 else whole.astype(float32)
    digits, bias = wide.dtype.fraction_bits, _bias(wide.dtype)
    is_subnormal = abs(wide) < 2.0 ** (1 - bias)
    normal = wide * where(is_subnormal, Tile(convert(2.0**digits, wide.dtype)), 1.0)
    bits = _as_bits(abs(normal), integer_dtype(wide.dtype.bitwidth))
    exponent = (bits >> digits).astype(int32) - (bias - 1) - where(is_subnormal, digits, 0)
    fraction = _as_bits(bits & ((1 << digits) - 1) | ((bias - 1) << digits), wide.dtype)
    is_ordinary = isfinite(whole) & (whole != 0)
    mantissa = where(is_ordinary, copysign(fraction, wide).astype(whole.dtype), whole)
    return _like_operands(mantissa, x), _like_operands(where(is_ordinary, exponent, 0), x)


@builtin
def ldexp(x: Operand, exponent: Operand, /) -> Tile:
    """`x * 2**exponent` for an integer `exponent`, rounded once."""
    if dtype_of(exponent).kind not in Kind.INTEGER:
        raise TileTypeError(f"the exponent must be an integer, not {describe(exponent)}")
    (whole,) = _floats("ldexp", as_tile(x) if isinstance(exponent, Tile) else x)
    mantissa, own = frexp(whole if whole.dtype is float64 else whole.astype(float32))
    dtype, count = mantissa.dtype, as_tile(exponent)
    limits, bias = count.dtype.integers, _bias(dtype)
    count = clip(count, max(limits[0], -4096), min(limits[-1], 4096)).astype(int32)
    total = clip(own + count, 4 - 2 * bias, 2 * bias)
    for half in (total >> 1, total - (total >> 1)):  # the first product is exact
        power = (half + bias).astype(integer_dtype(dtype.bitwidth)) << dtype.fraction_bits
        mantissa *= _as_bits(power, dtype)
    return _like_operands(mantissa.astype(whole.dtype), x, exponent)  # type: ignore[no-any-return]
