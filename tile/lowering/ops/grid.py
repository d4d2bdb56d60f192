"""A persistent kernel's walk over the user's grid."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int32, uint32
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.ops.control import Repeat


@op
class BlockLoop(Repeat):
    """A loop whose trips are the user's blocks, and so need no order among themselves."""


@op
class LaunchRegister(Op):
    """A special register of the real launch, such as "ctaid.x"."""

    name: str

    def result_types(self) -> Sequence[Type]:
        return [TileType(uint32)]


@op
class TeamNumber(Op):
    def result_types(self) -> Sequence[Type]:
        return [TileType(uint32)]


@op
class DrawPosition(Op):
    """The next position from `first` on that no block has taken. Those past `last` end the walk.

    A launch that has a block for every position gets `otherwise`, and uses no counter.
    """

    first: Value
    last: Value
    otherwise: Value

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return [TileType(uint32)]


@op
class Cut(Op):
    """Which of a loop's `trips` are to be done: 0 is all, n the first n, and -n those from n on.

    The walk decides, as it does a block's ids. It cuts nothing unless `trips` is positive, and
    there are `slots` for all the launched blocks.
    """

    trips: Value
    slots: Value

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]


@op
class Suspend(Op):
    """Leave tiles for the next launched block, in this one's slot of the workspace."""

    workspace: Value
    tiles: Values

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class Resume(Op):
    """Wait for the tiles that the launched block before has left, and give them."""

    workspace: Value
    types: tuple[TileType, ...]

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return self.types
