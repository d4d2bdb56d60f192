"""A kernel's lists and dicts. They exist only while it compiles; `mutation.py` changes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from types import FunctionType, NoneType
from typing import Any, Self

from tile.ir.builder import cursor
from tile.library.aggregates import Group, Parts, split
from tile.library.constants import known, not_constant


class Identity:
    """What Python would take for one list or dict. Each run-time path may have its own version."""

    def __init__(self) -> None:
        self.has_versions = False
        self.changed_at = 0


OF_THE_HOST = Identity()


class Container(Group):
    """`identities` has several if it depends on run-time values which one this is."""

    def __init__(self, contents: Any = (), identities: Iterable[Identity] = ()) -> None:
        super().__init__(contents)  # type: ignore[call-arg]
        self.identities = frozenset(identities) or frozenset([Identity()])
        self.home = cursor().ops

    def version(self, contents: Any, also: Iterable[Identity] = ()) -> Self:
        identities = self.identities.union(also)
        for identity in identities:
            identity.has_versions = True
        return type(self)(contents, identities)


class List(Container, list[Any]):
    def parts(self) -> Parts:
        return Parts((list, len(self)), tuple(self), self.version)


class Dict(Container, dict[Any, Any]):
    def parts(self) -> Parts:
        keys = tuple(self)
        return Parts(
            (dict, keys),
            tuple(self.values()),
            lambda items: self.version(zip(keys, items, strict=True)),
        )


List.__name__, Dict.__name__ = "list", "dict"  # for Python's own messages


def containers_in(value: Any) -> Iterator[Container]:
    if isinstance(value, Container):
        yield value
        if value.identities == {OF_THE_HOST}:
            return
    if parts := split(value):
        for item in parts.items:
            yield from containers_in(item)


def identities_in(value: Any) -> set[Identity]:
    return {identity for each in containers_in(value) for identity in each.identities}


def standing_for(value: Any, sources: Sequence[Any]) -> Any:
    """`value`, whose lists and dicts may each be that in the same place of any of `sources`."""
    parts = split(value)
    if not parts or not any(True for _ in containers_in(value)):
        return value
    alike = [each for each in map(split, sources) if each and each.form == parts.form]
    columns = zip(parts.items, *(each.items for each in alike), strict=True)
    result = parts.rebuild([standing_for(item, others) for item, *others in columns])
    if isinstance(result, Container):
        others = (each.identities for each in sources if isinstance(each, Container))
        return result.version(result, frozenset().union(*others))
    return result


def as_key(key: Any) -> Any:
    """A constant, as a dict or a set holds it."""
    if isinstance(key, tuple):
        return tuple(map(as_key, key))
    if not isinstance(known(key), int | float | str | Enum | type | FunctionType | NoneType):
        raise not_constant(key, "a key", "a constant, such as a number or a string")
    return known(key)


def as_tuples(value: Any) -> Any:
    """An operation takes a list wherever it takes a tuple."""
    if isinstance(value, list) or type(value) is tuple:
        return tuple(map(as_tuples, value))
    return value
