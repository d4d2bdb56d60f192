"""Whether the memory that a load reads can change while its tile is needed."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict

from tile.enums import ACQUIRES, RELEASES
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu.fusion import Fusion
from tile.ops.memory import Access, Load

_ANY_GROUP = -1  # around an acquire or a release, another block may write anything


class Hazards:
    def __init__(self, facts: Facts, fusion: Fusion) -> None:
        self._facts, self._fusion = facts, fusion
        self._changes: dict[int, list[int]] = defaultdict(list)  # positions, by alias group
        for op, position in fusion.position.items():
            if isinstance(op, Access) and op.order in (*ACQUIRES, *RELEASES):
                self._changes[_ANY_GROUP].append(position)
            elif isinstance(op, Access) and op.writes:
                for group in facts.groups(op.array):
                    self._changes[group].append(position)

    def stays_unchanged(self, load: Load) -> bool:
        span = self._fusion.position[load], self._fusion.last_read(load.result)
        return all(
            bisect(self._changes[group], span[0]) >= bisect(self._changes[group], span[1])
            for group in (_ANY_GROUP, *self._facts.groups(load.array))
        )
