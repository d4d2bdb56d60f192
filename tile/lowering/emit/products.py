"""Hands each matrix product to its engine, and emits those by plain multiply-adds."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind
from tile.ir.core import Value
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.mma_sync import emit_mma_sync
from tile.lowering.emit.operands import Operand, signed
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.threads import digit_sum
from tile.lowering.emit.wgmma import emit_wgmma
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import axis_digits, leading, span, without
from tile.lowering.layouts.products import COLUMNS, ROWS
from tile.lowering.ops.products import Engine, Product
from tile.lowering.ops.shared import shape_of
from tile.lowering.target import WARPGROUP

_UNROLLED_UPDATES = 1024


@emit_op.register
def _product(op: Product, context: Context) -> None:
    emitters = {
        Engine.WARPGROUP: emit_wgmma,
        Engine.WARP: emit_mma_sync,
        Engine.SCALAR: _multiply_adds,
    }
    context.define(op.result, emitters[op.engine](op, context), op.layout)
    if tile := context.shared.get(op.a):  # it is read after any barrier that `b` needed
        context.threads.touch(tile.buffer, writes=False)


def _unrolled_updates(context: Context) -> int:
    """Several products would outgrow the instruction cache, whose misses only more warps hide."""
    count = sum(isinstance(op, Product) for op in context.dependences.region)
    return _UNROLLED_UPDATES // min(
        max(count * WARPGROUP // max(context.threads.warps, WARPGROUP), 1), 4
    )


def _multiply_adds(op: Product, context: Context) -> Sequence[str]:
    """Each thread updates its own results, in a loop over chunks of K."""
    layout, writer, type = op.layout, context.writer, llvm_type(op.acc.dtype)
    k_digits = axis_digits(shape_of(op.a), len(layout.shape) - 1)
    unrolled = len(leading(k_digits, max(1, _unrolled_updates(context) // layout.registers)))

    def operand(value: Value, k_axis: int, chunk: Word) -> Operand:
        shape = shape_of(value)
        digits = axis_digits(shape, k_axis % len(shape))
        shift = digit_sum(
            chunk, without(digits, digits[:unrolled]), context.shared[value].layout.weight
        )
        return Operand(
            context,
            value,
            products.scalar_operand(layout, shape, k_axis, digits[:unrolled]),
            k_axis,
            shift,
        )

    def multiply_add(a: str, b: str, c: str) -> str:
        if op.acc.dtype.kind in Kind.INTEGER:
            return writer.call(
                type, "llvm.sadd.sat.i32", f"i32 {writer.value(f'mul i32 {a}, {b}')}", f"i32 {c}"
            )
        return writer.call(
            type, f"llvm.fma.f{op.acc.dtype.bitwidth}", *(Typed(type, x) for x in (a, b, c))
        )

    def trip(carried: list[str]) -> tuple[str, list[str]]:
        chunk, acc = context.threads.word(carried[0]), carried[1:]
        left, right = operand(op.a, COLUMNS, chunk), operand(op.b, ROWS, chunk)
        for k in range(span(k_digits[:unrolled])):
            for register, corner in enumerate(layout.coordinates):
                (a,), (b,) = left.elements(corner, k), right.elements(corner, k)
                acc[register] = multiply_add(
                    signed(op, writer, Typed(type, a)).name, b, acc[register]
                )
        return chunk + 1 < span(k_digits[unrolled:]), [(chunk + 1).name, *acc]

    initial = [Typed(type, element) for element in context.tile(op.acc, layout)]
    return writer.repeat([Typed("i32", "0"), *initial], trip)[1:]
