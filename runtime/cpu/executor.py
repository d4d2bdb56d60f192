"""Runs a kernel's IR on the CPU, one block after another. It is the reference for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from tile.errors import TileError
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType

Triple = tuple[int, int, int]


class Block:
    """One running block: the `Execution` that each op's `reference` sees."""

    def __init__(self, block: Triple, grid: Triple) -> None:
        self.block = block
        self.grid = grid
        self.values: dict[Value, Any] = {}

    def __getitem__(self, value: Value) -> Any:
        return self.values[value]

    def step(self, op: Op) -> Sequence[Any]:
        return op.reference(self)

    def call(self, region: Region, *arguments: Any) -> Sequence[Any]:
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            try:
                self.values.update(zip(op.results, self.step(op), strict=True))
            except TileError as error:
                error.loc = error.loc or op.loc
                raise
        return [self.values[value] for value in region.yields]


def execute(
    function: Function,
    grid: Sequence[int],
    arguments: Sequence[Any],
    start: Callable[[Triple, Triple], Block] = Block,
) -> None:
    """Run every block of the grid. An argument is a NumPy array, a list of them or a scalar."""
    width, height, depth = (*grid, 1, 1, 1)[:3]
    with np.errstate(all="ignore"):
        inputs = [
            np.array(argument, each.dtype.numpy) if isinstance(each.type, TileType) else argument
            for each, argument in zip(function.parameters, arguments, strict=True)
        ]
        for z, y, x in product(range(depth), range(height), range(width)):
            start((x, y, z), (width, height, depth)).call(function.body, *inputs)
