"""Matrix products on a chosen engine, and the waits and turns around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from tile.ir.core import Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.shared import shape_of


class Engine(Enum):
    WARPGROUP = "wgmma"
    WARP = "mma.sync"
    SCALAR = "multiply-adds"


@dataclass(frozen=True)
class PendingType(TileType):
    """A tile that tensor cores may still be writing.

    Only an `Await` may take it, or another product as its accumulator. A loop may carry it.
    """

    def __str__(self) -> str:
        return f"pending {super().__str__()}"


@op
class Product(Op):
    """An `Mma` with its engine and layout chosen. Its operands may end up in shared memory."""

    a: Value
    b: Value
    acc: Value
    engine: Engine
    layout: Layout
    sums_outside: bool = False  # of the tensor cores, which add float8 with too few bits
    depth: int = 0  # if not all of K: so much from its start
    is_held_step: bool = False  # the rest of an earlier product: see `fragments.py`
    subtracts: bool = False  # from `acc`, where it would add to it

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.acc.dtype, self.acc.shape)]

    @property
    def has_own_operands(self) -> bool:
        """Whether each warp multiplies matrices of a batch that no other warp needs."""
        batch, warp = shape_of(self.b)[:-2], self.layout.warp
        is_apart = all(not x.is_copy and x.axis < len(batch) and batch[x.axis] > 1 for x in warp)
        return self.engine is Engine.WARP and bool(warp) and is_apart


@op
class Fragments(Op):
    """One step of a shared operand, from `start` along `axis`, as `mma.sync` wants it."""

    x: Value
    axis: int
    start: int
    layout: Layout
    whole: Layout  # in which the product reads the operand

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.x.dtype, self.layout.shape)]


@op
class StartProduct(Product):
    """Issue a product that runs in the background. Products finish in the order of issue."""

    def result_types(self) -> Sequence[Type]:
        return [PendingType(self.acc.dtype, self.acc.shape)]


def is_asynchronous(op: Op | None) -> bool:
    return isinstance(op, Product) and op.engine is Engine.WARPGROUP


@op
class AsPending(Op):
    """A finished tile, as the start of a sum that a loop keeps in flight."""

    x: Value

    def result_types(self) -> Sequence[Type]:
        return [PendingType(self.x.dtype, self.x.shape)]


@op
class Await(Op):
    """Wait until all but the latest `pending` products are done, and pass their results on."""

    accumulators: Values
    pending: int
    stays_late: bool = False  # the work before it is meant to overlap the products

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return [TileType(value.dtype, value.shape) for value in self.accumulators]


@op
class Complete(Op):
    """Have these tiles computed by now, so that what they are made from frees its registers."""

    tiles: Values

    has_effect = True

    def result_types(self) -> Sequence[Type]:
        return []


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
