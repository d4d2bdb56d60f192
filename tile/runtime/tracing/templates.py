"""A call's arguments, split into what a graph supplies at each run and what stays the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from tile.library.aggregates import Parts, is_dataclass_instance, split
from tile.runtime.binding.constant_keys import Identity, constant_key, is_record

_PLAIN = {type(None), bool, int, float, str}


@dataclass(frozen=True)
class Hole:
    """The place of one of the values that a graph supplies."""

    index: int


class Derived:
    """A dataclass that stands for a value, which is computed once its holes are filled."""

    def value(self) -> Any:
        raise NotImplementedError


def _parts(value: Any) -> Parts | None:
    if isinstance(value, list):
        return Parts((list, len(value)), value, list)
    is_mutable = is_dataclass_instance(value) and not value.__dataclass_params__.frozen
    return None if isinstance(value, Hole) or is_mutable or is_record(value) else split(value)


def leaves(value: Any) -> Iterator[Any]:
    """All within the tuples, lists, dicts and dataclasses of `value`."""
    if parts := _parts(value):
        for item in parts.items:
            yield from leaves(item)
    else:
        yield value


def substituted(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each leaf changed. An object in which nothing changes stays the same object."""
    if not (parts := _parts(value)):
        return change(value)
    items = [substituted(change, item) for item in parts.items]
    is_same = all(new is old for new, old in zip(items, parts.items, strict=True))
    return value if is_same and not isinstance(value, list | dict) else parts.rebuild(items)


def filler(template: Any) -> Callable[[Sequence[Any]], Any]:
    """A function that puts values in the holes."""
    if isinstance(template, Hole):
        return itemgetter(template.index)
    parts = _parts(template)
    if not parts or not any(isinstance(leaf, Hole) for leaf in leaves(template)):
        return lambda values: template
    rebuild, fillers = parts.rebuild, list(map(filler, parts.items))
    if isinstance(template, Derived):
        return lambda values: rebuild([fill(values) for fill in fillers]).value()
    return lambda values: rebuild([fill(values) for fill in fillers])


def template_key(template: Any) -> Hashable:
    """Equal only for templates that will always mean the same, however their objects change."""
    if isinstance(template, Hole):
        return template
    if type(template) in _PLAIN:
        return constant_key(template)  # type: ignore[no-any-return]
    if parts := _parts(template):
        names = tuple(template) if isinstance(template, dict) else ()
        return Identity(type(template)), names, *map(template_key, parts.items)
    return Identity(template)


def outline(template: Any) -> str:
    """A description that is the same in every process."""
    return " ".join(
        repr(leaf)
        if isinstance(leaf, Hole) or type(leaf) in _PLAIN
        else getattr(leaf, "__qualname__", type(leaf).__qualname__)
        for leaf in leaves(template)
    )
