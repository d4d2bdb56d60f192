"""The user's classes in a kernel: frozen dataclasses, and the methods of structs."""

from __future__ import annotations

import dataclasses
import inspect
from types import FunctionType
from typing import Any

from tile.errors import TileTypeError
from tile.frontend.containers import as_tuples
from tile.frontend.host import admit_defaults, check_dataclass
from tile.frontend.objects import class_of
from tile.library.aggregates import is_dataclass_instance, make_instance
from tile.library.builtin import Native, Opaque, bind_arguments, call
from tile.library.constants import describe
from tile.library.records import operations as record_operations
from tile.library.records.tiles import RecordTile
from tile.records.dtypes import classes_of
from tile.records.structs import Struct


def is_user_dataclass(value: object) -> bool:
    return is_dataclass_instance(value) and not isinstance(value, Native | Opaque)


def field_names(record: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(record)]


def is_generated(method: object) -> bool:
    """Whether `@dataclass` or `namedtuple` wrote the method."""
    if not isinstance(method, FunctionType):
        return False
    name = inspect.unwrap(method).__code__.co_qualname
    return "__create_fn__" in name or name.startswith("namedtuple.<locals>")


def struct_with(records: RecordTile, name: str) -> type | None:
    """The struct class that gives these records a method, property or constant of this name."""
    classes = {
        id(inspect.getattr_static(cls, name)): cls
        for cls in classes_of(records.dtype)
        if any(name in vars(base) for base in cls.__mro__ if base not in Struct.__mro__)
    }
    if len(classes) > 1:
        names = [cls.__name__ for cls in classes.values()]
        raise TileTypeError(
            f"these records have the layout of {' and of '.join(names)}, and each has a `{name}`",
            hint=f"Say which you mean with `.astype({names[0]})`.",
        )
    return next(iter(classes.values()), None)


def special_method(value: object, name: str) -> FunctionType | None:
    """The method that the user wrote for an operator or a builtin, if `value` is a record."""
    if isinstance(value, RecordTile):
        owner = struct_with(value, name)
    elif isinstance(value, Opaque):
        owner = class_of(value)
    else:
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
        owner = type(value) if is_user_dataclass(value) or is_named_tuple else None
    method = getattr(owner, name, None) if owner else None
    return method if isinstance(method, FunctionType) and not is_generated(method) else None


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_dataclass(cls)
    if not is_generated(cls.__init__):
        raise TileTypeError(f"a kernel cannot make a {cls.__name__}: it has its own `__init__`")
    fields = dataclasses.fields(cls)
    if any(field.default_factory is not dataclasses.MISSING for field in fields):
        raise TileTypeError(f"a kernel cannot make a {cls.__name__}: it has a `default_factory`")
    bound = bind_arguments(cls.__name__, inspect.signature(cls), args, kwargs)
    admit_defaults(bound)
    values = {name: bound.arguments[name] for name in bound.signature.parameters}
    record = make_instance(cls, {field.name: values.pop(field.name) for field in fields})
    if post_init := special_method(record, "__post_init__"):
        call(post_init, record, *values.values())  # what is left are the `InitVar`s
    return record


def replace(record: Any, /, **changes: Any) -> Any:
    if isinstance(record, RecordTile):
        return record_operations.replace(record, **{k: as_tuples(x) for k, x in changes.items()})
    if not is_user_dataclass(record):
        raise TileTypeError(f"replace() needs records or a dataclass, not {describe(record)}")
    current = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return construct(type(record), **current | changes)


def compared_fields(record: Any) -> tuple[Any, ...]:
    return tuple(getattr(record, each.name) for each in dataclasses.fields(record) if each.compare)
