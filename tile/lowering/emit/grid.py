"""Emits where a block is in the grid, and its signal to the next kernel."""

from __future__ import annotations

from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.words import special_register
from tile.lowering.ops.grid import LaunchRegister, TeamNumber
from tile.lowering.program import GridSlot
from tile.lowering.target import Feature
from tile.ops.control import BlockCount, BlockId, LaunchDependents


def _id_register(context: Context, axis: int) -> str:
    """A cluster stands for one of the user's blocks."""
    unit = "cluster" if context.module.plan.demands.blocks_in_cluster > 1 else "cta"
    return f"{unit}id.{'xyz'[axis]}"


@emit_op.register
def _block_id(op: BlockId, context: Context) -> None:
    context.define(
        op.result, [special_register(context.writer, _id_register(context, op.axis)).name]
    )


@emit_op.register
def _block_count(op: BlockCount, context: Context) -> None:
    if context.module.plan.is_persistent:
        count = context.module.parameter(GridSlot(op.axis))
    else:
        count = special_register(context.writer, f"n{_id_register(context, op.axis)}").name
    context.define(op.result, [count])


@emit_op.register
def _launch_register(op: LaunchRegister, context: Context) -> None:
    context.define(op.result, [special_register(context.writer, op.name).name])


@emit_op.register
def _team_number(op: TeamNumber, context: Context) -> None:
    context.define(op.result, [context.threads.team.name])


@emit_op.register
def _launch_dependents(op: LaunchDependents, context: Context) -> None:
    if context.target.has(Feature.EARLY_LAUNCH):
        context.writer.ptx("griddepcontrol.launch_dependents;")
