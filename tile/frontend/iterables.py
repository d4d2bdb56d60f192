"""Python's functions of iterables: `sum`, `max`, `sorted` and their kin."""

from __future__ import annotations

import ast
import itertools
from functools import partial, reduce
from typing import Any

from tile.dtypes import bool_
from tile.errors import TileTypeError, TileValueError
from tile.frontend import operators
from tile.frontend.containers import List
from tile.frontend.folding import Meaning, folding
from tile.frontend.iteration import items_of
from tile.frontend.limits import MAX_EXPRESSIONS, check_length
from tile.frontend.merging import choose
from tile.frontend.sequences import MISSING
from tile.frontend.values import is_constant
from tile.library import folds
from tile.library.builtin import call
from tile.library.constants import const_bool, describe, known
from tile.library.constructors import astile
from tile.library.elementwise import arithmetic
from tile.library.promotion import is_operand
from tile.library.records.tiles import extents_of, is_complex
from tile.library.sorting import sort
from tile.library.values import Tile


def extremum(
    name: str, first: Any, /, *others: Any, key: Any = None, default: Any = MISSING
) -> Any:
    if not others and isinstance(first, Tile) and first.ndim == 1 and key is None:
        return getattr(folds, name)(first)
    if not others and isinstance(first, Tile) and key is None:
        hint = f"To reduce a tile, use `tile.{name}`."
        raise TileTypeError(f"{name}() cannot order the items of {describe(first)}", hint=hint)
    items = (first, *others) if others else items_of(first)
    if not items:
        if default is MISSING:
            raise TileValueError(f"{name}() of no items")
        return default
    if key is None and all(map(is_operand, items)):
        return reduce(getattr(arithmetic, f"{name}imum"), items)
    beats = partial(operators.scalar_test, operators.BINARY[ast.Gt if name == "max" else ast.Lt])

    def better(best: Any, other: Any) -> Any:
        return choose(beats(other[0], best[0]), lambda: other, lambda: best)

    return reduce(better, ((each if key is None else call(key, each), each) for each in items))[1]


def sum_(items: Any, /, start: Any = 0) -> Any:
    """That of a tile runs over its first axis."""
    is_tile = (isinstance(items, Tile) or is_complex(items)) and extents_of(items)
    total = start
    for item in [call(folds.sum, items, 0)] if is_tile else items_of(items):
        is_mask = isinstance(item, Tile) and item.dtype is bool_
        item = arithmetic.positive(item) if is_mask else item
        is_first = total is start and type(start) is int and not start and isinstance(item, Tile)
        total = item if is_first else operators.binary(operators.BINARY[ast.Add], total, item)
    return total


def any_or_all(is_all: bool, items: Any, /) -> Any:
    if isinstance(items, Tile) and items.ndim == 1:
        return (folds.all if is_all else folds.any)(items)
    result: Any = is_all
    for item in items_of(items):
        holds = operators.truth(item)
        if holds is (not is_all):
            return holds
        result = result & holds if is_all else result | holds
    return result


def reduce_(function: Any, items: Any, initial: Any = MISSING, /) -> Any:
    values = items_of(items) if initial is MISSING else (initial, *items_of(items))
    if not values:
        raise TileTypeError("reduce() of no items needs an initial value")
    return reduce(partial(call, function), values)


def filter_(function: Any, items: Any, /) -> tuple[Any, ...]:
    def passes(item: Any) -> bool:
        holds = operators.truth(item if function is None else call(function, item))
        return const_bool(holds, "the test of filter()")

    return tuple(filter(passes, items_of(items)))


def sorted_(items: Any, /, *, key: Any = None, reverse: bool = False) -> List:
    values = items_of(items)
    keys = values if key is None else tuple(call(key, each) for each in values)
    if is_constant(keys) or key is not None:
        order = folding(_order, None)(keys, reverse)
        return List(values[place] for place in order)
    return List(items_of(sort(astile(values), 0, reverse)))


def _order(keys: Any, reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


_order.__name__ = "sorted"

# How many of each one's first arguments are iterables. None of them looks at the items.
ITERTOOLS = {
    **dict.fromkeys(("chain", "product", "zip_longest"), None),
    **dict.fromkeys(("combinations", "islice", "pairwise", "permutations"), 1),
    "combinations_with_replacement": 1,
}


def combinatorial(function: Meaning, count: int | None, /, *args: Any, **kwargs: Any) -> Any:
    iterables = [items_of(each) for each in args[:count]]
    try:
        results = function(*iterables, *map(known, args[len(iterables) :]), **kwargs)
    except (TypeError, ValueError) as error:
        raise TileTypeError(f"{function.__name__}(): {error}") from None
    items = tuple(itertools.islice(results, MAX_EXPRESSIONS + 1))
    check_length(len(items))
    return items
