"""Tuples, lists and dicts, indexed by a constant, by a run-time scalar or by a tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tile.dtypes import Kind, bool_, int32, int64
from tile.errors import TileTypeError
from tile.frontend.containers import List, as_key, as_tuples, standing_for
from tile.frontend.functions import is_function
from tile.frontend.merging import choose
from tile.frontend.unrolling import unrolling
from tile.library.aggregates import leaves, split
from tile.library.builtin import call
from tile.library.checks import assert_
from tile.library.constants import const_int, const_slice, describe, known
from tile.library.constructors import astile, table_of_numbers
from tile.library.elementwise.comparisons import where
from tile.library.indexing import clamped, from_start
from tile.library.promotion import LooseTile, as_tile, is_operand
from tile.library.records.tiles import RecordTile
from tile.library.searching import searchsorted
from tile.library.values import Tile

_PLAIN = {bool, int, float}

MISSING: Any = object()


def is_run_time(key: object) -> bool:
    return isinstance(known(key), Tile)


def position(key: Any, length: int) -> int | slice:
    """A constant index or slice."""
    if isinstance(key, slice):
        return const_slice(key)
    number = known(key)
    index = int(number) if isinstance(number, bool) else const_int(key, "an index into a sequence")
    if not -length <= index < length:
        raise TileTypeError(f"index {index} is out of range for length {length}")
    return index


def item_of(items: Any, key: Any) -> Any:
    """`items[key]`. A run-time index that is out of range gives the nearest item."""
    if isinstance(items, str) or not is_run_time(key):
        found = items[position(key, len(items))]
        return List(found) if isinstance(key, slice) and isinstance(items, list) else found
    index = _index(items, key)
    return _pick(items, clamped(index, len(items)))


def _index(items: Sequence[Any], key: Tile) -> Any:
    if not key.shape:
        unrolling.get().prefer_constant(key)
    if not items:
        raise TileTypeError(f"{describe(items)} has no item for any index")
    key = key.astype(int32) if key.dtype is bool_ else key
    if key.dtype.kind not in Kind.INTEGER:
        raise TileTypeError(f"an index must be an integer, not {describe(key)}")
    return from_start(key, len(items))


def item_after(items: Sequence[Any], key: Tile, place: int, new: Any, old: Any) -> Any:
    """What is at `place` after `items[key] = new`. A run-time key out of range changes nothing."""
    if key.shape:
        raise TileTypeError(f"cannot assign to the items of a list that {describe(key)} names")
    is_here = _index(items, key).astype(int64) == place
    return _blaming(key, lambda: choose(is_here, lambda: new, lambda: old))


def _blaming(index: Tile, select: Callable[..., Any]) -> Any:
    try:
        return select()
    except TileTypeError as error:
        error.message = f"an item that is chosen at run time {error.message.removeprefix('this ')}"
        error.message = error.message.partition(", depending on")[0]
        error.hint = "Give all the items one dtype and shape, or make the index a constant."
        error.unknowns = (index.value,)
        raise


def _is_constant_number(item: object) -> bool:
    return isinstance(known(item), int | float | complex)


def _pick(items: Sequence[Any], place: Tile) -> Any:
    """The item at a place that is in range."""
    if _PLAIN.issuperset(map(type, items)):
        return LooseTile(table_of_numbers(items, (len(items),))[place].value, items)
    first, parts = items[0], split(items[0])
    if all(map(_is_constant_number, items)) or (place.shape and _is_table(items)):
        return call(astile, as_tuples(tuple(items)))[place]
    if all(each is first for each in items) and not isinstance(first, Tile | RecordTile):
        return first
    if parts and not isinstance(first, RecordTile) and not is_function(first):
        alike = [each for each in map(split, items) if each and each.form == parts.form]
        if len(alike) == len(items):
            columns = zip(*(each.items for each in alike), strict=True)
            picked = parts.rebuild([_pick(column, place) for column in columns])
            return standing_for(picked, items)
    if not place.shape:
        return _blaming(place, lambda: _branches(items, place, 0))
    if not all(is_operand(x) or isinstance(x, RecordTile | complex) for x in items):
        raise TileTypeError(f"a tile of indices can pick numbers and tiles, not {describe(first)}")
    result = first
    for k, item in enumerate(items[1:], 1):
        result = call(where, place == k, item, result)
    return result


def _is_table(rows: Sequence[Any]) -> bool:
    """Whether they are the rows of a tile of constants."""
    if not all(isinstance(row, list) or type(row) is tuple for row in rows):
        return False
    numbers = list(leaves(tuple(rows)))
    is_regular = bool(numbers) and len({len(row) for row in rows}) == 1
    return is_regular and all(map(_is_constant_number, numbers))


def reader_of_row(rows: Any, key: Any) -> Callable[[Any], Tile] | None:
    """`rows[key][column]` reads one number of a table, and need not make the whole row."""
    if not (isinstance(rows, tuple | list) and rows and is_run_time(key)) or key.dtype is bool_:
        return None
    if not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows):
        return None
    numbers = [each for row in rows for each in row]
    if len(kinds := set(map(type, numbers))) != 1 or not kinds <= _PLAIN:
        return None
    _index(rows, key)
    row = table_of_numbers(numbers, (len(rows), len(rows[0])))[key]
    return lambda column: LooseTile(row[column].value, numbers)


def _branches(items: Sequence[Any], place: Tile, start: int) -> Any:
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return choose(
        place < start + half,
        lambda: _branches(items[:half], place, start),
        lambda: _branches(items[half:], place, start + half),
    )


def entry_of(mapping: dict[Any, Any], key: Any, default: Any = MISSING) -> Any:
    """`mapping[key]`, or `mapping.get(key, default)`."""
    if not is_run_time(key):
        if as_key(key) not in mapping and default is MISSING:
            raise TileTypeError(f"there is no key {key!r}, only {list(mapping)[:20]}")
        return mapping.get(as_key(key), default)
    if not key.shape:
        unrolling.get().prefer_constant(key)
    keys, place, is_found = find_key(mapping, key)
    values = [mapping[each] for each in keys]
    if default is not MISSING:
        return _pick([*values, default], where(is_found, place, len(values)))
    if not values:
        raise TileTypeError(f"this dict has no key that {describe(key)} could equal")
    assert_(is_found, "the dict has no such key")
    return _pick(values, place)


def find_key(keys: Any, key: Tile) -> tuple[list[Any], Tile, Tile]:
    """The keys that a run-time number could equal, its place among them, and whether it has one."""
    numbers = sorted(each for each in keys if isinstance(each, int | float) and each == each)
    if key.dtype.kind not in Kind.ANY_FLOAT:
        numbers = [x for x in numbers if float(x).is_integer() and int(x) in key.dtype.integers]
    if not numbers:
        return [], as_tile(0), as_tile(False)
    table = astile(numbers, dtype=key.dtype)
    place = clamped(searchsorted(table, key), len(numbers))
    return numbers, place, table[place] == key
