"""Elementwise mathematical functions. Their error bounds are in docs/numerics.md.

Those of a real number take integers and bools as float32. The common ones have short,
branch-free float32 code, so that a kernel that is bound by memory stays so.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tile.dtypes import Kind, float32, float64
from tile.enums import RoundingMode
from tile.library.elementwise.defining import IEEE_MODES, Mode, compute, elementwise, in_float64
from tile.library.promotion import Operand
from tile.library.values import Tile
from tile.ops.pointwise import Llvm, Ptx, libdevice

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "log",
    "log1p",
    "log2",
    "log10",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip

_FULL_OR_APPROX = (RoundingMode.FULL, RoundingMode.APPROX)

_LOG2_E = 1 / math.log(2)
_LOG2_E_REST = _LOG2_E - float(np.float32(_LOG2_E))  # what float32 rounds off


def _polynomial(result: str, x: str, coefficients: Sequence[float]) -> str:
    """PTX for a polynomial, whose coefficients start with the constant one."""
    *lower, highest = coefficients
    steps = [f"fma.rn.f32 {result}, {result}, {x}, {each!r}" for each in reversed(lower)]
    return "\n".join([f"mov.f32 {result}, {highest!r}", *steps])


def _exponential(result: str, x: str) -> str:
    """PTX for e^x as 2^n * 2^(x log2(e) - n), with n a whole number between -126 and 126.

    `ex2` then sees a small argument that was rounded once, so its error does not grow with x.
    Adding 1.5 * 2^23 rounds a number and leaves it in the low bits of the sum.
    """
    return f"""
        fma.rn.sat.f32 $share, {x}, {_LOG2_E / 252}, 0.5
        fma.rn.f32 $biased, $share, 252.0, {1.5 * 2**23 + 1}
        sub.rn.f32 $minus_n, {1.5 * 2**23 + 127}, $biased
        shl.b32 $scale, $biased, 23
        fma.rn.f32 $rest, {x}, {_LOG2_E}, $minus_n
        fma.rn.f32 $rest, {x}, {_LOG2_E_REST}, $rest
        ex2.approx.ftz.f32 $power, $rest
        mul.rn.f32 {result}, $power, $scale
    """


@elementwise(
    in_float64(np.exp),
    {float32: Ptx(_exponential("$r", "$x")), float64: libdevice("exp")},
    modal=Ptx(f"mul.rn.f32 $t, $x, {_LOG2_E} \n ex2.approx.ftz.f32 $r, $t"),
    modes=_FULL_OR_APPROX,
)
def exp(x: Operand, /, *, rounding_mode: Mode = None) -> Tile:
    """e to the power `x`."""
    return compute("exp", x, rounding_mode=rounding_mode, real=True)


_EXP2 = Ptx("ex2.approx$ftz.f32 $r, $x")


@elementwise(in_float64(np.exp2), {float32: _EXP2, float64: libdevice("exp2")}, modal=_EXP2)
def exp2(x: Operand, /, *, flush_to_zero: bool = False) -> Tile:
    """2 to the power `x`. With `flush_to_zero` it is one instruction."""
    return compute("exp2", x, flush_to_zero=flush_to_zero, real=True)


@elementwise(
    in_float64(lambda x: 1 / (1 + np.exp(-x))),
    {
        float32: Ptx(f"""
            neg.f32 $minus_x, $x
            {_exponential("$e", "$minus_x")}
            add.rn.f32 $sum, $e, 1.0
            rcp.approx.ftz.f32 $r, $sum
        """),
        float64: Llvm("""
            $minus_x = fneg $T $x
            $e = call $T @__nv_exp($T $minus_x)
            $sum = fadd $T $e, 1.0
            fdiv $T 1.0, $sum
        """),
    },
)
def sigmoid(x: Operand, /) -> Tile:
    """`1 / (1 + exp(-x))`."""
    return compute("sigmoid", x, real=True)


# (log(1 + f) - f) / f^2, for 1 + f between the square roots of 1/2 and 2.
_LOG_SERIES = (
    *(-0.4999999, 0.33333948, -0.25001785, 0.19962157),
    *(-0.16570032, 0.14916766, -0.14309852, 0.08740502),
)


def _logarithm(base: float) -> Ptx:
    """Split x into 2^n * (1 + f). `lg2` is too coarse near 1, but serves for unusual values."""
    return Ptx(f"""
        sub.s32 $offset, $x, 0x3F3504F3
        shr.s32 $n, $offset, 23
        mad.lo.s32 $mantissa, $n, -8388608, $x
        add.rn.f32 $f, $mantissa, -1.0
        {_polynomial("$p", "$f", _LOG_SERIES)}
        mul.rn.f32 $p, $p, $f
        fma.rn.f32 $p, $p, $f, $f
        mul.rn.f32 $p, $p, {1 / math.log(base)}
        cvt.rn.f32.s32 $whole, $n
        fma.rn.f32 $usual, $whole, {math.log(2, base)}, $p
        lg2.approx.f32 $coarse, $x
        mul.rn.f32 $coarse, $coarse, {math.log(2, base)}
        sub.s32 $offset, $x, 0x00800000
        setp.lt.u32 $is_usual, $offset, 0x7F000000
        selp.f32 $r, $usual, $coarse, $is_usual
    """)


@elementwise(in_float64(np.log), {float32: _logarithm(math.e), float64: libdevice("log")})
def log(x: Operand, /) -> Tile:
    """The natural logarithm."""
    return compute("log", x, real=True)


@elementwise(in_float64(np.log2), {float32: _logarithm(2), float64: libdevice("log2")})
def log2(x: Operand, /) -> Tile:
    """The logarithm to base 2."""
    return compute("log2", x, real=True)


def _odd_function(limit: float, near_zero: str, beyond: str) -> Ptx:
    """Two pieces of PTX, which compute `$near` and `$far` from `$a`, the magnitude of x."""
    return Ptx(f"""
        abs.f32 $a, $x
        mul.rn.f32 $square, $a, $a
        {near_zero}
        {beyond}
        setp.lt.f32 $is_near, $a, {limit}
        selp.f32 $magnitude, $near, $far, $is_near
        and.b32 $sign, $x, 0x80000000
        or.b32 $r, $magnitude, $sign
    """)


# (tanh(a) / a - 1) / a^2 as a polynomial in a^2, for a up to 0.625.
_TANH_SERIES = (-0.33333284, 0.13331485, -0.05374299, 0.02064901, -0.005715355)


@elementwise(
    in_float64(np.tanh),
    {
        float32: _odd_function(
            0.625,
            f"""
                {_polynomial("$p", "$square", _TANH_SERIES)}
                mul.rn.f32 $p, $p, $square
                fma.rn.f32 $near, $p, $a, $a
            """,
            f"""
                mul.rn.f32 $e, $a, {2 * _LOG2_E}
                ex2.approx.ftz.f32 $e, $e
                add.rn.f32 $e, $e, 1.0
                rcp.approx.ftz.f32 $e, $e
                fma.rn.f32 $far, $e, -2.0, 1.0
            """,
        ),
        float64: libdevice("tanh"),
    },
    modal=Ptx("tanh.approx.f32 $r, $x"),
    modes=_FULL_OR_APPROX,
)
def tanh(x: Operand, /, *, rounding_mode: Mode = None) -> Tile:
    """The hyperbolic tangent."""
    return compute("tanh", x, rounding_mode=rounding_mode, real=True)


# erf(a) / a - 1 as a polynomial in a^2, for a up to 1; and beyond, log2(1 - erf(a)) in a - 1.
ERF_SERIES = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)
ERF_TAIL = (-2.6684167, -3.807215, -1.216503, -0.05922583, 0.013057081, -0.0016707565)


@elementwise(
    in_float64(np.vectorize(math.erf, otypes=[np.float64])),
    {
        float32: _odd_function(
            1.0,
            f"""
                {_polynomial("$p", "$square", ERF_SERIES)}
                fma.rn.f32 $near, $p, $a, $a
            """,
            f"""
                add.rn.f32 $t, $a, -1.0
                {_polynomial("$e", "$t", ERF_TAIL)}
                ex2.approx.ftz.f32 $e, $e
                sub.rn.f32 $far, 1.0, $e
            """,
        ),
        float64: libdevice("erf"),
    },
)
def erf(x: Operand, /) -> Tile:
    """The error function."""
    return compute("erf", x, real=True)


@elementwise(
    np.sqrt,
    {Kind.FLOAT: Ptx("sqrt.rn$type $r, $x")},
    modal=Ptx("sqrt$rounding$ftz$type $r, $x"),
    modes=(*IEEE_MODES, RoundingMode.APPROX),
    error=lambda result, x: x - result * result,
)
def sqrt(x: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False) -> Tile:
    """The square root, correctly rounded by default."""
    return compute("sqrt", x, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero, real=True)


_RSQRT = Ptx("rsqrt.approx$ftz.f32 $r, $x")


@elementwise(
    in_float64(lambda x: 1 / np.sqrt(x)),
    {float32: _RSQRT, float64: Ptx("rsqrt.approx.f64 $r, $x")},
    modal=_RSQRT,
)
def rsqrt(x: Operand, /, *, flush_to_zero: bool = False) -> Tile:
    """`1 / sqrt(x)`."""
    return compute("rsqrt", x, flush_to_zero=flush_to_zero, real=True)


def _to_whole(numpy: Callable[..., Any], python: Callable[..., Any], name: str) -> dict[str, Any]:
    """The definition of a rounding to a whole number. A loose float gives a loose integer."""
    code = Llvm(f"call $T @llvm.{name}.$suffix($T $x)")
    return {"numpy": numpy, "gpu": {Kind.FLOAT: code}, "python": python}


@elementwise(**_to_whole(np.floor, math.floor, "floor"))
def floor(x: Operand, /) -> Tile:
    """A float rounded down to a whole number, in the same dtype."""
    return compute("floor", x)


@elementwise(**_to_whole(np.ceil, math.ceil, "ceil"))
def ceil(x: Operand, /) -> Tile:
    """A float rounded up to a whole number, in the same dtype."""
    return compute("ceil", x)


@elementwise(**_to_whole(np.trunc, math.trunc, "trunc"))
def trunc(x: Operand, /) -> Tile:
    """A float rounded toward zero to a whole number, in the same dtype."""
    return compute("trunc", x)


@elementwise(**_to_whole(np.rint, builtins.round, "roundeven"))
def round(x: Operand, /) -> Tile:
    """A float rounded to the nearest whole number, ties to even, in the same dtype."""
    return compute("round", x)


@elementwise(in_float64(np.arctan2), {Kind.FLOAT: libdevice("atan2", 2)})
def atan2(x1: Operand, x2: Operand, /) -> Tile:
    """The angle, from -pi to pi, of the point whose y is `x1` and whose x is `x2`."""
    return compute("atan2", x1, x2, real=True)


def _from_libdevice(name: str, numpy: Callable[..., Any], doc: str) -> Callable[[Operand], Tile]:
    """Define a function of one real number, which libdevice has under the same name."""

    def operation(x: Operand, /) -> Tile:
        return compute(name, x, real=True)

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = doc
    return elementwise(in_float64(numpy), {Kind.FLOAT: libdevice(name)})(operation)


expm1 = _from_libdevice("expm1", np.expm1, "`exp(x) - 1`, accurate near zero.")
log1p = _from_libdevice("log1p", np.log1p, "`log(1 + x)`, accurate near zero.")
log10 = _from_libdevice("log10", np.log10, "The logarithm to base 10.")
sin = _from_libdevice("sin", np.sin, "The sine of an angle in radians.")
cos = _from_libdevice("cos", np.cos, "The cosine of an angle in radians.")
tan = _from_libdevice("tan", np.tan, "The tangent of an angle in radians.")
asin = _from_libdevice("asin", np.arcsin, "The inverse sine, in radians.")
acos = _from_libdevice("acos", np.arccos, "The inverse cosine, in radians.")
atan = _from_libdevice("atan", np.arctan, "The inverse tangent, in radians.")
sinh = _from_libdevice("sinh", np.sinh, "The hyperbolic sine.")
cosh = _from_libdevice("cosh", np.cosh, "The hyperbolic cosine.")
asinh = _from_libdevice("asinh", np.arcsinh, "The inverse hyperbolic sine.")
acosh = _from_libdevice("acosh", np.arccosh, "The inverse hyperbolic cosine.")
atanh = _from_libdevice("atanh", np.arctanh, "The inverse hyperbolic tangent.")
