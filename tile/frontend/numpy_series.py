"""NumPy's functions of a series of samples, on tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import int32
from tile.errors import TileTypeError
from tile.frontend.folding import Meaning
from tile.frontend.numpy_meanings import along, as_array, operation
from tile.library.constants import const_axes, const_axis, const_ints
from tile.library.elementwise.arithmetic import clip
from tile.library.elementwise.comparisons import where
from tile.library.records.tiles import extents_of
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile

_MOVING_MODES = "constant", "edge", "wrap", "reflect", "symmetric"


def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return operation("roll", x, sum(shift) if isinstance(shift, tuple) else shift)
    shifts, axes = (each if isinstance(each, tuple) else (each,) for each in (shift, axis))
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise TileTypeError("np.roll() needs as many shifts as axes")
    for distance, each in zip(shifts, axes, strict=True):
        x = operation("roll", x, distance, each)
    return x


def _widths(pad_width: Any, rank: int) -> Any:
    is_nested = isinstance(pad_width, tuple) and all(isinstance(x, tuple) for x in pad_width)
    widths = np.array(
        [const_ints(x, "pad_width") for x in (pad_width if is_nested else [pad_width])]
    )
    if widths.min() < 0 or len(widths) not in (1, rank) or widths.shape[1] > 2:
        raise TileTypeError("pad_width must be a width, a pair of them, or a pair for each axis")
    return np.broadcast_to(widths, (rank, 2))


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in _MOVING_MODES or isinstance(constant_values, tuple):
        raise TileTypeError(
            f"np.pad() takes the modes {', '.join(_MOVING_MODES)} here, and one constant value"
        )
    x = as_array(array)
    for axis, widths in enumerate(_widths(pad_width, x.ndim)):
        places = np.pad(np.arange(1, x.shape[axis] + 1, dtype=np.int32), widths, mode) - 1
        index = Tile(whole_table(make_table(places, int32), places.shape))
        padded = along(x, axis, clip(index, 0)) if widths.any() else x
        if places.min() < 0:
            is_inside = (index >= 0).reshape((-1,) + (1,) * (x.ndim - axis - 1))
            filling = operation("astype", constant_values, x.dtype)
            padded = operation("where", is_inside, padded, filling)
        x = padded
    return x


def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    x = as_array(f)
    axes = (
        range(x.ndim) if axis is None else [const_axis(k, x.ndim) for k in const_ints(axis, "axis")]
    )
    steps = (spacings or (1,)) * len(axes) if len(spacings) < 2 else spacings
    if len(steps) != len(axes) or any(isinstance(h, tuple) or extents_of(h) for h in steps):
        raise TileTypeError("np.gradient() takes one scalar spacing here, or one for each axis")
    x, slopes = operation("mul", x, 1.0), []
    for each, step in zip(axes, steps, strict=True):
        if (extent := x.shape[each]) < 2:
            raise TileTypeError("np.gradient() needs at least 2 elements along each axis")
        here = operation("arange", extent)
        low, high = clip(here - 1, 0), clip(here + 1, None, extent - 1)
        span = (high - low).reshape((-1,) + (1,) * (x.ndim - each - 1))
        rise = operation("sub", along(x, each, high), along(x, each, low))
        slopes.append(operation("truediv", operation("truediv", rise, span), step))
    return tuple(slopes) if len(slopes) > 1 else slopes[0]


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (operation("mul", as_array(each), 1.0) for each in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise TileTypeError("np.interp() needs `xp` and `fp` as vectors of one length")
    after = operation("searchsorted", xp, x, "right")
    low, high = clip(after - 1, 0), clip(after, None, xp.size - 1)
    slope = (fp[high] - fp[low]) / (xp[high] - xp[low])
    inside = where((low == high) | (x == xp[low]), fp[low], slope * (x - xp[low]) + fp[low])
    inside = inside if left is None else where(x < xp[0], left, inside)
    inside = inside if right is None else where(x > xp[-1], right, inside)
    return where(x != x, x, inside)


def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    x = as_array(a)
    axes = const_axes(axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in axes]
    ordered = operation(
        "sort", x.permute((*kept, *axes)).reshape((*(x.shape[k] for k in kept), -1))
    )
    count, last = ordered.shape[-1], ordered[..., -1]
    middle = operation("mean", ordered[..., (count - 1) // 2 : count // 2 + 1], -1)
    middle = where(last != last, last, middle)
    shape = tuple(n if k in kept else 1 for k, n in enumerate(x.shape))
    return middle.reshape(shape) if keepdims else middle


def _ordering(name: str) -> Meaning:
    """Our sorts are stable, so they serve for any `kind`."""

    def order(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
        x = as_array(a)
        return operation(name, x.reshape(-1)) if axis is None else operation(name, x, axis)

    return order


OF_SERIES: dict[Any, Meaning] = {
    np.argsort: _ordering("argsort"),
    np.gradient: _gradient,
    np.interp: _interp,
    np.median: _median,
    np.pad: _pad,
    np.roll: _roll,
    np.sort: _ordering("sort"),
}
