"""Conversions between float32 and the floats of 8 and 4 bits, where a GPU has no instruction."""

from __future__ import annotations

import struct
from functools import cache

from tile.dtypes import DType, float8_e8m0fnu, float32
from tile.enums import RoundingMode
from tile.ops.pointwise import Llvm
from tile.ops.rounding import FORMATS

_FRACTION = float32.fraction_bits
_EXPONENT_MASK = 0x7F800000
_LEAST_SCALE = 1 << (_FRACTION - 1)  # the bits of 2^-127


def _constant(number: float) -> str:
    return f"0x{struct.pack('>d', number).hex()}"


@cache
def decoding(dtype: DType) -> Llvm:
    """From the i8 `$x` to a float. With the exponents lined up, subnormals stay subnormals."""
    bias, _, first_special, has_sign = FORMATS[dtype]
    if dtype is float8_e8m0fnu:  # the pattern of zeros is the least scale, that of ones a NaN
        finite, special = f"call i32 @llvm.umax.i32(i32 $moved, i32 {_LEAST_SCALE})", 0x7FC00000
    else:
        finite, special = "or i32 $moved, 0", _EXPONENT_MASK
    return Llvm(f"""
        $byte = zext i8 $x to i32
        $magnitude = and i32 $byte, {(1 << (dtype.bitwidth - has_sign)) - 1}
        $moved = shl i32 $magnitude, {_FRACTION - dtype.fraction_bits}
        $finite = {finite}
        $special = or i32 $moved, {special}
        $is_finite = icmp ult i32 $magnitude, {first_special}
        $size = select i1 $is_finite, i32 $finite, i32 $special
        $top = shl i32 $byte, {32 - dtype.bitwidth}
        $sign = and i32 $top, {-has_sign << 31}
        $pattern = or i32 $size, $sign
        $small = bitcast i32 $pattern to float
        fmul float $small, {_constant(2.0 ** (127 - bias))}
    """)


@cache
def encoding(dtype: DType, mode: RoundingMode) -> Llvm:
    """From the float `$x` to an i8, with the results of `rounding.cast`."""
    _, largest, first_special, has_sign = FORMATS[dtype]
    magnitudes = 1 << (dtype.bitwidth - has_sign)
    has_nan = first_special < magnitudes
    return Llvm(f"""
        $absolute = call float @llvm.fabs.f32(float $x)
        $size = call float @llvm.minnum.f32(float $absolute, float {_constant(largest)})
        $pattern = bitcast float $size to i32
        {_directed_scale(mode) if dtype is float8_e8m0fnu else _nearest(dtype)}
        $whole = bitcast float $x to i32
        $top = lshr i32 $whole, {32 - dtype.bitwidth}
        $sign = and i32 $top, {magnitudes * has_sign}
        $signed = or i32 $magnitude, $sign
        $is_nan = fcmp uno float $x, $x
        $code = select i1 $is_nan, i32 {magnitudes - 1 if has_nan else "$magnitude"}, i32 $signed
        trunc i32 $code to i8
    """)


def _nearest(dtype: DType) -> str:
    """Adding a power of two whose last place is the format's lets the adder do the rounding."""
    bias, dropped = FORMATS[dtype].bias, _FRACTION - dtype.fraction_bits
    return f"""
        $exponent = and i32 $pattern, {_EXPONENT_MASK}
        $normal = call i32 @llvm.umax.i32(i32 $exponent, i32 {(128 - bias) << _FRACTION})
        $raised = add i32 $normal, {dropped << _FRACTION}
        $addend = bitcast i32 $raised to float
        $sum = fadd float $size, $addend
        $rounded = fsub float $sum, $addend
        $small = fmul float $rounded, {_constant(2.0 ** (bias - 127))}
        $lined_up = bitcast float $small to i32
        $magnitude = lshr i32 $lined_up, {dropped}
    """


def _directed_scale(mode: RoundingMode) -> str:
    return f"""
        $sum = add i32 $pattern, {(1 << _FRACTION) - 1 if mode is RoundingMode.RP else 0}
        $exponent = lshr i32 $sum, {_FRACTION}
        $is_least = icmp ule i32 $pattern, {_LEAST_SCALE}
        $magnitude = select i1 $is_least, i32 0, i32 $exponent
    """
