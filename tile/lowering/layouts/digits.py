"""The algebra that all layouts share: a tile's index as a set of digits.

An extent `r * 2^k`, with `r` odd, has `k` binary digits and then one of radix `r`:

    extent 24:   coordinate = b0 + 2*b1 + 4*b2 + 8*t      b0, b1, b2 in 0..1;  t in 0..2

A layout only deals these digits out: to registers, lanes and warps, or to places in an address.
A reshape, a transpose or a broadcast renames digits, so it moves no data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile.ir.types import Shape


class Digit(NamedTuple):
    """One step of this digit moves `step` elements along `axis`."""

    axis: int
    step: int
    radix: int = 2

    @property
    def is_copy(self) -> bool:
        return self.step == 0


Digits = tuple[Digit, ...]
Renaming = Mapping[Digit, Digit]
Weight = Callable[[Digit], int]


def copies(radix: int = 2) -> Digit:
    """The digit of threads that all hold the same elements."""
    return Digit(0, 0, radix)


def binary_part(n: int) -> int:
    """The largest power of two that divides `n`."""
    return n & -n


def radices(n: int) -> list[int]:
    odd = n // binary_part(n)
    return [2] * (binary_part(n).bit_length() - 1) + ([odd] if odd > 1 else [])


@cache
def axis_digits(shape: Shape, axis: int) -> Digits:
    """An axis's digits, least significant first."""
    return tuple(Digit(axis, 1 << i, radix) for i, radix in enumerate(radices(shape[axis])))


def all_digits(shape: Shape, axes: Iterable[int] | None = None) -> Digits:
    """The digits of `axes` in turn. The default is row-major order, fastest first."""
    axes = reversed(range(len(shape))) if axes is None else axes
    return tuple(digit for axis in axes for digit in axis_digits(shape, axis))


def minor_first(rank: int, minor: int | None) -> list[int]:
    """The axes from the last to the first, but with `minor` ahead of them all."""
    return sorted(range(rank), key=lambda axis: (axis != minor, -axis))


def span(digits: Iterable[Digit]) -> int:
    """How many values the digits can take together."""
    return math.prod(digit.radix for digit in digits)


def leading(digits: Iterable[Digit], limit: int) -> Digits:
    """The longest prefix of `digits` whose span is at most `limit`."""
    taken: Digits = ()
    for digit in digits:
        if span(taken) * digit.radix > limit:
            break
        taken += (digit,)
    return taken


def without(digits: Iterable[Digit], unwanted: Iterable[Digit]) -> Digits:
    excluded = set(unwanted)
    return tuple(digit for digit in digits if digit not in excluded)


def sums(digits: Sequence[Digit], weight: Weight) -> NDArray[np.int64]:
    """The weighted sum of the digits, for each value that they can take; the first runs fastest."""
    return _sums(tuple((digit.radix, weight(digit)) for digit in digits)).copy()


@lru_cache(maxsize=256)
def _sums(terms: tuple[tuple[int, int], ...]) -> NDArray[np.int64]:
    table = np.zeros(1, np.int64)
    for radix, weight in terms:
        table = np.add.outer(np.arange(radix) * weight, table).ravel()
    return table


def place_values(digits: Sequence[Digit], unit: int = 1) -> Weight:
    """The weight that counts through `digits` in order. Any other digit weighs nothing."""
    weights = {digit: unit * span(digits[:i]) for i, digit in enumerate(digits)}
    return lambda digit: 0 if digit.is_copy else weights.get(digit, 0)


def row_major(shape: Shape) -> Weight:
    """The weight that gives an element's index in the flattened tile."""
    return lambda digit: digit.step * math.prod(shape[digit.axis + 1 :])


def along(axis: int) -> Weight:
    """The weight that gives an element's coordinate on one axis."""
    return lambda digit: digit.step * (digit.axis == axis)


def match_digits(source: Shape, position: Weight, target: Shape) -> dict[Digit, Digit]:
    """Pair each digit of `source` with the digit of `target` that moves as far, if there is one.

    `position` says how far a digit of `source` moves in `target` flattened.
    """
    flat = row_major(target)
    by_distance = {(flat(digit), digit.radix): digit for digit in all_digits(target)}
    pairs = ((d, by_distance.pop((position(d), d.radix), None)) for d in all_digits(source))
    return {digit: partner for digit, partner in pairs if partner}


def invert(renaming: Renaming) -> dict[Digit, Digit]:
    return {new: old for old, new in renaming.items()}
