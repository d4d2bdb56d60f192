"""What loops, comprehensions and unpacking can run over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import EnumType
from functools import reduce
from typing import Any

from tile.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tile.frontend.classes import special_method
from tile.frontend.containers import identities_in
from tile.frontend.limits import MAX_STATIC_ITEMS, check_length
from tile.frontend.mutation import now, up_to_date
from tile.frontend.ranges import Range, make_range
from tile.frontend.sequences import item_of
from tile.ir.builder import cursor
from tile.ir.core import Op
from tile.library.builtin import Inlinable, call
from tile.library.checks import assert_
from tile.library.constants import const_bool, const_slice, describe, known, needs_constant
from tile.library.elementwise.arithmetic import clip, minimum
from tile.library.elementwise.comparisons import where
from tile.library.memory.arrays import LOAD_FIRST, Array, ArrayList, list_length
from tile.library.memory.positions import signed_scalar
from tile.library.records.tiles import RecordTile
from tile.library.values import Tile

_MOST_ROWS_UNROLLED = 32  # of a tile


class Walk(Inlinable):
    """A length, and the item at each position. Either number may be a run-time scalar.

    A loop over it is unrolled if it `unrolls` and its length is a constant.
    """

    def __init__(self, length: Any, item: Callable[[Any], Any], *, unrolls: bool) -> None:
        self.length: Any = known(length)
        self.item, self.unrolls = item, unrolls
        self._home = cursor().ops

    def depends_on(self, ops: list[Op]) -> bool:
        return ops is self._home

    def __repr__(self) -> str:
        return "<iterator>"

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.length, int):
            raise needs_constant(
                "the number of items here is known only at run time",
                "Only a `for` statement can run over it.",
                self.length,
            )
        return map(self.item, range(self.length))


def find_walk(value: Any) -> Walk | None:
    match value:
        case Walk():
            return value
        case Range():
            return Walk(value.length(), value.item, unrolls=False)
        case ArrayList():
            return Walk(list_length(value), value.__getitem__, unrolls=False)
        case tuple() | list():
            return view_of(value)
        case str() | dict() | frozenset() | EnumType():
            return view_of(value, tuple)
        case Tile() | RecordTile() if value.shape:
            rows = value.shape[0]
            return Walk(rows, value.__getitem__, unrolls=rows <= _MOST_ROWS_UNROLLED)
    if method := special_method(value, "__iter__"):
        return find_walk(call(method, value))
    length, item = special_method(value, "__len__"), special_method(value, "__getitem__")
    if length and item:
        return Walk(call(length, value), lambda index: call(item, value, index), unrolls=True)
    return None


def view_of(source: Any, items_in: Callable[[Any], Any] = lambda items: items) -> Walk:
    """As in Python, it sees the changes that are made to `source` on the way."""
    items, start, identities = items_in(source), now(), identities_in(source)
    length = len(items)

    def item(index: Any) -> Any:
        has_changed = any(identity.changed_at > start for identity in identities)
        current = items_in(up_to_date(source, start)) if has_changed else items
        if len(current) != length:
            raise TileTypeError(
                f"this {type(source).__name__} has changed its length while a loop runs over it",
                hint="Run over a copy, made with `list(...)`.",
            )
        return item_of(current, index)

    return Walk(length, item, unrolls=True)


def walk_of(value: Any) -> Walk:
    if walk := find_walk(value):
        return walk
    hints = {Array: LOAD_FIRST, Tile: "To count up to it, use `range`.", int: "Use `range`."}
    raise TileTypeError(f"{describe(value)} is not iterable", hint=hints.get(type(value), ""))


def unrolled(value: Any) -> Walk:
    """For a loop or a comprehension, which compiles its body for each item."""
    walk = walk_of(value)
    if isinstance(walk.length, int) and walk.length > MAX_STATIC_ITEMS:
        raise TileUnsupportedFeatureError(
            f"this would be unrolled {walk.length:,} times, and the limit is {MAX_STATIC_ITEMS:,}",
            hint="Loop over `range` and index it, or work on whole tiles.",
        )
    return walk


def items_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple | list | dict):
        return tuple(value)
    walk = walk_of(value)
    check_length(walk.length if isinstance(walk.length, int) else 0)
    return tuple(walk)


def part_of(arrays: ArrayList, key: slice) -> Walk:
    """A slice of a list of arrays, for a loop to run over."""
    length, step = list_length(arrays), const_slice(slice(None, None, key.step)).step or 1
    first, last = (0, length) if step > 0 else (length - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)

    def place(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        index = signed_scalar(bound, "a bound of a slice")
        return clip(where(index < 0, index + length, index), low, high)

    indices = make_range(place(key.start, first), place(key.stop, last), step)
    return Walk(indices.length(), lambda index: arrays[indices.item(index)], unrolls=False)


def enumerate_(iterable: Any, start: Any = 0) -> Walk:
    walk = walk_of(iterable)
    return Walk(walk.length, lambda i: (start + i, walk.item(i)), unrolls=walk.unrolls)


def zip_(*iterables: Any, strict: bool = False) -> Walk:
    walks = [walk_of(each) for each in iterables]
    for walk in walks[1:] if const_bool(strict, "strict") else ():
        if known(are_equal := walk.length == walks[0].length) is False:
            raise TileValueError(f"zip() got lengths {walks[0].length} and {walk.length}")
        assert_(are_equal, "zip() got different lengths")
    return Walk(
        reduce(minimum, (walk.length for walk in walks)) if walks else 0,
        lambda index: tuple(walk.item(index) for walk in walks),
        unrolls=any(walk.unrolls for walk in walks),
    )


def reversed_(sequence: Any, /) -> Walk:
    walk = walk_of(sequence)
    return Walk(walk.length, lambda i: walk.item(walk.length - 1 - i), unrolls=walk.unrolls)


def map_(function: Any, /, *iterables: Any) -> Walk:
    rows = zip_(*iterables)
    return Walk(rows.length, lambda i: call(function, *rows.item(i)), unrolls=rows.unrolls)
