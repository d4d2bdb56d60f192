"""Makes each launched block walk many of the user's blocks.

Blocks are unordered, so this is always legal. A producer then loads the next block's tiles while
the consumers finish the last one. It also works out which block is next, which takes divisions,
and posts the answer to them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile.dtypes import int32
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.simplify import remove_dead_code
from tile.ir.types import TileType
from tile.lowering.layouts.shared import dense
from tile.lowering.schedule.ops import (
    BlockLoop,
    Copier,
    LaunchRegister,
    Post,
    Publish,
    ReadPost,
    Receive,
    Release,
    Reserve,
    Ring,
    SharedType,
)
from tile.lowering.schedule.order import GRID_AXES, Order
from tile.lowering.schedule.roles import Role
from tile.ops.control import BlockCount, BlockId
from tile.ops.creation import literal
from tile.ops.pointwise import apply

Ids = Sequence[Value]


def make_persistent(roles: Sequence[Role], order: Order) -> list[Ring]:
    """Wrap each role in the loop over blocks, and give the rings that this adds."""
    if len(roles) == 1:
        _wrap(roles[0].function, order, lambda ids: ids)
        return []
    message = SharedType(int32, dense((4,), int32.itemsize))
    mailbox = Ring("block numbers", [message], [Copier.POST], least_slots=2)

    def post(ids: Ids) -> Ids:
        for op in (Reserve(mailbox), Post(mailbox, tuple(ids)), Publish(mailbox)):
            append(op)
        return ids

    def collect(ids: Ids) -> Ids:
        received = append(ReadPost(emit(Receive(mailbox)), len(ids))).results
        append(Release(mailbox))
        return received

    for role, exchange in zip(roles, (collect, post), strict=True):
        _wrap(role.function, order, exchange)
    return [mailbox]


def _wrap(function: Function, order: Order, exchange: Callable[[Ids], Ids]) -> None:
    work, function.body.ops = function.body.ops, []
    with appending_to(function.body.ops):
        counts = [emit(BlockCount(axis)) for axis in GRID_AXES]
        total = apply("mul", apply("mul", counts[0], counts[1]), counts[2])
        first, resident = (emit(LaunchRegister(name)) for name in ("ctaid.x", "nctaid.x"))
        with new_region(TileType(int32)) as body:
            ids = exchange(order.emit_ids(body.arguments[0], counts, total, resident))
            # The mask changes nothing, but shows the facts pass that an id is not negative.
            ids = [apply("bitwise_and", each, literal(2**31 - 1, int32)) for each in ids]
        append(BlockLoop(first, total, resident, (), body))
    body.ops += work

    def use_ids(op: Op) -> Sequence[Value] | None:
        return [ids[op.axis]] if isinstance(op, BlockId) else None

    rewrite(body, use_ids)
    remove_dead_code(function)
