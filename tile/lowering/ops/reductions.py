"""The reductions that end a loop over pairs, and one over elements that finish apart."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import bool_
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.ops.reductions import Reduce

COMPONENTS = 4  # an axis so short, as of x, y and z, stays within a thread


@op
class JoinWays(Reduce):
    """Combines the partial results of warps that each took a share of an axis."""


@op
class AnyOwn(Op):
    """Whether any element is `busy`, of those that this thread has of the `held` tiles."""

    busy: Value
    held: Values

    def result_types(self) -> Sequence[Type]:
        return [TileType(bool_)]
