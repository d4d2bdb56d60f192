"""`np.fft` on tiles, by Stockham's butterflies, which need no reordering."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tile.errors import TileTypeError
from tile.frontend.folding import Meaning
from tile.frontend.numpy_meanings import as_array, operation
from tile.library.constants import const_axis, const_ints
from tile.library.records.complex_numbers import as_complex
from tile.library.records.tiles import complex_parts, make_complex
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile


def _rotated(x: Any, turns: Any) -> Any:
    """`x` times the points of the unit circle that lie so many `turns` round it."""
    dtype, points = complex_parts(x)[0].dtype, np.exp(2j * np.pi * (turns % 1))
    points = np.where(4 * turns % 1 == 0, np.round(points), points)  # so that these cost nothing
    tables = (make_table(part, dtype) for part in (points.real, points.imag))
    return operation("mul", x, make_complex(*(Tile(whole_table(t, turns.shape)) for t in tables)))


def _stage(x: Any, radix: int, sign: int) -> Any:
    """The last two axes are the length of the transforms so far, and their number."""
    *batch, done, count = x.shape
    rest, frequencies = count // radix, np.arange(radix * done)[:, None]
    if radix == 2:
        even, odd = x[..., :rest], x[..., rest:]
        odd = _rotated(odd, sign * frequencies[:done] / (2 * done)) if done > 1 else odd
        return operation("cat", (operation("add", even, odd), operation("sub", even, odd)), -2)
    turns = sign * (frequencies * np.arange(radix) % (radix * done)) / (radix * done)
    terms = _rotated(
        x.reshape((*batch, 1, done, radix, rest)), turns.reshape(radix, done, radix, 1)
    )
    return operation("sum", terms, -2).reshape((*batch, radix * done, rest))


def _along(x: Any, axis: int, sign: int) -> Any:
    x = operation("transpose", x, axis, -1) if x.ndim > 1 else x
    shape = x.shape
    x = x.reshape((*shape[:-1], 1, shape[-1]))
    while (count := x.shape[-1]) > 1:
        x = _stage(x, next(n for n in range(2, count + 1) if count % n == 0), sign)
    x = x.reshape(shape)
    return operation("transpose", x, axis, -1) if x.ndim > 1 else x


def _transform(sign: int, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    (x,) = as_complex(as_array(a))
    given = range(x.ndim) if axes is None else const_ints(axes, "axes")
    chosen = [const_axis(axis, x.ndim) for axis in given]
    lengths = tuple(x.shape[axis] for axis in chosen)
    if s is not None and const_ints(s, "the length") != lengths:
        raise TileTypeError(
            f"a Fourier transform keeps its tile's extents, which are {lengths} here",
            hint="Load a tile of the length that you want. Past its array, that holds zeros.",
        )
    powers = {None: sign > 0, "backward": sign > 0, "ortho": 0.5, "forward": sign < 0}
    if not isinstance(norm, str | None) or norm not in powers:
        raise TileTypeError('norm must be "backward", "ortho" or "forward"')
    for axis in chosen:
        x = _along(x, axis, sign)
    return operation("mul", x, math.prod(lengths) ** -powers[norm]) if powers[norm] else x


def _in_one(sign: int, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    return _transform(sign, a, n, axis, norm)


def _in_two(sign: int, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
    return _transform(sign, a, s, axes, norm)


TRANSFORMS: dict[str, Meaning] = {
    f"{prefix}fft{suffix}": partial(function, sign)
    for prefix, sign in (("", -1), ("i", 1))
    for suffix, function in (("", _in_one), ("2", _in_two), ("n", _transform))
}
