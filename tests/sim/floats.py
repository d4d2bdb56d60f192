"""Floating-point formats and exact rounding.

Narrow results are computed in float64 and rounded once. Where float64 is not exact, the value
is first rounded to odd, which keeps enough of the error for any later rounding to be right.
"""

import math
from fractions import Fraction
from functools import cached_property

import ml_dtypes
import numpy as np

TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
TO_INTEGER["rna"] = lambda x: np.trunc(x + np.copysign(0.5, x))


class Format:
    def __init__(self, dtype, nan, fraction_bits=None):
        info = ml_dtypes.finfo(dtype)
        self.dtype = np.dtype(dtype)
        self.bits = np.dtype(f"u{self.dtype.itemsize}")
        self.nan = self.bits.type(nan)
        self.fraction_bits = fraction_bits or info.nmant
        self.unused_bits = info.nmant - self.fraction_bits
        self.min_exponent = info.minexp
        self.smallest_normal = float(info.smallest_normal)
        largest = np.array(info.max, dtype).view(self.bits)
        self.largest = float(self._without_unused_bits(largest).view(dtype))

    def _without_unused_bits(self, bits):
        return bits >> self.unused_bits << self.unused_bits if self.unused_bits else bits

    @cached_property
    def _values(self):
        patterns = np.arange(1 << 8 * self.bits.itemsize).astype(self.bits)
        return patterns.view(self.dtype).astype(np.float64)

    def decode(self, bits):
        if self.bits.itemsize <= 2:
            return self._values.take(bits)
        return self._without_unused_bits(bits).view(self.dtype).astype(np.float64)

    def encode(self, x, mode="rn", saturate=False):
        """Round float64 values to this format. Every NaN becomes the GPU's own."""
        if self.bits.itemsize == 8:
            return x.view(self.bits)
        if mode != "rn" or saturate or self.unused_bits or self.dtype.char not in "ef":
            x = self._round(x, mode, saturate)
        bits, is_nan = x.astype(self.dtype).view(self.bits), np.isnan(x)
        return np.where(is_nan, self.nan, bits) if np.count_nonzero(is_nan) else bits

    def flush(self, x):
        return np.where(np.abs(x) < self.smallest_normal, x * 0.0, x)

    def flush_result(self, x, mode):
        """A result is flushed if, rounded with no limit on its exponent, it is subnormal."""
        doubled = x * 2 if self.bits.itemsize == 8 else self._round(x * 2, mode, False)
        return np.where(np.abs(doubled) < 2 * self.smallest_normal, x * 0.0, x)

    def _round(self, x, mode, saturate):
        exponent = np.maximum(np.frexp(x)[1] - 1, self.min_exponent) - self.fraction_bits
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(x, -exponent)), exponent)
        if saturate:
            return np.clip(rounded, -self.largest, self.largest)
        if mode in ("rn", "rna"):
            return rounded
        lowest = -np.inf if mode == "rm" else -self.largest
        highest = np.inf if mode == "rp" else self.largest
        return np.where(np.isinf(x), x, np.clip(rounded, lowest, highest))


FORMATS = {
    "e4m3": Format(ml_dtypes.float8_e4m3fn, 0x7F),
    "e5m2": Format(ml_dtypes.float8_e5m2, 0x7F),
    "f16": Format(np.float16, 0x7FFF),
    "bf16": Format(ml_dtypes.bfloat16, 0x7FFF),
    "tf32": Format(np.float32, 0x7FFFE000, fraction_bits=10),
    "f32": Format(np.float32, 0x7FFFFFFF),
    "f64": Format(np.float64, 0xFFF8000000000000),
}


def two_sum(a, b):
    """The rounded sum and its exact error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def odd_sum(a, b):
    total, error = two_sum(a, b)
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    if not np.count_nonzero(moves):
        return total
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def redirect(nearest, error, mode):
    """Turn a float64 rounded to nearest into one rounded by `mode`, given its error's sign."""
    up = (error > 0) & {"rp": True, "rz": nearest < 0}.get(mode, False)
    down = (error < 0) & {"rm": True, "rz": nearest > 0}.get(mode, False)
    return np.where(up | down, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def round_fraction(exact, mode):
    try:
        nearest = float(exact)
        error = (exact > nearest) - (exact < nearest)
    except OverflowError:
        nearest, error = (math.inf, -1) if exact > 0 else (-math.inf, 1)
    return nearest if mode == "rn" else float(redirect(np.float64(nearest), error, mode))


def recompute_exactly(estimate, where, formula, operands, mode):
    """Replace the chosen results by `formula` on fractions. Slow, so kept for rare cases."""
    for i in np.flatnonzero(where & np.isfinite(operands).all(axis=0)):
        exact = formula(*(Fraction(operand[i]) for operand in operands))
        if exact:
            estimate[i] = round_fraction(exact, mode)
    return estimate


def _halves(x):
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma64(a, b, c, mode="rn"):
    """A float64 fused multiply-add, from error-free transformations (Boldo and Melquiond)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    low = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, error = two_sum(c, product)
    result = total + odd_sum(error, low)
    ordinary = np.isfinite(result) & (np.abs(product) > 2.0**-900) & (mode == "rn")
    if ordinary.all():
        return result
    plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, product + c)
    hard = ~ordinary & (a != 0) & (b != 0)
    estimate = np.where(ordinary, result, plain)
    return recompute_exactly(estimate, hard, lambda x, y, z: x * y + z, (a, b, c), mode)
