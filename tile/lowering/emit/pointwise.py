"""Emits pointwise ops on tiles that are held in registers."""

from __future__ import annotations

from tile.lowering.analysis.sharing import representatives
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.fields import Origins
from tile.lowering.emit.packed import Packer, works_in_pairs
from tile.ops.pointwise import Pointwise


@emit_op.register
def _pointwise(op: Pointwise, context: Context) -> None:
    writer, layout = context.writer, context.layouts[op.result]
    operands = [context.tile(operand, layout) for operand in op.operands]
    origins = context.state(Origins, lambda: Origins(writer, context.layouts, context.facts))
    packer = Packer(writer, context.target, origins)
    has_pairs = layout.registers % 2 == 0 and works_in_pairs(op, context.target)

    def inputs(register: int) -> tuple[str, ...]:
        return tuple(operand[register] for operand in operands)

    def packed(register: int) -> str | None:
        if not has_pairs:
            return packer.single(op, inputs(register), register) if layout.shape else None
        first = register - register % 2
        low, high = inputs(first), inputs(first + 1)
        pair = writer.once((op, low, high), lambda: packer.pair(op, low, high, first) or ())
        return pair[register % 2] if pair else None

    def element(register: int) -> str:
        name = packed(register) or context.compute(op, inputs(register))
        origins.record(name, op, inputs(register), register)
        return name

    context.define(op.result, list(map(element, representatives(op.result, layout, context.facts))))
