"""Loads and stores of whole records."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile.dtypes import DType
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.core import Value, Values, op
from tile.ir.types import Shape, TileType, Type
from tile.lowering.layouts.digits import all_digits
from tile.lowering.layouts.registers import Layout, blocked
from tile.lowering.program import VECTOR_BYTES
from tile.ops.memory import Access


class FieldLayout(NamedTuple):
    dtype: DType
    offset: int
    extents: Shape
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Records:
    """A tile of records of `size` bytes, whose rows start at multiples of `alignment`."""

    shape: Shape
    size: int
    alignment: int
    fields: tuple[FieldLayout, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.size

    def coverage(self) -> NDArray[np.bool_]:
        """Which of a record's bytes belong to the fields."""
        covered = np.zeros(self.size, bool)
        for dtype, offset, extents, strides in self.fields:
            for index in np.ndindex(extents):
                start = offset + sum(i * stride for i, stride in zip(index, strides, strict=True))
                covered[start : start + dtype.itemsize] = True
        return covered

    def layout(self, warps: int) -> Layout:
        """Each thread takes enough neighbouring records to make whole vectors."""
        return blocked(
            self.shape,
            warps,
            len(self.shape) - 1,
            VECTOR_BYTES // math.gcd(self.size, VECTOR_BYTES),
        )

    def field_layout(self, shape: Shape, warps: int) -> Layout:
        """A field's own axes stay in the thread that has its record."""
        return self.layout(warps).renamed(shape, {digit: digit for digit in all_digits(self.shape)})


class RecordAccess(Access):
    """An access to records that are known to lie inside the array. `offsets` count records."""

    offsets: Values
    records: Records

    check_bounds, order, scope = False, MemoryOrder.WEAK, MemoryScope.NONE


@op
class LoadRecords(RecordAccess):
    array: Value
    offsets: Values
    records: Records

    reads = True

    def result_types(self) -> Sequence[Type]:
        return [
            TileType(field.dtype, self.records.shape + field.extents)
            for field in self.records.fields
        ]


@op
class StoreRecords(RecordAccess):
    """Bytes that belong to none of the fields are left alone."""

    array: Value
    offsets: Values
    tiles: Values
    records: Records

    writes = True

    def result_types(self) -> Sequence[Type]:
        return []
