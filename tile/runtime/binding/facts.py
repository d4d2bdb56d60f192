"""What a compiled kernel may assume about its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from tile.interop.view import ArrayView, overlapping_runs
from tile.lowering.program import VECTOR_BYTES, ArrayFacts, ScalarFacts, Specialisation
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid
from tile.runtime.terms import (
    ArrayTerms,
    Number,
    Strided,
    every,
    greatest,
    least,
    some,
    where,
    within,
)

HARDWARE_EXTENT = 65535  # of a grid's second and third axes


def specialise(
    arguments: Sequence[Argument], grid: Grid = (1, 1, 1), processors: int = 0
) -> Specialisation:
    """For a card with so many multiprocessors. With none given, the blocks count as many."""
    facts = (
        _array_facts(tuple(map(_layout, argument.views)), group)
        if argument.views
        else _scalar_facts(argument.scalar)
        for argument, group in zip(arguments, alias_groups(arguments), strict=True)
    )
    return Specialisation(tuple(facts), is_large_grid(grid), has_few_blocks(grid, processors))


def is_large_grid(grid: Sequence[Number]) -> Number:
    return (grid[1] > HARDWARE_EXTENT) | (grid[2] > HARDWARE_EXTENT)


def has_few_blocks(grid: Sequence[Number], processors: int) -> Number:
    return grid[0] * grid[1] * grid[2] <= processors


def _divisor(values: Iterable[Number]) -> Number:
    """The largest power of two, up to `VECTOR_BYTES`, that divides them all."""
    bits = some(values) | VECTOR_BYTES
    return bits & -bits


def integer_traits(value: Number) -> tuple[Number, Number, Number]:
    """The fields of `ScalarFacts`."""
    divisor = _divisor([value])
    return where(divisor < 8, 1, divisor), value > 0, value == 1


def _scalar_facts(scalar: np.generic | None) -> ScalarFacts:
    if not isinstance(scalar, np.integer):
        return ScalarFacts()
    return ScalarFacts(*integer_traits(int(scalar)))


def is_regular(array: Strided) -> Number:
    extents = (within(extent, range(1, 2**30)) for extent in array.shape)
    return every([*extents, *(within(stride, range(1, 2**40)) for stride in array.strides)])


def array_traits(arrays: Sequence[Strided]) -> list[Number]:
    """The base's divisor, the contiguous axis or -1, the divisor of its extent, whether the arrays
    are regular, and then the divisor of each stride."""
    axes = range(len(arrays[0].shape))
    is_unit = [every(each.strides[axis] == each.itemsize for each in arrays) for axis in axes]
    is_long = [is_unit[axis] & some(each.shape[axis] > 1 for each in arrays) for axis in axes]
    contiguous, extents = -1, 1
    for axis, suits in [*enumerate(is_unit), *enumerate(is_long)]:  # the last that suits
        contiguous = where(suits, axis, contiguous)
        extents = where(suits, some(each.shape[axis] for each in arrays), extents)
    return [
        _divisor(each.address for each in arrays),
        contiguous,
        _divisor([extents]),
        every(map(is_regular, arrays)),
        *(_divisor(each.strides[axis] for each in arrays) for axis in axes),
    ]


def _layout(view: ArrayView) -> ArrayTerms:
    return ArrayTerms(view.address % VECTOR_BYTES, view.shape, view.strides, view.itemsize)


@lru_cache(maxsize=1024)
def _array_facts(views: tuple[ArrayTerms, ...], alias_group: int) -> ArrayFacts:
    base, contiguous, extent, regular, *strides = array_traits(views)
    return ArrayFacts(
        base_divisor=base,
        stride_divisors=tuple(strides),
        extent_divisors=tuple(extent if axis == contiguous else 1 for axis in range(len(strides))),
        contiguous_axis=None if contiguous < 0 else contiguous,
        is_regular=regular,
        alias_group=alias_group,
    )


Span = tuple[Number, Number]


def span(array: Strided) -> Span:
    """The address of its lowest byte and the one past its highest. An empty array meets nothing."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = array.address + sum(least(reach, 0) for reach in reaches)
    high = array.address + sum(greatest(reach, 0) for reach in reaches) + array.itemsize
    return low, where(some(extent == 0 for extent in array.shape), -(2**63), high)


def overlap(first: Span, second: Span) -> Number:
    return (first[0] < second[1]) & (second[0] < first[1])


def alias_groups(arguments: Sequence[Argument]) -> list[int]:
    """For each argument, the position of the first that is joined to it by overlaps."""
    holders: dict[ArrayView, set[int]] = {}  # two arguments may be the very same view
    for position, argument in enumerate(arguments):
        for view in argument.views:
            holders.setdefault(view, set()).add(position)
    groups = list(range(len(arguments)))
    for run in overlapping_runs(holders):
        joined = {groups[position] for view in run.views for position in holders[view]}
        if len(joined) > 1:
            groups = [min(joined) if group in joined else group for group in groups]
    return groups
