"""The op that reads a table of constants, which is part of the compiled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tile.dtypes import DType, int32
from tile.errors import TileTypeError
from tile.ir.core import Value, op
from tile.ir.types import TileType, Type
from tile.ops.pointwise import Pointwise
from tile.ops.rounding import NumpyArray


class Table:
    """A vector of constants. Tables of the same bits are equal."""

    def __init__(self, items: NumpyArray, dtype: DType) -> None:
        self.dtype = dtype
        self.data = items.astype(dtype.numpy, copy=False).tobytes()
        self.items = np.frombuffer(self.data, dtype.numpy)

    @cached_property
    def digest(self) -> str:
        import hashlib  # slow to load, and few kernels have a table

        return hashlib.sha256(self.data).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and (self.dtype, self.data) == (other.dtype, other.data)

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"<{self.items.size} of {self.dtype}, {self.digest}>"


@op
class Lookup(Pointwise):
    """The items of `table` at the int32 positions `index`, which are clamped."""

    index: Value
    table: Table

    def result_types(self) -> Sequence[Type]:
        if self.index.dtype is not int32:
            raise TileTypeError(f"positions in a table must be int32, not {self.index.dtype}")
        return [TileType(self.table.dtype, self.index.shape)]

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        return np.asarray(np.take(self.table.items, inputs[0], mode="clip"))
