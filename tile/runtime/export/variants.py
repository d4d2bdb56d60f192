"""Which programs to compile for arguments that are not known yet, with the fastest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tile.errors import TileUnsupportedFeatureError
from tile.interop.view import ArrayView
from tile.ir.rewrite import clone_function
from tile.lowering.program import VECTOR_BYTES, ArrayFacts, Program, ScalarFacts, Specialisation
from tile.lowering.target import Target
from tile.runtime.binding.arguments import Argument, Binding
from tile.runtime.binding.bounding import is_aligned, vector_items
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.parameters import Rule
from tile.runtime.compiling.translation import Translation


class Examples(Binding):
    """The arguments as types alone. With `are_large`, its IR serves arrays of any size."""

    def __init__(self, rules: Mapping[str, Rule], values: Sequence[Any], are_large: bool) -> None:
        self._are_large = are_large
        super().__init__(rules, values)

    def _geometry(self, views: Sequence[ArrayView]) -> list[bool]:
        return [self._are_large] * (2 + len(views[0].shape))

    def _stride_divisor(self, views: Sequence[ArrayView]) -> int:
        return views[0].itemsize


class Variant(NamedTuple):
    program: Program
    target: Target
    serves_large: bool  # arrays


class _Assumptions:
    """`alignments` has that of each array's items, by its position."""

    def __init__(self, arguments: Sequence[Argument], alignments: Mapping[int, int]) -> None:
        self._arguments, self._alignments = arguments, alignments
        self._seen = specialise(arguments).arguments

    def _each(self, change: Callable[[int, ArrayFacts], ArrayFacts]) -> Specialisation:
        """The arrays are regular and apart, unless `change` says otherwise."""
        return Specialisation(
            tuple(
                change(position, replace(facts, is_regular=True, alias_group=position))
                if isinstance(facts, ArrayFacts)
                else ScalarFacts()
                for position, facts in enumerate(self._seen)
            )
        )

    def like_examples(self) -> Specialisation:
        pairs = zip(self._each(lambda _, facts: facts).arguments, self._seen, strict=True)
        return Specialisation(tuple(x if isinstance(x, ArrayFacts) else seen for x, seen in pairs))

    def contiguous(self, *, rows: bool, starts: bool, row_major: bool = False) -> Specialisation:
        """Along the examples' axes, or the last. The arrays' `starts` or `rows` may be aligned."""

        def change(position: int, seen: ArrayFacts) -> ArrayFacts:
            argument, rank = self._arguments[position], len(seen.stride_divisors)
            itemsize, static = argument.views[0].itemsize, argument.annotation
            fixed_strides = {axis % rank for axis in static.static_stride_dims}
            minor, item = seen.contiguous_axis, min(itemsize & -itemsize, VECTOR_BYTES)
            if rank and not fixed_strides and (row_major or minor is None):
                minor = rank - 1
            strides = [VECTOR_BYTES if rows and axis != minor else item for axis in range(rank)]
            extents = [vector_items(itemsize) if rows and i == minor else 1 for i in range(rank)]
            for axis in fixed_strides:
                strides[axis] = seen.stride_divisors[axis]
            for axis in static.static_shape_dims:
                extents[axis] = seen.extent_divisors[axis]
            base = VECTOR_BYTES if starts else self._alignments[position]
            return ArrayFacts(base, tuple(strides), tuple(extents), minor, True, position)

        return self._each(change)

    def nothing(self) -> Specialisation:
        facts = (
            replace(x, contiguous_axis=None, is_regular=False) if isinstance(x, ArrayFacts) else x
            for x in self.contiguous(rows=False, starts=False).arguments
        )
        return _overlapping(Specialisation(tuple(facts), large_grid=True))

    def ordinary(self) -> list[Specialisation]:
        """From the most that is assumed to the least, without the general one."""
        examples = self.like_examples()
        sizes = (each.views[0].itemsize if each.views else 0 for each in self._arguments)
        are_aligned = all(map(is_aligned, examples.arguments, sizes))
        found = [examples] if are_aligned else []
        found += [self.contiguous(rows=True, starts=True, row_major=x) for x in (False, True)]
        found += examples, _overlapping(self.contiguous(rows=True, starts=True))
        found.append(self.contiguous(rows=False, starts=True))
        found += [self.contiguous(rows=False, starts=False, row_major=x) for x in (False, True)]
        return list(dict.fromkeys(found))


def _overlapping(assumed: Specialisation) -> Specialisation:
    first = next((i for i, x in enumerate(assumed.arguments) if isinstance(x, ArrayFacts)), 0)
    facts = (
        replace(x, alias_group=first) if isinstance(x, ArrayFacts) else x for x in assumed.arguments
    )
    return replace(assumed, arguments=tuple(facts))


def variants(
    ordinary: Translation,
    large: Translation | None,
    arguments: Sequence[Argument],
    alignments: Mapping[int, int],
    target: Target,
) -> Iterator[Variant]:
    """The first must obey the kernel's options. The others do without those that they cannot."""
    assume = _Assumptions(arguments, alignments)
    best, *lesser = assume.ordinary()
    yield Variant(ordinary.program(best, target), target, False)
    for assumed in lesser:
        yield from _if_possible(ordinary, assumed, target, False)
    yield Variant(_lenient(ordinary, assume.nothing(), target), target, False)
    if large:
        for assumed in assume.contiguous(rows=True, starts=True), assume.nothing():
            yield from _if_possible(large, assumed, target, True)


def _lenient(translation: Translation, assumed: Specialisation, target: Target) -> Program:
    try:
        return translation.program(assumed, target)
    except TileUnsupportedFeatureError:
        if not translation.options:
            raise
    return Translation(clone_function(translation.function)).program(assumed, target)


def _if_possible(
    translation: Translation, assumed: Specialisation, target: Target, serves_large: bool
) -> Iterator[Variant]:
    with suppress(TileUnsupportedFeatureError):
        yield Variant(_lenient(translation, assumed, target), target, serves_large)
