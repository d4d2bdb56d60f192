"""Emits where a block is in the grid, and which one a persistent kernel takes next."""

from __future__ import annotations

from tile.dtypes import uint32
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import through_shared
from tile.lowering.emit.words import special_register, uniform
from tile.lowering.ops.grid import DrawPosition, LaunchRegister
from tile.lowering.program import CounterSlot, GridSlot
from tile.ops.control import BlockCount, BlockId


@emit_op.register
def _block_id(op: BlockId, context: Context) -> None:
    context.define(op.result, [special_register(context.writer, f"ctaid.{'xyz'[op.axis]}").name])


@emit_op.register
def _block_count(op: BlockCount, context: Context) -> None:
    if context.module.plan.is_persistent:
        count = context.module.parameter(GridSlot(op.axis))
    else:
        count = special_register(context.writer, f"nctaid.{'xyz'[op.axis]}").name
    context.define(op.result, [count])


@emit_op.register
def _launch_register(op: LaunchRegister, context: Context) -> None:
    context.define(op.result, [special_register(context.writer, op.name).name])


@emit_op.register
def _draw_position(op: DrawPosition, context: Context) -> None:
    """Each of the user's blocks ends with one draw, so the last draw wraps the counter to zero."""
    threads, writer, layout = context.threads, context.writer, context.layouts[op.result]
    counter = threads.word(context.module.parameter(CounterSlot()))
    address = threads.word(context.module.counters(), "i64") + counter.to("i64") * uint32.itemsize
    drawn = writer.ptx(
        "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;",
        address,
        context.word(op.last),
        updates=[threads.word(0).typed],
        when=writer.all_of(counter >= 0, threads.is_first),
    )
    if threads.warps > 1:
        drawn = through_shared(threads, uint32, drawn, layout, layout)
    position = uniform(threads.word(drawn[0])) + context.word(op.first)
    context.define(op.result, [position.where(counter >= 0, context.word(op.otherwise)).name])
