"""Tiles, as kernels see them."""

from __future__ import annotations

from tile.builtin import Proxy
from tile.dtypes import DType
from tile.ir.core import Value
from tile.ir.types import Shape


class Tile(Proxy):
    """An immutable block of values with a constant shape and dtype. A scalar has shape `()`."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<tile {self.value.type}>"
