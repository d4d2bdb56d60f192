"""What is known about the integers in a tile, and how arithmetic changes it.

The user's integers wrap. Divisors are powers of two, so they survive that; a range that might
overflow is given up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tile.dtypes import DType, Kind
from tile.lowering.layouts.digits import binary_part

MAX_DIVISOR = 1 << 16


class Runs(NamedTuple):
    """The pattern along one axis. Lengths are powers of two, and runs start at their multiples.

    8 9 10 11 40 41 42 43   has rising 4, start 8;    5 5 7 7   has equal 2
    """

    rising: int = 1
    equal: int = 1
    start: int = 1  # divides the first value of each rising run

    def start_of(self, length: int) -> int:
        """What divides the first value of every group of `length`."""
        return self.start if length >= self.rising else min(self.start, length)


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    divisor: int = 1
    runs: tuple[Runs, ...] = ()

    def is_exactly(self, number: int) -> bool:
        return self.low == self.high == number

    def within(self, dtype: DType) -> Integers:
        """These facts after wrapping into `dtype`."""
        low, high = limits(dtype)
        return self if low <= self.low and self.high <= high else replace(self, low=low, high=high)

    def join(self, other: Integers) -> Integers:
        runs = []
        for a, b in zip(self.runs, other.runs, strict=True):
            rising = min(a.rising, b.rising)
            start = min(a.start_of(rising), b.start_of(rising))
            runs.append(Runs(rising, min(a.equal, b.equal), start))
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Integers(low, high, min(self.divisor, other.divisor), tuple(runs))


@lru_cache(maxsize=64)
def limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind is Kind.SIGNED:
        return -(1 << (dtype.bitwidth - 1)), (1 << (dtype.bitwidth - 1)) - 1
    return 0, 1 if dtype.kind is Kind.BOOL else (1 << dtype.bitwidth) - 1


@lru_cache(maxsize=256)
def unknown(dtype: DType, rank: int) -> Integers:
    return Integers(*limits(dtype), runs=(Runs(),) * rank)


def exactly(number: int) -> Integers:
    return Integers(number, number, min(binary_part(number) or MAX_DIVISOR, MAX_DIVISOR))


def opaque(inputs: Sequence[Integers], low: int, high: int, divisor: int = 1) -> Integers:
    """The result of any pointwise function: equal inputs give equal outputs."""
    axes = zip(*(each.runs for each in inputs), strict=True)
    runs = tuple(Runs(1, min(run.equal for run in axis), divisor) for axis in axes)
    return Integers(low, high, divisor, runs)


def convert(x: Integers, source: DType, target: DType) -> Integers:
    """A cast between integer dtypes. A run that may wrap part-way is cut to where it cannot."""
    if (x.low, x.high) != limits(source) and x.within(target) == x:
        return x
    longest = 1 << (min(source.bitwidth, target.bitwidth) - 1)
    lengths = [min(run.rising, run.start, longest) for run in x.runs]
    runs = tuple(
        Runs(n, run.equal, run.start_of(n)) for n, run in zip(lengths, x.runs, strict=True)
    )
    return replace(x, runs=runs).within(target)


def _sum(a: Integers, b: Integers, subtract: bool) -> Integers:
    runs = []
    for x, y in zip(a.runs, b.runs, strict=True):
        rising = max(min(x.rising, y.equal), 1 if subtract else min(x.equal, y.rising))
        runs.append(
            Runs(rising, min(x.equal, y.equal), min(x.start_of(rising), y.start_of(rising)))
        )
    low, high = (a.low - b.high, a.high - b.low) if subtract else (a.low + b.low, a.high + b.high)
    return Integers(low, high, min(a.divisor, b.divisor), tuple(runs))


def _multiply(a: Integers, b: Integers) -> Integers:
    if a.is_exactly(1) or b.is_exactly(1):
        return b if a.is_exactly(1) else a
    corners = [x * y for x, y in product((a.low, a.high), (b.low, b.high))]
    return opaque([a, b], min(corners), max(corners), min(a.divisor * b.divisor, MAX_DIVISOR))


def _uncut(run: Runs, limit: Integers, limit_run: Runs) -> int:
    """The length of the rising runs in which only the first value can be a multiple of `limit`."""
    return min(run.rising, run.start, limit.divisor, limit_run.equal)


def _with_uncut_equal(result: Integers, a: Integers, b: Integers) -> Integers:
    runs = tuple(
        mine._replace(equal=max(mine.equal, _uncut(x, b, y)))
        for mine, x, y in zip(result.runs, a.runs, b.runs, strict=True)
    )
    return replace(result, runs=runs)


def _divide(a: Integers, b: Integers, round_up: bool) -> Integers | None:
    if b.low < 1:
        return opaque([a, b], 0, a.high) if min(a.low, b.low) == 0 else None
    if b.is_exactly(1):
        return a
    pairs = product((a.low, a.high), (b.low, b.high))
    corners = [-(-x // y) if round_up else x // y for x, y in pairs]
    is_exact = b.low == b.high and a.divisor % b.low == 0
    result = opaque([a, b], min(corners), max(corners), a.divisor // b.low if is_exact else 1)
    return result if round_up else _with_uncut_equal(result, a, b)


def _modulo(a: Integers, b: Integers) -> Integers | None:
    if b.low < 1:
        return opaque([a, b], 0, b.high) if b.low == 0 else None
    runs = []
    for x, y in zip(a.runs, b.runs, strict=True):
        rising = _uncut(x, b, y)
        runs.append(Runs(rising, min(x.equal, y.equal), min(x.start_of(rising), b.divisor)))
    high = min(a.high, b.high - 1) if a.low >= 0 else b.high - 1
    return Integers(0, high, min(a.divisor, b.divisor), tuple(runs))


def _below(a: Integers, b: Integers, negates: bool = False) -> Integers:
    """`a < b` and `a >= b` change only where a rising `a` reaches `b`."""
    always, never = a.high < b.low, a.low >= b.high
    low, high = (never, not always) if negates else (always, not never)
    return _with_uncut_equal(opaque([a, b], int(low), int(high)), a, b)


def _extreme(a: Integers, b: Integers, pick: Callable[[int, int], int]) -> Integers:
    return opaque([a, b], pick(a.low, b.low), pick(a.high, b.high), min(a.divisor, b.divisor))


def _select(condition: Integers, a: Integers, b: Integers) -> Integers:
    if condition.low == condition.high:
        return a if condition.low else b
    joined = a.join(b)
    runs = []
    for run, test in zip(joined.runs, condition.runs, strict=True):
        rising = min(run.rising, test.equal)
        runs.append(Runs(rising, min(run.equal, test.equal), run.start_of(rising)))
    return replace(joined, runs=tuple(runs))


def _power_of_two(count: Integers) -> Integers | None:
    """What a constant shift multiplies or divides by."""
    if count.low != count.high or not 0 <= count.low < 64:
        return None
    return opaque([count], 1 << count.low, 1 << count.low, exactly(1 << count.low).divisor)


def _mask(a: Integers, b: Integers) -> Integers | None:
    if b.low == b.high >= 0 and binary_part(b.low + 1) == b.low + 1:
        return _modulo(a, opaque([b], b.low + 1, b.low + 1, exactly(b.low + 1).divisor))
    highs = [each.high for each in (a, b) if each.low >= 0]
    return opaque([a, b], 0, min(highs), max(a.divisor, b.divisor)) if highs else None


# By the name of the elementwise function. None means that nothing special is known.
RULES: dict[str, Callable[..., Integers | None]] = {
    "add": lambda a, b: _sum(a, b, subtract=False),
    "sub": lambda a, b: _sum(a, b, subtract=True),
    "mul": _multiply,
    "floordiv": lambda a, b: _divide(a, b, round_up=False),
    "cdiv": lambda a, b: _divide(a, b, round_up=True),
    "mod": _modulo,
    "minimum": lambda a, b: _extreme(a, b, min),
    "maximum": lambda a, b: _extreme(a, b, max),
    "less": _below,
    "greater_equal": lambda a, b: _below(a, b, negates=True),
    "greater": lambda a, b: _below(b, a),
    "less_equal": lambda a, b: _below(b, a, negates=True),
    "where": _select,
    "bitwise_and": _mask,
    "bitwise_lshift": lambda a, b: (n := _power_of_two(b)) and _multiply(a, n),
    "bitwise_rshift": lambda a, b: (n := _power_of_two(b)) and _divide(a, n, round_up=False),
}
