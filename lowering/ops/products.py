"""Matrix products on a chosen engine, and the waits and turns around them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from tile.ir.core import Op, Value, Values, op
from tile.ir.types import Type
from tile.lowering.layouts.registers import Layout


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
