"""The derivative of an elementwise function, in forward mode, from the ops that it emits."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

from tile.dtypes import DType, Kind, float32, float64
from tile.errors import TileTypeError, TileUnsupportedFeatureError
from tile.ir.builder import appending_to, cursor, emit
from tile.ir.core import Op, Value, Values
from tile.ir.rewrite import applied_to
from tile.ir.types import TileType
from tile.library.builtin import builtin, call
from tile.library.checks import leading_to, refuse_mixing
from tile.library.constants import const_int, describe
from tile.library.promotion import as_tile
from tile.library.registry import operations as t
from tile.library.values import Tile
from tile.ops.control import If, Loop
from tile.ops.pointwise import Cast, Elementwise, cast
from tile.ops.views import Take, View, broadcast, stretches

Slopes = dict[Value, Value]  # a value that is not here does not vary with the operand
_ERF = 2 / math.sqrt(math.pi)

# The partial derivative by each operand: a number, or a function of the result and the operands.
PARTIALS: dict[str, tuple[int | Callable[..., Any], ...]] = {
    "add": (1, 1),
    "sub": (1, -1),
    "negative": (-1,),
    "mul": (lambda r, x, y: y, lambda r, x, y: x),
    "fma": (lambda r, x, y, z: y, lambda r, x, y, z: x, 1),
    "truediv": (lambda r, x, y: 1 / y, lambda r, x, y: -r / y),
    "mod": (1, lambda r, x, y: t.round((r - x) / y)),
    "pow": (lambda r, x, y: _times(y, x ** (y - 1)), lambda r, x, y: _times(r, t.log(x))),
    "abs": (lambda r, x: t.sign(x),),
    "copysign": (lambda r, x, y: t.sign(x) * t.sign(r), 0),
    "where": (0, lambda r, c, x, y: c, lambda r, c, x, y: 1 - c),
    **dict.fromkeys(
        ("minimum", "maximum", "minimum_or_nan", "maximum_or_nan"),
        (lambda r, x, y: _share(r, x, y), lambda r, x, y: _share(r, y, x)),
    ),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (0,)),
    "sqrt": (lambda r, x: 0.5 / r,),
    "rsqrt": (lambda r, x: -0.5 * r / x,),
    "cbrt": (lambda r, x: 1 / (3 * r * r),),
    "hypot": (lambda r, x, y: _times(x, 1 / r), lambda r, x, y: _times(y, 1 / r)),
    "exp": (lambda r, x: r,),
    "exp2": (lambda r, x: r * math.log(2),),
    "expm1": (lambda r, x: t.exp(x),),
    "log": (lambda r, x: 1 / x,),
    "log2": (lambda r, x: math.log2(math.e) / x,),
    "log10": (lambda r, x: math.log10(math.e) / x,),
    "log1p": (lambda r, x: 1 / (1 + x),),
    "sigmoid": (lambda r, x: r * (1 - r),),
    "erf": (lambda r, x: _ERF * t.exp(-x * x),),
    "erfc": (lambda r, x: -_ERF * t.exp(-x * x),),
    "erfinv": (lambda r, x: t.exp(r * r) / _ERF,),
    "sin": (lambda r, x: t.cos(x),),
    "cos": (lambda r, x: -t.sin(x),),
    "tan": (lambda r, x: 1 + r * r,),
    "asin": (lambda r, x: t.rsqrt((1 - x) * (1 + x)),),
    "acos": (lambda r, x: -t.rsqrt((1 - x) * (1 + x)),),
    "atan": (lambda r, x: 1 / (1 + x * x),),
    "atan2": (lambda r, y, x: x / (x * x + y * y), lambda r, y, x: -y / (x * x + y * y)),
    "sinh": (lambda r, x: t.cosh(x),),
    "cosh": (lambda r, x: t.sinh(x),),
    "tanh": (lambda r, x: 1 - r * r,),
    "asinh": (lambda r, x: t.rsqrt(x * x + 1),),
    "acosh": (lambda r, x: t.rsqrt((x - 1) * (x + 1)),),
    "atanh": (lambda r, x: 1 / ((1 - x) * (1 + x)),),
}


@builtin
def derivative(function: Callable[..., Any], /, *operands: Any, by: int = 0) -> Tile:
    """The derivative of the elementwise `function(*operands)` by the operand number `by`.

    A conversion between floats has the derivative 1, and one to integers 0. The operands of
    `minimum` or `maximum` share a tie equally. It is an error if the operand reaches the result
    through `lgamma`, `bitcast`, `inline_ptx`, a reduction or a product of matrices.
    """
    by = const_int(by, "by")
    if by not in range(len(operands)):
        raise TileTypeError(f"by is {by}, but there are {len(operands)} operands")
    given = as_tile(operands[by]).value
    if not _is_float(given):
        raise TileTypeError(f"a derivative is taken by floats, not by {describe(operands[by])}")
    x = Tile(emit(Cast(given, given.dtype)))  # the function may reach `given` in other ways too
    slopes = {x.value: _filled(x.value, 1)}
    start = len(ops := cursor().ops)
    result = as_tile(call(function, *operands[:by], x, *operands[by + 1 :]))
    refuse_mixing(needed := list(leading_to(result, ops[start:])), x.shape)
    _follow(start, slopes, set(needed))
    slope = _slope(result.value, slopes)
    return Tile(broadcast(slope, x.shape) if stretches(slope.shape, x.shape) else slope)


def _follow(start: int, slopes: Slopes, needed: Container[Op]) -> None:
    """Put its derivative after each of the cursor's ops from `start` on."""
    ops = cursor().ops
    pending, ops[start:] = ops[start:], []
    for op in pending:
        if op not in needed or not op.results or not _varies(op, slopes):
            ops.append(op)
        elif isinstance(op, If | Loop):
            _carry(op, slopes, needed)
            ops.append(op)
        else:
            ops.append(op)
            _differentiate(op, slopes)


def _differentiate(op: Op, slopes: Slopes) -> None:
    if isinstance(op, Cast | Elementwise) and not _is_float(op.result):
        return  # it is constant between its jumps
    if isinstance(op, Cast):
        slopes[op.result] = cast(slopes[op.x], _wide(op.result))
    elif isinstance(op, View | Take):
        slopes[op.result] = emit(applied_to(op, [slopes[op.x], *op.operands[1:]]))
    elif isinstance(op, Elementwise) and op.function.name in PARTIALS:
        _chain(op, slopes)
    else:
        name = op.function.name if isinstance(op, Elementwise) else type(op).__name__.lower()
        raise TileUnsupportedFeatureError(f"`{name}` has no derivative", op.loc)


def _varies(op: Op, slopes: Slopes) -> bool:
    yielded = [x for each in op.walk() for region in each.regions for x in region.yields]
    return any(x in slopes for each in op.walk() for x in (*each.operands, *yielded))


def _chain(op: Elementwise, slopes: Slopes) -> None:
    tiles = [Tile(cast(x, _wide(op.result))) for x in (op.result, *op.inputs)]
    terms = [
        _times(Tile(slopes[x]), by(*tiles)) if callable(by) else Tile(slopes[x]) * by
        for x, by in zip(op.inputs, PARTIALS[op.function.name], strict=True)
        if by and x in slopes
    ]
    if terms:
        slopes[op.result] = sum(terms[1:], terms[0]).value


def _carry(op: If | Loop, slopes: Slopes, needed: Container[Op]) -> None:
    """Have a branch or a loop yield the derivatives of its floats too."""
    floats = [k - len(op.results) for k, x in enumerate(op.results) if _is_float(x)]

    def paired(values: Values, owner: Op | None) -> Values:
        for x in (values[k] for k in floats):
            slopes[x] = Value(TileType(_wide(x), x.shape), owner)
        return *values, *(slopes[values[k]] for k in floats)

    if isinstance(op, Loop):
        op.initial += tuple(_slope(op.initial[k], slopes) for k in floats)
        op.body.arguments = paired(op.body.arguments, None)
    for region in op.regions:
        with appending_to(region.ops):
            _follow(0, slopes, needed)
            region.yields += tuple(_slope(region.yields[k], slopes) for k in floats)
    op.results = paired(op.results, op)


def _times(x: Tile, y: Tile) -> Tile:
    """Zero times anything is zero, so that `sqrt(maximum(x, 0))` gives no NaN below 0."""
    product = x * y  # kept wherever it is right, for the sake of its own derivative
    return t.where(t.isnan(product) & ((x == 0) | (y == 0)), 0, product)


def _share(result: Tile, x: Tile, other: Tile) -> Tile:
    return t.where(x == other, 0.5, (x == result).astype(x.dtype))


def _slope(x: Value, slopes: Slopes) -> Value:
    return slopes[x] if x in slopes else _filled(x, 0)


def _filled(like: Value, number: int) -> Value:
    return t.full(like.shape, number, _wide(like)).value


def _is_float(x: Value) -> bool:
    return isinstance(x.type, TileType) and x.dtype.kind in Kind.ANY_FLOAT


def _wide(x: Value) -> DType:
    return float64 if x.dtype is float64 else float32
