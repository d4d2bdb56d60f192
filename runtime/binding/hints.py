"""The options of `@tile.kernel`. They are checked and kept, but the scheduler decides alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tile.annotations import ByTarget

ALLOWED: dict[str, Sequence[int | None]] = {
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
            if isinstance(value, bool | float) or value not in ALLOWED[name]:
                shown = list(map(str, ALLOWED[name]))
                choices = ", ".join(shown if len(shown) < 10 else [*shown[:3], "...", shown[-1]])
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
