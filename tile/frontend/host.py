"""Which of the host's values a kernel can use: globals, defaults and constant arguments."""

from __future__ import annotations

import dataclasses
import inspect
from enum import Enum
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    ModuleType,
    NoneType,
    NotImplementedType,
)
from typing import Any

import numpy as np

from tile.aggregates import check_attributes, is_dataclass_instance, split
from tile.builtin import Inlinable, Native
from tile.dtypes import find_dtype
from tile.errors import TileTypeError, TileValueError
from tile.library.constants import describe
from tile.library.records.tiles import constant_record
from tile.library.values import Tile
from tile.ops.creation import literal
from tile.record_types import find_record_dtype, is_record_layout
from tile.structs import Struct
from tile.unsupported import Unsupported

_AS_THEY_ARE = (
    *(NoneType, EllipsisType, NotImplementedType, bool, str, slice, Enum),
    *(type, FunctionType, BuiltinFunctionType, ModuleType, Native, Inlinable),
)
_INTEGERS = range(-(2**63), 2**64)


def admit(value: Any, subject: str) -> Any:
    """`value` as a kernel sees it. `subject` names it in an error."""
    if isinstance(value, Unsupported):
        value.refuse()
    if dtype := find_dtype(value):
        return dtype
    if isinstance(value, np.dtype) and (dtype := find_record_dtype(value)):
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
    if isinstance(value, float):
        return float(value)
    if is_dataclass_instance(value):
        check_dataclass(type(value))
        check_attributes(value)
    if not isinstance(value, dict) and (parts := split(value)):
        return parts.rebuild([admit(item, f"a part of {subject}") for item in parts.items])
    if hasattr(type(value), "replace_hints"):
        raise TileTypeError(
            f"{subject} is a kernel, and kernels can be launched only from the host",
            hint="To call it from another kernel, remove its `@tile.kernel` decorator.",
        )
    raise TileTypeError(
        f"{subject} is {describe(value)}, which a kernel cannot use", hint=_way_out(value)
    )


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


def _way_out(value: object) -> str:
    if isinstance(value, np.ufunc):
        return "Use the function of the same meaning from `tile`."
    if hasattr(value, "shape"):
        return "Pass arrays to the kernel as arguments."
    if isinstance(value, list):
        return "Make it a tuple."
    return "Read what you need from it inside `tile.static_eval(...)`, or pass that as an argument."
