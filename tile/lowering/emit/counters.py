"""The counter from which a persistent kernel draws its uneven blocks.

Each launch borrows one from the table of `claims`. Its first block claims it, and the last draw
frees it.
"""

from __future__ import annotations

from tile.dtypes import uint32
from tile.lowering.emit.claims import (
    ENTRIES,
    claim_entry,
    entry_address,
    find_entry,
    free_entry,
    launch_key,
)
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import through_shared
from tile.lowering.emit.words import Variable, special_register, uniform
from tile.lowering.ops.grid import DrawPosition
from tile.lowering.program import GridSlot

_COUNT_OFFSET = 8  # in an entry


def _has_blocks_left(context: Context) -> str:
    """Whether the user's grid is larger than the launch. If it is not, nothing is drawn."""
    x, y, z = (context.threads.word(context.module.parameter(GridSlot(i))) for i in range(3))
    return x * y * z > special_register(context.writer, "nctaid.x")


def borrow_counter(context: Context) -> None:
    """For the role that starts out waiting for its first tiles, where this costs no time."""
    roles, threads, writer = context.module.plan.roles, context.threads, context.writer
    if context.function is not roles[0].function or not any(
        isinstance(op, DrawPosition) for role in roles for op in role.function.body.walk()
    ):
        return

    is_first_block = special_register(writer, "ctaid.x").equals(0)
    writer.branch(
        writer.all_of(is_first_block, threads.team.equals(0), _has_blocks_left(context)),
        lambda: claim_entry(context, launch_key(context)),
    )


@emit_op.register
def _draw_position(op: DrawPosition, context: Context) -> None:
    """Each of the user's blocks ends with one draw, so the last draw wraps the count to zero."""
    threads, writer, layout = context.threads, context.writer, context.layouts[op.result]
    has_blocks_left, last = _has_blocks_left(context), context.word(op.last)
    known = Variable(writer)  # the entry plus ENTRIES, once it has been found
    writer.branch(
        writer.all_of(has_blocks_left, known.get().equals(0)),
        lambda: known.set(find_entry(context, launch_key(context)) + ENTRIES),
    )
    address, draws = (
        entry_address(context, known.get()),
        writer.all_of(has_blocks_left, threads.is_first),
    )
    drawn = writer.ptx(
        "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;",
        address + _COUNT_OFFSET,
        last,
        updates=[threads.word(0).typed],  # in the other lanes, which `uniform` then ignores
        when=draws,
    )
    is_last = writer.all_of(draws, last.equals(last.like(drawn[0])))
    free_entry(context, address, is_last, "release")
    if threads.warps > 1:
        drawn = through_shared(threads, uint32, drawn, layout, layout)
    position = uniform(threads.word(drawn[0]), context.target) + context.word(op.first)
    context.define(op.result, [position.where(has_blocks_left, context.word(op.otherwise)).name])
