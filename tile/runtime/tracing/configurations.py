"""A traced launch of a kernel that may be tuned, whose choice is made only when it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tile.errors import TileError
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.constant_keys import constant_key

Keywords = Mapping[str, Any]


def is_tuned(kernel: Any) -> bool:
    return hasattr(kernel, "configs")


def grids_of(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """A function runs now, on the tracer's values, and gives a list with each configuration's."""
    if not callable(grid):
        return (grid,)
    given = dict(zip(kernel.definition.rules, args), **kwargs)  # noqa: B905
    return [grid({**preset, **given}) for preset in kernel.presets]


def grid_among(grids: Sequence[Any], kernel: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """What to launch with, in place of the grid that `grids_of` was given."""
    if not (isinstance(grids, list) and is_tuned(kernel)):
        return grids[0]
    pinned = {*list(kernel.definition.rules)[: len(args)], *kwargs}
    return partial(_grid_of_configuration, kernel.presets, grids, pinned)


def _grid_of_configuration(
    presets: Sequence[Keywords], grids: Sequence[Any], pinned: set[str], bound: Keywords
) -> Any:
    for preset, grid in zip(presets, grids, strict=True):
        if all(
            name in pinned or bound[name] is x or constant_key(bound[name]) == constant_key(x)
            for name, x in preset.items()
        ):
            return grid
    raise RuntimeError("a tuned kernel's configurations have changed since it was traced")


def configured(
    kernel: Any, args: Sequence[Any], kwargs: Keywords
) -> Iterator[tuple[Any, list[Any]]]:
    """For each configuration, its `Definition` and a value for each of its parameters."""
    if not is_tuned(kernel):
        yield kernel.definition, kernel.definition.values(args, kwargs)
        return
    given = kernel.definition.signature.bind_partial(*args, **kwargs).arguments
    for position, definition in enumerate(kernel.definitions):
        yield definition, kernel.values(position, given)


def translated(bound: Sequence[tuple[Any, Binding]]) -> dict[int, Any]:
    """The variant of each kernel, by position. Like tuning, it passes over those with errors."""
    variants, errors = {}, []
    for position, (definition, binding) in enumerate(bound):
        try:
            variants[position] = definition.variant(binding)
        except TileError as error:
            errors.append(error.with_traceback(None))
    if not variants:
        raise errors[0]
    return variants
