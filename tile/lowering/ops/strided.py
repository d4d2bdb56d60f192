"""Tiles that lie in shared memory with plain strides, so that any box of them is a view.

They are never padded to a power of two. `schedule/strides.py` chooses the strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tile.dtypes import DType
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.core import Op, Region, Value, Values, op
from tile.ir.types import Shape, TileType, Type
from tile.ops.memory import Access


@dataclass(frozen=True)
class StridedType(Type):
    def __str__(self) -> str:
        return f"strided {self.dtype}"


@op
class ToStrided(Op):
    x: Value

    def result_types(self) -> Sequence[Type]:
        return [StridedType(self.x.dtype)]


@op
class NewStrided(Op):
    """Room for a tile that is filled from global memory, `width` elements at a time.

    The element at `phase` along the `minor` axis is likely to start such a vector, and a
    cache line.
    """

    dtype: DType
    shape: Shape
    minor: int
    width: int
    phase: int

    def must_stay(self) -> bool:
        return True  # or two of one shape would be taken for the same

    def result_types(self) -> Sequence[Type]:
        return [StridedType(self.dtype)]


@op
class Fill(Access):
    """Start to copy the box of a tile from `corner` on. Elements outside the array are `padding`.

    `places` takes an int32 coordinate for each axis, and yields its int64 position in the array.
    If the fill `is_aligned`, positions follow each other, and the destination's phase is certain.
    """

    array: Value
    destination: Value
    padding: Value
    places: Region
    corner: tuple[int, ...]
    shape: Shape
    is_aligned: bool

    reads, check_bounds, order, scope = True, True, MemoryOrder.WEAK, MemoryScope.NONE

    def must_stay(self) -> bool:
        return True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class AwaitFills(Op):
    """The tiles can be read after this, and the arrays that filled them written."""

    tiles: Values

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class ReadBox(Op):
    """Coordinate `i` of an axis is read at `shift + corner + i * step`, for `i` below `length`.

    `shifts` are int32 scalars. `shape` exceeds `lengths` once it is padded.
    """

    source: Value
    shifts: Values
    corner: tuple[int, ...]
    steps: tuple[int, ...]
    lengths: Shape
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.source.dtype, self.shape)]
