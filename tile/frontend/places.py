"""Assigning to an item or an attribute. For a tile or a record, that rebinds its variable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tile.dtypes import bool_
from tile.errors import TileTypeError
from tile.frontend import operators
from tile.frontend.attributes import get_attribute
from tile.frontend.classes import field_names, is_user_dataclass, special_method
from tile.frontend.containers import Container, List, as_key, as_tuples
from tile.frontend.iteration import items_of
from tile.frontend.mutation import change, now, up_to_date
from tile.frontend.sequences import is_run_time, item_after, position
from tile.library import subscripts
from tile.library.aggregates import split
from tile.library.builtin import Opaque, call
from tile.library.constants import describe
from tile.library.constructors import zeros
from tile.library.elementwise.comparisons import where
from tile.library.memory.arrays import Array
from tile.library.promotion import is_operand
from tile.library.records import operations as record_operations
from tile.library.records.tiles import RecordTile, extents_of, from_leaves, is_complex, to_leaves
from tile.library.values import Tile


@dataclass(frozen=True)
class Place:
    """A value, and the way to put another where it came from."""

    value: Any
    put: Callable[[Any], None]
    is_copy: bool = False  # it was picked from several at run time

    def item(self, key: Any) -> Place:
        value = operators.get_item(self.value, key)
        is_copy = self.is_copy or is_run_time(key)
        return Place(value, lambda new: self.set_item(key, new, is_inner=True), is_copy)

    def attribute(self, name: str) -> Place:
        return Place(get_attribute(self.value, name), lambda new: self.set(name, new), self.is_copy)

    def set_item(self, key: Any, value: Any, *, is_inner: bool = False) -> None:
        """A tuple has no items to assign to, but a tile within it has: that `is_inner`."""
        owner = self.value
        if method := special_method(owner, "__setitem__"):
            call(method, owner, key, value)
        elif isinstance(owner, Tile):
            self.put(subscripts.with_item(owner, key, value))
        elif isinstance(owner, RecordTile):
            self.put(record_operations.with_item(owner, key, as_tuples(value)))
        elif is_inner and is_run_time(key) and isinstance(value, Container) and not self.is_copy:
            start = now()
            for place, original in enumerate(tuple(owner)):  # each stays the list that it is
                row = up_to_date(original, start)
                _overwrite(row, item_after(owner, key, place, value, row))
        elif isinstance(owner, Container):
            edit = _edit(owner, key, value)
            if self.is_copy:
                edit(copy := type(owner)(owner))
                self.put(copy)
            else:
                change(owner, edit)
        elif is_inner and isinstance(owner, tuple) and (parts := split(owner)):
            _edit(owner, key, value)(items := list(owner))
            self.put(parts.rebuild(items))
        else:
            hints = {
                Array: "Write to an array with `tile.store` or `tile.scatter`.",
                tuple: "Make it a list.",
            }
            message = f"cannot assign to an item of {describe(owner)}"
            raise TileTypeError(message, hint=hints.get(type(owner), ""))

    def set(self, name: str, value: Any) -> None:
        owner = self.value
        if isinstance(owner, RecordTile):
            self.put(record_operations.with_item(owner, name, as_tuples(value)))
            return
        names = getattr(owner, "_fields", ()) if isinstance(owner, tuple) else ()
        names = field_names(owner) if is_user_dataclass(owner) else names
        if name not in names or not (parts := split(owner)):
            is_outside = isinstance(owner, Opaque | type | ModuleType)
            raise TileTypeError(
                f"cannot assign to `{name}` of {describe(owner)}",
                hint="A kernel cannot change the host's objects. Store results in an array."
                if is_outside
                else "Only the fields of records, dataclasses and named tuples can be assigned.",
            )
        pairs = zip(names, parts.items, strict=True)
        self.put(parts.rebuild([value if each == name else old for each, old in pairs]))


def _edit(owner: Any, key: Any, value: Any) -> Callable[[Any], None]:
    if isinstance(owner, dict):
        key = as_key(key)
    elif is_run_time(key):
        items = [item_after(owner, key, place, value, old) for place, old in enumerate(owner)]
        key, value = slice(None), items
    elif isinstance(key := position(key, len(owner)), slice):
        value = items_of(value)
        if key.step not in (None, 1) and len(value) != len(owner[key]):
            raise TileTypeError(f"cannot assign {len(value)} items to {len(owner[key])} places")
    return lambda target: target.__setitem__(key, value)


def nowhere(subject: str) -> Callable[[Any], None]:
    def put(value: Any) -> None:
        raise TileTypeError(
            f"cannot change {subject}, which is not a variable of this function",
            hint="Assign it to one first.",
        )

    return put


def update(place: Place, op: operators.Operator, operand: Any) -> None:
    """`place += operand`, and the like. As in Python, that changes a list or a dict itself."""
    old = place.value
    if isinstance(old, list) and op.symbol == "+":
        operand = List(items_of(operand))
    new = operators.binary(op, old, operand)
    if not (isinstance(old, Container) and isinstance(new, Container)) or place.is_copy:
        place.put(new)
    else:
        _overwrite(old, new)


def _overwrite(old: Any, new: Any) -> None:
    if isinstance(new, dict):
        change(old, lambda each: each.update(new))
    else:
        change(old, lambda each: each.__setitem__(slice(None), new))


def update_part(place: Place, key: Any, op: operators.Operator, operand: Any) -> None:
    """`tile[key] += operand`, and the like. With a scalar, a mask can be the key."""
    old = place.value
    if (is_operand(operand) or is_complex(operand)) and not extents_of(operand):
        is_chosen = subscripts.with_item(zeros(old.shape, bool_), key, True)
        _, new = to_leaves(operators.binary(op, old, operand), old.dtype, "the result")
        place.put(call(where, is_chosen, from_leaves(old.dtype, old.shape, new), old))
    else:
        place.set_item(key, operators.binary(op, old[key], operand))
