"""Emits the handing over of rings from one team to the other, which waits at its own barrier."""

from __future__ import annotations

from tile.dtypes import int32
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.rings import cursor_of
from tile.lowering.emit.threads import FIRST_TURN_BARRIER
from tile.lowering.emit.words import Variable, Word, uniform
from tile.lowering.ops.rings import HandOver, TakeOver
from tile.lowering.target import WARP


def _places(context: Context, team: Word) -> list[tuple[Variable, Word]]:
    """The cursor of each ring, and where it is left for a team."""
    rings, size = context.module.plan.rings, int32.itemsize
    buffer: Buffer = context.state(
        HandOver,
        lambda: context.threads.memory.permanent(context.role.teams * len(rings) * size, size),
    )
    first = buffer.address.word + team * (len(rings) * size)
    return [(cursor_of(context, x, is_writer=False), first + i * size) for i, x in enumerate(rings)]


def _hand_over(context: Context, when: str) -> None:
    threads, writer, other = context.threads, context.writer, context.threads.team ^ 1
    for cursor, address in _places(context, other):
        packing.store(
            "shared", address, 0, int32, [cursor.get().name], writer.all_of(when, threads.is_first)
        )
    writer.ptx(f"bar.arrive $0, {2 * threads.warps * WARP};", other + FIRST_TURN_BARRIER, when=when)


def start_teams(context: Context) -> None:
    if context.role.teams > 1 and context.module.plan.rings:
        _hand_over(context, context.threads.team.equals(1))


@emit_op.register
def _hand_over_unless(op: HandOver, context: Context) -> None:
    _hand_over(context, context.writer.pure(f"xor i1 {context.scalar(op.unless)}, true"))


@emit_op.register
def _take_over(op: TakeOver, context: Context) -> None:
    threads = context.threads
    context.writer.ptx(
        f"bar.sync $0, {2 * threads.warps * WARP};", threads.team + FIRST_TURN_BARRIER
    )
    for cursor, address in _places(context, threads.team):
        cursor.set(
            uniform(threads.word(packing.load("shared", address, 0, int32, 1)[0]), context.target)
        )
