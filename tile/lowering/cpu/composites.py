"""float32 functions that are composed of the vector code for others.

Each takes and gives float64, whose spare bits absorb the cancellation in a plain formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tile.lowering.cpu.mathematics import VECTORISED, polynomial
from tile.lowering.cpu.vectors import Vector

_exp, _exp2, _log, _log2, _sin, _cos, _sqrt = (
    VECTORISED[name] for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt")
)


def _unless_tiny(x: Vector, result: Vector) -> Vector:
    """For a function that is `x` near zero, where float64 has too few bits to spare."""
    return (abs(x) < 2.0**-25).select(x, result)


def _is_whole(x: Vector) -> Vector:
    return x.call("trunc").test("oeq", x)


def _pow(x: Vector, y: Vector) -> Vector:
    is_one = abs(x).test("oeq", 1.0) | y.test("oeq", 0.0)
    size = is_one.select(x.like(1.0), _exp2(y * _log2(abs(x))))
    signed = (_is_whole(y) & ~_is_whole(y * 0.5)).select(size.call("copysign", x), size)
    return ((x < 0.0) & (x > -math.inf) & ~_is_whole(y)).select(x.like(math.nan), signed)


def _hypot(x: Vector, y: Vector) -> Vector:
    is_infinite = abs(x).test("oeq", math.inf) | abs(y).test("oeq", math.inf)
    return is_infinite.select(x.like(math.inf), _sqrt(x * x + y * y))


def _atan2(y: Vector, x: Vector) -> Vector:
    """Mirror the angle to within pi / 8 of zero, where the series is short."""
    is_steep = abs(y) > abs(x)
    low, high = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    slope = low.test("oeq", high).select((low > 0.0).select(x.like(1.0), 0.0), low / high)
    is_far = slope > math.tan(math.pi / 8)
    rest = is_far.select((slope - 1.0) / (slope + 1.0), slope)
    angle = rest * polynomial(rest * rest, [(-1) ** k / (2 * k + 1) for k in range(11)])
    angle = is_far.select(angle + math.pi / 4, angle)
    angle = is_steep.select(-angle + math.pi / 2, angle)
    return (x.view() < 0).select(-angle + math.pi, angle).call("copysign", y)


def _other_leg(x: Vector) -> Vector:
    return _sqrt(-x * x + 1.0)


COMPOSITES: dict[str, Callable[..., Vector]] = {
    "pow": _pow,
    "hypot": _hypot,
    "cbrt": lambda x: _exp2(_log2(abs(x)) * (1 / 3)).call("copysign", x),
    "expm1": lambda x: _unless_tiny(x, _exp(x) - 1.0),
    "log1p": lambda x: _unless_tiny(x, _log(x + 1.0)),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "tan": lambda x: _sin(x) / _cos(x),
    "asin": lambda x: _atan2(x, _other_leg(x)),
    "acos": lambda x: _atan2(_other_leg(x), x),
    "atan": lambda x: _atan2(x, x.like(1.0)),
    "atan2": _atan2,
    "sinh": lambda x: _unless_tiny(x, (_exp(x) - x.like(1.0) / _exp(x)) * 0.5),
    "cosh": lambda x: (_exp(x) + x.like(1.0) / _exp(x)) * 0.5,
    "asinh": lambda x: _unless_tiny(x, _log(abs(x) + _sqrt(x * x + 1.0)).call("copysign", x)),
    "acosh": lambda x: _log(x + _sqrt(x - 1.0) * _sqrt(x + 1.0)),
    "atanh": lambda x: _unless_tiny(x, _log((x + 1.0) / (-x + 1.0)) * 0.5),
}
