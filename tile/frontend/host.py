"""Which of the host's values a kernel can use: globals, defaults and constant arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    ModuleType,
    NoneType,
    NotImplementedType,
    UnionType,
)
from typing import Any

import numpy as np

from tile.cutile.unsupported import Unsupported
from tile.dtypes import find_dtype
from tile.errors import TileTypeError, TileValueError
from tile.frontend.containers import OF_THE_HOST, Container, Dict, List
from tile.frontend.functions import Partial
from tile.frontend.objects import HostObject, PassedObject
from tile.frontend.ranges import make_range
from tile.library.aggregates import check_attributes, is_dataclass_instance, leaves, split
from tile.library.builtin import Inlinable, Native, Proxy, active_compiler
from tile.library.constants import describe
from tile.library.records.tiles import constant_record, constant_records
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile
from tile.ops.creation import literal
from tile.records.dtypes import find_record_dtype, is_record_layout
from tile.records.structs import Struct

_AS_THEY_ARE = (
    *(NoneType, EllipsisType, NotImplementedType, bool, str, Enum, np.ufunc, type(np.sum)),
    *(type, FunctionType, BuiltinFunctionType, ModuleType, Native, Inlinable, Container),
    HostObject,
)
_INTEGERS = range(-(2**63), 2**64)
_LONG = 64  # such a table is admitted only once
_PLAIN = {bool, float, str, NoneType}


def admit(value: Any, subject: str, *, is_new: bool = False) -> Any:
    """`value` as a kernel sees it. `subject` names it in an error.

    The kernel may change the lists and dicts in a value only if that `is_new`.
    """
    if type(value) in _PLAIN or (type(value) is int and value in _INTEGERS):
        return value
    if isinstance(value, Unsupported):
        value.refuse()
    if dtype := find_dtype(value):
        return dtype
    if not isinstance(value, type) and (dtype := find_record_dtype(value)):
        return dtype
    if isinstance(value, Struct | np.generic) and is_record_layout(value.dtype):
        return constant_record(value)
    if isinstance(value, np.generic) and (dtype := find_dtype(value.dtype)):
        return Tile(literal(value, dtype))
    if isinstance(value, _AS_THEY_ARE):
        return value
    if isinstance(value, int):
        if int(value) not in _INTEGERS:
            raise TileValueError(f"{subject} does not fit in 64 bits")
        return int(value)
    if isinstance(value, float | complex):
        return float(value) if isinstance(value, float) else complex(value)
    if isinstance(value, np.ndarray):
        return _table(value, subject)
    if is_new or not isinstance(value, list | tuple | dict) or len(value) < _LONG:
        return _compound(value, subject, is_new)
    admitted = active_compiler.get().admitted
    if id(value) in admitted:
        return admitted[id(value)][1]
    result = _compound(value, subject, is_new)
    if not any(isinstance(leaf, Proxy) for leaf in leaves(result)):  # those belong to a region
        admitted[id(value)] = value, result
    return result


def _compound(value: Any, subject: str, is_new: bool) -> Any:
    def part(item: Any) -> Any:
        return admit(item, f"a part of {subject}", is_new=is_new)

    def entry(item: Any) -> Any:
        try:
            return part(item)
        except (TileTypeError, TileValueError):
            return HostObject(item)  # the kernel may have no use for it

    identities = () if is_new else (OF_THE_HOST,)
    match value:
        case list() | deque():
            return List(map(part, value), identities)
        case Mapping():
            return Dict(((_key(key), entry(each)) for key, each in value.items()), identities)
        case set() | frozenset():
            return frozenset(map(_key, value))
        case bytes() | bytearray():
            return tuple(value)
        case range():
            return make_range(value.start, value.stop, value.step)
        case functools.partial():
            return Partial(part(value.func), part(value.args), dict(part(value.keywords)))
        case UnionType():
            return part(value.__args__)
    if hasattr(type(value), "replace_hints"):
        raise TileTypeError(
            f"{subject} is a kernel, and kernels can be launched only from the host",
            hint="To call it from another kernel, remove its `@tile.kernel` decorator.",
        )
    if any(hasattr(type(value), name) for name in ("__dlpack__", "__cuda_array_interface__")):
        raise TileTypeError(
            f"{subject} is {describe(value)}, which a kernel cannot read from outside",
            hint="Pass it as an argument. Only a NumPy array can be compiled in, as a table.",
        )
    if is_dataclass_instance(value) and not isinstance(value, PassedObject):
        if not value.__dataclass_params__.frozen:
            return HostObject(value)
        check_dataclass(type(value))
        check_attributes(value)
    if parts := split(value):
        return parts.rebuild([part(item) for item in parts.items])
    return HostObject(value)


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return find_dtype(key) or (key.item() if isinstance(key, np.generic) else key)


def _table(array: np.ndarray[Any, Any], subject: str) -> Any:
    """A NumPy array is a tile of constants."""
    if not array.size:
        raise TileTypeError(f"{subject} is an empty NumPy array, and no tile is empty")
    if isinstance(array, np.ma.MaskedArray):
        raise TileTypeError(f"{subject} is a masked array", hint="Use its `filled(...)`.")
    if is_record_layout(array.dtype):
        return constant_records(array)
    dtype = find_dtype(array.dtype.newbyteorder("="))
    if dtype is None:
        raise TileTypeError(f"{subject} is a NumPy array of {array.dtype}, which no tile can hold")
    admitted = active_compiler.get().admitted
    if id(array) not in admitted:
        admitted[id(array)] = array, make_table(np.asarray(array), dtype)
    return Tile(whole_table(admitted[id(array)][1], array.shape))


def admit_defaults(bound: inspect.BoundArguments) -> None:
    """Fill in the arguments that a call leaves to the defaults of a host function."""
    for name, parameter in bound.signature.parameters.items():
        if name not in bound.arguments and parameter.default is not parameter.empty:
            bound.arguments[name] = admit(parameter.default, f"the default of `{name}`")


def check_dataclass(cls: Any) -> None:
    """Refuse a dataclass whose instances are more than an immutable group of their fields."""
    fields = dataclasses.fields(cls)
    if "__dataclass_fields__" not in vars(cls):
        problem = "it must be a dataclass itself, not only inherit from one"
    elif not cls.__dataclass_params__.frozen:
        problem = "it must be declared with `@dataclass(frozen=True)`"
    elif cls.__new__ is not object.__new__:
        problem = "it has a `__new__` of its own"
    elif not all(field.init for field in fields):
        problem = "it has a field with `init=False`"
    else:
        return
    raise TileTypeError(f"a kernel cannot use {cls.__name__}: {problem}")
