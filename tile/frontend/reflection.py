"""Asking what a value is: `isinstance`, `type`, `getattr` and `hasattr`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import Kind
from tile.errors import TileTypeError
from tile.frontend.attributes import find_attribute, get_attribute
from tile.frontend.containers import Dict, List
from tile.frontend.objects import class_of
from tile.frontend.ranges import Range
from tile.frontend.sequences import MISSING
from tile.library.constants import const_string, describe
from tile.library.memory.arrays import Array, ArrayList
from tile.library.printing import Text
from tile.library.records.tiles import RecordTile, is_complex
from tile.library.values import Tile
from tile.records.dtypes import classes_of


def is_instance(value: Any, wanted: Any, /) -> bool:
    """A run-time scalar is also an instance of Python's and NumPy's classes for its dtype."""
    if isinstance(wanted, tuple):
        return any(is_instance(value, each) for each in wanted)
    if not isinstance(wanted, type | None):
        raise TileTypeError(f"isinstance() needs a class, not {describe(wanted)}")
    if wanted is None:
        return value is None
    if isinstance(value, Array) and hasattr(wanted, "__dlpack__"):
        raise TileTypeError(
            "a kernel does not know which library an array comes from", hint="Ask for `tile.Array`."
        )
    own: list[type] = [class_of(value)]
    if isinstance(value, RecordTile):
        own += [Tile, *classes_of(value.dtype)]
    if (isinstance(value, Tile) or is_complex(value)) and not isinstance(value, complex):
        if value.shape:
            own.append(np.ndarray)
        elif wanted == value.dtype:
            return True
        else:
            own += [_PYTHON_CLASSES.get(value.dtype.kind, float), value.dtype.numpy.type]
    own.append(_STANDS_FOR.get(type(value), object))
    return any(issubclass(each, wanted) for each in own)


_STANDS_FOR: dict[type, type] = {ArrayList: list, Range: range, Text: str}
_PYTHON_CLASSES = {Kind.BOOL: bool, Kind.SIGNED: int, Kind.UNSIGNED: int, Kind.RECORD: complex}


def type_(value: Any, /) -> Any:
    if isinstance(value, Tile) and not value.shape:
        return _PYTHON_CLASSES.get(value.dtype.kind, float)
    if isinstance(value, RecordTile) and value.dtype.struct:
        return value.dtype.struct
    return {List: list, Dict: dict}.get(type(value), class_of(value))


_ABSENT = object()


def get_or_default(owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    name = const_string(name, "the name")
    return (
        get_attribute(owner, name) if default is MISSING else find_attribute(owner, name, default)
    )


def has_attribute(owner: Any, name: Any, /) -> bool:
    return get_or_default(owner, name, _ABSENT) is not _ABSENT
