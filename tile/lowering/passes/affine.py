"""Integer tiles that are a scalar plus a constant multiple of each coordinate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tile.dtypes import DType, int32, int64
from tile.ir.builder import emit
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.lowering.layouts.digits import Digit
from tile.lowering.layouts.views import operand_digits
from tile.ops.creation import Iota, literal
from tile.ops.pointwise import Cast, Elementwise, apply
from tile.ops.views import View
from tile.passes.identities import uniform_literal

_DEEPEST = 16


@dataclass(frozen=True)
class Affine:
    """Element `p` is the sum of the scalar `terms` and of `slopes[i] * p[i]`, in `dtype`."""

    dtype: DType
    terms: tuple[tuple[int, Value], ...]
    slopes: tuple[int, ...]

    def scaled(self, factor: int) -> Affine:
        terms = tuple((n * factor, scalar) for n, scalar in self.terms)
        return Affine(self.dtype, terms, tuple(slope * factor for slope in self.slopes))

    def __add__(self, other: Affine) -> Affine:
        slopes = tuple(a + b for a, b in zip(self.slopes, other.slopes, strict=True))
        factors: Counter[Value] = Counter()
        for factor, scalar in self.terms + other.terms:
            factors[scalar] += factor
        return Affine(self.dtype, tuple((n, x) for x, n in factors.items() if n), slopes)

    def emit_first(self) -> Value:
        """The tile's first element, as an int64 scalar."""
        total = literal(0, self.dtype)
        for factor, scalar in self.terms:
            total = apply("add", total, apply("mul", scalar, literal(factor, self.dtype)))
        return total if self.dtype is int64 else emit(Cast(total, int64))

    def reach(self, shape: Shape) -> tuple[int, int]:
        """How far below and above the first element the others lie, before wrapping."""
        ends = [slope * (extent - 1) for slope, extent in zip(self.slopes, shape, strict=True)]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def affine(value: Value) -> Affine | None:
    """The affine form of an int32 or int64 tile, if it has one with small constants."""

    @cache
    def form_of(tile: Value, depth: int) -> Affine | None:
        if tile.dtype not in (int32, int64) or depth > _DEEPEST:
            return None
        return _tidied(_affine(tile, lambda operand: form_of(operand, depth + 1)), tile)

    return form_of(value, 0)


def _tidied(form: Affine | None, value: Value) -> Affine | None:
    if form is None or any(abs(n) >> 24 for n in (*form.slopes, *(n for n, _ in form.terms))):
        return None
    slopes = tuple(slope * (n > 1) for slope, n in zip(form.slopes, value.shape, strict=True))
    return Affine(value.dtype, form.terms, slopes)


def _affine(value: Value, form_of: Callable[[Value], Affine | None]) -> Affine | None:
    if value.is_scalar:
        return Affine(value.dtype, ((1, value),), ())
    match value.op:
        case Iota():
            return Affine(value.dtype, (), (1,))
        case Cast(x) if isinstance(x.op, Iota):
            return form_of(x)
        case View() as view if inner := form_of(view.x):
            return _viewed(inner, view)
        case Elementwise(function, (a, b)) if function.name in ("add", "sub"):
            left, right = form_of(a), form_of(b)
            return left and right and left + right.scaled(1 if function.name == "add" else -1)
        case Elementwise(function, (a, b)) if function.name == "mul":
            for tile, factor in ((a, uniform_literal(b)), (b, uniform_literal(a))):
                if factor and (inner := form_of(tile)):
                    return inner.scaled(int(factor.array))
    return None


def _viewed(inner: Affine, view: View) -> Affine | None:
    if (renaming := operand_digits(view)) is None:
        return None

    def rise(digit: Digit) -> int:
        return inner.slopes[digit.axis] * digit.step

    slopes = [0] * len(view.result.shape)
    for digit, source in renaming.items():
        slopes[digit.axis] = rise(source) if digit.step == 1 else slopes[digit.axis]
    is_linear = all(rise(source) == slopes[d.axis] * d.step for d, source in renaming.items())
    return Affine(inner.dtype, inner.terms, tuple(slopes)) if is_linear else None
