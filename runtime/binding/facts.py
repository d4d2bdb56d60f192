"""What a compiled kernel may assume about its arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tile.interop.view import ArrayView, overlapping_runs
from tile.lowering.program import VECTOR_BYTES, ArrayFacts, ScalarFacts, Specialisation
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid

HARDWARE_EXTENT = 65535  # of a grid's second and third axes

# Python expressions that are equal for two ints `{0}` only if their dtypes and facts are.
INTEGER_CLASS_CODES = (
    "{0} & 7 and 1 or {0} & 8",
    "1 < {0} < 2**31 or (-(2**31) <= {0} < 2**31, -(2**63) <= {0} < 2**63, {0} > 0, {0} == 1)",
)


def specialise(arguments: Sequence[Argument], grid: Grid = (1, 1, 1)) -> Specialisation:
    facts = (
        _array_facts(tuple(map(_layout, argument.views)), group)
        if argument.views
        else _scalar_facts(argument.scalar)
        for argument, group in zip(arguments, alias_groups(arguments), strict=True)
    )
    return Specialisation(tuple(facts), large_grid=max(grid[1:]) > HARDWARE_EXTENT)


def _scalar_facts(scalar: np.generic | None) -> ScalarFacts:
    if not isinstance(scalar, np.integer):
        return ScalarFacts()
    value = int(scalar)
    divisor = next(each for each in (16, 8, 1) if value % each == 0)
    return ScalarFacts(divisor, is_positive=value > 0, is_one=value == 1)


def _divisor(values: Iterable[int]) -> int:
    return math.gcd(VECTOR_BYTES, *values)


class _Layout(NamedTuple):
    address: int  # modulo the largest divisor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def _layout(view: ArrayView) -> _Layout:
    return _Layout(view.address % VECTOR_BYTES, view.shape, view.strides, view.itemsize)


@lru_cache(maxsize=1024)
def _array_facts(views: tuple[_Layout, ...], alias_group: int) -> ArrayFacts:
    axes, itemsize = range(len(views[0].shape)), views[0].itemsize
    strides = [view.strides for view in views]
    unit = [axis for axis in axes if all(each[axis] == itemsize for each in strides)]
    long = [axis for axis in unit if any(view.shape[axis] > 1 for view in views)]
    contiguous = (long or unit)[-1] if unit else None
    return ArrayFacts(
        base_divisor=_divisor(view.address for view in views),
        stride_divisors=tuple(_divisor(each[axis] for each in strides) for axis in axes),
        extent_divisors=tuple(
            _divisor(view.shape[axis] for view in views) if axis == contiguous else 1
            for axis in axes
        ),
        contiguous_axis=contiguous,
        is_regular=all(0 < extent < 2**30 for view in views for extent in view.shape)
        and all(0 < stride < 2**40 for each in strides for stride in each),
        alias_group=alias_group,
    )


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
