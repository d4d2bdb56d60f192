"""Parts a kernel into a producer, which fills the rings, and consumers, which do the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tile.ir.core import Function, Op, Region
from tile.ir.rewrite import clone_function
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.ops.rings import Copier, Producing, Ring
from tile.lowering.target import REGISTER_FILE, WARP, WARPGROUP, Target
from tile.passes.dead_code import remove_dead_code


@dataclass(frozen=True)
class Role:
    """Consecutive warps that run one function."""

    name: str
    function: Function
    first_warp: int
    warps: int
    idle_warps: int = 0  # launched only to give up their registers
    registers: int | None = None  # per thread, if they differ from the launch's

    def __str__(self) -> str:
        registers = f" with {self.registers} registers a thread" if self.registers else ""
        return f"{self.name}: {self.warps} warp{'s' * (self.warps > 1)}{registers}"


def split_roles(
    function: Function, rings: Sequence[Ring], warps: int, target: Target
) -> list[Role]:
    if not rings:
        return [Role("compute", function, 0, warps)]
    producer = clone_function(function)
    dependences = Dependences(producer)
    filling = [op for op in producer.body.walk() if isinstance(op, Producing)]
    needed = dependences.needed_for((), filling)
    _keep(producer, lambda op: op in needed or not op.must_stay())
    _keep(function, lambda op: not isinstance(op, Producing))

    only_tma = all(copier is Copier.TMA for ring in rings for copier in ring.copiers)
    active = 1 if only_tma else min(warps, WARPGROUP)
    if not target.is_hopper or warps < 2 * WARPGROUP:
        return [Role("consumer", function, 0, warps), Role("producer", producer, warps, active)]
    # Registers move between whole warpgroups, in eights.
    pool = REGISTER_FILE // WARP // (warps + WARPGROUP) // 8 * 8 * (warps + WARPGROUP)
    spare = (40 if only_tma else 72) if warps == 2 * WARPGROUP else 32 if only_tma else 56
    share = (pool - spare * WARPGROUP) // warps // 8 * 8
    return [
        Role("consumer", function, 0, warps, registers=share),
        Role("producer", producer, warps, active, WARPGROUP - active, registers=spare),
    ]


def _keep(function: Function, wanted: Callable[[Op], bool]) -> None:
    """Drop the other ops with effects, and then all that only they needed."""

    def filter_region(region: Region) -> None:
        region.ops = list(filter(wanted, region.ops))
        for op in region.ops:
            for inner in op.regions:
                filter_region(inner)

    filter_region(function.body)
    remove_dead_code(function)
