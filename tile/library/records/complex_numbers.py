"""Arithmetic on complex tiles, which are records of `real` and `imag`.

Python's complex numbers are loose, as its floats are: they take the width of the tile they meet.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tile.dtypes import float32, float64
from tile.errors import TileTypeError, TileValueError
from tile.library import folds, matmul
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.elementwise import arithmetic, comparisons, mathematics, powers
from tile.library.elementwise.comparisons import where
from tile.library.elementwise.special import copysign, hypot
from tile.library.promotion import constant_of, dtype_of, fit, operand
from tile.library.records.tiles import (
    RecordTile,
    complex_parts,
    extents_of,
    is_complex,
    make_complex,
)
from tile.library.values import Tile
from tile.ops.views import broadcast

Operation = Callable[..., Any]

# What each operation means where an operand is complex.
COMPLEX_FORMS: dict[Operation, Operation] = {}

_MOST_FACTORS = 100  # a greater power goes through the logarithm, as in NumPy


def _form(operation: Operation, python: Operation | None = None) -> Callable[[Operation], Any]:
    """Register a form. `python` is its meaning for Python's numbers alone."""

    def register(on_tiles: Operation) -> Operation:
        def on_constants(*args: Any) -> Any:
            assert python is not None
            try:
                return python(*args)
            except (ArithmeticError, ValueError) as error:
                raise TileValueError(f"{operation.__name__}{args}: {error}") from None

        @functools.wraps(on_tiles)
        def form(*args: Any, **kwargs: Any) -> Any:
            is_loose = all(isinstance(each, int | float | complex) for each in args)
            return on_constants(*args) if python and is_loose else on_tiles(*args, **kwargs)

        COMPLEX_FORMS[operation] = form
        return form

    return register


def _parts(*operands: Any) -> list[Any]:
    """The two parts of each, as tiles of one dtype. A real has None for the second."""
    parts = [p for x in operands for p in (complex_parts(x) if is_complex(x) else (x, None))]
    given = [operand(each) for each in parts if each is not None]
    dtype = float64 if any(dtype_of(each) is float64 for each in given) else float32
    return [None if each is None else Tile(fit(each, dtype)) for each in parts]


def as_complex(*operands: Any) -> tuple[RecordTile, ...]:
    """Tiles and numbers, as complex tiles of one dtype."""
    parts = _parts(*operands)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return tuple(make_complex(a, 0.0 if b is None else b) for a, b in pairs)


@builtin
def real(x: Any, /) -> Tile:
    """The real part. A real tile is its own."""
    return complex_parts(x)[0]  # type: ignore[no-any-return]


@builtin
def imag(x: Any, /) -> Tile:
    """The imaginary part. That of a real tile is zero."""
    if isinstance(x, Tile):
        return Tile(broadcast(fit(0, x.dtype), x.shape))
    return complex_parts(x)[1]  # type: ignore[no-any-return]


@builtin
def conj(x: Any, /) -> Tile:
    """The complex conjugate. A real tile is its own."""
    a, b = complex_parts(x)
    return make_complex(a, -b) if is_complex(x) else a  # type: ignore[no-any-return]


@builtin
def angle(x: Any, /) -> Tile:
    """The angle of a complex number from the positive real axis, from -pi to pi."""
    return mathematics.atan2(*reversed(complex_parts(x)))


@_form(arithmetic.add, operator.add)
def _add(x: Any, y: Any, /) -> Any:
    a, b, c, d = _parts(x, y)
    return make_complex(a + c, d if b is None else b if d is None else b + d)


@_form(arithmetic.sub, operator.sub)
def _sub(x: Any, y: Any, /) -> Any:
    a, b, c, d = _parts(x, y)
    return make_complex(a - c, b if d is None else (0.0 if b is None else b) - d)


@_form(arithmetic.mul, operator.mul)
def _mul(x: Any, y: Any, /) -> Any:
    a, b, c, d = _parts(x, y)
    if b is None or d is None:
        return make_complex(a * c, a * d if b is None else b * c)
    return make_complex(a * c - b * d, a * d + b * c)


@_form(arithmetic.truediv, operator.truediv)
def _divide(x: Any, y: Any, /) -> Any:
    """Smith's method, which squares nothing and so overflows only if the quotient does."""
    a, b, c, d = _parts(x, y)
    if d is None:
        return make_complex(a / c, b / c)
    b = 0.0 if b is None else b
    is_flat = abs(c) >= abs(d)
    large, small = where(is_flat, c, d), where(is_flat, d, c)
    first, second = where(is_flat, a, b), where(is_flat, b, a)
    ratio = small / where((large == 0) & (small == 0), 1.0, large)
    size = where(large == 0, abs(small), large + small * ratio)
    across = (second - first * ratio) / size
    return make_complex((first + second * ratio) / size, where(is_flat, across, -across))


@_form(arithmetic.negative, operator.neg)
def _negative(x: Any, /) -> Any:
    a, b = _parts(x)
    return make_complex(-a, -b)


_form(arithmetic.positive)(lambda x, /: x)
_form(arithmetic.abs, abs)(lambda x, /: hypot(*_parts(x)))


@_form(comparisons.equal, operator.eq)
def _equal(x: Any, y: Any, /) -> Any:
    a, b, c, d = (0.0 if each is None else each for each in _parts(x, y))
    return (a == c) & (b == d)


_form(comparisons.not_equal, operator.ne)(lambda x, y, /: ~_equal(x, y))
_form(comparisons.logical_not, operator.not_)(lambda x, /: _equal(x, 0))


def _test_of_parts(test: Operation, python: Operation, join: Operation) -> None:
    _form(test, python)(lambda x, /: join(*map(test, _parts(x))))


_test_of_parts(comparisons.isnan, cmath.isnan, operator.or_)
_test_of_parts(comparisons.isinf, cmath.isinf, operator.or_)
_test_of_parts(comparisons.isfinite, cmath.isfinite, operator.and_)


def _scaled(size: Tile, factor: Tile) -> Tile:
    """`size * factor`, where a zero factor stays zero even if `size` has overflowed."""
    return where(factor == 0, factor * copysign(1.0, size), size * factor)


@_form(mathematics.exp, cmath.exp)
def _exp(x: Any, /) -> Any:
    a, b = _parts(x)
    size = mathematics.exp(a)
    return make_complex(size * mathematics.cos(b), _scaled(size, mathematics.sin(b)))


@_form(mathematics.log, cmath.log)
def _log(x: Any, /) -> Any:
    a, b = _parts(x)
    return make_complex(mathematics.log(hypot(a, b)), mathematics.atan2(b, a))


_form(mathematics.log2)(lambda x, /: _mul(_log(x), 1 / math.log(2)))
_form(mathematics.log10)(lambda x, /: _mul(_log(x), 1 / math.log(10)))
_form(mathematics.exp2)(lambda x, /: _exp(_mul(x, math.log(2))))


@_form(mathematics.sqrt, cmath.sqrt)
def _sqrt(x: Any, /) -> Any:
    a, b = _parts(x)
    large = mathematics.sqrt(abs(a) * 0.5 + hypot(a * 0.5, b * 0.5))
    small = abs(b) / where(large == 0, 1.0, large * 2)
    large, small = (where(comparisons.isinf(b), math.inf, each) for each in (large, small))
    return make_complex(where(a >= 0, large, small), copysign(where(a >= 0, small, large), b))


@_form(mathematics.sinh, cmath.sinh)
def _sinh(x: Any, /) -> Any:
    a, b = _parts(x)
    return make_complex(
        mathematics.sinh(a) * mathematics.cos(b), _scaled(mathematics.cosh(a), mathematics.sin(b))
    )


@_form(mathematics.cosh, cmath.cosh)
def _cosh(x: Any, /) -> Any:
    a, b = _parts(x)
    return make_complex(
        mathematics.cosh(a) * mathematics.cos(b), _scaled(mathematics.sinh(a), mathematics.sin(b))
    )


@_form(mathematics.tanh, cmath.tanh)
def _tanh(x: Any, /) -> Any:
    a, b = _parts(x)
    t, u, inverse = mathematics.tanh(a), mathematics.tan(b), 1 / mathematics.cosh(a)
    size = 1 + (t * u) * (t * u)
    return make_complex(t * (1 + u * u) / size, u * inverse * inverse / size)


def _turned(x: Any, quarters: int) -> Any:
    """`x` times `1j` or `-1j`, exactly."""
    a, b = _parts(x)
    return make_complex(-b, a) if quarters > 0 else make_complex(b, -a)


_form(mathematics.sin, cmath.sin)(lambda x, /: _turned(_sinh(_turned(x, 1)), -1))
_form(mathematics.cos, cmath.cos)(lambda x, /: _cosh(_turned(x, 1)))
_form(mathematics.tan, cmath.tan)(lambda x, /: _turned(_tanh(_turned(x, 1)), -1))


@_form(powers.pow, operator.pow)
def _power(x: Any, y: Any, /) -> Any:
    a, b, c, d = _parts(x, y)
    x, count = make_complex(a, 0.0 if b is None else b), constant_of(y) if d is None else None
    if count is not None and count in range(-_MOST_FACTORS, _MOST_FACTORS + 1):
        if not count:
            return make_complex(Tile(broadcast(fit(1, a.dtype), x.shape)), 0.0)
        result = x
        for digit in f"{abs(int(count)):b}"[1:]:
            result = _mul(result, result)
            result = _mul(result, x) if digit == "1" else result
        return result if count > 0 else _divide(1, result)
    is_zero = _equal(x, 0)
    a, b = complex_parts(x)
    a, b = _parts(_exp(_mul(y, _log(make_complex(where(is_zero, 1.0, a), b)))))
    of_zero = where(_equal(y, 0j), 1.0, where(c > 0, 0.0, math.nan))
    return make_complex(where(is_zero, of_zero, a), where(is_zero, of_zero * 0.0, b))


def _by_parts(operation: Operation) -> None:
    _form(operation)(
        lambda x, /, *args, **kwargs: make_complex(
            *(operation(each, *args, **kwargs) for each in complex_parts(x))
        )
    )


for _operation in (folds.sum, folds.mean, folds.cumsum, mathematics.round):
    _by_parts(_operation)


@builtin
def _step(a: Tile, b: Tile, c: Tile, d: Tile) -> tuple[Tile, Tile]:
    return a * c - b * d, a * d + b * c


@_form(folds.prod)
def _prod(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return make_complex(*folds.reduce(tuple(_parts(x)), axis, _step, (1, 0), keepdims=keepdims))


@_form(folds.cumprod)
def _cumprod(x: Any, /, axis: Any = 0, *, reverse: bool = False) -> Any:
    return make_complex(*folds.scan(tuple(_parts(x)), axis, _step, (1, 0), reverse=reverse))


@_form(matmul.mma)
def _mma(x: Any, y: Any, /, acc: Any) -> Any:
    if not is_complex(acc) and extents_of(acc):
        raise TileTypeError(
            f"the accumulator of a complex product must be complex, not {describe(acc)}",
            hint="Start from `tile.zeros(shape, tile.complex64)`.",
        )
    a, b, c, d = _parts(x, y) if is_complex(x) or is_complex(y) else (x, None, y, None)
    real_sum, imag_sum = complex_parts(acc)
    if b is not None and d is not None:
        real_sum = -matmul.mma(b, d, -real_sum)  # a negated operand could not stay where it lies
    real_sum = matmul.mma(a, c, real_sum)
    for left, right in ((a, d), (b, c)):
        if left is not None and right is not None:
            imag_sum = matmul.mma(left, right, imag_sum)
    return make_complex(real_sum, imag_sum)


@_form(matmul.matmul)
def _matmul(x: Any, y: Any, /) -> Any:
    a, b, c, d = _parts(x, y)
    if b is None or d is None:
        return make_complex(a @ c, a @ d if b is None else b @ c)
    return make_complex(a @ c + -(b @ d), a @ d + b @ c)
