"""Rounding in exact arithmetic. It shares no code with the compiler, so it can judge it."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

import tile


def rounded(value, dtype, mode="RN"):
    """The float of `dtype` that a rational number rounds to."""
    if isinstance(value, float) and (value == 0 or not math.isfinite(value)):
        return value
    info = ml_dtypes.finfo(dtype.numpy)
    digits = 10 if dtype is tile.tfloat32 else info.nmant
    size, sign = abs(Fraction(value)), -1 if value < 0 else 1
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, info.minexp) - digits)
    outward = mode == ("RP" if sign > 0 else "RM")
    to_whole = {"RN": round, "RA": lambda x: math.floor(x + Fraction(1, 2))}
    size = to_whole.get(mode, math.ceil if outward else math.floor)(size / spacing) * spacing
    largest = math.ldexp(2 - 2.0**-10, 127) if dtype is tile.tfloat32 else float(info.max)
    if size > largest:
        saturates = dtype.bitwidth == 8 or not (outward or mode in to_whole)
        size = largest if saturates else math.inf
    return math.copysign(float(size), sign)


def rounded_array(values, dtype, mode="RN"):
    return np.array([rounded(value, dtype, mode) for value in values]).astype(dtype.numpy)


def exactly(function, *arrays):
    """Apply an arithmetic function to each element: exactly, or in float64 for special values."""
    columns = [array.astype(np.float64) for array in arrays]
    with np.errstate(all="ignore"):
        plain = function(*columns).tolist()
    for result, *inputs in zip(plain, *(column.tolist() for column in columns), strict=True):
        try:
            yield function(*map(Fraction, inputs)) or result
        except (OverflowError, ValueError, ZeroDivisionError):
            yield result


def ulps(actual, expected):
    """How many floats apart two arrays are. Two NaNs are no distance apart."""

    def rank(x):
        bits = x.view(f"i{x.itemsize}").astype(object)
        return np.where(bits < 0, -(bits + (1 << 8 * x.itemsize - 1)), bits)

    distance = np.abs(rank(actual) - rank(expected)).astype(np.float64)
    return np.where((actual != actual) & (expected != expected), 0, distance)
