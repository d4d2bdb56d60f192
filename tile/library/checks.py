"""What a kernel checks at run time, and what it promises."""

from __future__ import annotations

from typing import TypeVar

from tile.builtin import builtin
from tile.dtypes import Kind, bool_
from tile.errors import TileTypeError
from tile.ir.builder import append, emit
from tile.library import folds
from tile.library.constants import const_int, const_string, describe
from tile.library.promotion import as_tile, constant_of, dtype_of, shape_of
from tile.library.values import Tile
from tile.ops.debug import Assert, AssumeDivisible

IntegerT = TypeVar("IntegerT", Tile, int)


@builtin
def assert_(cond: Tile | bool, /, message: str | None = None) -> None:
    """Stop the launch unless every element of a bool tile is true. So does Python's `assert`."""
    if dtype_of(cond) is not bool_:
        raise TileTypeError(f"the condition must have dtype bool_, but is {describe(cond)}")
    text = "" if message is None else const_string(message, "the message")
    if constant_of(cond) is not True:
        append(Assert(all_true(as_tile(cond)).value, text))


def all_true(tile: Tile) -> Tile:
    return folds.all(tile) if tile.shape else tile


@builtin
def assume_divisible_by(x: IntegerT, divisor: int) -> IntegerT:
    """The integer scalar `x`, with a promise that `divisor` divides it, for wider accesses."""
    if shape_of(x) or dtype_of(x).kind not in Kind.INTEGER:
        raise TileTypeError(f"expected an integer scalar, not {describe(x)}")
    divisor = const_int(divisor, "the divisor")
    if divisor < 1:
        raise TileTypeError(f"the divisor must be positive, not {divisor}")
    number = constant_of(x)
    if number is not None and number % divisor:
        raise TileTypeError(f"{describe(x)} is not divisible by {divisor}")
    if isinstance(x, Tile) and number is None:
        return Tile(emit(AssumeDivisible(x.value, divisor)))
    return x
