"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.core import Op, Region, Values, op
from tile.ir.types import TileType, Type


class Fold(Op):
    """Combine N tiles of one shape along an axis.

    `combine` takes the N earlier scalars, then the N later ones, and yields N. It is associative
    and holds only pointwise ops and literals, though it may use scalars from outside.
    `identities` are N scalars that leave any operand unchanged; they stand in for padding.
    """

    tiles: Values
    identities: Values
    combine: Region
    axis: int


@op
class Reduce(Fold):
    """The axis stays, with extent 1. Operands keep their order unless `commutes`."""

    tiles: Values
    identities: Values
    combine: Region
    axis: int
    commutes: bool

    def result_types(self) -> Sequence[Type]:
        shape = list(self.tiles[0].shape)
        shape[self.axis] = 1
        return [TileType(tile.dtype, tuple(shape)) for tile in self.tiles]


@op
class Scan(Fold):
    """An inclusive scan. With `reverse` it starts at the far end, which then counts as earlier."""

    tiles: Values
    identities: Values
    combine: Region
    axis: int
    reverse: bool

    def result_types(self) -> Sequence[Type]:
        return [tile.type for tile in self.tiles]
