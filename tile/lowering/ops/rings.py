"""Queues in shared memory, from the role that writes them to the roles that read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from tile.dtypes import int32
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.lowering.layouts.patterns import Pattern
from tile.lowering.ops.shared import FromShared, SharedType
from tile.lowering.program import MAX_SLOTS, TensorMapSlot
from tile.ops.memory import AtomicKind, Gather, Load

CONSUMER, PRODUCER, STORER = "consumer", "producer", "storer"
NO_SLOT = -1


class Copier(Enum):
    TMA = "TMA"
    ASYNC = "cp.async"
    PLAIN = "ordinary loads"
    POST = "one thread's store"


@dataclass(eq=False, repr=False)
class Ring:
    """A queue of slots. Each use of a slot may put other tiles in it, by any of the `copiers`."""

    name: str
    slot_bytes: int
    alignment: int
    copiers: frozenset[Copier]
    writer: str = PRODUCER
    readers: tuple[str, ...] = (CONSUMER,)
    in_loop: bool = False
    feeds_wgmma: bool = False  # which reads through the asynchronous proxy
    is_read_by_threads: bool = False  # whose reads, unlike those of `wgmma`, TMA could overtake
    is_lockstep: bool = False  # the readers fill it, and meet at barriers: see `multistage.py`
    blocks: int = 1  # that go round it in step, as their producers write to each other's slots
    least_slots: int = 1  # the most that a reader holds at one time
    most_slots: int = MAX_SLOTS  # unless more are demanded
    slots: int = 0  # chosen last, from the space left

    def __repr__(self) -> str:
        return self.name


class RingOp(Op):
    """An op whose order among the other roles' matters."""

    ring: Ring

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


class Filling(RingOp):
    """An op that the ring's writer runs."""


@op
class Reserve(Filling):
    """Wait until the next slot is empty, and give its number. TMA will bring so many bytes."""

    ring: Ring
    tma_bytes: int = 0
    when: Values = ()  # in lockstep, a condition without which no slot is taken

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]


@op
class SlotCount(Op):
    """How many slots a ring has. That is chosen last."""

    ring: Ring

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]


@op
class SlotTile(Op):
    """The tile that lies `offset` bytes into a slot."""

    slot: Value
    ring: Ring
    offset: int
    type: SharedType

    def result_types(self) -> Sequence[Type]:
        return [self.type]


class Copy(Filling):
    """A read of global memory into a tile of the reserved slot."""

    destination: Value

    def must_stay(self) -> bool:
        return True


@op
class CopyBoxes(Copy, Load):
    """By TMA. If the map has a clipped axis, elements from the one of `ends` on read as zero."""

    ends: Values = field(kw_only=True)
    destination: Value = field(kw_only=True)
    slot: Value = field(kw_only=True)
    ring: Ring = field(kw_only=True)
    tensor_map: TensorMapSlot = field(kw_only=True)
    common_axes: tuple[int, ...] = field(default=(), kw_only=True)  # of the grid: a multicast


@op
class AcquireMap(Filling):
    """Make TMA read the map of a list's item afresh. It may remember another launch's."""

    array: Value
    ring: Ring
    tensor_map: TensorMapSlot


@op
class CopyTile(Copy, Load):
    """By the writer's threads. If it has a condition, it goes on until the next `Commit`."""

    when: Values = field(kw_only=True, default=())
    destination: Value = field(kw_only=True)
    ring: Ring = field(kw_only=True)
    copier: Copier = field(kw_only=True)
    access: Pattern = field(kw_only=True)


@op
class CopyGathered(Copy, Gather):
    destination: Value = field(kw_only=True)
    ring: Ring = field(kw_only=True)
    copier: Copier = field(kw_only=True)
    access: Pattern = field(kw_only=True)


@op
class WriteSlot(Filling):
    """Put a tile from registers in the reserved slot."""

    x: Value
    destination: Value
    ring: Ring


@op
class ReadMessage(RingOp, FromShared):
    """A tile that another role wrote, which this one uses in place of computing it."""

    ring: Ring

    def result_types(self) -> Sequence[Type]:
        return FromShared.result_types(self)


@op
class StoreBoxes(RingOp):
    """Store a slot's tile by TMA, and wait until that has read it. See `BulkStore`."""

    array: Value
    offsets: Values
    source: Value
    ring: Ring
    tensor_map: TensorMapSlot
    reduction: AtomicKind | None
    peers: str | None


@op
class Settle(Filling):
    """Finish the role's accesses to these alias groups, so that the readers' copies follow them."""

    ring: Ring
    groups: frozenset[int]


@op
class Post(Filling):
    """Put up to four int32 scalars in the reserved slot."""

    scalars: Values
    destination: Value
    ring: Ring


@op
class ReadPost(Op):
    x: Value
    count: int

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)] * self.count


@op
class Publish(Filling):
    """Let the slot count as full once its copies have landed."""

    slot: Value
    ring: Ring


@op
class Commit(Filling):
    """For a ring in lockstep, in place of `Publish`: close a group of copies, even an empty one."""

    ring: Ring


@op
class Receive(RingOp):
    """Wait until the next slot is full, and give its number."""

    ring: Ring
    joins_next: bool = False  # the wait is left to the next `Receive`, which tests both at once
    pending: int | None = None  # in lockstep, how many later groups of copies may be in flight

    def result_types(self) -> Sequence[Type]:
        return [TileType(int32)]


@op
class Release(RingOp):
    """Hand a slot back. A role releases a ring's slots in the order in which it received them."""

    slot: Value
    ring: Ring
    may_be_none: bool = False  # the slot may be `NO_SLOT`


@op
class TakeOver(Op):
    """Wait until the other team hands over the rings, and go on in each from where that stopped."""

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class HandOver(Op):
    unless: Value

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []
