"""Picking elements out of tiles, and putting tiles together."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tile.dtypes import Kind, int32, int64
from tile.errors import TileTypeError
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.library.builtin import builtin
from tile.library.constants import (
    const_axes,
    const_axis,
    const_shape,
    describe,
)
from tile.library.constructors import arange, zeros
from tile.library.elementwise.arithmetic import clip
from tile.library.elementwise.comparisons import where
from tile.library.promotion import Operand, as_tile, constant_of, dtype_of, fit, operand, shape_of
from tile.library.shapes import broadcast_to
from tile.library.tables import taken
from tile.library.values import Tile


def positions(extent: int, axis: int, rank: int) -> Tile:
    """0 to `extent - 1`, along one axis of a tile whose other extents are 1."""
    return arange(extent).reshape(tuple(extent if k == axis else 1 for k in range(rank)))


def take(x: Tile, coordinates: Mapping[int, Tile]) -> Tile:
    """Read `x` at the given coordinates along some axes, and in order along the others.

    The coordinates are int32 tiles of the rank of `x`, in range, that broadcast together.
    """
    return Tile(taken(x.value, _flat_index(x, coordinates))) if coordinates else x


def _flat_index(x: Tile, coordinates: Mapping[int, Tile]) -> Value:
    index = zeros((), int32)
    for axis, extent in enumerate(x.shape):
        along = coordinates[axis] if axis in coordinates else positions(extent, axis, x.ndim)
        index += along * math.prod(x.shape[axis + 1 :])
    return index.value


def stepping(start: int | Tile, step: int, length: int, extent: int, axis: int, rank: int) -> Tile:
    """The coordinates of a slice. With a run-time `start`, they are kept within `extent`."""
    along = positions(length, axis, rank) * (step if length > 1 else 0) + start
    return clip(along, 0, extent - 1) if isinstance(start, Tile) else along


def take_box(x: Tile, runs: Mapping[int, tuple[int | Tile, int, int]]) -> Tile:
    """Slice some axes of `x`, each by a start, a step and a length."""
    if not runs:
        return x
    coordinates = {axis: stepping(*run, x.shape[axis], axis, x.ndim) for axis, run in runs.items()}
    starts, steps, _ = zip(*(runs.get(axis, (0, 1, 0)) for axis in range(x.ndim)), strict=True)
    firsts = tuple(fit(start, int32) for start in starts)
    return Tile(taken(x.value, _flat_index(x, coordinates), firsts, steps))


def clamped(index: Operand, count: int) -> Tile:
    """An integer index of any dtype as an int32 in `range(count)`."""
    dtype = dtype_of(index)
    if dtype.kind not in Kind.INTEGER:
        raise TileTypeError(f"an index must be an integer, not {describe(index)}")
    wide = as_tile(index).astype(int32) if dtype.bitwidth < 32 else as_tile(index)
    return clip(wide, 0, count - 1).astype(int32)


def checked_cell(index: Operand, count: int) -> Tile:
    """One of `count` places. A constant must be in range; a run-time scalar is clamped."""
    if shape_of(index):
        raise TileTypeError(f"an index must be a scalar, not {describe(index)}")
    cell, number = clamped(index, count), constant_of(operand(index))
    if number is not None and not 0 <= number < count:
        raise TileTypeError(f"the index {number} is out of range: it must be below {count}")
    return cell


def from_start(index: Operand, extent: int) -> Operand:
    """Count a negative index from the end, as Python does."""
    if dtype_of(index).kind is not Kind.SIGNED:
        return index
    wide = as_tile(index).astype(int64 if dtype_of(index) is int64 else int32)
    return where((wide < 0) & (wide >= -extent), wide + extent, wide)


def _cells(x: Tile, index: Operand | tuple[Operand, ...], shape: Shape) -> list[Tile]:
    """Check the position of a sub-tile of `shape`, counted in such sub-tiles."""
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) != x.ndim:
        raise TileTypeError(f"the index has {len(indices)} entries, but the tile has rank {x.ndim}")
    if len(shape) != x.ndim or any(n % part for n, part in zip(x.shape, shape, strict=True)):
        raise TileTypeError(f"a tile of shape {x.shape} does not divide into parts of {shape}")
    return [checked_cell(i, n // part) for i, n, part in zip(indices, x.shape, shape, strict=True)]


@builtin
def extract(x: Tile, /, index: Operand | tuple[Operand, ...], shape: int | Shape) -> Tile:
    """One cell of a grid of `shape` laid over `x`. A `shape` of `()` picks one element.

    `index` counts cells. At run time it is clamped to the grid.
    """
    x, shape = as_tile(x), const_shape(shape)
    parts = shape or (1,) * x.ndim
    runs = {
        axis: (cell * parts[axis], 1, parts[axis])
        for axis, cell in enumerate(_cells(x, index, parts))
        if parts[axis] < x.shape[axis]
    }
    return take_box(x, runs).reshape(shape)


def _repeated(x: Tile, shape: Shape, start: int = 0) -> Tile:
    """Copies of `x` side by side, filling `shape`. One of them begins at `start`."""
    coordinates = {
        axis: (positions(total, axis, x.ndim) + -start % extent) % extent
        for axis, (extent, total) in enumerate(zip(x.shape, shape, strict=True))
        if extent not in (1, total)
    }
    return broadcast_to(take(x, coordinates), shape)


@builtin
def insert(x: Tile, /, index: Operand | tuple[Operand, ...], value: Operand) -> Tile:
    """A copy of `x` in which `value` replaces the cell that `extract` would give.

    A run-time index outside the grid replaces nothing.
    """
    x = as_tile(x)
    part = value if isinstance(value, Tile) else Tile(fit(value, x.dtype))
    if part.dtype is not x.dtype:
        raise TileTypeError(f"cannot insert {describe(part)} into a {x.dtype} tile")
    part = part.reshape(part.shape or (1,) * x.ndim)
    inside = as_tile(True)
    given = index if isinstance(index, tuple) else (index,)
    for axis, cell in enumerate(_cells(x, index, part.shape)):
        inside &= positions(x.shape[axis], axis, x.ndim) // part.shape[axis] == cell
        inside &= cell.astype(dtype_of(given[axis])) == given[axis]  # it was not clamped
    return where(inside, _repeated(part, x.shape), x)


@builtin
def cat(tiles: tuple[Tile, ...], /, axis: int) -> Tile:
    """Join tiles of one dtype along an axis. Their other extents must be equal."""
    if not isinstance(tiles, tuple) or not tiles:
        raise TileTypeError(f"`cat` needs a tuple or a list of tiles, not {describe(tiles)}")
    first, *others = pieces = [as_tile(piece) for piece in tiles]
    axis = const_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for piece in others:
        others_match = (piece.shape[:axis], piece.shape[axis + 1 :]) == (before, after)
        if piece.dtype is not first.dtype or piece.ndim != first.ndim or not others_match:
            raise TileTypeError(
                f"cannot join {first.value.type} and {piece.value.type} along axis {axis}"
            )
    shape = (*before, sum(piece.shape[axis] for piece in pieces), *after)
    position = positions(shape[axis], axis, first.ndim)
    result, start = _repeated(first, shape), first.shape[axis]
    for piece in others:
        result = where(position < start, result, _repeated(piece, shape, start))
        start += piece.shape[axis]
    return result


@builtin
def flip(x: Tile, /, axis: int | tuple[int, ...] | None = None) -> Tile:
    """Reverse the order of the elements along some axes, by default all."""
    x = as_tile(x)
    axes = const_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim))]


@builtin
def roll(x: Tile, /, shift: Operand, axis: int | None = None) -> Tile:
    """Move elements `shift` places up an axis, wrapping round. With no axis, `x` counts as flat.

    `shift` is an integer scalar, which may be a run-time value.
    """
    x = as_tile(x)
    if axis is None:
        return roll(x.reshape((-1,)), shift, 0).reshape(x.shape)
    axis = const_axis(axis, x.ndim)
    extent, dtype = x.shape[axis], dtype_of(shift)
    if shape_of(shift) or dtype.kind not in Kind.INTEGER:
        raise TileTypeError(f"shift must be an integer scalar, not {describe(shift)}")
    wide = as_tile(shift).astype(int32 if dtype.bitwidth < 32 else dtype)
    distance = (wide % extent).astype(int32)
    return take(x, {axis: (positions(extent, axis, x.ndim) + (extent - distance)) % extent})


@builtin
def take_along_axis(x: Tile, /, indices: Tile, axis: int = -1) -> Tile:
    """Pick elements along an axis, by an integer tile of the same rank.

    Along the other axes the two broadcast. A negative index counts from the end, and an index
    out of range is clamped.
    """
    x, indices = as_tile(x), as_tile(indices)
    axis = const_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise TileTypeError(f"indices of shape {indices.shape} need the rank of {x.value.type}")
    extent = x.shape[axis]
    return take(x, {axis: clamped(from_start(indices, extent), extent)})
