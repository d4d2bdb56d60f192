"""Elementwise arithmetic. Integers wrap, and an integer divided by zero gives zero."""

from __future__ import annotations

import builtins
import operator
from typing import Any

import numpy as np

from tile.dtypes import Kind, bfloat16, bool_, float16, int32
from tile.enums import RoundingMode
from tile.errors import TileTypeError
from tile.ir.builder import is_building
from tile.library.builtin import builtin
from tile.library.constants import const_bool, describe
from tile.library.elementwise.defining import IEEE_MODES, Mode, compute, elementwise
from tile.library.promotion import Number, Operand, convert, operand, promote
from tile.library.values import Tile
from tile.ops import rounding
from tile.ops.pointwise import FUNCTIONS, Llvm, Ptx, ScalarFunction, apply
from tile.ops.provisional import settled
from tile.ops.rounding import NumpyArray
from tile.ops.views import broadcast_together

__all__ = [
    "abs", "add", "cdiv", "clip", "divmod", "floordiv", "fma", "maximum", "minimum", "mod", "mul",
    "negative", "positive", "sub", "truediv", "wrapping_add", "wrapping_mul", "wrapping_sub",
]  # fmt: skip


@elementwise(
    np.add,
    {Kind.INTEGER: Llvm("add $T $x, $y"), Kind.FLOAT: Llvm("fadd $T $x, $y")},
    modal=Ptx("add$rounding$ftz$type $r, $x, $y"),
    modes=IEEE_MODES,
    error=lambda result, x, y: x + y - result,
    addends=(0, 1),
    python=operator.add,
    checks_overflow=Kind.INTEGER,
    neutral=-0.0,
    commutes=True,
)
def add(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Tile:
    """`x + y`."""
    return compute("add", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@elementwise(
    np.subtract,
    {Kind.INTEGER: Llvm("sub $T $x, $y"), Kind.FLOAT: Llvm("fsub $T $x, $y")},
    modal=Ptx("sub$rounding$ftz$type $r, $x, $y"),
    modes=IEEE_MODES,
    error=lambda result, x, y: x - y - result,
    addends=(0, 1),
    python=operator.sub,
    checks_overflow=Kind.INTEGER,
    neutral=0.0,
)
def sub(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Tile:
    """`x - y`."""
    return compute("sub", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@elementwise(
    np.multiply,
    {Kind.INTEGER: Llvm("mul $T $x, $y"), Kind.FLOAT: Llvm("fmul $T $x, $y")},
    modal=Ptx("mul$rounding$ftz$type $r, $x, $y"),
    modes=IEEE_MODES,
    error=lambda result, x, y: x * y - result,
    python=operator.mul,
    checks_overflow=Kind.INTEGER,
    neutral=1.0,
    absorbing=0,
    commutes=True,
)
def mul(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Tile:
    """`x * y`. A float product whose only use is a sum or difference is fused with it."""
    return compute("mul", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@elementwise(
    lambda x, y, z: (rounding.fma64 if z.dtype == np.float64 else rounding.fma)(x, y, z),
    dict.fromkeys(
        (float16, bfloat16, Kind.FLOAT), Llvm("call $T @llvm.fma.$suffix($T $x, $T $y, $T $z)")
    ),
    modal=Ptx("fma$rounding$ftz$type $r, $x, $y, $z"),
    modes=IEEE_MODES,
    error=lambda result, x, y, z: x * y + z - result,
    addends=(0, 2),
    python=lambda x, y, z: float(x * y + z),
)
def fma(
    x: Operand,
    y: Operand,
    z: Operand,
    /,
    *,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """`x * y + z`, rounded once."""
    return compute(
        "fma", x, y, z, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero, real=True
    )


@elementwise(
    np.divide,
    {Kind.FLOAT: Llvm("fdiv $T $x, $y")},
    modal=Ptx("div$rounding$ftz$type $r, $x, $y"),
    modes=(*IEEE_MODES, RoundingMode.FULL, RoundingMode.APPROX),
    error=lambda result, x, y: x / y - result,
    python=operator.truediv,
    neutral=1.0,
)
def truediv(
    x: Operand, y: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False
) -> Tile:
    """`x / y`. Integers give float32."""
    return compute(
        "truediv", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero, real=True
    )


# Each of these defines $q, the quotient rounded down, which counts only if $by_zero is false.
_UNSIGNED_QUOTIENT = """
    $by_zero = icmp eq $T $y, 0
    $divisor = select i1 $by_zero, $T 1, $T $y
    $q = udiv $T $x, $divisor
"""
# For a negative n and a positive d, floor(n / d) is ~(~n / d).
_SIGNED_QUOTIENT = """
    $by_zero = icmp eq $T $y, 0
    $flip = icmp slt $T $y, 0
    $minus_x = sub $T 0, $x
    $minus_y = sub $T 0, $y
    $n = select i1 $flip, $T $minus_x, $T $x
    $d = select i1 $flip, $T $minus_y, $T $y
    $divisor = select i1 $by_zero, $T 1, $T $d
    $above = icmp sgt $T $x, 0
    $below = icmp slt $T $x, 0
    $negative = select i1 $flip, i1 $above, i1 $below
    $mask = sext i1 $negative to $T
    $magnitude = xor $T $n, $mask
    $rounded = udiv $T $magnitude, $divisor
    $q = xor $T $rounded, $mask
"""


def _from_quotient(text: str) -> dict[Any, Llvm]:
    """Integer division code, given the lines that make `$result` from `$q`."""
    text += "\n select i1 $by_zero, $T 0, $T $result"
    return {
        Kind.SIGNED: Llvm(_SIGNED_QUOTIENT + text),
        Kind.UNSIGNED: Llvm(_UNSIGNED_QUOTIENT + text),
    }


@elementwise(
    np.floor_divide,
    _from_quotient("$result = add $T $q, 0"),
    python=operator.floordiv,
    checks_overflow=Kind.SIGNED,
    neutral=1,
)
def floordiv(x: Operand, y: Operand, /) -> Tile:
    """`x // y`, rounded toward minus infinity. For floats it is `floor(x / y)`."""
    if _has_tile(x, y) and promote(x, y).kind is Kind.FLOAT:
        return compute("floor", truediv(x, y, rounding_mode=RoundingMode.RN))
    return compute("floordiv", x, y)


@elementwise(
    np.mod,
    _from_quotient("$product = mul $T $q, $y \n $result = sub $T $x, $product")
    | {
        Kind.FLOAT: Llvm("""
            $rest = call $T @__nv_fmod$f($T $x, $T $y)
            $signed = call $T @llvm.copysign.$suffix($T $rest, $T $y)
            $differs = fcmp one $T $rest, $signed
            $moved = fadd $T $rest, $y
            select i1 $differs, $T $moved, $T $signed
        """)
    },
    python=operator.mod,
)
def mod(x: Operand, y: Operand, /) -> Tile:
    """`x % y`, which takes the sign of `y`."""
    return compute("mod", x, y)


@builtin
def divmod(x: Operand, y: Operand, /) -> tuple[Tile, Tile]:
    """`(x // y, x % y)`."""
    return floordiv(x, y), mod(x, y)


@elementwise(
    lambda x, y: np.floor_divide(x, y) + (np.mod(x, y) != 0),
    _from_quotient("""
        $product = mul $T $q, $y
        $inexact = icmp ne $T $x, $product
        $carry = zext i1 $inexact to $T
        $result = add $T $q, $carry
    """),
    python=lambda x, y: -(-operator.index(x) // operator.index(y)),
    checks_overflow=Kind.SIGNED,
    neutral=1,
    host=True,
)
def cdiv(x: Any, y: Any, /) -> Any:
    """Integer division rounded toward plus infinity. It also works on the host."""
    return compute("cdiv", x, y) if is_building() else x // y + (x % y != 0)


def _has_tile(*operands: Operand) -> bool:
    return any(isinstance(operand(x), Tile) for x in operands)


def _wrapping(name: str, x: Operand, y: Operand) -> Tile:
    operands = operand(x), operand(y)
    dtypes = [each.dtype for each in operands if isinstance(each, Tile)]
    loose = [each for each in operands if not isinstance(each, Tile)]
    if len({*dtypes}) != 1 or dtypes[0].kind not in Kind.INTEGER or float in map(type, loose):
        raise TileTypeError(
            f"`wrapping_{name}` needs integers of one dtype, not {describe(x)} and {describe(y)}"
        )
    inputs = broadcast_together(*(convert(each, dtypes[0]) for each in operands))
    return Tile(settled(apply(name, *inputs)))


@builtin
def wrapping_add(x: Operand, y: Operand, /) -> Tile:
    """`x + y` modulo 2^bits, between constants too. A Python integer is reduced likewise."""
    return _wrapping("add", x, y)


@builtin
def wrapping_sub(x: Operand, y: Operand, /) -> Tile:
    """`x - y` modulo 2^bits, between constants too. A Python integer is reduced likewise."""
    return _wrapping("sub", x, y)


@builtin
def wrapping_mul(x: Operand, y: Operand, /) -> Tile:
    """`x * y` modulo 2^bits, between constants too. A Python integer is reduced likewise."""
    return _wrapping("mul", x, y)


@builtin
def positive(x: Operand, /) -> Tile:
    """`+x`. A bool becomes int32."""
    x = operand(x)
    if isinstance(x, Tile):
        return Tile(convert(x, int32)) if x.dtype is bool_ else x
    return mul(x, 1)


@elementwise(
    np.negative,
    {Kind.INTEGER: Llvm("sub $T 0, $x"), Kind.FLOAT: Llvm("fneg $T $x")},
    python=operator.neg,
    checks_overflow=Kind.SIGNED,  # the negative of an unsigned constant is an idiom
    undoes_itself=True,
)
def negative(x: Operand, /) -> Tile:
    """`-x`. A bool becomes int32."""
    return compute("negative", positive(x))


@elementwise(
    np.abs,
    {
        Kind.SIGNED: Llvm("call $T @llvm.abs.$suffix($T $x, i1 false)"),
        Kind.UNSIGNED: Llvm("add $T $x, 0"),  # the true difference of two sums may be negative
        Kind.FLOAT: Llvm("call $T @llvm.fabs.$suffix($T $x)"),
    },
    python=builtins.abs,
    checks_overflow=Kind.SIGNED,
)
def abs(x: Operand, /) -> Tile:
    """The magnitude, in the same dtype."""
    x = operand(x)
    if isinstance(x, Tile) and x.dtype is bool_:
        return x
    return compute("abs", x)


def _extremum(side: str, *, keeps_nan: bool) -> dict[str, Any]:
    """The definition of a "min" or a "max"."""
    beats = operator.lt if side == "min" else operator.gt

    def numpy(x: NumpyArray, y: NumpyArray) -> NumpyArray:
        if x.dtype.kind != "f":
            return np.where(beats(x, y), x, y)
        wins = beats(x, y) | ((x == y) & beats(np.signbit(y), np.signbit(x)))
        return np.where(wins | np.isnan(x if keeps_nan else y), x, y)

    def python(x: Number, y: Number) -> Any:
        if isinstance(x, int) and isinstance(y, int):
            return x if beats(x, y) else y
        return float(numpy(np.array(float(x)), np.array(float(y))))

    intrinsic = side + ("imum" if keeps_nan else "num")
    # Turing lacks the `.NaN` modifier.
    with_nan = f"""
        {side}$ftz$type $found, $x, $y
        setp.nan$type $is_nan, $x, $y
        selp$type $r, 0f7FFFFFFF, $found, $is_nan
    """
    return {
        "numpy": numpy,
        "gpu": {
            Kind.INTEGER: Llvm(f"call $T @llvm.${{s}}{side}.$suffix($T $x, $T $y)"),
            Kind.FLOAT: Llvm(f"call $T @llvm.{intrinsic}.$suffix($T $x, $T $y)"),
        },
        "modal": Ptx(with_nan if keeps_nan else f"{side}$ftz$type $r, $x, $y"),
        "python": python,
        "commutes": True,
    }


def extremum_name(name: str, propagate_nan: bool, *operands: Operand) -> str:
    """The primitive for "minimum" or "maximum" under the `propagate_nan` argument."""
    keeps_nan = const_bool(propagate_nan, "propagate_nan")
    return f"{name}_or_nan" if keeps_nan and promote(*operands).kind is Kind.FLOAT else name


for _name in ("minimum", "maximum"):
    FUNCTIONS[f"{_name}_or_nan"] = ScalarFunction(
        f"{_name}_or_nan", **_extremum(_name[:3], keeps_nan=True)
    )


@elementwise(**_extremum("min", keeps_nan=False))
def minimum(
    x: Operand, y: Operand, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Tile:
    """The lesser operand; -0.0 is less than 0.0. A NaN loses, unless `propagate_nan`."""
    name = extremum_name("minimum", propagate_nan, x, y)
    return compute(name, x, y, flush_to_zero=flush_to_zero)


@elementwise(**_extremum("max", keeps_nan=False))
def maximum(
    x: Operand, y: Operand, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Tile:
    """The greater operand; 0.0 is greater than -0.0. A NaN loses, unless `propagate_nan`."""
    name = extremum_name("maximum", propagate_nan, x, y)
    return compute(name, x, y, flush_to_zero=flush_to_zero)


@builtin
def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tile:
    """`x` limited to the range from `min` to `max`, either of which may be None. NaN stays."""
    result = positive(x) if min is None else maximum(x, min, propagate_nan=True)
    return result if max is None else minimum(result, max, propagate_nan=True)
