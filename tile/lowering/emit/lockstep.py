"""Emits the rings whose warps both fill and read them, and meet at a barrier for each slot."""

from __future__ import annotations

from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import InFlight, Use
from tile.lowering.emit.unfinished import unfinished_copies
from tile.lowering.emit.words import Variable
from tile.lowering.ops.rings import Commit, Copier, Receive, Release, Reserve


def _take_next(op: Reserve | Receive, context: Context, when: str = "true") -> None:
    if op.ring.most_slots == 1:
        context.define(op.result, ["0"])
        return
    cursor: Variable = context.state(
        (op.ring, isinstance(op, Reserve)), lambda: Variable(context.writer)
    )
    slot, slots = cursor.get(), context.threads.memory.rings[op.ring].slots.word
    cursor.set((slot + 1).where(slot + 1 < slots, 0).where(when, slot))
    context.define(op.result, [slot.name])


def _copies_in_background(context: Context) -> bool:
    rings = context.module.plan.rings
    return any(ring.is_lockstep and Copier.ASYNC in ring.copiers for ring in rings)


def reserve(op: Reserve, context: Context) -> None:
    """That takes a barrier only if none has come since the last `Release`."""
    context.threads.touch(op.ring, writes=True, commutes_as="fill")
    _take_next(op, context, *map(context.scalar, op.when))


@emit_op.register
def _commit(op: Commit, context: Context) -> None:
    unfinished_copies(context).finish()
    if _copies_in_background(context):
        context.writer.ptx("cp.async.commit_group;")


def receive(op: Receive, context: Context) -> None:
    if Copier.ASYNC in op.ring.copiers:
        context.writer.ptx(f"cp.async.wait_group {op.pending};")
    if not op.joins_next:
        context.threads.barrier()
    _take_next(op, context)


def release(op: Release, context: Context) -> None:
    context.threads.record(InFlight(Use(op.ring, writes=False)))
