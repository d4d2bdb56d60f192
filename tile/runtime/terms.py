"""Arithmetic that is written once, and either runs on Python's integers or writes code.

The rules of a launch are functions of `Number`s. Given integers, they compute. Given `Term`s, they
append statements to the C or the LLVM IR that the terms belong to. Such a rule cannot branch on a
number, so it combines conditions with `&`, `|` and `where`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

# A `Term` or an int. The type checker cannot follow which, from a rule's arguments to its result.
Number: TypeAlias = Any


class Code(Protocol):
    def operate(self, symbol: str, left: Number, right: Number) -> Term:
        """One of C's binary operators, on signed 64-bit integers."""

    def select(self, condition: Term, chosen: Number, otherwise: Number) -> Term: ...


def _operator(symbol: str, neutral: int | None = None) -> Callable[[Term, Number], Term]:
    def apply(term: Term, other: Number) -> Term:
        is_idle = isinstance(other, int) and other == neutral
        return term if is_idle else term.code.operate(symbol, term, other)

    return apply


class Term:
    """A signed 64-bit integer in generated code. A comparison gives 0 or 1."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.name = code, name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> NoReturn:
        raise TypeError("the value of a term is not known until its code runs")

    __add__ = __radd__ = _operator("+", 0)
    __mul__ = __rmul__ = _operator("*", 1)
    __or__ = __ror__ = _operator("|", 0)
    __and__ = __rand__ = _operator("&")
    __sub__, __lshift__, __rshift__ = _operator("-", 0), _operator("<<", 0), _operator(">>", 0)
    # These two round towards zero, unlike Python's.
    __floordiv__, __mod__ = _operator("/", 1), _operator("%")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__: Any = _operator("==")
    __ne__: Any = _operator("!=")

    def __neg__(self) -> Term:
        return self.code.operate("-", 0, self)


def where(condition: Number, chosen: Number, otherwise: Number) -> Number:
    if isinstance(condition, Term):
        return condition.code.select(condition, chosen, otherwise)
    return chosen if condition else otherwise


def least(first: Number, second: Number) -> Number:
    return where(first < second, first, second)


def greatest(first: Number, second: Number) -> Number:
    return where(first > second, first, second)


def every(conditions: Iterable[Number]) -> Number:
    found = list(conditions)
    return reduce(operator.and_, found) if found else True


def some(conditions: Iterable[Number]) -> Number:
    """Their bitwise or, so it also serves for integers."""
    return reduce(operator.or_, conditions, False)


def within(value: Number, values: range) -> Number:
    return (value >= values.start) & (value < values.stop)


class Strided(Protocol):
    """An `ArrayView`, or an `ArrayTerms`. Strides count bytes."""

    @property
    def address(self) -> Number: ...
    @property
    def shape(self) -> Sequence[Number]: ...
    @property
    def strides(self) -> Sequence[Number]: ...
    @property
    def itemsize(self) -> int: ...


class ArrayTerms(NamedTuple):
    address: Number
    shape: Sequence[Number]
    strides: Sequence[Number]
    itemsize: int
