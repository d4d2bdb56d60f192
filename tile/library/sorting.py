"""Sorting, by a bitonic network whose exchanges are known at compile time."""

from __future__ import annotations

from collections.abc import Iterator

from tile.dtypes import DType, Kind, bool_, int8, integer_dtype
from tile.errors import TileTypeError
from tile.library import folds
from tile.library.builtin import builtin
from tile.library.constants import const_axis, const_bool, const_int
from tile.library.conversion import bitcast
from tile.library.elementwise.arithmetic import maximum, minimum
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.defining import require
from tile.library.indexing import positions, take
from tile.library.promotion import as_tile, convert
from tile.library.selection import places_of_least
from tile.library.shapes import broadcast_to
from tile.library.values import Tile
from tile.ops.pointwise import FUNCTIONS

_LEAST_TO_SELECT_FROM = 64  # a shorter axis is as quickly sorted whole
_LONGEST_IRREGULAR = 64


def _exchanges(x: Tile, axis: int) -> Iterator[tuple[dict[int, Tile], Tile]]:
    """Each step of the network: where an element's partner is, and whether it comes later.

    Every exchange puts the lesser element first. So the elements that would fill the axis up to
    a power of two can be thought of as infinite, and their partners left alone.
    """
    extent = x.shape[axis]
    place = positions(extent, axis, x.ndim)
    for level in range((extent - 1).bit_length()):
        for flipped in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level)))):
            partner = place ^ flipped
            if extent.bit_count() > 1:
                partner = where(partner < extent, partner, place)
            yield {axis: partner}, place < partner


def _filled_up(keys: Tile, axis: int, dtype: DType) -> Tile:
    """A long axis, up to a power of two, since irregular exchanges each pass through memory."""
    extent = keys.shape[axis]
    if extent <= _LONGEST_IRREGULAR or extent.bit_count() == 1:
        return keys
    place = positions(1 << extent.bit_length(), axis, keys.ndim)
    spread = take(keys, {axis: minimum(place, extent - 1)})
    if dtype.kind in Kind.INTEGER:  # a sum may exceed the greatest of its dtype
        return where(place < extent, spread, folds.max(keys, axis, keepdims=True))
    return where(place < extent, spread, keys.dtype.integers[-1])


def _first(x: Tile, axis: int, extent: int) -> Tile:
    return x if x.shape[axis] == extent else take(x, {axis: positions(extent, axis, x.ndim)})


def _reflect_negatives(bits: Tile) -> Tile:
    """Map the bits of floats to integers in the same order, and back."""
    return where(bits < 0, bits ^ bits.dtype.integers[-1], bits)


def _to_keys(x: Tile, descending: bool) -> Tile:
    """Integers whose ascending order is the one wanted. NaN is the greatest float."""
    if x.dtype is bool_:
        x = x.astype(int8)
    require(FUNCTIONS["minimum"], x.dtype, "sort")
    if x.dtype.kind is Kind.FLOAT:
        bits = bitcast(x, integer_dtype(x.dtype.bitwidth))
        x = where(x != x, bits.dtype.integers[-1], _reflect_negatives(bits))
    return ~x if descending else x


def _comparable_keys(x: Tile, descending: bool) -> Tile:
    """Keys in which the two zeros are equal."""
    return _to_keys(x + 0.0 if x.dtype.kind is Kind.FLOAT else x, descending)


def _from_keys(keys: Tile, dtype: DType, descending: bool) -> Tile:
    keys = ~keys if descending else keys
    if dtype.kind is Kind.FLOAT:
        return bitcast(_reflect_negatives(keys), dtype)
    return Tile(convert(keys, dtype))


@builtin
def sort(x: Tile, /, axis: int = -1, descending: bool = False) -> Tile:
    """The elements in order along an axis. NaN counts as greater than infinity."""
    x, descending = as_tile(x), const_bool(descending, "descending")
    axis = const_axis(axis, x.ndim)
    keys = _filled_up(_to_keys(x, descending), axis, x.dtype)
    for partner, is_first in _exchanges(keys, axis):
        others = take(keys, partner)
        keys = where(is_first, minimum(keys, others), maximum(keys, others))
    return _from_keys(_first(keys, axis, x.shape[axis]), x.dtype, descending)


@builtin
def argsort(x: Tile, /, axis: int = -1, descending: bool = False) -> Tile:
    """The int32 positions that would sort `x`. Equal elements keep their order."""
    x = as_tile(x)
    axis = const_axis(axis, x.ndim)
    keys = _filled_up(_comparable_keys(x, const_bool(descending, "descending")), axis, x.dtype)
    places = broadcast_to(positions(keys.shape[axis], axis, x.ndim), keys.shape)
    for partner, is_first in _exchanges(keys, axis):
        other_keys, other_places = take(keys, partner), take(places, partner)
        is_less = (keys < other_keys) | ((keys == other_keys) & (places < other_places))
        stays = is_less == is_first
        keys, places = where(stays, keys, other_keys), where(stays, places, other_places)
    return _first(places, axis, x.shape[axis])


@builtin
def topk(x: Tile, /, k: int, axis: int = -1, largest: bool = True) -> tuple[Tile, Tile]:
    """The `k` largest (or smallest) elements along an axis, best first, and their positions.

    They are the first `k` that `argsort` would give, found without sorting the rest.
    """
    x, k = as_tile(x), const_int(k, "k")
    axis = const_axis(axis, x.ndim)
    if not 1 <= k <= x.shape[axis]:
        raise TileTypeError(f"k must be between 1 and the extent {x.shape[axis]}, not {k}")
    largest, count = const_bool(largest, "largest"), 1 << (k - 1).bit_length()
    if x.shape[axis] < max(_LEAST_TO_SELECT_FROM, 4 * count):
        places = _first(argsort(x, axis, largest), axis, k)
        return take(x, {axis: places}), places
    places = places_of_least(_comparable_keys(x, largest), count, axis)
    chosen = take(x, {axis: places})
    order = {axis: _first(argsort(chosen, axis, largest), axis, k)}
    return take(chosen, order), take(places, order)
