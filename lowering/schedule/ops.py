"""The ops that only a scheduled kernel has. They have no meaning on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from tile.dtypes import int32, uint32
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import Shape, TileType, Type
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, SharedLayout
from tile.ops.control import Repeat
from tile.ops.memory import Gather, Load


@dataclass(frozen=True)
class SharedType(Type):
    """A tile in shared memory."""

    layout: SharedLayout

    def __str__(self) -> str:
        return f"shared {self.dtype}{list(self.layout.shape)}"


def shared_layout(value: Value) -> SharedLayout:
    assert isinstance(value.type, SharedType)
    return value.type.layout


def shape_of(value: Value) -> Shape:
    return value.type.layout.shape if isinstance(value.type, SharedType) else value.shape


@op
class ToShared(Op):
    x: Value
    layout: SharedLayout

    def result_types(self) -> Sequence[Type]:
        return [SharedType(self.x.dtype, self.layout)]


@op
class FromShared(Op):
    x: Value

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, shape_of(self.x))]


@op
class SharedView(Op):
    """The same bytes, as a transposed or reshaped tile."""

    x: Value
    layout: SharedLayout

    def result_types(self) -> Sequence[Type]:
        return [SharedType(self.x.dtype, self.layout)]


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


class Engine(Enum):
    WARPGROUP = "wgmma"
    WARP = "mma.sync"
    SCALAR = "multiply-adds"


@op
class Product(Op):
    """An `Mma` with its engine and layout chosen. `b` is in shared memory, and `a` may be.

    A `wgmma` product only starts the work. Its result may go nowhere but into another product
    as the accumulator, or round a loop, until an `Await` has passed it on.
    """

    a: Value
    b: Value
    acc: Value
    engine: Engine
    layout: Layout

    def result_types(self) -> Sequence[Type]:
        return [self.acc.type]


@op
class Await(Op):
    """Wait until all but the latest `pending` products are done, and pass their results on."""

    accumulators: Values
    pending: int
    stays_late: bool = False  # the work before it is meant to overlap the products

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return [value.type for value in self.accumulators]


def is_asynchronous(op: Op | None) -> bool:
    return isinstance(op, Product) and op.engine is Engine.WARPGROUP


@op
class TakeTurn(Op):
    """Wait until the warpgroup before this one has passed the turn. The first starts with it."""

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


@op
class PassTurn(Op):
    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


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
class DrawPosition(Op):
    """The next position from `first` on that no block has taken. Those past `last` end the walk.

    A launch that has no counter gets `otherwise`.
    """

    first: Value
    last: Value
    otherwise: Value

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return [TileType(uint32)]
