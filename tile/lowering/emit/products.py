"""Emits matrix products by `mma.sync` and by plain multiply-adds."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind, float64
from tile.ir.core import Value
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.shared import Reader
from tile.lowering.emit.threads import digit_sum
from tile.lowering.emit.wgmma import OPERAND_NAMES, emit_wgmma, operand_corner
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer, operand_list
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Digits, axis_digits, binary_part, leading, span, without
from tile.lowering.layouts.products import COLUMNS, ROWS
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.products import Engine, Product
from tile.lowering.ops.shared import shape_of
from tile.lowering.target import Feature

_UNROLLED_UPDATES = 1024


@emit_op.register
def _product(op: Product, context: Context) -> None:
    emitters = {Engine.WARPGROUP: emit_wgmma, Engine.WARP: _mma_sync, Engine.SCALAR: _multiply_adds}
    context.define(op.result, emitters[op.engine](op, context), op.layout)
    if tile := context.shared.get(op.a):  # it is read after any barrier that `b` needed
        context.threads.touch(tile.buffer, writes=False)


class _Operand:
    """An operand in the layout that a product wants, read from shared memory as it is needed."""

    def __init__(
        self, context: Context, value: Value, layout: Layout, k_axis: int, shift: Word | int = 0
    ) -> None:
        self._value, self._layout, self._k_axis, self._writer = (
            value,
            layout,
            k_axis,
            context.writer,
        )
        self._register_at = {at: register for register, at in enumerate(layout.coordinates)}
        self._elements: Reader | Sequence[str]
        if tile := context.shared.get(value):
            context.threads.touch(tile.buffer, writes=False)
            self._elements = Reader(context.threads, tile, layout, shift)
        else:
            self._elements = context.tile(value, layout)

    def elements(self, corner: tuple[int, ...], k: int, digits: Digits = ()) -> list[str]:
        first = self._register_at[operand_corner(self._value, corner, self._k_axis, k)]
        return [self._elements[first + offset] for offset in self._layout.offsets(digits)]

    def fragment(self, corner: tuple[int, ...], k: int, digits: Digits) -> list[Typed]:
        """An instruction's words. The last digit is the second half of K, which may be missing."""
        words = packing.pack(self._writer, self._value.dtype, self.elements(corner, k, digits))
        if digits[-1] not in self._layout.register:
            words[len(words) // 2 :] = [Typed(words[0].type, "0")] * (len(words) // 2)
        return words


def _mma_sync(op: Product, context: Context) -> list[str]:
    layout, itemsize, a_shape, b_shape = (
        op.layout,
        op.a.dtype.itemsize,
        shape_of(op.a),
        shape_of(op.b),
    )
    acc = list(context.tile(op.acc, layout))
    left = _Operand(context, op.a, products.left_operand(layout, a_shape, itemsize), COLUMNS)
    right = _Operand(context, op.b, products.right_operand(layout, b_shape, itemsize), ROWS)
    a_digits, b_digits = (
        products.left_digits(a_shape, itemsize),
        products.right_digits(b_shape, itemsize),
    )
    groups = layout.groups(products.accumulator_digits(layout.shape))
    for k in range(0, a_shape[-1], min(products.depth(itemsize), binary_part(a_shape[-1]))):
        for group in groups:
            corner = layout.coordinates[group[0]]
            a, b = left.fragment(corner, k, a_digits), right.fragment(corner, k, b_digits)
            old = [Typed(llvm_type(op.acc.dtype), acc[register]) for register in group]
            for register, element in zip(
                group, _multiply_16x8(op, context, a, b, old), strict=True
            ):
                acc[register] = element
    context.writer.fence_schedule()  # or the next product's operands are read early, and spill
    return acc


def _multiply_16x8(
    op: Product, context: Context, a: list[Typed], b: list[Typed], acc: list[Typed]
) -> list[str]:
    writer, dtype = context.writer, op.a.dtype
    shape = f"m16n8k{products.depth(dtype.itemsize)}"
    if dtype is not float64:
        operands = f"{OPERAND_NAMES[dtype]}.{OPERAND_NAMES[op.b.dtype]}"
        types = (
            f"satfinite.s32.{operands}.s32" if dtype.kind in Kind.INTEGER else f"f32.{operands}.f32"
        )
        return _mma(writer, shape, types, a, b, acc)
    if context.target.has(Feature.WIDE_FLOAT64_MMA):
        return _mma(writer, shape, "f64.f64.f64.f64", a, b, acc)
    for half, k in ((0, 0), (1, 0), (0, 1), (1, 1)):  # Ampere has only 8x8x4 for doubles
        rows = slice(2 * half, 2 * half + 2)
        updated = _mma(writer, "m8n8k4", "f64.f64.f64.f64", [a[half + 2 * k]], [b[k]], acc[rows])
        acc[rows] = [Typed("double", element) for element in updated]
    return [element.name for element in acc]


def _mma(
    writer: Writer, shape: str, types: str, a: list[Typed], b: list[Typed], acc: list[Typed]
) -> list[str]:
    result, n = operand_list(0, len(acc)), len(acc)
    operands = f"{result}, {operand_list(n, len(a))}, {operand_list(n + len(a), len(b))}, {result}"
    return writer.ptx(f"mma.sync.aligned.{shape}.row.col.{types} {operands};", *a, *b, updates=acc)


def _multiply_adds(op: Product, context: Context) -> Sequence[str]:
    """Each thread updates its own results, in a loop over chunks of K."""
    layout, writer, type = op.layout, context.writer, llvm_type(op.acc.dtype)
    k_digits = axis_digits(shape_of(op.a), len(layout.shape) - 1)
    unrolled = len(leading(k_digits, max(1, _UNROLLED_UPDATES // layout.registers)))

    def operand(value: Value, k_axis: int, chunk: Word) -> _Operand:
        shape = shape_of(value)
        digits = axis_digits(shape, k_axis % len(shape))
        shift = digit_sum(
            chunk, without(digits, digits[:unrolled]), context.shared[value].layout.weight
        )
        return _Operand(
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
                acc[register] = multiply_add(a, b, acc[register])
        return chunk + 1 < span(k_digits[unrolled:]), [(chunk + 1).name, *acc]

    initial = [Typed(type, element) for element in context.tile(op.acc, layout)]
    return writer.repeat([Typed("i32", "0"), *initial], trip)[1:]
