"""NumPy's functions that build tiles from others, and search them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tile.dtypes import Kind, int32
from tile.errors import TileTypeError
from tile.ir.builder import append, new_region
from tile.ir.types import Shape
from tile.library.builtin import builtin, call
from tile.library.constants import const_axis, const_int, const_string, describe
from tile.library.constructors import arange, astile, zeros
from tile.library.elementwise.arithmetic import minimum, mul
from tile.library.elementwise.comparisons import less, where
from tile.library.indexing import cat
from tile.library.memory.arrays import Array
from tile.library.memory.indexed import gather
from tile.library.promotion import Operand, as_tile, fit, is_operand, promote, shape_of
from tile.library.shapes import expand_dims, permute, reshape
from tile.library.tables import taken
from tile.library.values import Tile
from tile.ops.control import Repeat


def in_common_dtype(tiles: Any, name: str) -> tuple[Any, ...]:
    """The tiles and numbers of a tuple, promoted. Records stay as they are."""
    if not isinstance(tiles, tuple) or not tiles:
        raise TileTypeError(f"`{name}` needs a tuple or a list of tiles, not {describe(tiles)}")
    pieces = tuple(astile(each) if isinstance(each, tuple) else each for each in tiles)
    if not all(map(is_operand, pieces)):
        return pieces
    dtype = promote(*pieces)
    return tuple(Tile(fit(each, dtype)) for each in pieces)


@builtin
def stack(tiles: tuple[Operand, ...], /, axis: int = 0) -> Tile:
    """Join tiles of one shape along a new axis, in their promoted dtype."""
    pieces = in_common_dtype(tiles, "stack")
    expanded = tuple(call(expand_dims, each, axis) for each in pieces)
    if len(shapes := dict.fromkeys(getattr(each, "shape", ()) for each in pieces)) > 1:
        raise TileTypeError(f"cannot stack tiles of shapes {' and '.join(map(str, shapes))}")
    joined: Tile = call(cat, expanded, axis)
    return joined


@builtin
def outer(x: Tile, y: Tile, /) -> Tile:
    """The matrix of `x[i] * y[j]`. Both are flattened first."""
    product: Tile = call(mul, call(reshape, x, (-1, 1)), call(reshape, y, (1, -1)))
    return product


@builtin
def diagonal(x: Tile, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tile:
    """The elements `x[i, i + offset]` of two axes, which become one last axis."""
    x, offset = as_tile(x), const_int(offset, "offset")
    axes = const_axis(axis1, x.ndim, "axis1"), const_axis(axis2, x.ndim, "axis2")
    if axes[0] == axes[1]:
        raise TileTypeError("axis1 and axis2 must differ")
    x = permute(x, (*(axis for axis in range(x.ndim) if axis not in axes), *axes))
    row, column = max(-offset, 0), max(offset, 0)
    length = min(x.shape[-2] - row, x.shape[-1] - column)
    if length < 1:
        raise TileTypeError(f"a matrix of shape {x.shape[-2:]} has no diagonal {offset}")
    return x[..., arange(length, start=row), arange(length, start=column)]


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
