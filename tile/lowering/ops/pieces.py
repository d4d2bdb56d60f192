"""Tiles cut into equal pieces, which costs nothing where a thread holds all of a cut digit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tile.ir.core import Op, Region, Value, Values, op
from tile.ir.types import Shape, TileType, Type
from tile.ops.control import Control


@op
class Piece(Op):
    """The box of `x` from `corner` on. Each extent is the whole, or a power of two."""

    x: Value
    corner: tuple[int, ...]
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, self.shape)]


@op
class Join(Op):
    """Pieces of one shape, laid end to end along an axis. Each one's extent is a power of two."""

    pieces: Values
    axis: int

    def result_types(self) -> Sequence[Type]:
        shape = list(self.pieces[0].shape)
        assert shape[self.axis].bit_count() == 1, "the pieces' digits must be the whole's"
        shape[self.axis] *= len(self.pieces)
        return [TileType(self.pieces[0].dtype, tuple(shape))]

    def corners(self) -> list[tuple[int, ...]]:
        shape = self.pieces[0].shape
        return [
            tuple(i * extent * (axis == self.axis) for axis, extent in enumerate(shape))
            for i in range(len(self.pieces))
        ]


@op
class Piecewise(Control):
    """One store and what leads up to it, in pieces. No piece touches what another writes."""

    body: Region

    def result_types(self) -> Sequence[Type]:
        return []

    def merges(self) -> Iterator[tuple[Values, Values]]:
        return iter(())

    def steering(self) -> Values:
        return ()
