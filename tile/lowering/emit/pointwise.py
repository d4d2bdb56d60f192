"""Emits pointwise ops on tiles that are held in registers."""

from __future__ import annotations

from tile.dtypes import bfloat16, bool_, int32
from tile.ir.core import Value
from tile.lowering.analysis.sharing import representatives
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.fields import Element, Origins
from tile.lowering.emit.packed import Packer, works_in_pairs
from tile.lowering.emit.scaled_float4 import float4_fields, scale_float4
from tile.lowering.emit.writer import Writer
from tile.lowering.passes.building import is_call, is_plain_call
from tile.ops.pointwise import Cast, Pointwise


def _counted(op: Pointwise) -> tuple[Value, Value] | None:
    """The tiles of `count + condition`."""
    if is_call(op.result, "add") and op.result.dtype is int32 and op.result.shape:
        count, step = op.operands
        if isinstance(step.op, Cast) and step.op.x.dtype is bool_:
            return count, step.op.x
    return None


def _plus_one_if(writer: Writer, count: str, condition: str) -> str:
    """One instruction. Left to itself, ptxas adds into a second register, selects and moves."""
    arguments = f"i32 {count}", f"i1 {condition}"
    return writer.asm("@$2 add.s32 $0, $0, 1;", "=r,0,b", *arguments, result="i32", pure=True)


@emit_op.register
def _pointwise(op: Pointwise, context: Context) -> None:
    writer, layout = context.writer, context.layouts[op.result]
    if context.threads.loop_depth and (counted := _counted(op)):
        columns = zip(*(context.tile(tile, layout) for tile in counted), strict=True)
        context.define(op.result, [_plus_one_if(writer, *column) for column in columns])
        return
    operands = [context.tile(operand, layout) for operand in op.operands]
    origins = context.state(Origins, lambda: Origins(writer, context.layouts, context.facts))
    packer = Packer(writer, context.target, origins)
    has_pairs = layout.registers % 2 == 0 and works_in_pairs(op, context.target)

    if has_pairs and op.result.dtype is bfloat16 and is_plain_call(op.result, "mul"):
        values = [Element(x, op.operands[0], op, i) for i, x in enumerate(operands[0])]
        if fields := float4_fields(origins, values, operands[1]):
            context.define(op.result, scale_float4(writer, packer, fields, operands[1]))
            return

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
