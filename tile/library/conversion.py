"""Changing the dtype of a tile, by value or by bits."""

from __future__ import annotations

from tile.dtypes import (
    DType,
    Kind,
    as_dtype,
    bfloat16,
    bool_,
    construct,
    float4_e2m1fn,
    float8_e5m3fnu,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    integer_dtype,
    tfloat32,
    uint8,
)
from tile.enums import RoundingMode
from tile.errors import TileTypeError
from tile.ir.builder import is_building
from tile.library.builtin import builtin
from tile.library.constants import const_enum, describe
from tile.library.constructors import arange
from tile.library.elementwise.defining import IEEE_MODES, Mode
from tile.library.promotion import (
    Operand,
    as_value,
    check_constant,
    constant_of,
    convert,
    dtype_of,
    shape_of,
)
from tile.library.values import Tile
from tile.ops.pointwise import Bitcast, cast, emit_folded, unequal_widths
from tile.ops.provisional import is_wide_by_default, settled

_ALL_MODES = (*IEEE_MODES, RoundingMode.RA)


def _cast_modes(source: DType, target: DType) -> tuple[RoundingMode, ...]:
    """The rounding modes of a conversion between floats."""
    basic = RoundingMode.RN, RoundingMode.RZ
    if target is float8_e8m0fnu:
        return RoundingMode.RZ, RoundingMode.RP
    if source is float8_e8m0fnu and target in (float32, tfloat32, float16):
        return basic
    if target is float64 or target is float32:
        return IEEE_MODES if (source, target) == (float64, float32) else _ALL_MODES
    if target is tfloat32:
        return basic if source is float64 else (*basic, RoundingMode.RA)
    if target is float16:
        return _ALL_MODES if source.bitwidth <= 16 and source is not float8_e5m3fnu else basic
    return basic if target is bfloat16 else (RoundingMode.RN,)


@builtin
def astype(x: Operand, /, dtype: object, *, rounding_mode: Mode = None) -> Tile:
    """Convert the values of `x`.

    Integers keep their low bits. Floats round to nearest, or by `rounding_mode`. On their way to
    an integer they are truncated and saturate, and NaN gives 0. They also saturate to floats of
    8 and 4 bits. float8_e8m0fnu needs the `rounding_mode` RZ or RP.
    """
    target = as_dtype(dtype)
    if rounding_mode is None:
        return Tile(settled(convert(x, target)))
    mode, source = const_enum(rounding_mode, RoundingMode, "rounding_mode"), dtype_of(x)
    if source.kind not in Kind.ANY_FLOAT or target.kind not in Kind.ANY_FLOAT:
        raise TileTypeError(f"rounding_mode is only for floats, not for {source} to {target}")
    if source is not target and mode not in _cast_modes(source, target):
        raise TileTypeError(
            f"rounding mode {mode.name} is not supported from {source} to {target}",
            hint=f"Use one of {', '.join(each.name for each in _cast_modes(source, target))}.",
        )
    if mode is RoundingMode.RN:
        return astype(x, target)
    if (number := constant_of(x)) is not None:
        check_constant(number, target)
    value = convert(x, float64 if isinstance(x, float) else source)
    return Tile(settled(cast(value, target, mode)))


@construct.register(DType)
def _scalar_of(dtype: DType, value: Operand | str) -> Tile:
    """What calling a dtype does."""
    if not is_building():
        raise TypeError(f"tile.{dtype}() can be called only inside a kernel")
    if dtype is float4_e2m1fn:
        raise TileTypeError(f"`{dtype}` cannot be called", hint=f"Use `.astype(tile.{dtype})`.")
    if isinstance(value, str):
        value = _parse(value, dtype)
    if shape_of(value):
        raise TileTypeError(
            f"`{dtype}` can be called only on a scalar, not on {describe(value)}",
            hint=f"Use `.astype(tile.{dtype})`.",
        )
    number = constant_of(value)
    return Tile(settled(convert(value if number is None or dtype is float64 else number, dtype)))


def _parse(text: str, dtype: DType) -> Operand:
    try:
        return float(text) if dtype.kind in Kind.ANY_FLOAT else int(text)
    except ValueError:
        raise TileTypeError(f"{text!r} is not a valid {dtype}") from None


@builtin
def bitcast(x: Operand, /, dtype: object) -> Tile:
    """The same bits, read as another dtype of the same width."""
    value, target = as_value(x), as_dtype(dtype)
    if (value.dtype is float4_e2m1fn) != (target is float4_e2m1fn):
        raise unequal_widths(value.dtype, target)
    if value.dtype.kind in Kind.INTEGER and value.dtype.bitwidth > target.bitwidth:
        narrow = integer_dtype(target.bitwidth)  # as in `bits & 0xFFFF0000`
        value = cast(value, narrow) if is_wide_by_default(value, narrow) else value
    op = Bitcast(value, target)
    return Tile(op.x if op.x.dtype is op.dtype else emit_folded(op))


def _unsigned(dtype: DType) -> DType:
    if dtype is bool_:
        raise TileTypeError("a bool has no bytes to pack or unpack", hint="Use uint8.")
    return integer_dtype(dtype.bitwidth, Kind.UNSIGNED)


@builtin
def pack_to_bytes(x: Operand, /) -> Tile:
    """The bytes of a tile, in row-major order and little-endian, as a uint8 vector.

    Two 4-bit floats share a byte, the earlier in its low half.
    """
    if dtype_of(x) is float4_e2m1fn:
        halves = Tile(emit_folded(Bitcast(as_value(x), uint8))).reshape((-1,))
        if halves.size % 2:
            raise TileTypeError(f"{describe(x)} does not fill a whole number of bytes")
        return (halves[::2] & 15) | (halves[1::2] << 4)
    words = bitcast(x, _unsigned(dtype_of(x)))
    if words.dtype is not uint8:
        words = words.reshape((-1, 1)) >> arange(words.dtype.itemsize, dtype=words.dtype, step=8)
    return words.astype(uint8).reshape((-1,))


@builtin
def unpack_from_bytes(x: Tile, /, dtype: object) -> Tile:
    """The vector of `dtype` whose bytes are the uint8 vector `x`."""
    x, target = Tile(settled(as_value(x))), as_dtype(dtype)
    if x.dtype is not uint8 or x.ndim != 1:
        raise TileTypeError(f"`unpack_from_bytes` needs a uint8 vector, not {describe(x)}")
    if target is float4_e2m1fn:
        halves = (x[:, None] >> arange(2, dtype=uint8, step=4)) & 15
        return Tile(emit_folded(Bitcast(halves.value, target))).reshape((-1,))
    word, size = _unsigned(target), target.itemsize
    if x.size % size:
        raise TileTypeError(f"{x.size} bytes are not a whole number of {target} values")
    words = x[::size].astype(word)
    for byte in range(1, size):
        words |= x[byte::size].astype(word) << (8 * byte)
    return bitcast(words, target)
