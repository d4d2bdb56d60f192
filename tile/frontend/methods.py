"""The methods of lists, dicts, tuples and strings."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from tile.errors import TileTypeError, TileValueError
from tile.frontend import operators
from tile.frontend.containers import Dict, List, as_key
from tile.frontend.iterables import sorted_
from tile.frontend.iteration import items_of, view_of
from tile.frontend.mutation import change
from tile.frontend.sequences import MISSING, entry_of, position
from tile.library.constants import const_int, describe, needs_constant
from tile.library.printing import Text, concatenate

Method = Callable[..., Any]


def make_dict(entries: Any = (), /, **named: Any) -> Dict:
    pairs = entries.items() if isinstance(entries, dict) else map(items_of, items_of(entries))
    result = Dict()
    for pair in pairs:
        if len(pair) != 2:
            raise TileValueError(f"a dict is made of pairs, and not of {describe(pair)}")
        result[as_key(pair[0])] = pair[1]
    result.update(named)
    return result


def _join(separator: str | Text, items: object, /) -> str | Text:
    strings = items_of(items)
    for each in strings:
        if not isinstance(each, str | Text):
            raise TileTypeError(f"join() needs strings, not {describe(each)}")
    return concatenate(strings, separator)


def _matches(items: Any, value: Any) -> Any:
    return (operators.scalar_test(operators.BINARY[ast.Eq], value, each) for each in items)


def _index(items: Any, value: Any, /) -> int:
    for place, matches in enumerate(_matches(items, value)):
        if not isinstance(matches, bool):
            raise needs_constant("the place of this item is known only at run time", "", matches)
        if matches:
            return place
    raise TileValueError(f"{describe(value)} is not among the items")


def _pop(items: List, index: Any = -1, /) -> Any:
    place = position(const_int(index, "the index"), len(items))
    return change(items, lambda each: each.pop(place))


def _remove(items: List, value: Any, /) -> None:
    _pop(items, _index(items, value))


def _sort(items: List, /, **options: Any) -> None:
    ordered = sorted_(items, **options)
    change(items, lambda each: each.__setitem__(slice(None), ordered))


def _insert(items: List, index: Any, value: Any, /) -> None:
    place = const_int(index, "the index")
    change(items, lambda each: each.insert(place, value))


def _extend(items: List, more: Any, /) -> None:
    added = items_of(more)
    change(items, lambda each: each.extend(added))


def _update(mapping: Dict, entries: Any = (), /, **named: Any) -> None:
    added = make_dict(entries, **named)
    change(mapping, lambda each: each.update(added))


def _pop_entry(mapping: Dict, key: Any, default: Any = MISSING, /) -> Any:
    value = entry_of(mapping, as_key(key), default)
    return change(mapping, lambda each: each.pop(as_key(key), value))


def _replace(record: Any, /, **changes: Any) -> Any:
    if unknown := sorted(changes.keys() - record._fields):
        raise TileTypeError(f"{type(record).__name__} has no field `{unknown[0]}`")
    return record._replace(**changes)


_OF_STRINGS: dict[str, Method] = {"join": _join}
_OF_SEQUENCES: dict[str, Method] = {
    "index": _index,
    "count": lambda items, value, /: sum(+each for each in _matches(items, value)),
}
_METHODS: dict[type, dict[str, Method]] = {
    str: _OF_STRINGS,
    Text: _OF_STRINGS,
    tuple: _OF_SEQUENCES,
    List: {
        **_OF_SEQUENCES,
        "append": lambda items, value, /: change(items, lambda each: each.append(value)),
        "clear": lambda items, /: change(items, list.clear),
        "copy": lambda items, /: List(items),
        "extend": _extend,
        "insert": _insert,
        "pop": _pop,
        "remove": _remove,
        "sort": _sort,
        "reverse": lambda items, /: change(items, list.reverse),
    },
    Dict: {
        "clear": lambda mapping, /: change(mapping, dict.clear),
        "copy": lambda mapping, /: Dict(mapping),
        "get": lambda mapping, key, default=None, /: entry_of(mapping, key, default),
        "items": lambda mapping, /: view_of(mapping, lambda each: tuple(each.items())),
        "keys": lambda mapping, /: view_of(mapping, tuple),
        "pop": _pop_entry,
        "setdefault": lambda mapping, key, default=None, /: change(
            mapping, lambda each: each.setdefault(as_key(key), default)
        ),
        "update": _update,
        "values": lambda mapping, /: view_of(mapping, lambda each: tuple(each.values())),
    },
}
_OF_NAMED_TUPLES: dict[str, Method] = {
    "_asdict": lambda record, /: Dict(zip(record._fields, record, strict=True)),
    "_replace": _replace,
}


def methods_of(owner: object) -> dict[str, Method]:
    """Each takes the owner first, and a kernel's values as they are."""
    if isinstance(owner, tuple) and hasattr(owner, "_fields"):
        return _OF_NAMED_TUPLES
    return _METHODS.get(type(owner), {})
