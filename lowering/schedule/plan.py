"""What the scheduler may do, and what it hands to the emitter."""

from __future__ import annotations

from dataclasses import dataclass

from tile.lowering.ops.rings import Ring
from tile.lowering.schedule.roles import Role
from tile.lowering.target import WARP


@dataclass(frozen=True)
class Options:
    """What the schedule may spend shared memory on. Each is given up in turn if it does not fit."""

    bulk_stores: bool = True
    overlap: bool = True
    rings: bool = True


@dataclass(frozen=True)
class Plan:
    roles: list[Role]  # the consumers and then their producer, or one role that does it all
    rings: list[Ring]
    is_persistent: bool
    blocks_may_wait: bool  # for each other
    options: Options

    @property
    def threads(self) -> int:
        return sum(role.warps + role.idle_warps for role in self.roles) * WARP
