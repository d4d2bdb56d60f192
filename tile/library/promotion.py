"""How operands find a common dtype, and how Python numbers become tiles.

A Python number is *loose*: it has no dtype until it meets a tile. A *typed constant* is a scalar
tile whose value is a literal. A float32 that no one asked for is *provisional*: see
`passes/widening/`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tile.dtypes import (
    DType,
    Kind,
    bool_,
    find_dtype,
    float4_e2m1fn,
    float8_e5m2,
    float8_e8m0fnu,
    float32,
    float64,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tile.errors import TileTypeError, TileValueError
from tile.ir.builder import emit
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.library.builtin import Native, Proxy
from tile.library.constants import describe, known
from tile.library.registry import registered
from tile.library.values import Tile
from tile.ops import rounding
from tile.ops.creation import Literal, literal
from tile.ops.pointwise import Cast, cast, emit_folded
from tile.ops.provisional import (
    IntegerPromotion,
    Promotion,
    ProvisionalCast,
    ProvisionalLiteral,
    TableItem,
    emit_provisional,
    is_short,
    is_short_total,
    is_wide_by_default,
    origins,
)
from tile.ops.tables import Lookup
from tile.records.dtypes import complex64, complex128

Number = bool | int | float
Operand = Tile | Number

_COMPLEX = complex64, complex128
_CONVERT = "Convert one of them with `astype`."


class LooseTile(Tile):
    """What a run-time index picks from Python's numbers. It is loose, as a constant one's is."""

    def __init__(self, value: Value, numbers: Sequence[Number]) -> None:
        super().__init__(value)
        self._extremes = min(numbers), max(numbers)

    def _takes(self, dtype: DType) -> bool:
        return _rank(self.dtype) == _rank(dtype) and _holds(dtype, *self._extremes)


def _holds(dtype: DType, *numbers: Any) -> bool:
    return dtype.kind in Kind.ANY_FLOAT or all(int(each) in dtype.integers for each in numbers)


def _is_wide_by_a_table(value: Value, narrow: DType) -> bool:
    """Whether only tables that `narrow` can hold keep `value` from having that dtype."""
    has_table = False
    for origin in origins(value) if _rank(value.dtype) == _rank(narrow) else ():
        made = origin.op.x.op if isinstance(origin.op, ProvisionalCast) else origin.op
        if isinstance(made, Lookup | TableItem):
            items = made.table.items if isinstance(made, Lookup) else made.array
            if not _holds(narrow, items.min(), items.max()):
                return False
            has_table = True
        elif isinstance(origin.op, Cast) and not isinstance(origin.op, ProvisionalCast):
            if _common_dtype(origin.op.x.dtype, narrow) is not narrow:
                return False
        elif not isinstance(origin.op, Literal | ProvisionalCast):
            return False
    return has_table


@registered
def is_operand(x: object) -> bool:
    return isinstance(x, Operand) or (isinstance(x, np.generic) and bool(find_dtype(x.dtype)))


def operand(x: object) -> Operand:
    """Check that `x` is a tile or a number. A NumPy scalar becomes a typed constant."""
    if type(x) is Tile:
        return x
    if isinstance(x, np.generic) and (dtype := find_dtype(x.dtype)):
        return Tile(literal(x, dtype))
    if not isinstance(x, Operand):
        is_tile = isinstance(x, Native) and not isinstance(x, Proxy)  # an array is a proxy
        if isinstance(x, complex) or (is_tile and getattr(x, "dtype", None) in _COMPLEX):
            raise TileTypeError(
                f"expected real numbers, not {describe(x)}",
                hint="Take its `.real`, its `.imag` or its `abs`.",
            )
        hint = "`tile.astile` makes a tile of it." if isinstance(x, list | tuple) else ""
        raise TileTypeError(f"expected a tile or a number, not {describe(x)}", hint=hint)
    return x


def constant_of(x: Operand) -> Number | None:
    """The number in a loose or typed constant."""
    number = known(x)
    return number if isinstance(number, Number) else None


def dtype_of(x: object) -> DType:
    """The dtype of a tile, or the one that a loose constant takes on its own."""
    x = operand(x)
    if isinstance(x, Tile):
        return x.dtype
    if isinstance(x, bool):
        return bool_
    if isinstance(x, float):
        return float32
    for dtype in (int32, int64, uint64):
        if int(x) in dtype.integers:
            return dtype
    raise TileValueError(f"the constant {x} does not fit in 64 bits")


def shape_of(x: object) -> Shape:
    x = operand(x)
    return x.shape if isinstance(x, Tile) else ()


def _rank(dtype: DType) -> int:
    """The order of kinds: bool, integer, float."""
    return 0 if dtype is bool_ else 1 if dtype.kind in Kind.INTEGER else 2


def _loose_rank(number: Number) -> int:
    return 0 if isinstance(number, bool) else 1 if isinstance(number, int) else 2


def _common_dtype(a: DType, b: DType) -> DType | None:
    if a is b:
        return a
    if Kind.RESTRICTED in (a.kind, b.kind):
        return None
    if _rank(a) != _rank(b):
        return max(a, b, key=_rank)
    if a.kind is not b.kind or a.bitwidth == b.bitwidth:
        return None
    return a if a.bitwidth > b.bitwidth else b


def _promote_dtypes(a: DType, b: DType) -> DType:
    common = _common_dtype(a, b)
    if common is None:
        raise TileTypeError(f"{a} and {b} have no common dtype", hint=_CONVERT)
    return common


def promote(*operands: object) -> DType:
    """The dtype that operands are brought to. A loose constant counts only if of a higher kind."""
    checked = [operand(x) for x in operands]
    if len(checked) == 2:  # as most are, and of one dtype
        first, second = checked
        if type(first) is Tile and type(second) is Tile and first.dtype is second.dtype:
            return first.dtype
    typed = [x for x in checked if isinstance(x, Tile) and not isinstance(x, LooseTile)]
    if typed and any(isinstance(x, LooseTile) for x in checked):
        dtype = promote(*typed)
        checked = [x for x in checked if not (isinstance(x, LooseTile) and x._takes(dtype))]
    dtypes = [x.dtype for x in checked if isinstance(x, Tile)]
    rank = max(map(_rank, dtypes), default=-1)
    loose = [dtype_of(x) for x in checked if not isinstance(x, Tile) and _loose_rank(x) > rank]
    if uint64 in loose:
        loose = [uint64 if dtype.kind is Kind.SIGNED else dtype for dtype in loose]
    try:
        return reduce(_promote_dtypes, dtypes + loose)
    except TileTypeError as error:
        if unsigned := _unsigned_for([x for x in checked if isinstance(x, Tile)]):
            return unsigned
        error.clashing = tuple(x.value for x in checked if isinstance(x, Tile))
        raise


def _unsigned_for(tiles: Sequence[Tile]) -> DType | None:
    """The dtype of tiles among which the signed ones are only `int` of unsigned ones."""

    def takes(x: Tile, dtype: DType) -> bool:
        return _common_dtype(x.dtype, dtype) is dtype or is_wide_by_default(x.value, dtype)

    least = max((x.dtype.bitwidth for x in tiles if x.dtype.kind is Kind.UNSIGNED), default=128)
    dtypes = (each for each in (uint8, uint16, uint32, uint64) if each.bitwidth >= least)
    return next((each for each in dtypes if all(takes(x, each) for x in tiles)), None)


def _literal(number: Number, dtype: DType) -> Value:
    if dtype is bool_:
        return literal(bool(number), dtype)
    if dtype.kind in Kind.INTEGER:
        values = dtype.integers
        if isinstance(number, float) and not (math.isfinite(number) and int(number) in values):
            raise TileValueError(f"the constant {number} is out of range for {dtype}")
        return literal((int(number) - values.start) % (1 << dtype.bitwidth) + values.start, dtype)
    return emit(_float_literal(number, dtype))


def check_constant(number: Number, dtype: DType) -> None:
    """A run-time value would quietly lose its sign, or stop being a NaN."""
    if dtype.kind is Kind.RESTRICTED and number < 0 and not rounding.FORMATS[dtype].has_sign:
        raise TileValueError(f"the constant {number} is negative, but {dtype} has no sign")
    if dtype is float4_e2m1fn and math.isnan(number):
        raise TileValueError(f"{dtype} has no NaN")


def _float_literal(number: Number, dtype: DType) -> Literal:
    check_constant(number, dtype)
    with np.errstate(all="ignore"):
        inside = rounding.into_range(_as_float64(number, dtype), dtype)
        return Literal.of(float(rounding.narrow(inside, dtype)), dtype)


def _as_float64(number: Number, target: DType) -> rounding.NumpyArray:
    """A number as a float64 that rounds to `target` as the number itself does."""
    if isinstance(number, int) and target is not float64:
        spare = max(number.bit_length() - 52, 0)
        sticky = number & ((1 << spare) - 1) != 0
        number = ((number >> spare) | sticky) << spare
    return np.array(float(number))


def convert(x: object, dtype: DType) -> Value:
    """Convert explicitly, as `astype` does."""
    x = operand(x)
    if not isinstance(x, Tile):
        return _literal(x, dtype)
    if isinstance(x.value.op, ProvisionalLiteral) and dtype is float64:
        return literal(x.value.op.exact, dtype)
    if dtype.kind is Kind.RESTRICTED and (number := constant_of(x)) is not None:
        check_constant(number, dtype)
    if dtype is float8_e8m0fnu and x.dtype is not dtype:
        raise TileTypeError(
            f"a conversion from {x.dtype} to {dtype} must say which way it rounds",
            hint=f'Call `.astype(tile.{dtype}, rounding_mode="RP")` on a float, or give "RZ".',
        )
    return cast(x.value, dtype)


def _by_default(x: Operand, dtype: DType) -> Value:
    """Convert to a dtype that the kernel did not name."""
    if dtype is float32 and not isinstance(x, Tile):
        return emit(ProvisionalLiteral(_float_literal(x, dtype).bits, dtype, float(x)))
    if dtype is float32 and isinstance(x, Tile) and _rank(x.dtype) < _rank(dtype):
        return emit_provisional(ProvisionalCast(x.value, dtype))
    if dtype is float32 and isinstance(x, Tile) and x.dtype is not dtype:
        return emit_folded(Promotion(x.value, dtype))
    if dtype is int64 and isinstance(x, Tile) and x.dtype is int32:
        return emit_folded(IntegerPromotion(x.value, dtype))
    if dtype is float8_e5m2 and isinstance(x, float) and math.isinf(x):
        return literal(x, dtype)  # a conversion saturates, but the dtype does hold it
    return convert(x, dtype)


def as_value(x: object) -> Value:
    return _by_default(operand(x), dtype_of(x))


def as_tile(x: object) -> Tile:
    return x if isinstance(x, Tile) else Tile(as_value(x))


def as_int(x: Tile) -> Tile:
    """An integer in a signed dtype of at least 32 bits, if there is one that holds it."""
    wide = int32 if is_short(x.dtype) else int64 if x.dtype is uint32 else x.dtype
    return x if wide is x.dtype else Tile(emit_folded(Promotion(x.value, wide)))


def fit(x: object, dtype: DType, what: str = "the value") -> Value:
    """Convert implicitly: never to a lower kind, nor to a narrower dtype than the tiles in `x`."""
    x = operand(x)
    if isinstance(x, Tile):
        fits = (
            _common_dtype(x.dtype, dtype) is dtype
            or (isinstance(x, LooseTile) and x._takes(dtype))
            or is_wide_by_default(x.value, dtype)
            or _is_wide_by_a_table(x.value, dtype)
        )
    else:
        fits = _loose_rank(x) <= _rank(dtype) or (isinstance(x, int) and x in (0, 1))
        if fits and dtype.kind in Kind.INTEGER and int(x) not in dtype.integers:
            raise TileValueError(f"the constant {x} is out of range for {dtype}")
    if not fits:
        raise TileTypeError(
            f"{what} is {describe(x)}, which cannot be implicitly cast to {dtype}",
            hint=f"Convert it with `.astype(tile.{dtype})`.",
        )
    return _by_default(x, dtype)


def fit_together(operands: Sequence[object], dtype: DType) -> list[Value]:
    """As `fit`, for one operation. What exceeds a dtype of 8 or 16 bits keeps its true value.

    That is the result of `int`, or a number beside a sum.
    """

    def exceeds(x: object) -> bool:
        if isinstance(x, Tile):
            return type(x) is Tile and x.dtype.bitwidth > dtype.bitwidth
        is_beyond = isinstance(x, int) and not _holds(dtype, x) and _holds(int64, x)
        return is_beyond and any(isinstance(y, Tile) and is_short_total(y.value) for y in operands)

    return [
        emit(ProvisionalCast(as_value(x), dtype))
        if is_short(dtype) and exceeds(x)
        else fit(x, dtype)
        for x in operands
    ]
