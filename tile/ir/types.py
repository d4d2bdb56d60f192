"""The types of IR values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile.dtypes import DType, int32

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Type:
    """What an IR value holds. The back end adds types of its own."""

    dtype: DType


@dataclass(frozen=True)
class TileType(Type):
    """A tile with a constant shape. A scalar is a tile of shape `()`."""

    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


@dataclass(frozen=True)
class ArrayType(Type):
    """A view of global memory: a base address, and an extent and a byte stride per axis."""

    rank: int
    index_dtype: DType = int32

    def __str__(self) -> str:
        return f"array<{self.dtype}, rank {self.rank}>"


@dataclass(frozen=True)
class ListType(Type):
    """A list of arrays, whose length is known only at run time."""

    item: ArrayType

    def __str__(self) -> str:
        return f"list<{self.item}>"
