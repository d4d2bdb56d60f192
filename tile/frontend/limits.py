"""How far the front end unrolls and inlines before it refuses a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tile.errors import TileRecursionError, TileUnsupportedFeatureError
from tile.ir.core import Region
from tile.ir.recursion import more_frames
from tile.ir.types import TileType
from tile.library.aggregates import split
from tile.library.constants import check_size

T = TypeVar("T")

MAX_CALL_DEPTH = 1000
MAX_NESTING = 100  # of run-time branches and loops, which every later pass walks by recursion
MAX_STATIC_ITEMS = 1000
MAX_EXPRESSIONS = 100_000  # evaluated in one kernel, counting every unrolled and inlined copy

_PYTHON_FRAMES_PER_CALL = 50


class Budget:
    """What one kernel has used of the limits."""

    def __init__(self) -> None:
        self.expressions = 0
        self.depth = 0
        self._group_sizes: dict[int, tuple[int, object]] = {}  # by identity, which the group keeps

    def spend(self, expressions: int = 1) -> None:
        self.expressions += expressions
        if self.expressions > MAX_EXPRESSIONS:
            raise TileUnsupportedFeatureError(
                f"unrolling and inlining take this kernel past {MAX_EXPRESSIONS:,} expressions",
                hint="Loop over `range`, which is not unrolled, or work on whole tiles.",
            )

    def check_group(self, value: T) -> T:
        """Refuse a group too large to take apart, such as pairs of pairs, nested 60 deep."""
        if (size := self._size(value)) > MAX_EXPRESSIONS:
            raise TileUnsupportedFeatureError(
                f"this holds {size:,} values, and the limit is {MAX_EXPRESSIONS:,}"
            )
        return value

    def _size(self, value: object) -> int:
        if id(value) not in self._group_sizes:
            if not (parts := split(value)):
                return 1
            self._group_sizes[id(value)] = sum([self._size(each) for each in parts.items]), value
        return self._group_sizes[id(value)][0]

    @contextmanager
    def nested_call(self) -> Iterator[None]:
        if self.depth >= MAX_CALL_DEPTH:
            raise TileRecursionError(
                f"calls are nested more than {MAX_CALL_DEPTH} deep",
                hint="Every call is inlined, so recursion must end on a constant condition.",
            )
        self.depth += 1
        try:
            with more_frames(_PYTHON_FRAMES_PER_CALL):
                yield
        finally:
            self.depth -= 1


def check_length(count: int) -> None:
    if count > MAX_EXPRESSIONS:
        raise TileUnsupportedFeatureError(
            f"this has {count:,} items, and the limit is {MAX_EXPRESSIONS:,}"
        )


def check_limits(region: Region, depth: int = 0) -> None:
    """Refuse a translated kernel that is nested too deeply, or has too large a tile."""
    for op in region.ops:
        if depth > MAX_NESTING:
            raise TileUnsupportedFeatureError(
                f"run-time branches and loops are nested more than {MAX_NESTING} deep here",
                op.loc,
                hint="Each `elif` and each early `return` counts. Look values up in an array.",
            )
        for result in op.results:
            if isinstance(result.type, TileType):
                check_size(result.shape, op.loc)
        for inner in op.regions:
            check_limits(inner, depth + 1)
