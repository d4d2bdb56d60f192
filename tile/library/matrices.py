"""NumPy's functions that build tiles from others."""

from __future__ import annotations

from typing import Any

from tile.errors import TileTypeError
from tile.library.builtin import builtin, call
from tile.library.constants import const_axis, const_int, describe
from tile.library.constructors import arange, astile
from tile.library.elementwise.arithmetic import mul
from tile.library.indexing import cat
from tile.library.promotion import Operand, as_tile, fit, is_operand, promote
from tile.library.shapes import expand_dims, permute, reshape
from tile.library.values import Tile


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
