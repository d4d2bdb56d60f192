"""The options of `@tile.kernel`. The compiler obeys ours; cuTile's hints are only checked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tile.annotations import ByTarget
from tile.lowering.program import LARGEST_CLUSTER, MAX_SLOTS, Demands
from tile.lowering.target import Target, find_target

Hint: TypeAlias = int | tuple[int, ...] | ByTarget[Any] | None

_OBEYED: dict[str, Sequence[int | None]] = {
    "warps": (None, *range(1, 33)),
    "stages": (None, *range(1, MAX_SLOTS + 1)),
    "blocks_per_sm": (None, *range(1, 33)),
    "cluster": (None, *range(1, 17)),
    "multicast": (None, 1, 2),
}
ALLOWED: dict[str, Sequence[int | None]] = {
    **_OBEYED,
    "num_ctas": (None, 1, 2, 4, 8, 16),
    "occupancy": (None, *range(1, 33)),
    "opt_level": (0, 1, 2, 3),
    "num_worker_warps": (None, 1, 2, 4, 8, 16, 32),
}


def check_hints(hints: Mapping[str, Any]) -> None:
    for name, hint in hints.items():
        if name not in ALLOWED:
            raise TypeError(f"{name!r} is not a kernel option; they are {', '.join(ALLOWED)}")
        for value in hint.values() if isinstance(hint, ByTarget) else [hint]:
            if name == "multicast" and isinstance(value, tuple):
                _check_neighbours(value)
            elif isinstance(value, bool | float) or value not in ALLOWED[name]:
                shown = list(map(str, ALLOWED[name]))
                choices = ", ".join(shown if len(shown) < 10 else [*shown[:3], "...", shown[-1]])
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        for arch in hint.value_by_target if name in _OBEYED and isinstance(hint, ByTarget) else ():
            if (target := find_target(arch).name) != arch:
                raise ValueError(
                    f"{arch} runs the programs of {target}, so give {name} for {target} instead"
                )


def _check_neighbours(extents: tuple[Any, ...]) -> None:
    are_counts = all(type(extent) is int and extent > 0 for extent in extents)
    if not (are_counts and len(extents) <= 3 and math.prod(extents) <= LARGEST_CLUSTER):
        raise ValueError(
            f"multicast must give a number of blocks along up to 3 axes of the grid, "
            f"and at most {LARGEST_CLUSTER} in all, not {extents!r}"
        )


def obeyed(hints: Mapping[str, Hint]) -> dict[str, Hint]:
    """Those that change the program."""
    return {name: hints[name] for name in _OBEYED if hints.get(name) is not None}


def demands_on(target: Target, options: Mapping[str, Hint]) -> Demands:
    values = {
        name: hint.resolve(target.name, None) if isinstance(hint, ByTarget) else hint
        for name, hint in options.items()
    }
    plain: dict[str, Any] = {
        name: x if x is None or isinstance(x, tuple) else int(x) for name, x in values.items()
    }
    return Demands(**plain)
