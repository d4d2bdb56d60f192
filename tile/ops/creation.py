"""The ops that make tiles from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.dtypes import DType, Kind, bfloat16, float8_e8m0fnu, float32, int32
from tile.ir.builder import emit
from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import TileType, Type


@op
class Literal(Op):
    """A constant scalar. It is held as its bits, so that -0.0 and NaN compare as they should."""

    bits: int
    dtype: DType

    # ml_dtypes is slow to load, so the literals that most kernels have are coded without it.
    @classmethod
    def of(cls, number: Any, dtype: DType) -> Literal:
        """The literal for a number that `dtype` can hold."""
        if isinstance(number, float) and dtype is bfloat16:
            return cls(cls.of(number, float32).bits >> 16, dtype)
        if isinstance(number, int | float) and float(number).hex() == (0.0).hex():
            return cls(0, dtype)
        if type(number) is int and dtype.kind in Kind.INTEGER and number in dtype.integers:
            return cls(number % (1 << dtype.bitwidth), dtype)
        return cls(int(np.array(number, dtype.numpy).view(f"u{dtype.itemsize}")), dtype)

    @property
    def number(self) -> bool | int | float:
        if self.dtype.kind not in Kind.ANY_FLOAT:
            if self.dtype.kind is Kind.BOOL:
                return bool(self.bits)
            is_negative = self.bits not in self.dtype.integers
            return self.bits - (1 << self.dtype.bitwidth) if is_negative else self.bits
        if self.dtype is bfloat16:
            return Literal(self.bits << 16, float32).number
        return float(self.array) if self.bits or self.dtype is float8_e8m0fnu else 0.0

    @property
    def array(self) -> Any:
        return np.array(self.bits, f"u{self.dtype.itemsize}").view(self.dtype.numpy)

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtype)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [self.array]


def literal(number: Any, dtype: DType) -> Value:
    """Emit a number that `dtype` can hold."""
    return emit(Literal.of(number, dtype))


@op
class Iota(Op):
    """The int32 vector 0, 1, ..., size - 1."""

    size: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32, (self.size,))]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.arange(self.size, dtype=np.int32)]
