"""The ops that only rename elements: those whose operand's coordinates are linear in their own."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tile.ir.core import Op, Value
from tile.ir.types import Shape
from tile.lowering.analysis.free import Constants
from tile.lowering.cpu.buffers import Buffer, Coordinate, Place
from tile.lowering.cpu.vectors import Code
from tile.ops.repeats import LastOfRepeats
from tile.ops.views import Broadcast, Permute, Reshape, Take

Step = tuple[int, int, int]  # an axis of the result, one of the source, and how far that moves


@dataclass(frozen=True)
class Renaming:
    """The result's first element is at `start` in the source, and the others follow by `steps`."""

    source: Value
    start: tuple[int, ...]
    steps: tuple[Step, ...]

    def place(self, code: Code, place: Place) -> Place:
        """Where some elements of the result are in the source."""
        coordinates = [Coordinate(code.constant(each)) for each in self.start]
        for axis, source_axis, distance in self.steps:
            (first, step), own = coordinates[source_axis], place.coordinates[axis]
            moved = Coordinate(first + own.first * distance, step + own.step * distance)
            coordinates[source_axis] = moved
        return Place(tuple(coordinates), place.lanes if any(x.step for x in coordinates) else 1)

    def buffer(self, source: Buffer, rank: int) -> Buffer:
        """The result, in the memory of the source."""
        code = source.address.code
        strides = [code.constant(0)] * rank
        for axis, source_axis, distance in self.steps:
            strides[axis] += source.strides[source_axis] * distance
        start = [code.constant(each) for each in self.start]
        return replace(source.moved(start), strides=tuple(strides))


def find_renaming(op: Op) -> Renaming | None:
    match op:
        case Permute(x, axes):
            return _from_the_start(x, [(axis, old, 1) for axis, old in enumerate(axes)])
        case Broadcast(x) | LastOfRepeats(_, x):  # every scatter lets its last lane win anyway
            return _from_the_start(x, [(axis, axis, 1) for axis in range(len(x.shape))])
        case Reshape(x, shape):
            return _split(x, shape)
        case Take(x, index) if (positions := Constants()[index]) is not None:
            return _sliced(x, np.clip(positions, 0, x.tile_type.size - 1))
    return None


def _from_the_start(x: Value, steps: list[Step]) -> Renaming:
    return Renaming(x, (0,) * len(x.shape), tuple(each for each in steps if x.shape[each[1]] > 1))


def _split(x: Value, shape: Shape) -> Renaming | None:
    """A reshape is linear if it only splits axes, and joins none."""
    steps = []
    for axis in (axis for axis, extent in enumerate(shape) if extent > 1):
        stride = math.prod(shape[axis + 1 :])
        old = next(k for k in range(len(x.shape)) if math.prod(x.shape[k + 1 :]) <= stride)
        distance, rest = divmod(stride, math.prod(x.shape[old + 1 :]))
        if rest or x.shape[old] % (distance * shape[axis]):
            return None
        steps.append((axis, old, distance))
    return _from_the_start(x, steps)


def _sliced(x: Value, positions: np.ndarray) -> Renaming | None:
    if x.is_scalar:
        return _from_the_start(x, [])
    grid = np.indices(positions.shape, sparse=True)
    long_axes = [axis for axis, extent in enumerate(positions.shape) if extent > 1]
    start, steps = [], []
    for old, coordinate in enumerate(np.unravel_index(positions, x.shape)):
        first = int(coordinate.flat[0])
        distances = {k: int(np.take(coordinate, 1, k).flat[0]) - first for k in long_axes}
        if np.any(coordinate != first + sum(grid[k] * n for k, n in distances.items())):
            return None
        start.append(first)
        steps += [(axis, old, distance) for axis, distance in distances.items() if distance]
    return Renaming(x, tuple(start), tuple(steps))
