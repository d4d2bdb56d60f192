"""For editors and type checkers only. `python -m scripts.reference` writes it."""

# ruff: noqa: I001, RUF022
from tile.library.elementwise.arithmetic import abs
from tile.library.elementwise.arithmetic import add
from tile.library.elementwise.arithmetic import cdiv
from tile.library.elementwise.arithmetic import clip
from tile.library.elementwise.arithmetic import divmod
from tile.library.elementwise.arithmetic import floordiv
from tile.library.elementwise.arithmetic import fma
from tile.library.elementwise.arithmetic import maximum
from tile.library.elementwise.arithmetic import minimum
from tile.library.elementwise.arithmetic import mod
from tile.library.elementwise.arithmetic import mul
from tile.library.elementwise.arithmetic import negative
from tile.library.elementwise.arithmetic import positive
from tile.library.elementwise.arithmetic import sub
from tile.library.elementwise.arithmetic import truediv
from tile.library.elementwise.arithmetic import wrapping_add
from tile.library.elementwise.arithmetic import wrapping_mul
from tile.library.elementwise.arithmetic import wrapping_sub
from tile.library.elementwise.bitwise import bitwise_and
from tile.library.elementwise.bitwise import bitwise_lshift
from tile.library.elementwise.bitwise import bitwise_not
from tile.library.elementwise.bitwise import bitwise_or
from tile.library.elementwise.bitwise import bitwise_rshift
from tile.library.elementwise.bitwise import bitwise_xor
from tile.library.elementwise.bitwise import count_leading_zeros
from tile.library.elementwise.bitwise import count_trailing_zeros
from tile.library.elementwise.bitwise import popcount
from tile.library.elementwise.comparisons import equal
from tile.library.elementwise.comparisons import greater
from tile.library.elementwise.comparisons import greater_equal
from tile.library.elementwise.comparisons import isfinite
from tile.library.elementwise.comparisons import isinf
from tile.library.elementwise.comparisons import isnan
from tile.library.elementwise.comparisons import less
from tile.library.elementwise.comparisons import less_equal
from tile.library.elementwise.comparisons import logical_not
from tile.library.elementwise.comparisons import not_equal
from tile.library.elementwise.comparisons import sign
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.mathematics import acos
from tile.library.elementwise.mathematics import acosh
from tile.library.elementwise.mathematics import asin
from tile.library.elementwise.mathematics import asinh
from tile.library.elementwise.mathematics import atan
from tile.library.elementwise.mathematics import atan2
from tile.library.elementwise.mathematics import atanh
from tile.library.elementwise.mathematics import ceil
from tile.library.elementwise.mathematics import cos
from tile.library.elementwise.mathematics import cosh
from tile.library.elementwise.mathematics import erf
from tile.library.elementwise.mathematics import exp
from tile.library.elementwise.mathematics import exp2
from tile.library.elementwise.mathematics import expm1
from tile.library.elementwise.mathematics import floor
from tile.library.elementwise.mathematics import log
from tile.library.elementwise.mathematics import log10
from tile.library.elementwise.mathematics import log1p
from tile.library.elementwise.mathematics import log2
from tile.library.elementwise.mathematics import round
from tile.library.elementwise.mathematics import rsqrt
from tile.library.elementwise.mathematics import sigmoid
from tile.library.elementwise.mathematics import sin
from tile.library.elementwise.mathematics import sinh
from tile.library.elementwise.mathematics import sqrt
from tile.library.elementwise.mathematics import tan
from tile.library.elementwise.mathematics import tanh
from tile.library.elementwise.mathematics import trunc
from tile.library.elementwise.powers import pow
from tile.library.elementwise.special import cbrt
from tile.library.elementwise.special import copysign
from tile.library.elementwise.special import erfc
from tile.library.elementwise.special import erfinv
from tile.library.elementwise.special import fmod
from tile.library.elementwise.special import frexp
from tile.library.elementwise.special import hypot
from tile.library.elementwise.special import ldexp
from tile.library.elementwise.special import lgamma
from tile.library.elementwise.special import nextafter
from tile.library.elementwise.special import signbit

__all__: list[str] = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_lshift", "bitwise_not", "bitwise_or", "bitwise_rshift", "bitwise_xor", "cbrt", "cdiv",
    "ceil", "clip", "copysign", "cos", "cosh", "count_leading_zeros", "count_trailing_zeros",
    "divmod", "equal", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "floor", "floordiv", "fma",
    "fmod", "frexp", "greater", "greater_equal", "hypot", "isfinite", "isinf", "isnan", "ldexp",
    "less", "less_equal", "lgamma", "log", "log10", "log1p", "log2", "logical_not", "maximum",
    "minimum", "mod", "mul", "negative", "nextafter", "not_equal", "popcount", "positive", "pow",
    "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "sub", "tan", "tanh",
    "truediv", "trunc", "where", "wrapping_add", "wrapping_mul", "wrapping_sub"
]  # fmt: skip
