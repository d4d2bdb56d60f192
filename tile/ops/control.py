"""The ops for the grid, branches and loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tile.dtypes import int32
from tile.ir.core import Execution, Op, Region, Value, Values, op
from tile.ir.types import TileType, Type


@op
class BlockId(Op):
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.array(run.block[self.axis], np.int32)]


@op
class BlockCount(Op):
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]

    def reference(self, run: Execution) -> Sequence[Any]:
        return [np.array(run.grid[self.axis], np.int32)]


@op
class LaunchDependents(Op):
    """Allow the stream's next kernel to start, if that was launched to start early."""

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        return []


@op
class StreamK(Op):
    """Advice: the last blocks may be done in two parts, which meet in this array."""

    array: Value

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []

    def reference(self, run: Execution) -> Sequence[Any]:
        return []


class Control(Op):
    """An op that steers values in and out of its regions."""

    def merges(self) -> Iterator[tuple[Values, Values]]:
        """For each result: the values that hold it along the way, and those that flow in."""
        raise NotImplementedError

    def steering(self) -> Values:
        """The scalars that decide which regions run, and how often."""
        raise NotImplementedError


@op
class If(Control):
    """Run one of two regions, which yield values of the same types."""

    condition: Value
    then: Region
    otherwise: Region

    def result_types(self) -> Sequence[Type]:
        return [value.type for value in self.then.yields]

    def arm(self, run: Execution) -> Region:
        return self.then if run[self.condition] else self.otherwise

    def reference(self, run: Execution) -> Sequence[Any]:
        return run.call(self.arm(run))

    def merges(self) -> Iterator[tuple[Values, Values]]:
        for result, *arms in zip(
            self.results, self.then.yields, self.otherwise.yields, strict=True
        ):
            yield (result,), tuple(arms)

    def steering(self) -> Values:
        return (self.condition,)


class Loop(Control):
    """A body that takes the carried values as its last arguments, and yields them last too."""

    initial: Values
    body: Region

    @property
    def carried(self) -> Values:
        return self.body.arguments[len(self.body.arguments) - len(self.initial) :]

    @property
    def updated(self) -> Values:
        return self.body.yields[len(self.body.yields) - len(self.initial) :]

    def result_types(self) -> Sequence[Type]:
        return [value.type for value in self.initial]

    def merges(self) -> Iterator[tuple[Values, Values]]:
        columns = zip(self.carried, self.results, self.initial, self.updated, strict=True)
        for carried, result, initial, updated in columns:
            yield (carried, result), (initial, updated)


@op
class For(Loop):
    """Python's `range`, except that a step of 0 makes no trips. The index never wraps.

    The bounds share one dtype, int32 or int64. The body's first argument is the index.
    """

    start: Value
    stop: Value
    step: Value
    initial: Values
    body: Region

    @property
    def index(self) -> Value:
        return self.body.arguments[0]

    def indices(self, run: Execution) -> Iterator[Any]:
        start, stop, step = (int(run[bound]) for bound in self.steering())
        for index in range(start, stop, step) if step else ():
            yield np.array(index, self.index.dtype.numpy)

    def reference(self, run: Execution) -> Sequence[Any]:
        carried: Sequence[Any] = [run[value] for value in self.initial]
        for index in self.indices(run):
            carried = run.call(self.body, index, *carried)
        return carried

    def steering(self) -> Values:
        return self.start, self.stop, self.step


@op
class Repeat(Loop):
    """Run the body once, then again for as long as the first value that it yields is true."""

    initial: Values
    body: Region

    def reference(self, run: Execution) -> Sequence[Any]:
        again, carried = True, [run[value] for value in self.initial]
        while again:
            again, *carried = run.call(self.body, *carried)
        return carried

    def steering(self) -> Values:
        return self.body.yields[:1]
