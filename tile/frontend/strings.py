"""`str`, `repr`, f-strings and `print`, for values that may be known only at run time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from enum import Enum
from typing import Any

from tile.errors import TileSyntaxError, TileTypeError
from tile.frontend.classes import is_user_dataclass, special_method
from tile.frontend.objects import target_of
from tile.frontend.ranges import Range
from tile.library.builtin import Proxy, builtin, call
from tile.library.constants import describe, known
from tile.library.printing import String, Text, concatenate, format_number, write
from tile.library.promotion import Operand
from tile.library.records.tiles import RecordTile
from tile.library.values import Tile


@builtin
def print(*args: object, sep: str = " ", end: str = "\n") -> None:
    """Write to standard output, once per block. Python's own `print` does the same in a kernel.

    It takes tiles, strings, f-strings, tuples, dataclasses and constants.
    """
    separator, ending = _string(sep, "sep"), _string(end, "end")
    write(concatenate([concatenate(map(to_str, args), separator), ending]))


def to_str(value: Any = "", /) -> String:
    if method := special_method(value, "__str__"):
        return _string(call(method, value), "the result of __str__")
    if isinstance(value, str | Text):
        return value
    return str(value) if isinstance(value, type | Enum) else to_repr(value)


def to_repr(value: Any, /) -> String:
    value = known(value)
    if method := special_method(value, "__repr__"):
        return _string(call(method, value), "the result of __repr__")
    if isinstance(value, Tile):
        return format_number(value, "")
    if isinstance(value, Text):
        return _quoted(value)
    if isinstance(value, Proxy):
        raise TileTypeError(f"cannot print {describe(value)}", hint="Print a tile loaded from it.")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _with_fields(type(value).__name__, dict(zip(value._fields, value, strict=True)))
    if isinstance(value, list):
        return _enclosed("[", map(to_repr, value), "]")
    if isinstance(value, tuple):
        return _enclosed("(", map(to_repr, value), ",)" if len(value) == 1 else ")")
    if isinstance(value, dict):
        return _enclosed(
            "{", (concatenate([f"{k!r}: ", to_repr(v)]) for k, v in value.items()), "}"
        )
    if isinstance(value, RecordTile):
        return _with_fields(value.dtype.label, {name: value[name] for name in value.dtype.fields})
    if is_user_dataclass(value):
        cls = type(value)
        writer = next(each for each in cls.__mro__ if "__repr__" in vars(each))
        if not dataclasses.is_dataclass(writer):  # it has `repr=False`
            return f"<{cls.__module__}.{cls.__qualname__} object>"
        names = [field.name for field in dataclasses.fields(writer) if field.repr]
        return _with_fields(cls.__qualname__, {name: getattr(value, name) for name in names})
    if isinstance(value, Range):
        bounds = (value.start, value.stop, *([] if known(value.step) == 1 else [value.step]))
        return _enclosed("range(", map(to_repr, bounds), ")")
    return repr(target_of(value))


def _quoted(text: Text) -> String:
    """Numbers need no escapes, so a character that `repr` leaves alone can stand in for each."""
    literal = "".join(part for part in text.parts if isinstance(part, str))
    mark = next(chr(code) for code in itertools.count(0x4E00) if chr(code) not in literal)
    pieces = repr("".join(x if isinstance(x, str) else mark for x in text.parts)).split(mark)
    fields = (Text((part,)) for part in text.parts if not isinstance(part, str))
    return concatenate(
        [pieces[0], *(x for pair in zip(fields, pieces[1:], strict=True) for x in pair)]
    )


def format_field(value: Any, conversion: int, spec: object) -> String:
    """What `{value!conversion:spec}` stands for in an f-string."""
    if not isinstance(spec, str):
        raise TileSyntaxError("a format in a kernel must be a constant")
    if conversion == ord("a"):
        raise TileSyntaxError("`!a` is not supported in a kernel")
    if conversion != -1:
        value = to_repr(value) if conversion == ord("r") else to_str(value)
    if method := special_method(value, "__format__"):
        return _string(call(method, value, spec), "the result of __format__")
    if isinstance(value, str | Enum):
        try:
            return format(value, spec)
        except ValueError as error:
            raise TileTypeError(f"the format {spec!r} does not suit {describe(value)}") from error
    if not spec:
        return to_str(value)
    if not isinstance(value, Operand):
        raise TileTypeError(f"the format {spec!r} is for numbers and tiles, not {describe(value)}")
    return format_number(value, spec)


def _string(value: object, name: str) -> String:
    if not isinstance(value, str | Text):
        raise TileTypeError(f"{name} must be a string, not {describe(value)}")
    return value


def _with_fields(title: str, fields: dict[str, Any]) -> String:
    entries = (concatenate([f"{name}=", to_repr(value)]) for name, value in fields.items())
    return _enclosed(f"{title}(", entries, ")")


def _enclosed(opening: str, items: Iterable[String], closing: str) -> String:
    return concatenate([opening, concatenate(items, ", "), closing])
