"""What NumPy's functions mean in a kernel: NumPy's values, in this language's dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import tile
from tile.builtin import active_compiler
from tile.dtypes import Kind, bool_, find_dtype, tfloat32
from tile.errors import TileTypeError
from tile.frontend.containers import as_tuples
from tile.frontend.folding import Meaning, folding
from tile.frontend.objects import HostObject
from tile.library.constants import const_axes, const_axis, const_int
from tile.library.matrices import in_common_dtype
from tile.library.promotion import convert, dtype_of
from tile.library.records.tiles import extents_of, is_complex
from tile.library.values import Tile

_SAME = """
    add angle argsort bitwise_and bitwise_or bitwise_xor broadcast_to cbrt conj copysign cos cosh
    diagonal divmod equal exp exp2 expand_dims expm1 flip fmod frexp greater greater_equal hypot
    imag ldexp less less_equal log log10 log1p log2 logical_not matmul negative nextafter not_equal
    outer positive real reshape roll searchsorted sign signbit sin sinh sort sqrt stack
    take_along_axis tan tanh where
"""
_RENAMED = """
    absolute=abs fabs=abs subtract=sub multiply=mul divide=truediv floor_divide=floordiv
    remainder=mod power=pow arcsin=asin arccos=acos arctan=atan arctan2=atan2 arcsinh=asinh
    arccosh=acosh arctanh=atanh invert=bitwise_not left_shift=bitwise_lshift
    right_shift=bitwise_rshift fmax=maximum fmin=minimum swapaxes=transpose
"""


def _do(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return active_compiler.get().call(getattr(tile, name), args, kwargs)


def _is_float(x: Any) -> bool:
    return is_complex(x) or dtype_of(x).kind in Kind.ANY_FLOAT


def _array(value: Any, dtype: Any = None) -> Any:
    if isinstance(value, tuple):
        value = _do("stack", tuple(map(_array, value))) if _holds_tiles(value) else value
    value = _do("astile", value) if isinstance(value, tuple | int | float | complex) else value
    return value if dtype is None else _do("astype", value, _dtype(dtype))


def _holds_tiles(value: Any) -> bool:
    return any(map(_holds_tiles, value)) if isinstance(value, tuple) else bool(extents_of(value))


def _dtype(dtype: Any) -> Any:
    is_pythons = any(dtype is each for each in (bool, int, float, complex))
    return np.dtype(dtype) if is_pythons or isinstance(dtype, str) else dtype


def _truth(x: Any) -> Any:
    return _do("not_equal", x, 0) if is_complex(x) else Tile(convert(x, bool_))


def _whole(name: str) -> Meaning:
    return lambda x, /: _do(name, x) if _is_float(x) else x


def _round(x: Any, decimals: Any = 0) -> Any:
    scale = 10.0 ** const_int(decimals, "decimals")
    if scale == 1 or not (_is_float(x) or scale < 1):
        return _whole("round")(x)
    return _do("astype", _do("truediv", _do("round", _do("mul", x, scale)), scale), x.dtype)


def _test(name: str, of_integers: bool) -> Meaning:
    return lambda x, /: _do(name, x) if _is_float(x) else tile.full(x.shape, of_integers, bool_)


def _fold(name: str, **options: Any) -> Meaning:
    def fold(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
        return _do(name, _array(x, dtype), axis, keepdims=keepdims, **options)

    return fold


def _running(name: str) -> Meaning:
    def scan(x: Any, axis: Any = None, dtype: Any = None) -> Any:
        x = _array(x, dtype)
        return _do(name, x.reshape(-1), 0) if axis is None else _do(name, x, axis)

    return scan


def _var(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    x = _array(x)
    distance = _do("abs", _do("sub", x, _do("mean", x, axis, keepdims=True)))
    count = math.prod(x.shape[each] for each in const_axes(axis, x.ndim))
    return _do("mean", distance * distance, axis, keepdims=keepdims) * (count / (count - ddof))


def _filled(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    x = _array(x)
    return _do("full", x.shape, fill_value, x.dtype if dtype is None else _dtype(dtype))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _do("broadcast_to", _array(fill_value, dtype), shape)


def _dot(x: Any, y: Any, /) -> Any:
    x, y = _array(x), _array(y)
    if y.ndim > 2 and x.ndim > 1:
        raise TileTypeError("np.dot() takes at most two axes here", hint="For batches, use `@`.")
    return _do("matmul" if x.ndim and y.ndim else "mul", x, y)


def _triangle(keeps: Callable[[Tile, Any], Tile]) -> Meaning:
    def triangle(x: Any, k: Any = 0) -> Any:
        rows, columns = (x.shape[-1], *x.shape)[-2:]
        return _do("where", keeps(tile.arange(columns) - tile.arange(rows)[:, None], k), x, False)

    return triangle


def _squeeze(x: Any, axis: Any = None) -> Any:
    axes = const_axes(axis, x.ndim)
    kept = (n for k, n in enumerate(x.shape) if k not in axes or (axis is None and n > 1))
    return x.reshape(tuple(kept))


def _take(x: Any, indices: Any, axis: Any = None) -> Any:
    x = _array(x)
    if axis is None:
        return x.reshape(-1)[_array(indices)]
    return x[(slice(None),) * const_axis(axis, x.ndim) + (_array(indices),)]


def _concatenate(tiles: Any, /, axis: Any = 0) -> Any:
    return _do("cat", in_common_dtype(tiles, "concatenate"), axis)


def _logaddexp(x: Any, y: Any, /) -> Any:
    larger = tile.maximum(x, y, propagate_nan=True)
    return larger + tile.log1p(tile.exp(tile.where(x == y, 0.0, -abs(x - y))))


def _cross(x: Any, y: Any, /) -> Any:
    x, y = _array(x), _array(y)
    if (x.shape[-1:], y.shape[-1:]) != ((3,), (3,)):
        raise TileTypeError("np.cross() needs vectors of 3 elements, along the last axis")
    return tile.roll(x * tile.roll(y, -1, -1) - tile.roll(x, -1, -1) * y, -1, -1)


def _norm(x: Any, ord: None = None, axis: Any = None, keepdims: Any = False) -> Any:
    if ord is not None:
        raise TileTypeError("np.linalg.norm() takes no `ord` here")
    size = _do("abs", _array(x))
    return tile.sqrt(tile.sum(size * size, axis, keepdims=keepdims))


_COMPOSED: dict[str, Meaning] = {
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    **{name: _fold(name) for name in ("sum", "prod", "mean", "any", "all")},
    **{name: _fold(name, propagate_nan=True) for name in ("max", "min", "argmax", "argmin")},
    **{f"a{name}": _fold(name, propagate_nan=True) for name in ("max", "min")},
    **{f"nan{name}": _fold(name) for name in ("max", "min")},
    **{name: _running(name) for name in ("cumsum", "cumprod")},
    **{name: partial(_do, name, propagate_nan=True) for name in ("maximum", "minimum")},
    **{name: _test(name, name == "isfinite") for name in ("isnan", "isinf", "isfinite")},
    **dict.fromkeys(("array", "asarray", "copy"), _array),
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("deg2rad", "radians"), lambda x, /: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x, /: x * (180 / math.pi)),
    "bitwise_count": lambda x, /: tile.popcount(abs(x)),
    "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: _do(
        "clip", a, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    "concatenate": _concatenate,
    "cross": _cross,
    "dot": _dot,
    "full": _full,
    "full_like": _filled,
    "heaviside": lambda x, y, /: tile.where(x == 0, y, tile.clip(tile.sign(x), 0)),
    "logaddexp": _logaddexp,
    "logical_and": lambda x, y, /: _truth(x) & _truth(y),
    "logical_or": lambda x, y, /: _truth(x) | _truth(y),
    "logical_xor": lambda x, y, /: _truth(x) ^ _truth(y),
    "modf": lambda x, /: (tile.where(tile.isinf(x), 1 / x, tile.fmod(x, 1.0)), tile.trunc(x)),
    "ndim": lambda x: x.ndim,
    "ones_like": lambda x, dtype=None: _filled(x, 1, dtype),
    "ravel": lambda x: x.reshape(-1),
    "reciprocal": lambda x, /: _do("pow", x, -1) if not _is_float(x) else _do("truediv", 1, x),
    "rint": _whole("round"),
    "shape": lambda x: x.shape,
    "square": lambda x, /: _do("mul", x, x),
    "squeeze": _squeeze,
    "std": lambda *args, **kwargs: tile.sqrt(_var(*args, **kwargs)),
    "take": _take,
    "trace": lambda *args, **kwargs: _do("sum", _do("diagonal", *args, **kwargs), -1),
    "transpose": lambda x, axes=None: x.T if axes is None else x.permute(axes),
    "tril": _triangle(Tile.__le__),
    "triu": _triangle(Tile.__ge__),
    "var": _var,
    "zeros_like": lambda x, dtype=None: _filled(x, 0, dtype),
}


@cache
def _on_tiles() -> dict[Any, Meaning]:
    names = {name: name for name in _SAME.split()}
    names |= dict(pair.split("=") for pair in _RENAMED.split())
    meanings = {name: partial(_do, ours) for name, ours in names.items()} | _COMPOSED
    return {getattr(np, name): each for name, each in meanings.items()} | {np.linalg.norm: _norm}


def _limits(name: str, dtype: Any) -> HostObject:
    """`finfo` or `iinfo`, of our dtypes too."""
    import ml_dtypes  # slow to load

    ours = dtype.dtype if isinstance(dtype, Tile) else find_dtype(dtype)
    try:
        if ours is tfloat32:
            raise ValueError("NumPy does not describe tfloat32")
        return HostObject(getattr(ml_dtypes, name)(ours.numpy if ours else dtype))
    except (TypeError, ValueError) as error:
        raise TileTypeError(f"{name}(): {error}") from None


def numpy_meaning(function: Any) -> Meaning | None:
    """Any function of NumPy's works on constants, and the common ones on tiles."""
    package, _, module = str(getattr(function, "__module__", "")).partition(".")
    name = getattr(function, "__name__", "")
    if name in ("finfo", "iinfo") and package in ("numpy", "ml_dtypes", "torch"):
        return lambda dtype: _limits(name, dtype)
    if not isinstance(function, np.ufunc) and (package != "numpy" or module.startswith("random")):
        return None
    on_tiles = _on_tiles().get(function)
    if on_tiles is None and isinstance(function, np.ufunc) and name in _OF_SCIPY:
        on_tiles = partial(_do, _OF_SCIPY[name])

    def with_tiles(*args: Any, **kwargs: Any) -> Any:
        assert on_tiles is not None
        operands = as_tuples(args)
        if isinstance(function, np.ufunc):
            operands = [_array(x) if isinstance(x, tuple) else x for x in operands]
        return on_tiles(*operands, **{key: as_tuples(each) for key, each in kwargs.items()})

    return folding(function, on_tiles and with_tiles, is_numpy=True)


_OF_SCIPY = {
    "erf": "erf",
    "erfc": "erfc",
    "erfinv": "erfinv",
    "gammaln": "lgamma",
    "expit": "sigmoid",
}
