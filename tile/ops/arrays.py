"""The ops that measure arrays and make views of them. None touches an element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tile.dtypes import DType, int32, int64
from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import ArrayType, ListType, TileType, Type


@op
class Extent(Op):
    array: Value
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.array.array_type.index_dtype)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.array(run[self.array].shape[self.axis], self.result.dtype.numpy)]


@op
class Stride(Op):
    """The distance in bytes between neighbours along an axis."""

    array: Value
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int64)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.array(run[self.array].strides[self.axis], np.int64)]


class DerivedArray(Op):
    """An op whose result is memory of its operand `array`."""

    array: Value


@op
class SliceArray(DerivedArray):
    """Elements `start` to `stop` of an axis. The int64 bounds are clamped like this:

    start = min(max(start, 0), extent);  stop = min(max(stop, start), extent)
    """

    array: Value
    start: Value
    stop: Value
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [self.array.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        start, stop = (max(int(run[bound]), 0) for bound in (self.start, self.stop))
        return [run[self.array][(slice(None),) * self.axis + (slice(start, stop),)]]


@op
class RawArray(DerivedArray):
    """The memory from an array's base on, as a contiguous vector. Only for unchecked accesses."""

    array: Value

    def result_types(self) -> Sequence[Type]:
        return [ArrayType(self.array.dtype, 1, int64)]

    def reference(self, run: Execution) -> Sequence[Any]:
        array = run[self.array]
        reach = sum(max(0, (n - 1) * s) for n, s in zip(array.shape, array.strides, strict=True))
        count = reach // array.itemsize + 1 if array.size else 0
        return [_restrided(array, (count,), (array.itemsize,))]


@op
class FieldArray(DerivedArray):
    """A leaf field of an array of records, `offset` bytes into each.

    The field's own axes, with constant extents and byte strides, follow those of the array.
    """

    array: Value
    dtype: DType
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    time_unit: str = ""  # of a date or a time span, such as "s"

    def result_types(self) -> Sequence[Type]:
        records = self.array.array_type
        return [ArrayType(self.dtype, records.rank + len(self.extents), records.index_dtype)]

    def reference(self, run: Execution) -> Sequence[Any]:
        records = run[self.array]
        layout_only: Any = {"names": ["f"], "formats": [self.dtype.numpy], "offsets": [self.offset]}
        first = records.view(np.dtype(layout_only | {"itemsize": records.itemsize}))["f"]
        return [_restrided(first, first.shape + self.extents, first.strides + self.strides)]


def _restrided(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """`as_strided`, which on its own loses padding and the dtypes that NumPy lacks."""
    return as_strided(array.view(f"V{array.itemsize}"), shape, strides).view(array.dtype)


@op
class EmptyArray(Op):
    """An array with no elements. It stands in on paths where a variable is not set."""

    type: ArrayType

    def result_types(self) -> Sequence[Type]:
        return [self.type]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.zeros((0,) * self.type.rank, self.type.dtype.numpy)]


@op
class ListLength(Op):
    array: Value

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.array(len(run[self.array]), np.int32)]


@op
class ListItem(DerivedArray):
    """An item of a list of arrays, by an int64 index. One outside the list has extents of 0."""

    array: Value
    index: Value

    def result_types(self) -> Sequence[Type]:
        assert isinstance(self.array.type, ListType)
        return [self.array.type.item]

    def reference(self, run: Execution) -> Sequence[Any]:
        items, index = run[self.array], int(run[self.index])
        if 0 <= index < len(items):
            return [items[index]]
        return [items[0][(*[slice(0)] * items[0].ndim, ...)]]
