"""Casts between dtypes. They give the bits that `tile.ops.rounding` gives."""

from __future__ import annotations

import math

from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    bool_,
    float4_e2m1fn,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    tfloat32,
)
from tile.enums import RoundingMode
from tile.lowering.cpu.vectors import Vector, element_of
from tile.ops.rounding import DIRECTED, FORMATS, LEAST_NORMAL, LEAST_SCALE, is_narrow

_TO_WHOLE = {
    RoundingMode.RN: "roundeven",
    RoundingMode.RZ: "trunc",
    RoundingMode.RM: "floor",
    RoundingMode.RP: "ceil",
    RoundingMode.RA: "round",
}


def cast(x: Vector, source: DType, target: DType, mode: RoundingMode | None = None) -> Vector:
    if source is target:
        return x
    if is_narrow(source):
        x, source = _widened(x, source), float32
    if target is bool_:
        return x.test("une" if x.is_float else "ne", 0)
    if target.kind in Kind.INTEGER:
        is_signed = source.kind is Kind.SIGNED
        return _saturated(x, target) if x.is_float else x.resized(element_of(target), is_signed)
    if target is float64 or (target is float32 and mode in (None, RoundingMode.RN)):
        return _nearest(x, source, element_of(target))
    if source is float32 and mode in (None, RoundingMode.RN):
        if target is float16 and x.code.processor.converts_float16:
            return x.convert("fptrunc", "half").view()
        if target in (bfloat16, tfloat32):
            return _encoded(_shortened(x, target), target)
    rounded = _rounded(_to_float64(x, source), target, mode or RoundingMode.RN)
    return _encoded(rounded.convert("fptrunc", "float"), target)


def flushed(x: Vector) -> Vector:
    return (abs(x) < LEAST_NORMAL).select(x * 0.0, x)


def sum_to_odd(x: Vector, y: Vector) -> Vector:
    """Add float64 values. An inexact sum gets an odd last bit, so it never looks like a tie."""
    total = x + y
    share = total - x
    error = (x - (total - share)) + (y - share)
    toward_zero = total.view() + ((total.view() ^ error.view()) >> 63)
    return (abs(error) > 0).select((toward_zero | 1).view("double"), total)


def _nearest(x: Vector, source: DType, element: str) -> Vector:
    if x.is_float:
        return x.convert("fpext" if element == "double" else "fptrunc", element)
    return x.convert("sitofp" if source.kind is Kind.SIGNED else "uitofp", element)


def _to_float64(x: Vector, source: DType) -> Vector:
    """Widen so that a later rounding to fewer bits gives what rounding `x` itself would."""
    if x.element != "i64":
        return _nearest(x, source, "double")
    low = x & 0xFFFFFFFF
    return sum_to_odd(_nearest(x - low, source, "double"), _nearest(low, source, "double"))


def _saturated(x: Vector, target: DType) -> Vector:
    """LLVM's own saturating conversion takes the lanes one by one."""
    low, stop = target.integers.start, target.integers.stop
    inside = (x < float(stop)).select((x > float(low)).select(x, float(low)), 0.0)
    whole = inside.convert("fptosi" if low else "fptoui", element_of(target))
    return (x >= float(stop)).select(whole.like(stop - 1), whole)


def _rounded(x: Vector, target: DType, mode: RoundingMode) -> Vector:
    """Round float64 values, once, to the precision and range of `target`."""
    bias, largest, _, has_sign = FORMATS[target]
    if target is float4_e2m1fn:
        x = x.is_nan().select(x.like(largest), x)
    if target.bitwidth <= 8:
        least = LEAST_SCALE if target is float8_e8m0fnu else -largest
        x = _clamped(x if has_sign else abs(x), least, largest)
    lowest = 1 - bias if target.fraction_bits else -bias
    exponent = (abs(x).view() >> 52).call("smax", 1023 + lowest) - target.fraction_bits
    spacing, per_spacing = ((each << 52).view("double") for each in (exponent, -exponent + 2046))
    rounded = (x * per_spacing).call(_TO_WHOLE[mode]) * spacing
    if mode in DIRECTED:
        low = -math.inf if mode is RoundingMode.RM else -largest
        high = math.inf if mode is RoundingMode.RP else largest
        rounded = (abs(x) < math.inf).select(_clamped(rounded, low, high), x)
    return rounded


def _clamped(x: Vector, low: float, high: float) -> Vector:
    """A NaN stays."""
    return (x < low).select(x.like(low), (x > high).select(x.like(high), x))


def _shortened(x: Vector, target: DType) -> Vector:
    """Round a float32 to the nearest of fewer fraction bits, by adding to its bit pattern."""
    dropped, bits = float32.fraction_bits - target.fraction_bits, x.view()
    rounded = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
    return x.is_nan().select(x.like(math.nan), rounded.view("float"))


def _encoded(x: Vector, target: DType) -> Vector:
    """The bits of a float32 that has the precision of `target`."""
    if target.bitwidth == 32:
        return x
    sign = x.view() >> (32 - target.bitwidth)
    if target is bfloat16:
        return sign.resized("i16")
    bias, largest, first_special, has_sign = FORMATS[target]
    top = 1 << (target.bitwidth - has_sign)
    # With the exponents lined up, subnormals of the one are subnormals of the other.
    bits = (abs(x) * 2.0 ** (bias - 127)).view() >> float32.fraction_bits - target.fraction_bits
    special = x.is_nan().select(bits.like(top - 1), first_special)
    return ((abs(x) <= largest).select(bits, special) | (sign & top)).resized(element_of(target))


def _widened(x: Vector, source: DType) -> Vector:
    if source is tfloat32:
        return x
    if source is float16 and x.code.processor.converts_float16:
        return x.view("half").convert("fpext", "float")
    if source is bfloat16:
        return (x.resized("i32") << 16).view("float")
    bias, _, first_special, has_sign = FORMATS[source]
    magnitude = x.resized("i32") & ((1 << (source.bitwidth - has_sign)) - 1)
    bits = magnitude << float32.fraction_bits - source.fraction_bits
    if source is float8_e8m0fnu:  # the pattern of zeros is the least scale, that of ones a NaN
        bits = ((magnitude > 0) & (magnitude < first_special)).select(bits, bits | (1 << 22))
    finite = bits.view("float") * 2.0 ** (127 - bias)
    size = (magnitude < first_special).select(finite, (bits | 0x7F800000).view("float"))
    sign = x.resized("i32") << (32 - source.bitwidth)
    return size.call("copysign", sign.view("float")) if has_sign else size
