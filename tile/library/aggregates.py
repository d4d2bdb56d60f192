"""Values that only group other values: tuples, lists, dataclasses, dicts, slices and methods.

They exist at compile time alone. Whatever moves values through branches, loops and arguments
takes them apart with `split`, so a new kind of group needs only a case here, or to be a `Group`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

from tile.errors import TileTypeError

T = TypeVar("T")

# Metadata for a field of one of our own dataclasses that is a constant on every path.
STATIC = {"tile.static": True}


@dataclass(frozen=True)
class Parts:
    """A group taken apart. Groups of equal `form` differ only in their `items`."""

    form: object
    items: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]


class Group:
    """A class that takes its own instances apart."""

    def parts(self) -> Parts | None:
        raise NotImplementedError


def is_dataclass_instance(value: object) -> bool:
    """Whether `value` is an instance of a dataclass."""
    return hasattr(type(value), "__dataclass_fields__")


def check_attributes(instance: Any) -> None:
    """A kernel sees only a dataclass's fields, so it would read the class's value of any other."""
    cls, fields = type(instance), {each.name for each in dataclasses.fields(instance)}
    for name in getattr(instance, "__dict__", ()):
        if name not in fields and hasattr(cls, name) and not hasattr(getattr(cls, name), "__get__"):
            raise TileTypeError(
                f"this {cls.__name__} has its own `{name}`, which is not a field",
                hint=f"Make `{name}` a field or a property.",
            )


def make_instance(cls: type[T], fields: dict[str, Any]) -> T:
    """An instance of a frozen dataclass, made without running any of its code."""
    record = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def split(value: Any) -> Parts | None:
    """Take a group apart by one level. Anything else gives None."""
    cls = type(value)
    if isinstance(value, Group):
        return value.parts()
    if cls is list:
        return Parts((list, len(value)), value, list)
    if cls is slice:
        return Parts(slice, (value.start, value.stop, value.step), lambda items: slice(*items))
    if isinstance(value, tuple):
        form = cls if hasattr(cls, "_make") else tuple  # a named tuple keeps its class
        return Parts((form, len(value)), value, getattr(cls, "_make", tuple))
    if isinstance(value, dict):
        keys = tuple(value)
        return Parts(keys, tuple(value.values()), lambda items: dict(zip(keys, items, strict=True)))
    if isinstance(value, MethodType):
        return Parts(value.__func__, [value.__self__], lambda it: MethodType(value.__func__, *it))
    if not is_dataclass_instance(value):
        return None
    fields = dataclasses.fields(value)
    fixed = {each.name: getattr(value, each.name) for each in fields if each.metadata == STATIC}
    names = [each.name for each in fields if each.name not in fixed]
    return Parts(
        (cls, fixed),
        [getattr(value, name) for name in names],
        lambda items: make_instance(cls, fixed | dict(zip(names, items, strict=True))),
    )


def leaves(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not itself a group, depth first."""
    parts = split(value)
    if parts is None:
        yield value
    else:
        for item in parts.items:
            yield from leaves(item)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    parts = split(value)
    if parts is None:
        return change(value)
    return parts.rebuild([map_leaves(change, item) for item in parts.items])
