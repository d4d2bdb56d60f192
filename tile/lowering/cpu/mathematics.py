"""Vector code for the common functions, within the bounds of docs/numerics.md.

It only saves time: what is neither here nor in `composites` comes from the C library, lane by lane.
Each takes float32 or float64, and sums as many terms of a Taylor series as its precision needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tile.library.elementwise.mathematics import ERF_SERIES, ERF_TAIL
from tile.lowering.cpu.vectors import Vector, aligned

# The functions that C and libdevice have under one name.
C_LIBRARY = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos", "cosh",
    "erf", "erfc", "exp", "exp2", "expm1", "fmod", "hypot", "lgamma", "log", "log10", "log1p",
    "log2", "pow", "remainder", "sin", "sinh", "tan", "tanh", "tgamma",
})  # fmt: skip

# Constants as a float and what it leaves out.
_LN2 = {32: (0.693145751953125, 1.4286068203094173e-06), 64: (math.log(2), 2.3190468138462996e-17)}
_PI = math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33
_LARGEST_REDUCED_ANGLE = 2.0**30


def from_c_library(name: str, *operands: Vector) -> Vector:
    """Call the float64 function for each lane, and round its result to the operands' type."""
    code, wide = operands[0].code, [x.convert("fpext", "double") for x in aligned(*operands)]
    lanes, places = wide[0].lanes, [code.stack(8 * x.lanes) for x in wide]
    for place, x in zip(places, wide, strict=True):
        place.store(x)

    def compute(lane: Vector) -> None:
        inputs = (str((place + lane * 8).load("double")) for place in places)
        (places[0] + lane * 8).store(Vector(code, "double", 1, code.call("double", name, *inputs)))

    code.loop(lanes, compute)
    return places[0].load("double", lanes).convert("fptrunc", operands[0].element)


def _fraction_bits(x: Vector) -> int:
    return 23 if x.bits == 32 else 52


def _bias(x: Vector) -> int:
    return 127 if x.bits == 32 else 1023


def _fills_avx512(x: Vector) -> bool:
    return x.code.processor.has("avx512f") and x.element == "float" and x.lanes in (16, 32, 64)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients start with the constant one."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call("fmuladd", x, coefficient)
    return result


def _nearest_whole(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """`x * factor` rounded, as a float and as an integer: the low bits of a large sum."""
    addend = x.like(1.5 * 2.0 ** _fraction_bits(x))
    biased = x.call("fmuladd", factor, addend)
    return biased - addend, biased.view() - addend.view()


def _power_of_two(n: Vector, like: Vector) -> Vector:
    return ((n + _bias(like)) << _fraction_bits(like)).view(like.element)


def _scaled(x: Vector, n: Vector) -> Vector:
    """`x * 2^n`, which may overflow or be subnormal."""
    if _fills_avx512(x):
        return x.code.vector(x.element, x.lanes, f"call {x.type} @llvm.ldexp({x}, {n})")
    return x * _power_of_two(n >> 1, x) * _power_of_two(n - (n >> 1), x)


def _limited(x: Vector, limit: float) -> Vector:
    """A NaN stays."""
    x = (x > limit).select(x.like(limit), x)
    return (x < -limit).select(x.like(-limit), x)


def _exponential_series(x: Vector, log_of_base: float = 1.0) -> list[float]:
    """For a power between the square roots of 1/2 and 2."""
    return [log_of_base**k / math.factorial(k) for k in range(8 if x.bits == 32 else 14)]


def _in_powers_of_two(x: Vector) -> tuple[Vector, Vector]:
    """The small `rest` and the integer `n` for which e^x is e^rest * 2^n."""
    whole, n = _nearest_whole(x, 1 / math.log(2))
    for part in _LN2[x.bits]:
        x = whole.call("fma", -part, x)
    return x, n


def _exp(x: Vector) -> Vector:
    rest, n = _in_powers_of_two(_limited(x, _bias(x)))
    return _scaled(polynomial(rest, _exponential_series(x)), n)


def _exp2(x: Vector) -> Vector:
    x = _limited(x, 1.5 * _bias(x))
    whole, n = _nearest_whole(x, 1.0)
    return _scaled(polynomial(x - whole, _exponential_series(x, math.log(2))), n)


def _tanh(x: Vector) -> Vector:
    """`e / (e + 2)`, where `e` is `exp(2x) - 1` summed with no first term to cancel."""
    rest, n = _in_powers_of_two(_limited(abs(x), 20.0) * 2.0)
    series = [*_exponential_series(x)[2:], 1 / math.factorial(len(_exponential_series(x)))]
    power = _power_of_two(n, x)
    e = (rest * rest).call("fma", polynomial(rest, series), rest).call("fma", power, power - 1.0)
    return (e / (e + 2.0)).call("copysign", x)


def _erf(x: Vector) -> Vector:
    """In float32 only. Near zero a series; beyond, a fit to the logarithm of `1 - erf(x)`."""
    if x.bits == 64:
        return from_c_library("erf", x)
    size = _limited(abs(x), 5.0)
    near = polynomial(size * size, ERF_SERIES).call("fma", size, size)
    far = x.like(1.0) - _exp2(polynomial(size - 1.0, ERF_TAIL))
    return (size < 1.0).select(near, far).call("copysign", x)


def _estimated_rsqrt(x: Vector) -> Vector:
    if x.lanes == 16:
        text = f"call {x.type} @llvm.x86.avx512.rsqrt14.ps.512({x}, {x}, i16 -1)"
        return x.code.vector(x.element, x.lanes, text)
    low, high = map(_estimated_rsqrt, x.halves())
    return low.shuffled(range(x.lanes), high)


def _rsqrt(x: Vector) -> Vector:
    """AVX-512 has an estimate of 14 bits, which one step of Newton's method completes."""
    if not _fills_avx512(x):
        return x.like(1.0) / x.call("sqrt")
    estimate = _estimated_rsqrt(x)
    error = (x * estimate).call("fma", -estimate, 1.0)
    error = (error < 1.0).select(error, 1.0)  # it is NaN where the estimate is 0 or infinite
    return (estimate * 0.5).call("fma", error, estimate)


def _logarithm(x: Vector, base: float) -> Vector:
    """Split x into 2^n * (1 + f), and sum the series of 2 atanh(f / (f + 2))."""
    shift, is_subnormal = _fraction_bits(x), x < 2.0 ** (1 - _bias(x))
    bits = is_subnormal.select(x * 2.0**shift, x).view()
    exponent = (bits - x.like(math.sqrt(0.5)).view()) >> shift
    f = (bits - (exponent << shift)).view(x.element) - 1.0
    n = is_subnormal.select(exponent - shift, exponent).resized("i32").convert("sitofp", x.element)
    ratio = f / (f + 2.0)
    series = polynomial(ratio * ratio, [2 / (2 * k + 3) for k in range(4 if x.bits == 32 else 10)])
    of_fraction = ratio.call("fma", (ratio * ratio).call("fma", series, -f), f)
    if base == 2:
        usual = of_fraction.call("fma", 1 / math.log(2), n)
    else:
        high, low = _LN2[x.bits]
        usual = n.call("fma", high, n.call("fma", low, of_fraction))
    not_positive = x.test("oeq", 0.0).select(x.like(-math.inf), math.nan)
    return (x > 0.0).select((x < math.inf).select(usual, x), not_positive)


def _sine(x: Vector, name: str) -> Vector:
    """The sine or cosine, from the distance in float64 to its nearest zero."""

    def of_small_angles() -> list[Vector]:
        rest = x.convert("fpext", "double")
        if name == "sin":
            half_turns, n = _nearest_whole(rest, 1 / math.pi)
        else:
            whole, n = _nearest_whole(rest + math.pi / 2, 1 / math.pi)
            half_turns = whole - 0.5
        for part in _PI:
            rest = half_turns.call("fma", -part, rest)
        terms = range(1, 7 if x.bits == 32 else 12)
        series = polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
        sine = rest.call("fma", rest * rest * series, rest).call("copysign", rest)
        result = (sine.view() ^ (n << 63)).view("double").convert("fptrunc", x.element)
        return [x.test("oeq", 0.0).select(x, result) if name == "sin" else result]

    is_large = (abs(x) > _LARGEST_REDUCED_ANGLE).anywhere()
    return x.code.when(is_large, lambda: [from_c_library(name, x)], of_small_angles)[0]


VECTORISED: dict[str, Callable[..., Vector]] = {
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": _rsqrt,
    "exp": _exp,
    "exp2": _exp2,
    "sigmoid": lambda x: x.like(1.0) / (_exp(-x) + 1.0),
    "tanh": _tanh,
    "erf": _erf,
    "log": partial(_logarithm, base=math.e),
    "log2": partial(_logarithm, base=2),
    "sin": partial(_sine, name="sin"),
    "cos": partial(_sine, name="cos"),
}
