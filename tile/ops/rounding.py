"""Conversions and float arithmetic in NumPy, exact to the bit in every rounding mode."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e5m3fnu,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    tfloat32,
)
from tile.enums import RoundingMode

if TYPE_CHECKING:  # it is slow to load, and seldom needed
    from fractions import Fraction

NumpyArray = np.ndarray[Any, Any]

DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)
LEAST_NORMAL = 2.0**-126  # of float32


class Format(NamedTuple):
    bias: int
    largest: float
    first_special: int  # the least bit pattern that is not finite, if a magnitude can have it
    has_sign: bool = True


FORMATS: dict[DType, Format] = {
    float32: Format(127, math.ldexp(2 - 2.0**-23, 127), 0x7F800000),
    tfloat32: Format(127, math.ldexp(2 - 2.0**-10, 127), 0x7F800000),
    bfloat16: Format(127, math.ldexp(2 - 2.0**-7, 127), 0x7F80),
    float16: Format(15, 65504.0, 0x7C00),
    float8_e4m3fn: Format(7, 448.0, 0x7F),
    float8_e5m2: Format(15, 57344.0, 0x7C),
    float8_e5m3fnu: Format(15, 114688.0, 0xFF, has_sign=False),
    float8_e8m0fnu: Format(127, 2.0**127, 0xFF, has_sign=False),
    float4_e2m1fn: Format(1, 6.0, 0x8),
}
LEAST_SCALE = 2.0**-127  # of float8_e8m0fnu, which has no zero

_TO_INTEGER: dict[RoundingMode, Callable[[NumpyArray], NumpyArray]] = {
    RoundingMode.RN: np.rint,
    RoundingMode.RZ: np.trunc,
    RoundingMode.RM: np.floor,
    RoundingMode.RP: np.ceil,
    RoundingMode.RA: lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


def is_narrow(dtype: DType) -> bool:
    """Whether `dtype` is a float that computes in float32."""
    return dtype.kind in Kind.ANY_FLOAT and dtype.fraction_bits < float32.fraction_bits


def cast(
    x: NumpyArray, source: DType, target: DType, mode: RoundingMode | None = None
) -> NumpyArray:
    """Convert values. Floats saturate on their way to integers and to floats of up to 8 bits."""
    if is_narrow(source):
        x, source = x.astype(np.float32), float32
    if target.kind is Kind.BOOL:
        return np.asarray(x != 0)
    if target.kind in Kind.INTEGER:
        return _saturate(x, target) if source.kind is Kind.FLOAT else x.astype(target.numpy)
    numpy_rounds_once = target is float32 or (source is float32 and target.kind is Kind.FLOAT)
    if target is float64 or (mode is None and numpy_rounds_once):
        return x.astype(target.numpy)
    inside = into_range(_to_float64(x), target)
    return narrow(inside, target, mode or RoundingMode.RN).astype(target.numpy)


def into_range(x: NumpyArray, target: DType) -> NumpyArray:
    """Bring float64 values into the range of a float of up to 8 bits, as NVIDIA's conversions do.

    A format with no sign takes the magnitude, and one with no NaN has its largest value for that.
    """
    if target.bitwidth > 8:
        return x
    _, largest, _, has_sign = FORMATS[target]
    least = LEAST_SCALE if target is float8_e8m0fnu else -largest
    x = np.clip(x if has_sign else np.abs(x), least, largest)
    return np.where(np.isnan(x), largest, x) if target is float4_e2m1fn else np.asarray(x)


def narrow(x: NumpyArray, target: DType, mode: RoundingMode = RoundingMode.RN) -> NumpyArray:
    """Round float64 values, once, to the precision of a float dtype. They stay float64."""
    if target is float64:
        return x
    bias, largest, *_ = FORMATS[target]
    exponent = np.maximum(np.frexp(x)[1] - 1, 1 - bias if target.fraction_bits else -bias)
    spacing = np.ldexp(1.0, exponent - target.fraction_bits)
    rounded = _TO_INTEGER[mode](x / spacing) * spacing
    if mode in DIRECTED:
        low = -np.inf if mode is RoundingMode.RM else -largest
        high = np.inf if mode is RoundingMode.RP else largest
        rounded = np.where(np.isinf(x), x, np.clip(rounded, low, high))
    return np.asarray(rounded)


def flush(x: NumpyArray) -> NumpyArray:
    """As float32, with zeros of the same sign for what is below the least normal value."""
    return np.where(np.abs(x) < LEAST_NORMAL, x * 0, x).astype(np.float32)


def _saturate(x: NumpyArray, target: DType) -> NumpyArray:
    low, stop = target.integers.start, target.integers.stop
    too_high = x >= float(stop)
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(low))).astype(target.numpy)
    return np.where(too_high, np.array(stop - 1, target.numpy), inside)


def _to_float64(x: NumpyArray) -> NumpyArray:
    """Widen so that a later rounding to fewer bits gives what rounding `x` itself would."""
    if x.dtype.kind in "iu" and x.itemsize == 8:
        low = x & 0xFFFFFFFF
        return _sum_to_odd((x - low).astype(np.float64), low.astype(np.float64))
    return x.astype(np.float64)


def _two_sum(x: NumpyArray, y: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """The rounded sum and its error."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def _sum_to_odd(x: NumpyArray, y: NumpyArray) -> NumpyArray:
    """Add float64 values. An inexact sum gets an odd last bit, so it never looks like a tie."""
    total, error = _two_sum(x, y)
    moves = (np.abs(error) > 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    if not moves.any():
        return np.asarray(total)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def _halves(x: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma(x: NumpyArray, y: NumpyArray, z: NumpyArray) -> NumpyArray:
    """`x * y + z` in float64, for a result that goes on to be rounded to a narrower dtype."""
    return _sum_to_odd(x.astype(np.float64) * y, z.astype(np.float64))


def fma64(x: NumpyArray, y: NumpyArray, z: NumpyArray) -> NumpyArray:
    """`x * y + z`, rounded once to float64 (Boldo and Melquiond, 2008)."""
    from fractions import Fraction

    x, y, z = np.broadcast_arrays(x, y, z)
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product_error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, total_error = _two_sum(product, z)
    result = np.array(total + _sum_to_odd(total_error, product_error))

    ordinary = np.isfinite(x) & np.isfinite(y) & (x != 0) & (y != 0)
    result = np.where(ordinary & np.isfinite(z), result, np.where(ordinary, z, product + z))
    # The error terms above are exact only away from overflow and underflow.
    extreme = ordinary & np.isfinite(z) & (~np.isfinite(result) | (np.abs(product) < 2.0**-900))
    for at in map(tuple, np.argwhere(extreme)):
        exact = Fraction(x[at]) * Fraction(y[at]) + Fraction(z[at])
        try:
            result[at] = float(exact)
        except OverflowError:
            result[at] = math.inf if exact > 0 else -math.inf
    return result


def redirect(
    nearest: NumpyArray, mode: RoundingMode, error: Callable[..., Fraction], *inputs: NumpyArray
) -> NumpyArray:
    """Turn results that were rounded to nearest into those of a directed mode.

    `error(result, *inputs)` has the sign of the true result minus the rounded one.
    """
    from fractions import Fraction

    result = np.array(nearest)
    inputs = tuple(np.broadcast_to(x, result.shape) for x in inputs)
    finite = np.logical_and.reduce([~np.isnan(result), *map(np.isfinite, inputs)])
    largest = np.finfo(result.dtype).max
    for at in map(tuple, np.argwhere(finite)):
        rounded = np.clip(result[at], -largest, largest)
        try:
            excess = error(*(Fraction(float(x)) for x in (rounded, *(x[at] for x in inputs))))
        except ZeroDivisionError:
            continue
        upward = mode is RoundingMode.RP or (mode is RoundingMode.RZ and np.signbit(rounded))
        if excess and (excess > 0) == upward:
            rounded = np.nextafter(rounded, result.dtype.type(np.inf if upward else -np.inf))
        result[at] = rounded
    return result
