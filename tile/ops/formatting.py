"""What C's `printf` writes for a number, so that a CPU prints as a GPU does."""

from __future__ import annotations

import math
import re
from typing import Any

INTEGER_LETTERS = "diuoxX"
FLOAT_LETTERS = "eEfFgGaA"

CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*)(?P<width>\d*)(?P<precision>(?:\.\d*)?)"
    r"(?P<length>hh|h|ll|l|)(?P<letter>.?)"
)


def render(conversion: str, elements: Any) -> str:
    """What C prints for a number, or nested lists of them in brackets."""
    if isinstance(elements, list):
        return f"[{', '.join(render(conversion, each) for each in elements)}]"
    match = CONVERSION.fullmatch(conversion)
    assert match
    flags, width, precision, _, letter = match.groups()
    if letter in FLOAT_LETTERS:
        is_negative = math.copysign(1, elements) < 0
        spec = f"#{precision}" if "#" in flags else precision
        prefix, digits = _float_digits(abs(elements), spec, letter)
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
