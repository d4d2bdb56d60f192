"""`range` in a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from tile.dtypes import int32, int64
from tile.errors import TileTypeError
from tile.library.builtin import Native
from tile.library.elementwise.arithmetic import cdiv, maximum
from tile.library.memory.positions import signed_scalar
from tile.library.promotion import as_int, constant_of, convert
from tile.library.values import Tile


@dataclass(frozen=True)
class Range(Native):
    """What `range` gives in a kernel: three scalars of one dtype."""

    start: Tile
    stop: Tile
    step: Tile

    def constant(self) -> range | None:
        bounds = [constant_of(each) for each in (self.start, self.stop, self.step)]
        return None if None in bounds else range(*bounds)  # type: ignore[arg-type]

    def length(self) -> Tile | int:
        if (constant := self.constant()) is not None:
            return max(-((constant.start - constant.stop) // constant.step), 0)
        distance = self.stop.astype(int64) - self.start
        return maximum(cdiv(distance, self.step), 0).astype(self.start.dtype)

    def item(self, index: Tile | int) -> Tile | int:
        if (constant := self.constant()) is not None and isinstance(index, int):
            return constant.start + index * constant.step
        return self.start + index * self.step


def make_range(first: Tile | int, /, *others: Tile | int) -> Range:
    if len(others) > 2:
        raise TileTypeError(f"range() takes 1 to 3 arguments, not {1 + len(others)}")
    bounds = (first, *others, 1)[:3] if others else (0, first, 1)
    signed = (as_int(bound) if isinstance(bound, Tile) else bound for bound in bounds)
    scalars = [signed_scalar(bound, "a bound of a range") for bound in signed]
    if constant_of(scalars[2]) == 0:
        raise TileTypeError("the step of a range cannot be 0")
    dtype = int64 if any(scalar.dtype is int64 for scalar in scalars) else int32
    return Range(*(Tile(convert(scalar, dtype)) for scalar in scalars))
