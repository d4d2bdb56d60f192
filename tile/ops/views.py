"""Operations that rearrange the elements of tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.ir.core import Execution, Op, Value, op
from tile.ir.types import Shape, TileType, Type


class View(Op):
    """An op whose result holds elements of `x`, at places that the shapes alone decide."""

    x: Value


@op
class Reshape(View):
    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, self.shape)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.reshape(run[self.x], self.shape)]


@op
class Permute(View):
    x: Value
    axes: tuple[int, ...]

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, tuple(self.x.shape[axis] for axis in self.axes))]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.transpose(run[self.x], self.axes)]


@op
class Broadcast(View):
    """Stretch axes of extent 1. `x` is a scalar, or has the rank of `shape`."""

    x: Value
    shape: Shape

    def result_types(self) -> Sequence[Type]:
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
        return [TileType(self.x.dtype, self.index.shape)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.take(run[self.x], run[self.index], mode="clip")]
