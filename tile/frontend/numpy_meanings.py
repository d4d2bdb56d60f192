"""What NumPy's functions mean for tiles: NumPy's values, in this language's dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tile.dtypes import Kind, bool_, float32, float64, int64, spelled_dtype
from tile.errors import TileTypeError
from tile.frontend.folding import Meaning
from tile.ir.builder import emit
from tile.library import constructors, folds, indexing
from tile.library.aggregates import leaves
from tile.library.builtin import active_compiler, call
from tile.library.constants import const_axes, const_axis, const_int, precisely_known
from tile.library.elementwise import arithmetic, bitwise, comparisons, mathematics, special
from tile.library.matrices import in_common_dtype
from tile.library.promotion import convert, dtype_of, is_operand, promote
from tile.library.records.tiles import extents_of, is_complex
from tile.library.registry import operations
from tile.library.values import Tile
from tile.ops.provisional import ProvisionalCast, is_short

_SAME = """
    add angle bitwise_and bitwise_or bitwise_xor broadcast_to cbrt conj copysign cos cosh
    diagonal divmod equal exp exp2 expand_dims expm1 flip fmod greater greater_equal hypot
    imag ldexp less less_equal log log10 log1p log2 logical_not matmul negative nextafter not_equal
    outer positive real reshape searchsorted sign signbit sin sinh sqrt stack
    take_along_axis tan tanh where
"""
_RENAMED = """
    absolute=abs subtract=sub multiply=mul divide=truediv floor_divide=floordiv
    remainder=mod power=pow arcsin=asin arccos=acos arctan=atan arctan2=atan2 arcsinh=asinh
    arccosh=acosh arctanh=atanh invert=bitwise_not left_shift=bitwise_lshift
    right_shift=bitwise_rshift fmax=maximum fmin=minimum swapaxes=transpose
"""


def operation(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return active_compiler.get().call(getattr(operations, name), args, kwargs)


def along(x: Any, axis: int, key: Any) -> Any:
    return x[(slice(None),) * axis + (key,)]


def _is_float(x: Any) -> bool:
    return is_complex(x) or dtype_of(x).kind in Kind.ANY_FLOAT


def _inexact(x: Any) -> Any:
    """NumPy makes floats of integers first, so no step of the function wraps."""
    return x if _is_float(x) else operation("mul", x, 1.0)


def _floats(*operands: Any) -> tuple[Any, ...]:
    """Beside a float, an integer takes that one's dtype."""
    return operands if any(map(_is_float, operands)) else tuple(map(_inexact, operands))


def _with_python_integers(function: Meaning, *operands: Any) -> Any:
    """NumPy makes int64 of them here. So the result has its true value where a sum would."""
    numbers = list(leaves(operands))
    tiles = [each for each in numbers if isinstance(each, Tile)]
    if any(map(_is_float, numbers)) or not 0 < len(tiles) < len(numbers):
        return function(*operands)
    wide = function(*(as_array(each, int64) for each in operands))
    return Tile(emit(ProvisionalCast(wide.value, promote(*tiles, 0))))


def as_array(value: Any, dtype: Any = None) -> Any:
    if isinstance(value, tuple):
        value = operation("stack", tuple(map(as_array, value))) if _holds_tiles(value) else value
    value = (
        operation("astile", value) if isinstance(value, tuple | int | float | complex) else value
    )
    extents_of(value)  # for its error
    return value if dtype is None else operation("astype", value, spelled_dtype(dtype))


def _holds_tiles(value: Any) -> bool:
    return any(map(_holds_tiles, value)) if isinstance(value, tuple) else bool(extents_of(value))


def _truth(x: Any) -> Any:
    return operation("not_equal", x, 0) if is_complex(x) else Tile(convert(x, bool_))


def _whole(name: str) -> Meaning:
    return lambda x, /: operation(name, x) if _is_float(x) else x


def _round(x: Any, decimals: Any = 0) -> Any:
    count = const_int(decimals, "decimals")
    if not count or (count > 0 and not _is_float(x)):
        return _whole("round")(x)
    there, back = ("mul", "truediv") if count > 0 else ("truediv", "mul")
    wide = x if _is_float(x) else x.astype(float64)
    scale = 10.0 ** abs(count)
    rounded = operation(back, operation("round", operation(there, wide, scale)), scale)
    if _is_float(x):
        return rounded
    if is_short(x.dtype):  # it may be a sum, or round up past its dtype
        return Tile(emit(ProvisionalCast(rounded.astype(int64).value, x.dtype)))
    return rounded.astype(x.dtype)


def _test(name: str, of_integers: bool) -> Meaning:
    return lambda x, /: (
        operation(name, x) if _is_float(x) else constructors.full(x.shape, of_integers, bool_)
    )


def _fold(name: str, **options: Any) -> Meaning:
    def fold(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
        return operation(name, as_array(x, dtype), axis, keepdims=keepdims, **options)

    return fold


def _running(name: str) -> Meaning:
    def scan(x: Any, axis: Any = None, dtype: Any = None) -> Any:
        x = as_array(x, dtype)
        return operation(name, x.reshape(-1), 0) if axis is None else operation(name, x, axis)

    return scan


def _running_extreme(name: str) -> Meaning:
    def scan(x: Any, axis: Any = 0) -> Any:
        x = as_array(x)
        if x.dtype is bool_:
            logic = bitwise.bitwise_or if name == "maximum" else bitwise.bitwise_and
            return operation("scan", x, axis, logic, name == "minimum")
        identity = folds.identity_of(f"{name}_or_nan" if _is_float(x) else name, x.dtype, None)
        return operation("scan", x, axis, getattr(np, name), identity)

    return scan


def _var(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    x = as_array(x)
    distance = operation("abs", operation("sub", x, operation("mean", x, axis, keepdims=True)))
    count = math.prod(x.shape[each] for each in const_axes(axis, x.ndim))
    return operation("mean", distance * distance, axis, keepdims=keepdims) * (
        count / (count - ddof)
    )


def _filled(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    x = as_array(x)
    return operation(
        "full", x.shape, fill_value, x.dtype if dtype is None else spelled_dtype(dtype)
    )


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return operation("broadcast_to", as_array(fill_value, dtype), shape)


def _dot(x: Any, y: Any, /) -> Any:
    if int in (type(x), type(y)):
        return _with_python_integers(lambda *each: operation("mul", *map(as_array, each)), x, y)
    x, y = as_array(x), as_array(y)
    if y.ndim > 2 and x.ndim > 1:
        raise TileTypeError("np.dot() takes at most two axes here", hint="For batches, use `@`.")
    return operation("matmul" if x.ndim and y.ndim else "mul", x, y)


def _triangle(keeps: Callable[[Tile, Any], Tile]) -> Meaning:
    def triangle(x: Any, k: Any = 0) -> Any:
        rows, columns = (x.shape[-1], *x.shape)[-2:]
        return operation(
            "where",
            keeps(constructors.arange(columns) - constructors.arange(rows)[:, None], k),
            x,
            False,
        )

    return triangle


def _squeeze(x: Any, axis: Any = None) -> Any:
    axes = const_axes(axis, x.ndim)
    kept = (n for k, n in enumerate(x.shape) if k not in axes or (axis is None and n > 1))
    return x.reshape(tuple(kept))


def _take(x: Any, indices: Any, axis: Any = None) -> Any:
    x = as_array(x)
    if axis is None:
        return x.reshape(-1)[as_array(indices)]
    return along(x, const_axis(axis, x.ndim), as_array(indices))


def _concatenate(tiles: Any, /, axis: Any = 0) -> Any:
    return operation("cat", in_common_dtype(tiles, "concatenate"), axis)


def _logaddexp(x: Any, y: Any, /) -> Any:
    x, y = _floats(x, y)
    larger = arithmetic.maximum(x, y, propagate_nan=True)
    return larger + mathematics.log1p(mathematics.exp(comparisons.where(x == y, 0.0, -abs(x - y))))


def _cross(x: Any, y: Any, /) -> Any:
    x, y = as_array(x), as_array(y)
    if (x.shape[-1:], y.shape[-1:]) != ((3,), (3,)):
        raise TileTypeError("np.cross() needs vectors of 3 elements, along the last axis")
    return indexing.roll(x * indexing.roll(y, -1, -1) - indexing.roll(x, -1, -1) * y, -1, -1)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    size = operation("abs", _inexact(as_array(x)))
    ord, rank = precisely_known(ord), len(const_axes(axis, size.ndim))
    if ord is None or (rank, ord) in ((1, 2), (2, "fro")):
        return mathematics.sqrt(folds.sum(size * size, axis, keepdims=keepdims))
    if rank != 1 or ord not in (1, math.inf):
        raise TileTypeError(
            'np.linalg.norm() takes the `ord` 1, 2 or inf for vectors here, and "fro" for matrices'
        )
    return MEANINGS["sum" if ord == 1 else "max"](size, axis, keepdims=keepdims)


def _gcd(x: Any, y: Any, /) -> Any:
    """It is inlined, as a kernel's own functions are."""
    x, y = x + 0 * y, y + 0 * x
    while folds.any(y != 0):
        x, y = comparisons.where(y != 0, y, x), x % y
    return abs(x)


def _integers(name: str, *operands: Any) -> tuple[Any, ...]:
    if any(map(_is_float, operands)):
        raise TileTypeError(f"{name}() needs integers")
    return operands


def _isclose(x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    if not (_is_float(x) or _is_float(y)):  # their difference may need every bit, and a sign
        x, y = operation("astype", x, float64), operation("astype", y, float64)
    distance, size = operation("abs", operation("sub", x, y)), operation("abs", y)
    return (distance <= atol + rtol * size) & (size < math.inf) | operation("equal", x, y)


def _diff(x: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x = as_array(x)
    axis, count = const_axis(axis, x.ndim), const_int(n, "n")
    if count and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = in_common_dtype(tuple(y for y in (prepend, x, append) if y is not None), "diff")
        x = _concatenate(tuple(y if extents_of(y) else _full(edge, y) for y in parts), axis)
    for _ in range(count):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = operation("not_equal" if x.dtype is bool_ else "sub", later, earlier)
    return x


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not _is_float(x):
        return x
    largest = call(np.finfo, x.dtype).max.item()
    finite = comparisons.where(x == math.inf, largest if posinf is None else posinf, x)
    finite = comparisons.where(x == -math.inf, -largest if neginf is None else neginf, finite)
    return comparisons.where(x != x, nan, finite)


def _polyval(coefficients: Any, x: Any) -> Any:
    total: Any = 0
    for k in range(len(coefficients) if isinstance(coefficients, tuple) else coefficients.shape[0]):
        total = operation("add", operation("mul", total, x), coefficients[k])
    return total


def _frexp(x: Any, /) -> Any:
    if _is_float(x):
        return operation("frexp", x)
    fraction, exponent = operation("frexp", x.astype(float64))  # float32 could round it up
    return Tile(emit(ProvisionalCast(fraction.value, float32))), exponent


def _modf(x: Any, /) -> Any:
    x = _inexact(x)
    fraction = comparisons.where(comparisons.isinf(x), 1 / x, special.fmod(x, 1.0))
    return fraction, mathematics.trunc(x)


def _select(conditions: Any, choices: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=False))):
        default = operation("where", condition, choice, default)
    return default


_COMPOSED: dict[str, Meaning] = {
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    **{name: _fold(name) for name in ("sum", "prod", "mean", "any", "all")},
    **{name: _fold(name, propagate_nan=True) for name in ("max", "min", "argmax", "argmin")},
    **{f"a{name}": _fold(name, propagate_nan=True) for name in ("max", "min")},
    **{f"nan{name}": _fold(name) for name in ("max", "min")},
    **{name: _running(name) for name in ("cumsum", "cumprod")},
    **{f"{name}.accumulate": _running_extreme(name) for name in ("maximum", "minimum")},
    **{name: partial(operation, name, propagate_nan=True) for name in ("maximum", "minimum")},
    **{name: _test(name, name == "isfinite") for name in ("isnan", "isinf", "isfinite")},
    **dict.fromkeys(("array", "asarray", "copy"), as_array),
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("deg2rad", "radians"), lambda x, /: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x, /: x * (180 / math.pi)),
    "bitwise_count": lambda x, /: bitwise.popcount(abs(x)),
    "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: operation(
        "clip", a, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    "concatenate": _concatenate,
    "count_nonzero": lambda x, *args, **kwargs: _fold("sum")(_truth(x), *args, **kwargs),
    "diff": _diff,
    "float_power": lambda x, y, /: operation("pow", operation("mul", x, 1.0), y),
    "gcd": lambda x, y, /: call(_gcd, *_integers("gcd", x, y)),
    "isclose": _isclose,
    "iscomplexobj": is_complex,
    "isscalar": lambda x: (is_operand(x) or is_complex(x)) and not extents_of(x),
    "lcm": lambda x, y, /: abs(x // call(_gcd, *_integers("lcm", x, y))) * abs(y),
    "linalg.norm": _norm,
    "logaddexp2": lambda x, y, /: _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    "nan_to_num": _nan_to_num,
    "polyval": lambda p, x: _with_python_integers(_polyval, p, x),
    "fabs": lambda x, /: operation("abs", _inexact(x)),
    "frexp": _frexp,
    "select": _select,
    "sinc": lambda x: comparisons.where(x == 0, 1.0, mathematics.sin(x * math.pi) / (x * math.pi)),
    "vdot": lambda x, y, /: operation(
        "sum", operation("mul", operation("conj", x).reshape(-1), y.reshape(-1))
    ),
    "vecdot": lambda x, y, /, *, axis=-1: operation(
        "sum", operation("mul", operation("conj", x), y), axis
    ),
    "cross": _cross,
    "dot": _dot,
    "full": _full,
    "full_like": _filled,
    "heaviside": lambda x, y, /: comparisons.where(
        x == 0, y, arithmetic.clip(comparisons.sign(x), 0)
    ),
    "logaddexp": _logaddexp,
    "logical_and": lambda x, y, /: _truth(x) & _truth(y),
    "logical_or": lambda x, y, /: _truth(x) | _truth(y),
    "logical_xor": lambda x, y, /: _truth(x) ^ _truth(y),
    "modf": _modf,
    "ndim": lambda x: x.ndim,
    "ones_like": lambda x, dtype=None: _filled(x, 1, dtype),
    "ravel": lambda x: x.reshape(-1),
    "reciprocal": lambda x, /: (
        operation("truediv", 1, x) if _is_float(x) else comparisons.where(abs(x) == 1, x, 0)
    ),
    "rint": _whole("round"),
    "shape": lambda x: x.shape,
    "square": lambda x, /: operation("mul", x, x),
    "squeeze": _squeeze,
    "std": lambda *args, **kwargs: mathematics.sqrt(_var(*args, **kwargs)),
    "take": _take,
    "trace": lambda *args, **kwargs: operation("sum", operation("diagonal", *args, **kwargs), -1),
    "transpose": lambda x, axes=None: x.T if axes is None else x.permute(axes),
    "tril": _triangle(Tile.__le__),
    "triu": _triangle(Tile.__ge__),
    "var": _var,
    "zeros_like": lambda x, dtype=None: _filled(x, 0, dtype),
}


_NAMES = {name: name for name in _SAME.split()} | dict(x.split("=") for x in _RENAMED.split())
MEANINGS = {name: partial(operation, ours) for name, ours in _NAMES.items()} | _COMPOSED
OF_SCIPY = {
    "erf": "erf",
    "erfc": "erfc",
    "erfinv": "erfinv",
    "gammaln": "lgamma",
    "expit": "sigmoid",
}
