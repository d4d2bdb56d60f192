"""Makes each launched block walk many of the user's blocks.

Blocks are unordered, so this is always legal. A producer then loads the next block's tiles while
the consumers finish the last one. It also works out which block is next, which takes divisions,
and posts the answer to them:

    producer                                    consumers
    position = the launched block's number      ids = receive()
    repeat, until it is past the end:           repeat, until it is past the end:
        post(the ids at position)                   work
        work;  position = the next                  ids = receive()
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int32, uint32
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.facts import LARGEST_BLOCK_ID
from tile.lowering.layouts.shared import dense
from tile.lowering.ops.grid import BlockLoop, DrawPosition, LaunchRegister
from tile.lowering.ops.rings import Copier, Post, Publish, ReadPost, Receive, Release, Reserve, Ring
from tile.lowering.ops.shared import SharedType
from tile.lowering.schedule.order import GRID_AXES, Order
from tile.lowering.schedule.roles import Role
from tile.ops.control import BlockCount, BlockId, If
from tile.ops.creation import literal
from tile.ops.pointwise import Cast, apply
from tile.passes.dead_code import remove_dead_code


def make_persistent(roles: Sequence[Role], order: Order) -> list[Ring]:
    """Wrap each role in the loop over blocks, and give the rings that this adds."""
    if len(roles) == 1:
        _lead(roles[0].function, order, None)
        return []
    message = SharedType(int32, dense((4,), int32.itemsize))
    mailbox = Ring("block numbers", [message], [Copier.POST], least_slots=2)
    consumer, producer = roles
    _lead(producer.function, order, mailbox)
    _follow(consumer.function, mailbox)
    return [mailbox]


def _lead(function: Function, order: Order, mailbox: Ring | None) -> None:
    work, function.body.ops = function.body.ops, []
    with appending_to(function.body.ops):
        counts = [emit(Cast(emit(BlockCount(axis)), uint32)) for axis in GRID_AXES]
        total = apply("mul", apply("mul", counts[0], counts[1]), counts[2])
        last = apply("sub", total, literal(1, uint32))
        first, resident = (emit(LaunchRegister(name)) for name in ("ctaid.x", "nctaid.x"))
        with new_region(TileType(uint32)) as body:
            (position,) = body.arguments
            exists = apply("less", position, total)
            ids = order.emit_ids(apply("minimum", position, last), counts, total, resident)
            if mailbox:
                message = Post(mailbox, (*ids, emit(Cast(exists, int32))))
                for op in (Reserve(mailbox), message, Publish(mailbox)):
                    append(op)
            block = _block(work, ids)
            with appending_to(block.ops):
                following = apply("add", position, resident)
                if order.is_uneven:
                    following = emit(DrawPosition(resident, last, following))
            block.yields = (following,)
            body.yields = (exists, emit(If(exists, block, Region(yields=(position,)))))
        append(BlockLoop((first,), body))
    remove_dead_code(function)


def _follow(function: Function, mailbox: Ring) -> None:
    """The loop ends with its test, or ptxas for sm_80 would no longer trust warps to converge."""

    def collect() -> Values:
        *ids, flag = append(ReadPost(emit(Receive(mailbox)), len(GRID_AXES) + 1)).results
        append(Release(mailbox))
        return apply("not_equal", flag, literal(0, int32)), *ids

    work, function.body.ops = function.body.ops, []
    with appending_to(function.body.ops):
        _, *ids = collect()
        with new_region(*(each.type for each in ids)) as body:
            body.ops += _block(work, body.arguments).ops
            body.yields = collect()
        append(BlockLoop(tuple(ids), body))
    remove_dead_code(function)


def _block(work: list[Op], ids: Sequence[Value]) -> Region:
    """The work of the block that has these ids."""
    with new_region() as region:
        # These change nothing, but the rings were planned on the facts that a `BlockId` has.
        least, most = literal(0, int32), literal(LARGEST_BLOCK_ID, int32)
        bounded = [apply("minimum", apply("maximum", each, least), most) for each in ids]
    region.ops += work
    rewrite(region, lambda op: [bounded[op.axis]] if isinstance(op, BlockId) else None)
    return region
