"""Reading attributes in a kernel."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tile.aggregates import is_dataclass_instance
from tile.builtin import Native, builtin, call
from tile.dtypes import DType
from tile.errors import TileTypeError
from tile.frontend.classes import struct_with
from tile.frontend.host import admit
from tile.library.constants import const_string, describe
from tile.library.conversion import astype
from tile.library.printing import Text, concatenate
from tile.library.promotion import as_tile
from tile.library.records.tiles import RecordTile

_DTYPE_ATTRIBUTES = ("name", "bitwidth", "itemsize")


@builtin
def join(separator: str | Text, items: object, /) -> str | Text:
    if not isinstance(items, tuple) or not all(isinstance(item, str | Text) for item in items):
        raise TileTypeError(f"join() needs a tuple of strings, not {describe(items)}")
    return concatenate(items, separator)


@builtin
def get(mapping: dict[str, Any], key: object, default: object = None, /) -> Any:
    return mapping.get(const_string(key, "a key"), default)


_METHODS: dict[tuple[type, str], Callable[..., Any]] = {
    (str, "join"): join,
    (Text, "join"): join,
    (dict, "get"): get,
    # A Python number is converted directly, so that a float keeps all its digits.
    **{(number, "astype"): astype for number in (bool, int, float)},
}


def get_attribute(owner: Any, name: str) -> Any:
    if method := _METHODS.get((type(owner), name)):
        return MethodType(method, owner)
    if isinstance(owner, ModuleType | type):
        return _of_namespace(owner, name)
    if isinstance(owner, Enum):
        if isinstance(vars(type(owner)).get(name), FunctionType | property):
            return _of_class(type(owner), owner, name)
        _require(owner, name, ["name", "value", *type(owner).__members__])
        return admit(getattr(owner, name), f"`{owner}.{name}`")
    if isinstance(owner, int | float):
        owner = as_tile(owner)
    if isinstance(owner, RecordTile):
        if name in owner.dtype.fields and name not in ("dtype", "shape", "ndim"):
            return owner[name]
        if struct := struct_with(owner, name):
            return _of_class(struct, owner, name)
        _require(owner, name, [*owner.dtype.fields, *vars(owner), *vars(RecordTile)])
    cls = type(owner)
    fields = (
        [each.name for each in dataclasses.fields(owner)] if is_dataclass_instance(owner) else []
    )
    fields += ("start", "stop", "step") if cls is slice else getattr(cls, "_fields", ())
    if isinstance(owner, Native):
        _require(owner, name, (each for each in (*fields, *dir(cls)) if not each.startswith("_")))
        return getattr(owner, name)
    _require(owner, name, [*fields, *dir(cls)] if fields or is_dataclass_instance(owner) else [])
    if name in fields:
        return getattr(owner, name)
    return _of_class(cls, owner, name)


def _of_class(cls: type, owner: Any, name: str) -> Any:
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property):
        return call(member.fget, owner)
    if isinstance(member, FunctionType):
        return MethodType(member, owner)
    return cls if name == "__class__" else _of_namespace(cls, name)


def _of_namespace(owner: ModuleType | type, name: str) -> Any:
    if isinstance(owner, DType):
        _require(owner, name, _DTYPE_ATTRIBUTES)
    elif not hasattr(owner, name):
        _require(owner, name, dir(owner))
    return admit(getattr(owner, name), f"`{owner.__name__}.{name}`")


def _require(owner: object, name: str, names: Iterable[str]) -> None:
    names = list(names)
    if name not in names:
        from difflib import get_close_matches  # only mistakes need it

        close = get_close_matches(name, names, n=1, cutoff=0.7)
        raise TileTypeError(
            f"{describe(owner)} has no attribute `{name}`",
            hint=f"Did you mean `{close[0]}`?" if close else "",
        )
