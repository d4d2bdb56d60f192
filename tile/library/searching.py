"""Binary search in a tile or an array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tile.dtypes import Kind, int32
from tile.errors import TileTypeError
from tile.ir.builder import append, new_region
from tile.ir.types import Shape
from tile.library.builtin import builtin
from tile.library.constants import const_string, describe
from tile.library.constructors import astile, zeros
from tile.library.elementwise.arithmetic import minimum
from tile.library.elementwise.comparisons import less, where
from tile.library.memory.arrays import Array
from tile.library.memory.indexed import gather
from tile.library.promotion import Operand, promote, shape_of
from tile.library.tables import taken
from tile.library.values import Tile
from tile.ops.control import Repeat


@builtin
def searchsorted(a: Tile | Array, v: Operand, /, side: str = "left") -> Tile:
    """The places in the ascending vector `a`, a tile or an array, where each of `v` would go.

    `side`, "left" or "right", says which side of its equals. NaN counts as greatest.
    """
    a = astile(a) if isinstance(a, tuple) else a
    v = astile(v) if isinstance(v, tuple) else v
    if not isinstance(a, Tile | Array) or a.ndim != 1:
        raise TileTypeError(f"`searchsorted` looks in a vector, not in {describe(a)}")
    if const_string(side, "side") not in ("left", "right"):
        raise TileTypeError(f'side must be "left" or "right", not {side!r}')

    def is_before(item: Tile) -> Any:
        return _precedes(item, v) if side == "left" else ~_precedes(v, item)

    if isinstance(a, Array):
        return _search_memory(a, shape_of(v), is_before)
    places = zeros(shape_of(v), int32)
    for bit in reversed(range(a.size.bit_length())):
        count = places + (1 << bit)
        item = Tile(taken(a.value, minimum(count - 1, a.size - 1).value))
        places = where(is_before(item) & (count <= a.size), count, places)
    return places


def _search_memory(a: Array, shape: Shape, is_before: Callable[[Tile], Tile]) -> Tile:
    """Each trip halves `left`, the number of elements that any lane has yet to decide on."""
    (length,) = a.shape
    initial = zeros(shape, length.dtype).value, length.value
    with new_region(*(each.type for each in initial)) as body:
        places, left = map(Tile, body.arguments)
        step = left - (left >> 1)
        is_inside = (step > 0) & (step <= length - places)
        item = gather(a, places + (step - 1), mask=is_inside)
        places = where(is_inside & is_before(item), places + step, places)
        body.yields = (left > 1).value, places.value, (left >> 1).value
    return Tile(append(Repeat(initial, body)).results[0])


def _precedes(x: Any, y: Any) -> Any:
    if promote(x, y).kind not in Kind.ANY_FLOAT:
        return less(x, y)
    return less(x, y) | ((y != y) & (x == x))
