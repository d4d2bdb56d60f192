"""What the scheduler hands to the emitter."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile.ir.printer import format_function
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences, is_loaded
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SharedLayout
from tile.lowering.ops.rings import Ring
from tile.lowering.ops.shared import SharedType, ToShared
from tile.lowering.program import Demands, Specialisation
from tile.lowering.schedule.bins import Bins
from tile.lowering.schedule.roles import Role
from tile.lowering.schedule.routes import choose_routes
from tile.lowering.schedule.strides import choose_strides
from tile.lowering.target import WARP, Target


def _briefly(value: object) -> str:
    """Layouts in words, since their digits would fill the screen."""
    if isinstance(value, SharedType):
        value = value.layout
    if isinstance(value, SharedLayout):
        swizzle = f", {value.swizzle_bytes}-byte swizzle" if value.swizzle else ""
        return f"<{list(value.shape)} along axis {value.minor_axis}{swizzle}>"
    return f"<{value}>" if isinstance(value, Layout) else repr(value)


class Analysis:
    """What is known of a role's final function, and how its accesses are made."""

    def __init__(self, role: Role, specialisation: Specialisation, target: Target) -> None:
        self.facts = Facts(role.function, specialisation)
        self.layouts = Layouts(role.function, self.facts, role.warps)
        self.dependences = Dependences(role.function)
        self.routes = choose_routes(self.dependences, self.facts, self.layouts, role.warps, target)
        self.strides = choose_strides(role.function, self.facts, self.layouts)


@dataclass(frozen=True)
class Plan:
    roles: list[Role]  # the consumers first
    analyses: dict[str, Analysis]  # by role
    rings: list[Ring]
    is_persistent: bool
    blocks_may_wait: bool  # for each other
    blocks_per_sm: int | None  # that ptxas must leave registers for; with None it guesses
    demands: Demands
    bins: list[Bins]
    neighbours: tuple[int, ...]  # along each axis of the grid, if they share their loads

    @property
    def blocks_in_cluster(self) -> int:
        return math.prod(self.neighbours) * self.demands.blocks_in_cluster

    @property
    def threads(self) -> int:
        return sum(role.launched_warps for role in self.roles) * WARP

    @property
    def is_starved(self) -> bool:
        """Whether a ring in a loop has been given a single slot, unasked."""
        return not self.demands.stages and any(x.in_loop and x.slots == 1 for x in self.rings)

    @property
    def lacks_rings(self) -> bool:
        """Whether a tile that is loaded only reaches shared memory by way of registers."""
        ops = self.roles[0].function.body.walk()
        return any(isinstance(op, ToShared) and is_loaded(op.x) for op in ops)

    def role(self, name: str) -> Role:
        return next(role for role in self.roles if role.name == name)

    def __str__(self) -> str:
        rings = (
            f"{ring}: {ring.slots} slots of {ring.slot_bytes} bytes, "
            f"from {ring.writer} to {' and '.join(ring.readers)}"
            for ring in self.rings
        )
        routes = {op: x for each in self.analyses.values() for op, x in each.routes.items()}
        roles = (f"\n{x}\n{format_function(x.function, _briefly, routes)}" for x in self.roles)
        return "\n".join([*rings, *roles]).lstrip()
