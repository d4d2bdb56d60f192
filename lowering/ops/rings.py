"""Queues in shared memory, from a producer to its consumers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from tile.dtypes import int32
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.lowering.layouts.shared import SWIZZLE_PERIOD
from tile.lowering.ops.shared import (
    SharedType,
)
from tile.ops.memory import Gather, Load


class Copier(Enum):
    TMA = "TMA"
    ASYNC = "cp.async"
    PLAIN = "ordinary loads"
    POST = "one thread's store"


@dataclass(eq=False, repr=False)
class Ring:
    """A queue of slots in shared memory, which the producer fills and the consumers read.

    A slot holds one tile of each member. The number of slots is chosen last, from the space left.
    """

    name: str
    members: list[SharedType] = field(default_factory=list)
    copiers: list[Copier] = field(default_factory=list)
    in_loop: bool = False
    least_slots: int = 1

    def require(self, slots: int) -> None:
        """Note that the consumers hold so many slots at one time."""
        self.least_slots = max(self.least_slots, slots)

    def offset(self, member: int) -> int:
        sizes = (each.layout.bytes for each in self.members[:member])
        alignment = 1 if self.copiers == [Copier.POST] else SWIZZLE_PERIOD
        return sum(-(-size // alignment) * alignment for size in sizes)

    @property
    def slot_bytes(self) -> int:
        return self.offset(len(self.members))

    def __repr__(self) -> str:
        return self.name


class RingOp(Op):
    ring: Ring

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


class Producing(RingOp):
    """An op that the producer runs."""


@op
class Reserve(Producing):
    """Wait until the next slot is empty."""

    ring: Ring


@op
class CopyTile(Producing, Load):
    """A load into the reserved slot."""

    ring: Ring = field(kw_only=True)
    member: int = field(kw_only=True)

    def must_stay(self) -> bool:
        return True


@op
class CopyGathered(Producing, Gather):
    """A gather into the reserved slot."""

    ring: Ring = field(kw_only=True)
    member: int = field(kw_only=True)

    def must_stay(self) -> bool:
        return True


@op
class Post(Producing):
    """Put int32 scalars in the reserved slot."""

    ring: Ring
    scalars: Values


@op
class ReadPost(Op):
    x: Value
    count: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)] * self.count


@op
class Publish(Producing):
    """Let the slot count as full once its copies have landed."""

    ring: Ring


@op
class Receive(RingOp):
    """Wait until the next slot is full, and give its tiles."""

    ring: Ring

    def result_types(self) -> Sequence[Type]:
        return self.ring.members


@op
class Release(RingOp):
    """Hand back the oldest slot that is held. With `keep`, only if more than so many are."""

    ring: Ring
    keep: int | None = None
