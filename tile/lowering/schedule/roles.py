"""Parts a kernel into roles. Each keeps its side of the rings, and whatever that needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import clone_region, rewrite
from tile.lowering.analysis.registers import LEAST_REGISTERS, consumer_registers, producer_registers
from tile.lowering.ops.rings import CONSUMER, PRODUCER, STORER, Filling, RingOp
from tile.lowering.schedule.rings import Pipelines
from tile.lowering.target import WARPGROUP
from tile.passes.dead_code import remove_dead_code

_CROWDED = 192  # registers of tiles, beyond which the consumers need all that a producer can spare


@dataclass(frozen=True)
class Role:
    """Consecutive warps that run one function."""

    name: str
    function: Function
    first_warp: int
    warps: int  # of each team
    teams: int = 1
    idle_warps: int = 0  # launched only to give up their registers
    registers: int | None = None  # per thread, if they differ from the launch's

    @property
    def launched_warps(self) -> int:
        return self.warps * self.teams + self.idle_warps

    def __str__(self) -> str:
        teams = f"{self.teams} teams of " if self.teams > 1 else ""
        registers = f" with {self.registers} registers a thread" if self.registers else ""
        return f"{self.name}: {teams}{self.warps} warp{'s' if self.warps > 1 else ''}{registers}"


def split_roles(function: Function, pipelines: Pipelines, warps: int, teams: int) -> list[Role]:
    """The consumers come first, and then each role that a ring names."""
    named = {name for ring in pipelines.rings for name in (ring.writer, *ring.readers)}
    sizes = {CONSUMER: warps, PRODUCER: pipelines.copying_warps(warps), STORER: 1}
    if named <= {CONSUMER}:
        return [Role(CONSUMER, function, 0, warps, teams)]
    roles: list[Role] = []
    for name in (name for name in sizes if name in named):
        own = _share(function, name, pipelines.received if name == PRODUCER else {})
        first = sum(role.launched_warps for role in roles)
        roles.append(Role(name, own, first, sizes[name], teams if name == CONSUMER else 1))
    return roles


def copies_by_threads(roles: Sequence[Role]) -> bool:
    return any(role.warps > 1 for role in roles[1:])


def move_registers(roles: Sequence[Role], tile_registers: float) -> list[Role]:
    """Give the consumers those that the other roles do not need. They share one warpgroup."""
    consumer, *others = roles
    spare = producer_registers(consumer.launched_warps, copies_by_threads(roles))
    if not copies_by_threads(roles) and tile_registers > _CROWDED:
        spare = LEAST_REGISTERS
    others = [replace(role, registers=spare) for role in others]
    others[-1] = replace(others[-1], idle_warps=WARPGROUP - sum(role.warps for role in others))
    return [
        replace(consumer, registers=consumer_registers(consumer.launched_warps, spare)),
        *others,
    ]


def _share(function: Function, role: str, received: Mapping[Value, Value]) -> Function:
    """A role's copy of the kernel. It uses the values that it `received` for those of others."""

    def is_own(op: Op) -> bool:
        if isinstance(op, RingOp):
            return role == op.ring.writer if isinstance(op, Filling) else role in op.ring.readers
        return role == CONSUMER or not op.must_stay()

    def drop_others(region: Region) -> None:
        region.ops = list(filter(is_own, region.ops))
        for op in region.ops:
            for inner in op.regions:
                drop_others(inner)

    copies: dict[Value, Value] = {}
    own = Function(function.name, clone_region(function.body, copies))
    drop_others(own.body)
    rewrite(own.body, lambda _: None, {copies[x]: copies[y] for x, y in received.items()})
    remove_dead_code(own)
    return own
