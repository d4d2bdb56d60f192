"""Elementwise operations on the bits of integers and on bools."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tile.dtypes import Kind, int32, int64, uint64
from tile.errors import TileTypeError, TileValueError
from tile.library.builtin import builtin
from tile.library.elementwise.arithmetic import wrapping_sub
from tile.library.elementwise.defining import MOST_CONSTANT_BITS, compute, elementwise
from tile.library.promotion import LooseTile, Operand, as_tile, constant_of, operand, promote
from tile.library.values import Tile
from tile.ops.pointwise import Llvm, emit_folded
from tile.ops.provisional import Promotion, is_short_total, origins
from tile.ops.rounding import NumpyArray

__all__ = [
    "bitwise_and", "bitwise_lshift", "bitwise_not", "bitwise_or", "bitwise_rshift", "bitwise_xor",
    "count_leading_zeros", "count_trailing_zeros", "popcount",
]  # fmt: skip

_BITS = Kind.INTEGER | Kind.BOOL


def _logical(name: str, x: Operand, y: Operand) -> Tile:
    x, y = operand(x), operand(y)
    if isinstance(x, Tile) != isinstance(y, Tile):
        x, y = _with_pattern(x, y) if isinstance(x, Tile) else _with_pattern(y, x)[::-1]
    elif isinstance(x, LooseTile) or isinstance(y, LooseTile):
        pass
    elif isinstance(x, Tile) and isinstance(y, Tile) and x.dtype is not y.dtype:
        wider = max(x, y, key=lambda each: each.dtype.bitwidth)
        if x.dtype.kind is not y.dtype.kind or _has_its_own_dtype(wider):
            error = TileTypeError(
                f"`{name}` needs operands of the same dtype, not {x.dtype} and {y.dtype}",
                hint="Convert one of them with `astype`.",
            )
            error.clashing = x.value, y.value
            raise error
    return compute(name, x, y)


def _has_its_own_dtype(x: Tile) -> bool:
    """Whether no Python number can have made it so wide, even in an earlier trip of a loop."""
    return not any(isinstance(each.op, Promotion) or each.op is None for each in origins(x.value))


def _with_pattern(x: Any, bits: Any) -> tuple[Operand, Operand]:
    """Let a constant have any pattern of the tile's bits, such as 0xFFFF0000 for int32.

    As in Python that is a positive number, so the tile widens to hold it.
    """
    dtype = x.dtype
    if dtype.kind not in Kind.INTEGER or type(bits) is not int or bits in dtype.integers:
        return x, bits
    if not -(1 << dtype.bitwidth) <= bits < 1 << dtype.bitwidth:
        return x, bits
    if dtype.kind is Kind.UNSIGNED:
        return x, bits if is_short_total(x.value) else bits % (1 << dtype.bitwidth)
    wide = {32: int64, 64: uint64}.get(dtype.bitwidth, int32)
    return Tile(emit_folded(Promotion(x.value, wide))), bits % 2**64 if wide is uint64 else bits


@elementwise(
    np.bitwise_and,
    {_BITS: Llvm("and $T $x, $y")},
    python=operator.and_,
    neutral=-1,
    absorbing=0,
    commutes=True,
)
def bitwise_and(x: Operand, y: Operand, /) -> Tile:
    """`x & y`, for integers or bools of one dtype."""
    return _logical("bitwise_and", x, y)


@elementwise(
    np.bitwise_or,
    {_BITS: Llvm("or $T $x, $y")},
    python=operator.or_,
    neutral=0,
    absorbing=-1,
    commutes=True,
)
def bitwise_or(x: Operand, y: Operand, /) -> Tile:
    """`x | y`, for integers or bools of one dtype."""
    return _logical("bitwise_or", x, y)


@elementwise(
    np.bitwise_xor, {_BITS: Llvm("xor $T $x, $y")}, python=operator.xor, neutral=0, commutes=True
)
def bitwise_xor(x: Operand, y: Operand, /) -> Tile:
    """`x ^ y`, for integers or bools of one dtype."""
    return _logical("bitwise_xor", x, y)


@elementwise(
    np.invert,
    {Kind.INTEGER: Llvm("xor $T $x, -1"), Kind.BOOL: Llvm("xor $T $x, true")},
    python=lambda x: not x if isinstance(x, bool) else ~x,
    undoes_itself=True,
)
def bitwise_not(x: Operand, /) -> Tile:
    """`~x`: the complement of an integer, the opposite of a bool."""
    return compute("bitwise_not", x)


def _shift_in_zeros(instruction: str) -> Llvm:
    """LLVM miscompiles a `select` after the shift: it drops the high half of a 64-bit count."""
    return Llvm(f"""
        $within = icmp ult $T $y, $bits
        $kept = select i1 $within, $T $x, $T 0
        $count = urem $T $y, $bits
        {instruction} $T $kept, $count
    """)


def _shift(name: str, x: Operand, y: Operand) -> Tile:
    x, y = operand(x), operand(y)
    count = constant_of(y)
    if constant_of(x) is not None and isinstance(count, int):
        is_typed = isinstance(x, Tile) or isinstance(y, Tile)
        limit = promote(x, y).bitwidth if is_typed else MOST_CONSTANT_BITS
        if not 0 <= count < limit:
            raise TileValueError(f"the shift count {count} is not between 0 and {limit - 1}")
    return compute(name, x, y)


@elementwise(
    np.left_shift, {Kind.INTEGER: _shift_in_zeros("shl")}, python=operator.lshift, neutral=0
)
def bitwise_lshift(x: Operand, y: Operand, /) -> Tile:
    """`x << y`. A count that is negative or past the width shifts every bit out."""
    return _shift("bitwise_lshift", x, y)


@elementwise(
    np.right_shift,
    {
        Kind.UNSIGNED: _shift_in_zeros("lshr"),
        Kind.SIGNED: Llvm("""
            $most = sub $T $bits, 1
            $within = icmp ult $T $y, $bits
            $count = select i1 $within, $T $y, $T $most
            ashr $T $x, $count
        """),
    },
    python=operator.rshift,
    neutral=0,
)
def bitwise_rshift(x: Operand, y: Operand, /) -> Tile:
    """`x >> y`, keeping the sign. A count that is negative or past the width shifts all out."""
    return _shift("bitwise_rshift", x, y)


def _count_ones(x: NumpyArray) -> NumpyArray:
    bytes_ = np.ascontiguousarray(x).reshape(*x.shape, 1).view(np.uint8)
    return np.asarray(np.unpackbits(bytes_, axis=-1).sum(axis=-1))


def _count_leading_zeros(x: NumpyArray) -> NumpyArray:
    for step in (1, 2, 4, 8, 16, 32):
        x = x | (x >> step)
    return _count_ones(np.asarray(~x))


@elementwise(_count_ones, {Kind.INTEGER: Llvm("call $T @llvm.ctpop.$suffix($T $x)")})
def popcount(x: Operand, /) -> Tile:
    """The number of bits that are set, in the dtype of `x`."""
    return compute("popcount", as_tile(x))


@elementwise(
    _count_leading_zeros, {Kind.INTEGER: Llvm("call $T @llvm.ctlz.$suffix($T $x, i1 false)")}
)
def count_leading_zeros(x: Operand, /) -> Tile:
    """The number of zero bits above the highest one that is set. Zero gives the width."""
    return compute("count_leading_zeros", as_tile(x))


@builtin
def count_trailing_zeros(x: Operand, /) -> Tile:
    """The number of zero bits below the lowest one that is set. Zero gives the width."""
    x = as_tile(x)
    return popcount(~(x | wrapping_sub(0, x)))
