"""Checking the integers that say where: indices, offsets and bounds."""

from __future__ import annotations

from tile.dtypes import Kind
from tile.errors import TileTypeError
from tile.library.constants import describe
from tile.library.promotion import as_tile, is_operand
from tile.library.values import Tile

Index = Tile | int | tuple[Tile | int, ...]


def signed_scalar(x: object, what: str) -> Tile:
    tile = as_tile(x) if is_operand(x) else None
    if tile is None or tile.shape or tile.dtype.kind is not Kind.SIGNED:
        message = f"{what} must be a signed integer scalar, not {describe(x)}"
        raise TileTypeError(message, hint="" if tile is None else _way_out(tile))
    return tile


def integer_tile(x: object, what: str) -> Tile:
    tile = as_tile(x) if is_operand(x) else None
    if tile is None or tile.dtype.kind not in Kind.INTEGER:
        message = f"{what} must be an integer, or a tile of integers, not {describe(x)}"
        raise TileTypeError(message, hint="" if tile is None else _way_out(tile))
    return tile


def one_per_axis(entries: object, rank: int, what: str) -> tuple[object, ...]:
    """A tuple with `rank` entries. A bare entry counts as a tuple of one."""
    entries = entries if isinstance(entries, tuple) else (entries,)
    if len(entries) != rank:
        raise TileTypeError(
            f"{what} needs an entry for each axis of a {rank}-d array, but has {len(entries)}"
        )
    return entries


def _way_out(tile: Tile) -> str:
    if tile.dtype.kind in Kind.ANY_FLOAT:
        return "`/` gives a float: divide integers with `//` or `tile.cdiv`."
    if tile.shape and tile.dtype.kind in Kind.INTEGER:
        if tile.value.tile_type.size == 1:
            return "`.item()` makes a scalar of it."
        return "For a tile of positions, use `tile.gather` or `tile.scatter`."
    return "Convert it with `.astype(tile.int32)`."
