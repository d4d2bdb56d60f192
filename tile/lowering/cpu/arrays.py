"""The ops that measure the grid and arrays, and make views of arrays."""

from __future__ import annotations

from dataclasses import replace

from tile.ir.types import ArrayType
from tile.lowering.cpu.buffers import Buffer
from tile.lowering.cpu.context import Context, StridedArray, emit_op
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.vectors import Vector, element_of
from tile.ops.arrays import (
    EmptyArray,
    Extent,
    FieldArray,
    ListItem,
    ListLength,
    RawArray,
    SliceArray,
    Stride,
)
from tile.ops.control import BlockCount, BlockId, LaunchDependents, StreamK
from tile.ops.debug import AssumeDivisible


def read_array(words: Vector, type: ArrayType) -> tuple[Vector, ...]:
    """An array's address, extents and strides, from a launch or the table of a list."""
    elements = ["ptr", *["i64"] * (2 * type.rank)]
    return tuple((words + k * WORD_BYTES).load(element) for k, element in enumerate(elements))


@emit_op.register
def _grid(op: BlockId | BlockCount, context: Context) -> None:
    numbers = context.block if isinstance(op, BlockId) else context.grid
    context.registers[op.result] = (numbers[op.axis].resized("i32"),)


@emit_op.register
def _advice_for_gpus(op: LaunchDependents | StreamK, context: Context) -> None:
    """A launch on the CPU has no waves, and has ended before the next is made."""


@emit_op.register
def _assume(op: AssumeDivisible, context: Context) -> None:
    context.registers[op.result] = context.registers[op.x]


@emit_op.register
def _extent(op: Extent, context: Context) -> None:
    extent = context.array(op.array).extents[op.axis]
    context.registers[op.result] = (extent.resized(element_of(op.result.dtype)),)


@emit_op.register
def _stride(op: Stride, context: Context) -> None:
    context.registers[op.result] = (context.array(op.array).elements.strides[op.axis],)


@emit_op.register
def _slice(op: SliceArray, context: Context) -> None:
    elements, extents = context.array(op.array)
    start = context.scalar(op.start).call("smax", 0).call("smin", extents[op.axis])
    stop = context.scalar(op.stop).call("smax", start).call("smin", extents[op.axis])
    moved = replace(elements, address=elements.address + start * elements.strides[op.axis])
    shortened = (*extents[: op.axis], stop - start, *extents[op.axis + 1 :])
    context.registers[op.result] = StridedArray(moved, shortened).words


@emit_op.register
def _raw(op: RawArray, context: Context) -> None:
    code, (elements, extents) = context.code, context.array(op.array)
    reach, itemsize = code.constant(0), code.constant(op.array.dtype.itemsize)
    for extent, stride in zip(extents, elements.strides, strict=True):
        reach += ((extent - 1) * stride).call("smax", 0)
    has_elements = code.every(*(extent > 0 for extent in extents))
    count = has_elements.select(reach.apply("udiv", itemsize) + 1, 0)
    context.registers[op.result] = elements.address, count, itemsize


@emit_op.register
def _field(op: FieldArray, context: Context) -> None:
    constant, (records, extents) = context.code.constant, context.array(op.array)
    strides = (*records.strides, *map(constant, op.strides))
    elements = Buffer(records.address + op.offset, strides, op.dtype)
    context.registers[op.result] = StridedArray(
        elements, (*extents, *map(constant, op.extents))
    ).words


@emit_op.register
def _empty(op: EmptyArray, context: Context) -> None:
    somewhere = context.scratch.take(op.type.dtype.itemsize, context.now, context.now)
    context.registers[op.result] = somewhere, *[context.code.constant(0)] * (2 * op.type.rank)


@emit_op.register
def _length(op: ListLength, context: Context) -> None:
    length, _ = context.registers[op.array]
    context.registers[op.result] = (length.resized("i32"),)


@emit_op.register
def _item(op: ListItem, context: Context) -> None:
    (length, table), index = context.registers[op.array], context.scalar(op.index)
    type, is_inside = op.result.array_type, index.test("ult", length)
    row = table + is_inside.select(index, 0) * ((1 + 2 * type.rank) * WORD_BYTES)
    address, *words = read_array(row, type)
    extents = (is_inside.select(extent, 0) for extent in words[: type.rank])
    context.registers[op.result] = address, *extents, *words[type.rank :]
