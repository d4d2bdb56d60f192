"""Keeps the number of programs small, however many shapes a kernel is launched on."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

from tile.lowering.program import VECTOR_BYTES, ArrayFacts, ScalarFacts, Specialisation

MAX_EXACT, MAX_ROUNDED = 8, 16

Facts = ScalarFacts | ArrayFacts


class Specialisations:
    """Chooses the facts to compile for. The first few programs for a layout of the arrays get all
    that hold. The next few know only whether a divisor is the full vector. Any later one knows only
    what has always held, and that all of its arrays are aligned, if they are."""

    def __init__(self, itemsizes: Sequence[int]) -> None:
        self._itemsizes, self._lock = itemsizes, threading.Lock()
        self._by_layout: dict[Hashable, dict[tuple[Facts, ...], None]] = defaultdict(dict)

    def choose(self, exact: Specialisation) -> Specialisation:
        arrays = (each for each in exact.arguments if isinstance(each, ArrayFacts))
        layout = exact.large_grid, *((x.contiguous_axis, x.alias_group) for x in arrays)
        with self._lock:
            known = self._by_layout[layout]
            known[chosen := self._facts(exact.arguments, known)] = None
        return replace(exact, arguments=chosen)

    def _facts(
        self, exact: tuple[Facts, ...], known: dict[tuple[Facts, ...], None]
    ) -> tuple[Facts, ...]:
        if exact in known or len(known) < MAX_EXACT:
            return exact
        rounded = tuple(map(_rounded, exact, self._itemsizes))
        if rounded in known or len(known) < MAX_ROUNDED:
            return rounded
        are_aligned = all(map(is_aligned, rounded, self._itemsizes))
        return tuple(
            own if are_aligned and isinstance(own, ArrayFacts) else reduce(_common, earlier, own)
            for own, *earlier in zip(rounded, *known, strict=True)
        )


def _rounded(facts: Facts, itemsize: int) -> Facts:
    if isinstance(facts, ScalarFacts):
        return replace(facts, divisor=facts.divisor if facts.divisor == VECTOR_BYTES else 1)

    def of_bytes(divisor: int) -> int:
        return divisor if divisor == VECTOR_BYTES else min(divisor, itemsize & -itemsize)

    vector = vector_items(itemsize)
    return replace(
        facts,
        base_divisor=of_bytes(facts.base_divisor),
        stride_divisors=tuple(map(of_bytes, facts.stride_divisors)),
        extent_divisors=tuple(vector if n >= vector else 1 for n in facts.extent_divisors),
    )


def vector_items(itemsize: int) -> int:
    """The fewest items that make whole vectors."""
    return max(1, VECTOR_BYTES // (itemsize & -itemsize))


def is_aligned(facts: Facts, itemsize: int) -> bool:
    if isinstance(facts, ScalarFacts):
        return True
    minor = facts.contiguous_axis
    strides = (divisor for axis, divisor in enumerate(facts.stride_divisors) if axis != minor)
    is_whole = minor is None or facts.extent_divisors[minor] >= vector_items(itemsize)
    return facts.is_regular and is_whole and min([facts.base_divisor, *strides]) == VECTOR_BYTES


def _common(first: Facts, second: Facts) -> Facts:
    if isinstance(first, ScalarFacts) and isinstance(second, ScalarFacts):
        return ScalarFacts(
            min(first.divisor, second.divisor),
            first.is_positive and second.is_positive,
            first.is_one and second.is_one,
        )
    assert isinstance(first, ArrayFacts) and isinstance(second, ArrayFacts)
    return replace(
        first,
        base_divisor=min(first.base_divisor, second.base_divisor),
        stride_divisors=tuple(map(min, first.stride_divisors, second.stride_divisors)),
        extent_divisors=tuple(map(min, first.extent_divisors, second.extent_divisors)),
        is_regular=first.is_regular and second.is_regular,
    )
