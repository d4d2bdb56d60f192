"""The ops that reduce and scan tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tile.errors import TileTypeError
from tile.ir.core import Execution, Op, Region, Values, op
from tile.ir.types import TileType, Type
from tile.ops.pointwise import Elementwise
from tile.ops.rounding import NumpyArray


class Fold(Op):
    """Combine N tiles of one shape along an axis.

    `combine` takes the N earlier scalars, then the N later ones, and yields N. It is associative
    and holds only pointwise ops and literals, though it may use scalars from outside.
    `identities` are N scalars that leave any operand unchanged. Unless the fold `is_builtin`,
    that is only the user's word, and no result depends on them.
    """

    tiles: Values
    identities: Values
    combine: Region
    axis: int
    is_builtin: bool

    def lanes(self) -> Iterator[tuple[Values, Values]]:
        """For each tile: the values that hold its partial results, and those that flow in."""
        count, arguments = len(self.tiles), self.combine.arguments
        for k, result in enumerate(self.results):
            sources = self.tiles[k], self.combine.yields[k], self.identities[k]
            yield (result, arguments[k], arguments[count + k]), sources

    def step(self, lane: int) -> str:
        """The one function that combines the tile number `lane`, if there is only one."""
        made, own = self.combine.yields[lane].op, self.combine.arguments[lane :: len(self.tiles)]
        if isinstance(made, Elementwise) and set(made.inputs) == set(own):
            return made.function.name
        return ""

    def _check(self) -> None:
        scalars = [TileType(tile.dtype) for tile in self.tiles]
        signature = (*self.combine.arguments, *self.combine.yields, *self.identities)
        if [value.type for value in signature] != scalars * 4:
            raise TileTypeError("the function and the identities must have the tiles' dtypes")
        if len({tile.shape for tile in self.tiles}) != 1:
            raise TileTypeError("tiles that are combined together must have one shape")

    def _inputs(self, run: Execution) -> list[NumpyArray]:
        """The tiles, with the axis first."""
        return [np.moveaxis(run[tile], self.axis, 0) for tile in self.tiles]

    def _combined(
        self, run: Execution, tiles: list[NumpyArray], earlier: slice, later: slice
    ) -> list[NumpyArray]:
        """Run `combine` on many pairs at once."""
        arguments = [tile[part] for part in (earlier, later) for tile in tiles]
        return [np.broadcast_to(x, arguments[0].shape) for x in run.call(self.combine, *arguments)]


@op
class Reduce(Fold):
    """The axis stays, with extent 1. Operands keep their order unless `commutes`."""

    tiles: Values
    identities: Values
    combine: Region
    axis: int
    commutes: bool
    is_builtin: bool = False

    def result_types(self) -> Sequence[Type]:
        self._check()
        shape = list(self.tiles[0].shape)
        shape[self.axis] = 1
        return [TileType(tile.dtype, tuple(shape)) for tile in self.tiles]

    def reference(self, run: Execution) -> Sequence[Any]:
        tiles = self._inputs(run)
        while paired := len(tiles[0]) // 2 * 2:
            pairs = self._combined(run, tiles, slice(0, paired, 2), slice(1, paired, 2))
            tiles = [
                np.concatenate([new, old[paired:]]) for new, old in zip(pairs, tiles, strict=True)
            ]
        return [np.moveaxis(tile, 0, self.axis) for tile in tiles]


@op
class Scan(Fold):
    """An inclusive scan. With `reverse` it starts at the far end, which then counts as earlier."""

    tiles: Values
    identities: Values
    combine: Region
    axis: int
    reverse: bool
    is_builtin: bool = False

    def result_types(self) -> Sequence[Type]:
        self._check()
        return [tile.type for tile in self.tiles]

    def reference(self, run: Execution) -> Sequence[Any]:
        order = slice(None, None, -1 if self.reverse else 1)
        tiles, reach = [tile[order] for tile in self._inputs(run)], 1
        while reach < len(tiles[0]):
            pairs = self._combined(run, tiles, slice(-reach), slice(reach, None))
            tiles = [
                np.concatenate([old[:reach], new]) for new, old in zip(pairs, tiles, strict=True)
            ]
            reach *= 2
        return [np.moveaxis(tile[order], 0, self.axis) for tile in tiles]
