"""Emits a kernel's parameters, and the ops on arrays as values."""

from __future__ import annotations

from tile.dtypes import bool_, int64
from tile.ir.core import Value
from tile.ir.types import ArrayType, ListType
from tile.lowering.emit import packing
from tile.lowering.emit.context import ArrayInRegisters, Context, emit_op
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.words import Word
from tile.lowering.program import AddressSlot, ExtentSlot, ScalarSlot, Slot, StrideSlot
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


def bind_parameters(context: Context) -> None:
    def word(slot: Slot) -> Word:
        return context.threads.word(context.module.parameter(slot), "i64")

    for i, value in enumerate(context.function.parameters):
        if isinstance(value.type, ArrayType):
            extents = tuple(word(ExtentSlot(i, axis, int64)) for axis in range(value.type.rank))
            strides = tuple(word(StrideSlot(i, axis)) for axis in range(value.type.rank))
            _define(context, value, ArrayInRegisters(word(AddressSlot(i)), extents, strides))
        elif isinstance(value.type, ListType):
            context.arrays[value] = ArrayInRegisters(
                word(AddressSlot(i)), (word(ExtentSlot(i, 0, int64)),), ()
            )
        elif context.facts[value].is_exactly(1):
            context.define(value, ["1"])
        else:
            name = context.module.parameter(ScalarSlot(i, value.dtype))
            if value.dtype is bool_:
                name = context.writer.value(f"icmp ne i8 {name}, 0")
            elif context.facts[value].low == 1:
                context.writer.call(
                    "void",
                    "llvm.assume",
                    f"i1 {context.threads.word(name, llvm_type(value.dtype)) > 0}",
                )
            context.define(value, [name])


def _define(context: Context, value: Value, array: ArrayInRegisters) -> None:
    """Define an array, with its contiguous axis's stride as a constant."""
    contiguous = context.facts.array(value).contiguous_axis
    strides = (
        s.like(value.dtype.itemsize) if axis == contiguous else s
        for axis, s in enumerate(array.strides)
    )
    context.arrays[value] = array._replace(strides=tuple(strides))


@emit_op.register
def _extent(op: Extent | ListLength, context: Context) -> None:
    extent = context.arrays[op.array].extents[op.axis if isinstance(op, Extent) else 0]
    extent = extent.to(llvm_type(op.result.dtype))
    context.writer.call("void", "llvm.assume", f"i1 {extent >= 0}")
    context.define(op.result, [extent.name])


@emit_op.register
def _stride(op: Stride, context: Context) -> None:
    context.define(op.result, [context.arrays[op.array].strides[op.axis].name])


@emit_op.register
def _slice(op: SliceArray, context: Context) -> None:
    base, extents, strides = context.arrays[op.array]
    start = context.word(op.start).clamp(0, extents[op.axis])
    length = context.word(op.stop).clamp(start, extents[op.axis]) - start
    extents = tuple(length if axis == op.axis else n for axis, n in enumerate(extents))
    _define(context, op.result, ArrayInRegisters(base + start * strides[op.axis], extents, strides))


@emit_op.register
def _field(op: FieldArray, context: Context) -> None:
    base, extents, strides = context.arrays[op.array]
    extents += tuple(map(base.like, op.extents))
    _define(
        context,
        op.result,
        ArrayInRegisters(base + op.offset, extents, strides + tuple(map(base.like, op.strides))),
    )


@emit_op.register
def _raw(op: RawArray, context: Context) -> None:
    base = context.arrays[op.array].base
    _define(context, op.result, ArrayInRegisters(base, (base.like(2**62),), (base.like(0),)))


@emit_op.register
def _empty(op: EmptyArray, context: Context) -> None:
    zero = context.threads.word(0, "i64")
    context.arrays[op.result] = ArrayInRegisters(
        zero, (zero,) * op.type.rank, (zero,) * op.type.rank
    )


@emit_op.register
def _list_item(op: ListItem, context: Context) -> None:
    table, (length,), _ = context.arrays[op.array]
    rank = op.result.array_type.rank
    columns = range(1 + 2 * rank)
    index = context.word(op.index)
    exists = index.test("ult", length)  # as unsigned, a negative index is too large
    row = table + index.where(exists, 0) * (len(columns) * int64.itemsize)
    base, *rest = (
        table.like(packing.load("global", row, i * int64.itemsize, int64, 1)[0]) for i in columns
    )
    extents = tuple(extent.where(exists, 0) for extent in rest[:rank])
    _define(context, op.result, ArrayInRegisters(base, extents, tuple(rest[rank:])))
