"""Emits the writing and reading of the tiles whose boxes are views."""

from __future__ import annotations

from functools import partial

from tile.ir.core import Value
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.ops.strided import ReadBox, ToStrided
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.schedule.strides import shift_divisor, written_vectors


def buffer_of(context: Context, tile: Value) -> Buffer:
    size = context.strides[tile].size
    buffer: Buffer = context.state(tile, lambda: context.threads.memory.scratch(size, VECTOR_BYTES))
    return buffer


@emit_op.register
def _to_strided(op: ToStrided, context: Context) -> None:
    threads, layout, strides = (
        context.threads,
        context.held_layout(op.x),
        context.strides[op.result],
    )
    elements, buffer = context.tile(op.x, layout), buffer_of(context, op.result)
    threads.touch(buffer, writes=True)
    own, offsets = (
        buffer.address.word + threads.sum(layout, strides.weight),
        strides.offsets(layout),
    )
    for group in written_vectors(strides, layout):
        vector = [elements[register] for register in group]
        packing.store(
            "shared", own, offsets[group[0]], op.x.dtype, vector, threads.is_owner(layout)
        )


@emit_op.register
def _read_box(op: ReadBox, context: Context) -> None:
    """Threads read whole vectors, and remember them: other boxes are likely to overlap this one."""
    threads, layout, dtype = context.threads, context.layouts[op.result], op.result.dtype
    strides, buffer = context.strides[op.source], buffer_of(context, op.source)
    box = strides.box(op.corner, op.steps)
    size = box.vector_bytes(layout, shift_divisor(op, strides, context.facts))
    own = buffer.address.word + threads.sum(layout, box.weight)
    for shift, step in zip(op.shifts, strides.steps, strict=True):
        own += context.word(shift) * step
    context.once_for(op.source, "visible", partial(threads.make_visible, buffer))
    threads.touch(buffer, writes=False)

    def element(offset: int) -> str:
        first, within = offset - offset % size, offset % size // dtype.itemsize
        read = partial(packing.load, "shared", own, first, dtype, size // dtype.itemsize)
        return context.writer.once((op.source, own.name, first, size), read)[within]

    context.define(op.result, list(map(element, box.offsets(layout))))
