"""What the executor works out about a kernel before it runs the first block."""

from __future__ import annotations

import math
from functools import cache

from tile.enums import MemoryOrder
from tile.ir.core import Op, Region, Value
from tile.ir.types import TileType
from tile.ops.assembly import InlinePtx
from tile.ops.control import Repeat
from tile.ops.memory import Access
from tile.passes.polling import steering_positions

_SMALL_TILE = 1024  # elements; forgetting one would cost more than it saves


class Outline:
    def __init__(self, body: Region) -> None:
        # The large tiles that are not needed after an op, or after a region has yielded.
        self.dead_after: dict[Op | Region, list[Value]] = {}
        self.may_wait: set[Op] = set()  # the `while` loops, and the ops around them
        self.polls: set[Op] = set()  # the ops with a read that other blocks' writes must reach
        self.steering = cache(steering_positions)
        self._survey(body)

    def _survey(self, region: Region) -> set[Value]:
        """Returns the values from outside the region that it uses."""
        last_uses: dict[Value, Op | Region] = dict.fromkeys(region.arguments, region)
        own = set(region.arguments)
        for op in region.ops:
            own.update(op.results)
            last_uses.update(dict.fromkeys((*op.operands, *op.results), op))
            if isinstance(op, InlinePtx):
                op.reference_body()  # so that one with none is refused before anything is written
            if isinstance(op, Repeat):
                self.may_wait.add(op)
            if isinstance(op, Access) and op.reads and op.order is not MemoryOrder.WEAK:
                self.polls.add(op)
            for inner in op.regions:
                last_uses.update(dict.fromkeys(self._survey(inner), op))
                for kind in (self.may_wait, self.polls):
                    if not kind.isdisjoint(inner.ops):
                        kind.add(op)
        last_uses.update(dict.fromkeys(region.yields, region))
        for value in own:
            if isinstance(value.type, TileType) and math.prod(value.shape) > _SMALL_TILE:
                self.dead_after.setdefault(last_uses[value], []).append(value)
        return last_uses.keys() - own
