"""Strings that hold run-time values, and printing them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tile.dtypes import Kind, float64, integer_dtype
from tile.errors import TileSyntaxError, TileTypeError
from tile.ir.builder import append
from tile.library.aggregates import STATIC
from tile.library.builtin import Native, builtin
from tile.library.constants import const_string, describe
from tile.library.promotion import Operand, constant_of, convert, dtype_of, operand
from tile.library.values import Tile
from tile.ops.debug import Print
from tile.ops.formatting import CONVERSION, FLOAT_LETTERS, INTEGER_LETTERS, render

_SPEC = re.compile(
    r"(?P<align>[<>^=]?)(?P<sign>[-+ ]?)(?P<rest>#?0?\d*(?:\.\d+)?)"
    rf"(?P<letter>[{INTEGER_LETTERS}{FLOAT_LETTERS}]?)"
)


@dataclass(frozen=True)
class Formatted(Native):
    """A tile, of a dtype that its C conversion takes."""

    tile: Tile
    conversion: str = field(metadata=STATIC)


@dataclass(frozen=True)
class Text(Native):
    """A string with run-time values in it. It can only be printed."""

    parts: tuple[str | Formatted, ...]


String = str | Text


def concatenate(strings: Iterable[String], separator: String = "") -> String:
    parts: list[str | Formatted] = []
    for string in [each for item in strings for each in (separator, item)][1:]:
        parts += string.parts if isinstance(string, Text) else [string]
    texts = [part for part in parts if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(parts) else Text(tuple(parts))


def parse_spec(spec: str) -> tuple[str, str]:
    """An f-string's format in C's terms: what precedes the letter, and the letter if any."""
    match = _SPEC.fullmatch(spec)
    if not match:
        raise TileSyntaxError(
            f"the format {spec!r} is not supported in a kernel",
            hint="It can have an alignment, a sign, `#`, `0`, a width, a precision and a letter.",
        )
    left = "-" if match["align"] == "<" else ""
    return left + match["sign"].strip("-") + match["rest"], match["letter"]


def format_number(x: Operand, spec: str) -> String:
    modifiers, letter = parse_spec(spec)
    return with_conversion(
        x, modifiers, letter or ("f" if dtype_of(x).kind in Kind.ANY_FLOAT else "d")
    )


def with_conversion(x: Operand, modifiers: str, letter: str, length: str = "") -> String:
    """`x` under a C conversion. The dtype decides the length, unless that is "h" or "hh"."""
    dtype = dtype_of(x)
    is_float = dtype.kind in Kind.ANY_FLOAT
    if is_float != (letter in FLOAT_LETTERS):
        kind = "floats" if letter in FLOAT_LETTERS else "integers"
        raise TileTypeError(f"the format `{letter}` is for {kind}, not for {describe(x)}")
    if is_float:
        tile, length = Tile(convert(x, float64)), ""
    else:
        is_signed = letter in "di" and dtype.kind is not Kind.UNSIGNED
        sign = Kind.SIGNED if is_signed else Kind.UNSIGNED
        bits = {"hh": 8, "h": 16}.get(length, max(dtype.bitwidth, 32))
        narrow = Tile(convert(x, integer_dtype(bits, sign)))
        tile = Tile(convert(narrow, integer_dtype(max(bits, 32), sign)))
        letter = "d" if is_signed else letter.strip("di") or "u"
        length = "ll" if bits == 64 else ""
    conversion = f"%{modifiers}{length}{letter}"
    constant = constant_of(tile)
    return (
        Text((Formatted(tile, conversion),)) if constant is None else render(conversion, constant)
    )


def write(string: String) -> None:
    texts: list[str] = [""]
    fields: list[Formatted] = []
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
    for match in CONVERSION.finditer(format):
        flags, width, precision, length, letter = match.groups()
        pieces.append(format[end : match.start()])
        end = match.end()
        if match[0] == "%%":
            pieces.append("%")
        elif not letter or letter not in INTEGER_LETTERS + FLOAT_LETTERS:
            raise TileTypeError(f"printf() does not support `{match[0]}`")
        elif not remaining:
            raise TileTypeError(f"printf() has no argument left for `{match[0]}`")
        else:
            value = operand(remaining.pop(0))
            pieces.append(with_conversion(value, flags + width + precision, letter, length))
    if remaining:
        raise TileTypeError(f"the format has no conversion for {describe(remaining[0])}")
    write(concatenate([*pieces, format[end:]]))
