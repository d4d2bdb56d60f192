"""`np.fft` on tiles, by Stockham's butterflies, which need no reordering."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tile.errors import TileTypeError
from tile.frontend.folding import Meaning
from tile.frontend.numpy_meanings import along, as_array, operation
from tile.library.constants import const_axis, const_int, const_ints
from tile.library.records.complex_numbers import as_complex
from tile.library.records.tiles import complex_parts, is_complex, make_complex
from tile.library.tables import make_table, whole_table
from tile.library.values import Tile

_LARGEST_RADIX = 32
_LARGEST_SUMMED = 128  # of prime factors, whose sums take a tile of their square


def _rotated(x: Any, turns: Any) -> Any:
    """`x` times the points of the unit circle that lie so many `turns` round it."""
    return _times(x, _points(turns))


def _points(turns: Any) -> Any:
    """Whole quarters are exact, so they cost nothing, and the small angle left keeps its digits."""
    quarters = np.round(4 * turns).astype(int)
    return np.array([1, 1j, -1, -1j])[quarters % 4] * np.exp(2j * np.pi * (turns - quarters / 4))


def _times(x: Any, points: Any) -> Any:
    dtype = complex_parts(x)[0].dtype
    tables = (make_table(part, dtype) for part in (points.real, points.imag))
    return operation("mul", x, make_complex(*(Tile(whole_table(t, points.shape)) for t in tables)))


def _by_halves(x: Any, sign: int) -> Any:
    """A stage's last two axes are the length of the transforms so far, and their number."""
    *batch, length = x.shape
    x = x.reshape((*batch, 1, length))
    for done in (1 << stage for stage in range(length.bit_length() - 1)):
        even, odd = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        odd = _rotated(odd, sign * np.arange(done)[:, None] / (2 * done)) if done > 1 else odd
        x = operation("cat", (operation("add", even, odd), operation("sub", even, odd)), -2)
    return x.reshape((*batch, length))


def _summed(x: Any, sign: int) -> Any:
    """The transform along the last axis but one, by its definition."""
    places = np.arange(length := x.shape[-2])
    turns = sign * (np.outer(places, places) % length)[..., None] / length
    return operation("sum", _rotated(x[..., None, :, :], turns), -2)


def _along_last(x: Any, sign: int) -> Any:
    """Other lengths than powers of two are padded, which makes slices dear. So they are summed."""
    return (_by_halves if x.shape[-1].bit_count() == 1 else _by_factors)(x, sign)


def _by_factors(x: Any, sign: int) -> Any:
    *batch, length = x.shape
    factors = [n for n in range(2, length + 1) if length % n == 0]
    radix = max((n for n in factors if n <= _LARGEST_RADIX), default=factors[0])
    if radix > _LARGEST_SUMMED:
        return _by_chirps(x, sign)
    x = _summed(x.reshape((*batch, radix, rest := length // radix)), sign)
    if rest > 1:
        x = _by_factors(_rotated(x, sign * np.outer(range(radix), range(rest)) / length), sign)
    return operation("transpose", x, -2, -1).reshape((*batch, length))


def _by_chirps(x: Any, sign: int) -> Any:
    """Bluestein's way: a convolution, which transforms of a power of two can compute."""
    size = 1 << (2 * (length := x.shape[-1]) - 2).bit_length()
    places = np.arange(size)
    turns = sign * (np.minimum(places, size - places) ** 2 % (2 * length)) / (2 * length)
    zeros = operation("zeros", (*x.shape[:-1], size - length), x.dtype)
    spectrum = _by_halves(operation("cat", (_rotated(x, turns[:length]), zeros), -1), -1)
    spectrum = _times(spectrum, np.fft.fft(_points(-turns)) / size)
    return _rotated(_by_halves(spectrum, 1)[..., :length], turns[:length])


def _along(x: Any, axis: int, sign: int) -> Any:
    if x.ndim == 1:
        return _along_last(x, sign)
    return operation("transpose", _along_last(operation("transpose", x, axis, -1), sign), axis, -1)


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


def _of_reals(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    if is_complex(a):
        raise TileTypeError("np.fft.rfft() needs real numbers", hint="Use `np.fft.fft`.")
    x = _transform(-1, a, n, axis, norm)
    axis = const_axis(axis, x.ndim)
    return along(x, axis, slice(x.shape[axis] // 2 + 1))


def _to_reals(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    (x,) = as_complex(as_array(a))
    axis = const_axis(axis, x.ndim)
    count = x.shape[axis]
    length = 2 * (count - 1) if n is None else const_int(n, "n")
    if length < 1 or length // 2 + 1 != count:
        raise TileTypeError(f"{count} frequencies do not give a length of {length}")
    if length > count:
        mirrored = operation("conj", along(x, axis, slice(length - count, 0, -1)))
        x = operation("cat", (x, mirrored), axis)
    return _transform(1, x, None, axis, norm).real


TRANSFORMS: dict[str, Meaning] = {"rfft": _of_reals, "irfft": _to_reals} | {
    f"{prefix}fft{suffix}": partial(function, sign)
    for prefix, sign in (("", -1), ("i", 1))
    for suffix, function in (("", _in_one), ("2", _in_two), ("n", _transform))
}
