"""The ops that rearrange the elements of tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from tile.dtypes import int32
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Execution, Op, Value, Values, op
from tile.ir.types import Shape, TileType, Type


class View(Op):
    """An op whose result holds elements of `x`, at places that the shapes alone decide."""

    x: Value


@op
class Reshape(View):
    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        size = self.x.tile_type.size
        if math.prod(self.shape) != size:
            raise TileTypeError(
                f"cannot reshape {self.x.shape} to {self.shape}: "
                f"they have {size} and {math.prod(self.shape)} elements"
            )
        return [TileType(self.x.dtype, self.shape)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.reshape(run[self.x], self.shape)]


@op
class Permute(View):
    x: Value
    axes: tuple[int, ...]

    def result_types(self) -> Sequence[Type]:
        if sorted(self.axes) != list(range(len(self.x.shape))):
            raise TileTypeError(f"axes {self.axes} must name each axis of {self.x.type} once")
        return [TileType(self.x.dtype, tuple(self.x.shape[axis] for axis in self.axes))]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.transpose(run[self.x], self.axes)]


@op
class Broadcast(View):
    """Stretch axes of extent 1. `x` is a scalar, or has the rank of `shape`."""

    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        if len(self.x.shape) not in (0, len(self.shape)) or not stretches(self.x.shape, self.shape):
            raise TileTypeError(f"the shape {self.x.shape} cannot be broadcast to {self.shape}")
        return [TileType(self.x.dtype, self.shape)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.broadcast_to(run[self.x], self.shape)]


@op
class Take(Op):
    """Element `p` of the result is element `index[p]` of `x` flattened. The index is clamped.

    `index` is an int32 tile of any shape. Where it is computed from constants alone, the back end
    works out at compile time which thread holds what, and often moves nothing.
    """

    x: Value
    index: Value

    def result_types(self) -> Sequence[Type]:
        if self.index.dtype is not int32:
            raise TileTypeError(f"positions in a tile must be int32, not {self.index.dtype}")
        return [TileType(self.x.dtype, self.index.shape)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.take(run[self.x], run[self.index], mode="clip")]


@op
class TakeBox(Take):
    """A `Take` that says what its index is: a slice of `x`, with the same rank.

    Coordinate `i` of an axis is read at `start + i * step`, clamped. `starts` are int32 scalars.
    """

    starts: Values
    steps: tuple[int, ...]


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else emit(Reshape(x, shape))


def permuted(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(range(len(x.shape))) else emit(Permute(x, axes))


@lru_cache(maxsize=1024)
def stretches(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(old in (1, new) for old, new in pairs)


def with_rank(x: Value, rank: int) -> Value:
    """Put axes of extent 1 in front, as broadcasting does."""
    return reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)


@lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    from_the_end = zip_longest(*map(reversed, shapes), fillvalue=1)
    common = tuple(max(extents) for extents in from_the_end)[::-1]
    if not all(stretches(shape, common) for shape in shapes):
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise TileTypeError(f"the shapes {listed} cannot be broadcast together")
    return common


def broadcast(value: Value, shape: Shape) -> Value:
    """Stretch a value to `shape`, by NumPy's rule."""
    if not stretches(value.shape, shape):
        raise TileTypeError(f"the shape {value.shape} cannot be broadcast to {shape}")
    if value.shape:
        value = with_rank(value, len(shape))
    return value if value.shape == shape else emit(Broadcast(value, shape))


def broadcast_together(*values: Value) -> tuple[Value, ...]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return tuple(broadcast(value, shape) for value in values)
