"""Small pieces of IR that several passes need."""

from __future__ import annotations

from tile.ir.builder import emit
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.ops.creation import Iota, literal
from tile.ops.views import Broadcast, Reshape


def splat(number: float, like: Value) -> Value:
    """A tile of one number, with the type of `like`."""
    scalar = literal(number, like.dtype)
    return emit(Broadcast(scalar, like.shape)) if like.shape else scalar


def coordinates(shape: Shape, axis: int) -> Value:
    """The int32 tile of each element's coordinate along an axis."""
    line = tuple(extent if each == axis else 1 for each, extent in enumerate(shape))
    return emit(Broadcast(emit(Reshape(emit(Iota(shape[axis])), line)), shape))
