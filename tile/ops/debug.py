"""Printing and run-time checks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tile.builtin import builtin
from tile.constants import const_int, const_string, describe
from tile.dtypes import Kind, bool_
from tile.errors import TileAssertionError, TileTypeError
from tile.ir.builder import append, emit
from tile.ir.core import Execution, Op, Value, Values, op
from tile.ir.types import Type
from tile.ops import folds, printing
from tile.ops.printing import Field, String
from tile.ops.promotion import Operand, as_tile, constant_of, dtype_of, operand, shape_of
from tile.values import Tile

IntegerT = TypeVar("IntegerT", Tile, int)


@op
class Print(Op):
    """Write `texts[0]`, then each tile followed by the next text, once per block.

    `conversions` has a C conversion such as "%8.3f" or "%lld" per tile, which applies to each
    element. Tiles are int32, uint32, int64, uint64 or float64, to match it. The texts are literal.
    """

    tiles: Values
    texts: tuple[str, ...]
    conversions: tuple[str, ...]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        pieces = [self.texts[0]]
        for tile, conversion, text in zip(
            self.tiles, self.conversions, self.texts[1:], strict=True
        ):
            pieces += printing.render(conversion, run[tile].tolist()), text
        sys.stdout.write("".join(pieces))
        return []


def write(string: String) -> None:
    texts: list[str] = [""]
    fields: list[Field] = []
    for part in [string] if isinstance(string, str) else string.parts:
        if isinstance(part, str):
            texts[-1] += part
        else:
            fields.append(part)
            texts.append("")
    tiles = tuple(field.tile.value for field in fields)
    append(Print(tiles, tuple(texts), tuple(field.conversion for field in fields)))


@builtin
def printf(format: str, *args: Operand) -> None:
    """Print as C does, once per block. A conversion applies to each element of its tile.

    `d i u o x X` take integers and bools, and `e E f F g G a A` take floats.
    """
    format = const_string(format, "the format")
    remaining, end = list(args), 0
    pieces: list[String] = []
    for match in printing.CONVERSION.finditer(format):
        flags, width, precision, length, letter = match.groups()
        pieces.append(format[end : match.start()])
        end = match.end()
        if match[0] == "%%":
            pieces.append("%")
        elif not letter or letter not in printing.INTEGER_LETTERS + printing.FLOAT_LETTERS:
            raise TileTypeError(f"printf() does not support `{match[0]}`")
        elif not remaining:
            raise TileTypeError(f"printf() has no argument left for `{match[0]}`")
        else:
            value = operand(remaining.pop(0))
            pieces.append(
                printing.with_conversion(value, flags + width + precision, letter, length)
            )
    if remaining:
        raise TileTypeError(f"the format has no conversion for {describe(remaining[0])}")
    write(printing.concatenate([*pieces, format[end:]]))


@op
class Assert(Op):
    """Stop the launch, with the message, the line and the block, unless a bool scalar is true."""

    condition: Value
    message: str

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        if not run[self.condition]:
            detail = f": {self.message}" if self.message else ""
            raise TileAssertionError(f"assertion failed in block {run.block}{detail}", self.loc)
        return []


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


@op
class Breakpoint(Op):
    """Hand the values to a function that opens the debugger. Only the CPU executor can."""

    values: Values
    stop: Callable[[Sequence[Any]], None]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        self.stop([run[value] for value in self.values])
        return []


@op
class AssumeDivisible(Op):
    """An integer scalar, with the user's promise that `divisor` divides it."""

    x: Value
    divisor: int

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [run[self.x]]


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
