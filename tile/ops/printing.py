"""Strings that hold run-time values, and C's conversions, which format those values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tile.aggregates import STATIC
from tile.builtin import Native
from tile.constants import describe
from tile.dtypes import Kind, float64, integer_dtype
from tile.errors import TileSyntaxError, TileTypeError
from tile.ops.promotion import Operand, constant_of, convert, dtype_of
from tile.values import Tile

INTEGER_LETTERS = "diuoxX"
FLOAT_LETTERS = "eEfFgGaA"

CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*)(?P<width>\d*)(?P<precision>(?:\.\d*)?)"
    r"(?P<length>hh|h|ll|l|)(?P<letter>.?)"
)
_SPEC = re.compile(
    r"(?P<align>[<>^=]?)(?P<sign>[-+ ]?)(?P<rest>#?0?\d*(?:\.\d+)?)"
    rf"(?P<letter>[{INTEGER_LETTERS}{FLOAT_LETTERS}]?)"
)


@dataclass(frozen=True)
class Field(Native):
    """A tile, of a dtype that its C conversion takes."""

    tile: Tile
    conversion: str = field(metadata=STATIC)


@dataclass(frozen=True)
class Text(Native):
    """A string with run-time values in it. It can only be printed."""

    parts: tuple[str | Field, ...]


String = str | Text


def concatenate(strings: Iterable[String], separator: String = "") -> String:
    parts: list[str | Field] = []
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
    return "-" * (match["align"] == "<") + match["sign"].strip("-") + match["rest"], match["letter"]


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
        letter, length = "d" if is_signed else letter.strip("di") or "u", "ll" * (bits == 64)
    conversion = f"%{modifiers}{length}{letter}"
    constant = constant_of(tile)
    return Text((Field(tile, conversion),)) if constant is None else render(conversion, constant)


def render(conversion: str, elements: Any) -> str:
    """What C prints for a number, or nested lists of them in brackets."""
    if isinstance(elements, list):
        return f"[{', '.join(render(conversion, each) for each in elements)}]"
    match = CONVERSION.fullmatch(conversion)
    assert match
    flags, width, precision, _, letter = match.groups()
    if letter in FLOAT_LETTERS:
        is_negative = math.copysign(1, elements) < 0
        prefix, digits = _float_digits(abs(elements), "#" * ("#" in flags) + precision, letter)
        pads_with_zeros = math.isfinite(elements)
    else:
        is_negative = elements < 0
        prefix, digits = _integer_digits(abs(elements), "#" in flags, precision, letter)
        pads_with_zeros = not precision
    if is_negative:
        prefix = "-" + prefix
    elif letter not in "uoxX":
        prefix = ("+" if "+" in flags else " " if " " in flags else "") + prefix
    size = int(width or 0)
    if "-" in flags:
        return (prefix + digits).ljust(size)
    if "0" in flags and pads_with_zeros:
        return prefix + digits.rjust(size - len(prefix), "0")
    return (prefix + digits).rjust(size)


def _integer_digits(
    number: int, is_alternate: bool, precision: str, letter: str
) -> tuple[str, str]:
    digits = format(number, letter.replace("u", "d")) if number else ""
    digits = digits.rjust(int(precision[1:] or 0) if precision else 1, "0")
    if is_alternate and letter == "o" and not digits.startswith("0"):
        digits = "0" + digits
    return f"0{letter}" if is_alternate and number and letter in "xX" else "", digits


def _float_digits(number: float, modifiers: str, letter: str) -> tuple[str, str]:
    if letter not in "aA" or not math.isfinite(number):
        return "", f"%{modifiers}{letter.replace('a', 'f').replace('A', 'F')}" % number
    mantissa, exponent = number.hex().removeprefix("0x").split("p")
    if "." in modifiers:
        places = int(modifiers.partition(".")[2] or 0)
        scaled = f"{round(float.fromhex(mantissa) * 16**places):0{places + 1}x}"
        mantissa = f"{scaled[0]}.{scaled[1:]}"
    else:
        mantissa = mantissa[:2] + mantissa[2:].rstrip("0")
    digits = f"{mantissa if '#' in modifiers else mantissa.rstrip('.')}p{exponent}"
    return ("0x", digits) if letter == "a" else ("0X", digits.upper())
