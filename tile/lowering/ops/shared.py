"""Tiles in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tile.ir.core import Op, Value, op
from tile.ir.types import Shape, TileType, Type
from tile.lowering.layouts.shared import SharedLayout


@dataclass(frozen=True)
class SharedType(Type):
    """A tile in shared memory."""

    layout: SharedLayout

    def __str__(self) -> str:
        return f"shared {self.dtype}{list(self.layout.shape)}"


def shared_layout(value: Value) -> SharedLayout:
    assert isinstance(value.type, SharedType)
    return value.type.layout


def shape_of(value: Value) -> Shape:
    return value.type.layout.shape if isinstance(value.type, SharedType) else value.shape


@op
class ToShared(Op):
    x: Value
    layout: SharedLayout

    def result_types(self) -> Sequence[Type]:
        return [SharedType(self.x.dtype, self.layout)]


@op
class FromShared(Op):
    x: Value

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, shape_of(self.x))]


@op
class SharedView(Op):
    """The same bytes from `offset` on, as a transposed or reshaped tile, or a piece of one."""

    x: Value
    layout: SharedLayout
    offset: int = 0

    def result_types(self) -> Sequence[Type]:
        return [SharedType(self.x.dtype, self.layout)]
