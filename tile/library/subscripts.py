"""`x[key]` and `x[key] = value` for tiles, with NumPy's meaning.

A run-time position outside the tile reads the nearest element, and is not written.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from tile.dtypes import Kind, bool_, int32
from tile.errors import EmptySliceError, TileTypeError
from tile.ir.builder import emit
from tile.ir.types import Shape
from tile.library import folds
from tile.library.constants import const_slice, describe, known, needs_constant
from tile.library.constructors import arange, astile, full, zeros
from tile.library.distances import distance
from tile.library.elementwise.arithmetic import clip
from tile.library.elementwise.comparisons import where
from tile.library.indexing import checked_cell, clamped, from_start, positions, stepping, take_box
from tile.library.promotion import Operand, as_tile, fit, is_operand, shape_of
from tile.library.registry import registered
from tile.library.shapes import broadcast_to
from tile.library.tables import constants_in, evaluated, make_table, taken, whole_table
from tile.library.values import Tile
from tile.ops.scattering import ScatterInto
from tile.ops.views import broadcast_shapes, stretches

_MOST_COMPARED = 16  # positions of an assignment, with each element. More are scattered


@dataclass(frozen=True)
class _Run:
    """What a slice selects. Its `length` is None if that is known only at run time."""

    start: Any
    stop: Any
    step: int
    length: int | None

    def coordinates(self, place: int, rank: int, extent: int) -> Tile:
        assert self.length is not None
        return stepping(self.start, self.step, self.length, extent, place, rank)


def _run(key: slice, extent: int) -> _Run:
    if not any(isinstance(known(bound), Tile) for bound in (key.start, key.stop)):
        chosen = range(extent)[const_slice(key)]
        step = chosen.step if len(chosen) > 1 else 1
        return _Run(chosen.start, chosen.start + len(chosen) * step, step, len(chosen))
    step = const_slice(slice(None, None, key.step)).step or 1
    first, last = (0, extent) if step > 0 else (extent - 1, -1)

    def inside(bound: Any, default: int) -> Any:
        if bound is None:
            return default
        if shape_of(bound):
            raise TileTypeError(f"the bound of a slice must be a scalar, not {describe(bound)}")
        return clip(_place(bound, extent), min(first, last), max(first, last))

    start, stop, length = inside(key.start, first), inside(key.stop, last), None
    if key.start is not None and key.stop is not None:
        span = distance(as_tile(key.start).value, as_tile(key.stop).value)
        length = None if span is None else len(range(0, span, step))
    return _Run(start, stop, step, length)


def _place(index: Operand, extent: int) -> Tile:
    """An index as an int32 from the start. One outside the axis becomes -1 or `extent`."""
    place = as_tile(from_start(index, extent))
    if place.dtype.kind is Kind.SIGNED:
        return clip(place, -1, extent).astype(int32)
    return clamped(place, extent + 1)


@dataclass
class _Selection:
    """A subscript, taken apart. Each dict is by the axis of the tile."""

    shape: Shape = ()  # of what it selects; 1 where that is known only at run time
    runs: dict[int, tuple[int, _Run]] = field(default_factory=dict)  # with their axes in `shape`
    picks: dict[int, Tile] = field(default_factory=dict)
    masks: dict[int, Tile] = field(default_factory=dict)  # by the first of their axes
    # The picks broadcast together, and give `shape` the axes `picked` from `picked_at` on.
    picked: Shape = ()
    picked_at: int = 0


def _select(x: Tile, key: Any, *, needs_shape: bool) -> _Selection:
    given = key if isinstance(key, tuple) else (key,)
    keys = [part for each in given for part in _positions_of_mask(_checked(each), needs_shape)]
    used = sum(map(_axes_used, keys))
    ellipses = sum(each is Ellipsis for each in keys)
    if ellipses > 1:
        raise TileTypeError("a subscript can have only one `...`")
    if used > x.ndim:
        raise TileTypeError(f"too many indices for {describe(x)}: it has {x.ndim} axes")

    selection, axis = _Selection(), 0
    for each in keys if ellipses else [*keys, ...]:
        if each is None:
            selection.shape += (1,)
        elif isinstance(each, Tile):
            if not (selection.picks or selection.masks):
                selection.picked_at = len(selection.shape)
            _check_index(each, x.shape[axis:])
            (selection.masks if each.dtype is bool_ else selection.picks)[axis] = each
            axis += _axes_used(each)
        else:
            for part in [slice(None)] * (x.ndim - used) if each is Ellipsis else [each]:
                run = _run(part, x.shape[axis])
                selection.runs[axis] = len(selection.shape), run
                selection.shape += (1 if run.length is None else run.length,)
                axis += 1

    shapes = [each.shape for each in selection.picks.values()]
    if selection.masks and (len(selection.masks) > 1 or any(shapes)):
        raise TileTypeError("beside a mask, a subscript can have only scalars and slices")
    selection.picked = (1,) if selection.masks else broadcast_shapes(*shapes)
    places = [place for place, each in enumerate(keys) if isinstance(each, Tile)]
    if places and places[-1] - places[0] >= len(places):  # they are apart, so their axes lead
        selection.picked_at = 0
    at, count = selection.picked_at, len(selection.picked)
    selection.shape = selection.shape[:at] + selection.picked + selection.shape[at:]
    selection.runs = {
        axis: (place + count * (place >= at), run) for axis, (place, run) in selection.runs.items()
    }
    return selection


def _checked(key: Any) -> Any:
    if key is None or key is Ellipsis or isinstance(key, slice):
        return key
    if not (is_operand(key) or isinstance(key, list | tuple)):
        raise TileTypeError(f"a tile cannot be indexed by {describe(key)}")
    index = as_tile(key) if is_operand(key) else astile(key)
    if index.dtype.kind not in Kind.INTEGER and not (index.dtype is bool_ and index.shape):
        raise TileTypeError(f"an index must be an integer, not {describe(key)}")
    return index


def _positions_of_mask(key: Any, needs_shape: bool) -> list[Any]:
    """A constant mask selects a constant number of elements."""
    is_mask = isinstance(key, Tile) and key.dtype is bool_
    mask = (evaluated if needs_shape else constants_in)(key.value) if is_mask else None
    if mask is None or not mask.any():
        return [key]
    return [_Marked(each, extent) for each, extent in zip(mask.nonzero(), mask.shape, strict=True)]


class _Marked(Tile):
    """The positions where a mask is true, along its axis of `extent`."""

    def __init__(self, places: Any, extent: int) -> None:
        super().__init__(whole_table(make_table(places, int32), places.shape))
        self.extent = extent


def _axes_used(key: Any) -> int:
    if isinstance(key, Tile) and key.dtype is bool_:
        return key.ndim
    return int(key is not None and key is not Ellipsis)


def _check_index(index: Tile, extents: Shape) -> None:
    if isinstance(index, _Marked) and index.extent != extents[0]:
        raise TileTypeError(f"a mask of extent {index.extent} cannot index an axis of {extents[0]}")
    if index.dtype is bool_:
        if index.shape != extents[: index.ndim]:
            raise TileTypeError(
                f"a mask of shape {index.shape} cannot index axes of {extents[: index.ndim]}"
            )
    elif (constants := constants_in(index.value)) is not None:
        for number in (int(constants.min()), int(constants.max())):
            checked_cell(from_start(number, extents[0]), extents[0])
    elif known(index) is not index:
        checked_cell(from_start(index, extents[0]), extents[0])


@registered
def subscript(x: Tile, key: Any) -> Tile:
    """`x[key]`."""
    selection = _select(x, key, needs_shape=True)
    _require_constant_shape(x, selection)
    if (constants := constants_in(x.value)) is not None and (plain := _as_constants(key)):
        part = constants[plain]
        return Tile(whole_table(make_table(part, x.dtype), part.shape))

    cells = {
        axis: clamped(from_start(index, x.shape[axis]), x.shape[axis])
        for axis, index in selection.picks.items()
    }
    if not selection.picked:
        runs = {axis: (cell, 1, 1) for axis, cell in cells.items() if x.shape[axis] > 1}
        for axis, (place, run) in selection.runs.items():
            if not _is_whole(run, x.shape[axis]):
                runs[axis] = run.start, run.step, selection.shape[place]
        return take_box(x, runs).reshape(selection.shape)

    rank = len(selection.shape)
    after = (1,) * (rank - selection.picked_at - len(selection.picked))
    coordinates = {axis: cell.reshape(cell.shape + after) for axis, cell in cells.items()}
    for axis, (place, run) in selection.runs.items():
        coordinates[axis] = run.coordinates(place, rank, x.shape[axis])
    index = zeros((), int32)
    for axis, along in coordinates.items():
        index += along * math.prod(x.shape[axis + 1 :])
    return Tile(taken(x.value, broadcast_to(index, selection.shape).value))


def _is_whole(run: _Run, extent: int) -> bool:
    return isinstance(run.start, int) and (run.start, run.step, run.length) == (0, 1, extent)


def _as_constants(key: Any) -> tuple[Any, ...] | None:
    """A subscript of constant integers and slices, as NumPy takes it."""
    keys = [known(each) for each in (key if isinstance(key, tuple) else (key,))]
    for each in keys:
        parts = (each.start, each.stop) if isinstance(each, slice) else (each,)
        if any(isinstance(known(part), Tile | list | tuple) for part in parts):
            return None
    return tuple(const_slice(each) if isinstance(each, slice) else each for each in keys)


def _require_constant_shape(x: Tile, selection: _Selection) -> None:
    if selection.masks:
        raise TileTypeError(
            "a mask selects a number of elements that is known only at run time",
            hint="Keep the shape, with `tile.where(mask, x, 0)`, or assign: `x[mask] = 0`.",
        )
    for axis, (_, run) in selection.runs.items():
        if run.length is None:
            raise needs_constant(
                "the length of this slice is known only at run time",
                "Give it a constant length, as in `x[p : p + 4]`, or mask with `tile.where`.",
                run.start,
                run.stop,
            )
        if not run.length:
            raise EmptySliceError(
                f"the slice selects nothing from an axis of extent {x.shape[axis]}"
            )


def selects_nothing(shape: Shape, key: Any) -> bool:
    runs = _select(zeros(shape, bool_), key, needs_shape=False).runs
    return any(run.length == 0 for _, run in runs.values())


def with_item(x: Tile, key: Any, value: Any) -> Tile:
    """What `x` is after `x[key] = value`. Of the positions that repeat, the last wins."""
    given = astile(value) if isinstance(value, list | tuple) else value
    selection = _select(x, key, needs_shape=False)  # a mask is cheaper than its positions
    if selection.masks and not stretches(shape_of(given), selection.shape):
        selection = _select(x, key, needs_shape=True)
    part = _shaped_for(selection, Tile(fit(given, x.dtype, "the assigned value")))
    inside = as_tile(True)
    coordinates: dict[int, Tile] = {}  # in `part`, for each element of `x`

    for axis, (place, run) in selection.runs.items():
        here = positions(x.shape[axis], axis, x.ndim)
        sign = 1 if run.step > 0 else -1
        offset = (here - run.start) * sign
        if not _is_whole(run, x.shape[axis]) or isinstance(run.stop, Tile):
            inside &= (offset >= 0) & ((run.stop - here) * sign > 0) & (offset % run.step == 0)
        if part.shape[place] > 1:
            coordinates[place] = offset // abs(run.step) % part.shape[place]
    for axis, mask in selection.masks.items():
        inside &= mask.reshape(mask.shape + (1,) * (x.ndim - axis - mask.ndim))

    index = zeros((), int32)
    for place, along in coordinates.items():
        index += along * math.prod(part.shape[place + 1 :])
    if selection.picks:
        lane = _last_lane(x, selection)
        inside &= lane >= 0
        end = selection.picked_at + len(selection.picked)
        if math.prod(part.shape[selection.picked_at : end]) > 1:
            index += clip(lane, 0) * math.prod(part.shape[end:])
    spread = part.reshape(()) if part.size == 1 else Tile(taken(part.value, index.value))
    return where(inside, spread, x)


def _shaped_for(selection: _Selection, value: Tile) -> Tile:
    """`value` with the rank of the selection. Of the picked axes it has all, or none."""
    rank, shape = len(selection.shape), value.shape
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    if not stretches(shape, selection.shape):
        is_open = selection.masks or any(run.length is None for _, run in selection.runs.values())
        raise TileTypeError(
            f"cannot assign {describe(value)} to a part "
            + (
                "whose size is known only at run time" if is_open else f"of shape {selection.shape}"
            ),
            hint="Use `tile.where(mask, new, old)`." if is_open else "",
        )
    shape = (1,) * (rank - len(shape)) + shape
    at, end = selection.picked_at, selection.picked_at + len(selection.picked)
    if math.prod(shape[at:end]) == 1:
        return value.reshape(shape)
    return broadcast_to(value.reshape(shape), shape[:at] + selection.picked + shape[end:])


def _last_lane(x: Tile, selection: _Selection) -> Tile:
    """For each element of `x`, the last of the picks that names it, or -1."""
    lanes, matches, flat = arange(math.prod(selection.picked)), as_tile(True), as_tile(0)
    places = {
        axis: broadcast_to(_place(index, x.shape[axis]), selection.picked).reshape(-1)
        for axis, index in sorted(selection.picks.items())
    }
    if lanes.size <= _MOST_COMPARED:
        for axis, along in places.items():
            matches &= positions(x.shape[axis], axis, x.ndim + 1) == along
        return folds.max(where(matches, lanes, -1), -1)
    for axis, along in places.items():
        matches &= (along >= 0) & (along < x.shape[axis])
        flat = flat * x.shape[axis] + along
    none = full(tuple(n if axis in places else 1 for axis, n in enumerate(x.shape)), -1, int32)
    return Tile(emit(ScatterInto(none.value, where(matches, flat, -1).value, lanes.value, "max")))
