"""Tiles made from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.dtypes import DType, int32
from tile.ir.builder import emit
from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import TileType, Type


@op
class Literal(Op):
    """A constant scalar. It is held as its bits, so that -0.0 and NaN compare as they should."""

    bits: int
    dtype: DType

    @property
    def array(self) -> Any:
        return np.array(self.bits, f"u{self.dtype.itemsize}").view(self.dtype.numpy)

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtype)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [self.array]


def literal(number: Any, dtype: DType) -> Value:
    """Emit a number that `dtype` can hold."""
    return emit(Literal(int(np.array(number, dtype.numpy).view(f"u{dtype.itemsize}")), dtype))


@op
class Iota(Op):
    """The int32 vector 0, 1, ..., size - 1."""

    size: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32, (self.size,))]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.arange(self.size, dtype=np.int32)]
