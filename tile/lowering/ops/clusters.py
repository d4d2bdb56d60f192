"""Sums of which each block of a cluster holds a part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tile.ir.core import Op, Value, Values, op
from tile.ir.types import Shape, TileType, Type


@dataclass(frozen=True)
class PartsType(Type):
    """A tile in the shared memory of each block of the cluster."""

    shape: Shape

    def __str__(self) -> str:
        return f"parts of {self.dtype}{list(self.shape)}"


@op
class OfferParts(Op):
    """Put this block's parts where the others can read them, and wait until they have done so too.

    They take the place of the rings, so nothing may use a ring afterwards.
    """

    tiles: Values

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return [PartsType(x.dtype, x.shape) for x in self.tiles]


@op
class SumParts(Op):
    """A box of the sum, added in the order of the blocks. `reader` is this block, if known."""

    parts: Value
    corner: tuple[int, ...]
    shape: Shape
    reader: int | None = None

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.parts.dtype, self.shape)]
