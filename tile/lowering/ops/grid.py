"""A persistent kernel's walk over the user's grid."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import uint32
from tile.ir.core import Op, Value, op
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
