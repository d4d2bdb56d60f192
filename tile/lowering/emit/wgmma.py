"""Emits Hopper's asynchronous products, in which four warps multiply 64 rows together."""

from __future__ import annotations

from typing import NamedTuple

from tile.dtypes import (
    DType,
    Kind,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    int8,
    tfloat32,
    uint8,
)
from tile.ir.core import Value
from tile.lowering.analysis.free import is_zero
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.shared import chunk_of
from tile.lowering.emit.threads import FIRST_TURN_BARRIER, digit_sum
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Digit, leading, span, without
from tile.lowering.layouts.shared import SWIZZLE_ROWS
from tile.lowering.ops.products import AsPending, Await, Complete, PassTurn, Product, TakeTurn
from tile.lowering.ops.shared import shape_of
from tile.lowering.target import WARP, WARPGROUP

OPERAND_NAMES: dict[DType, str] = {
    float16: "f16",
    bfloat16: "bf16",
    tfloat32: "tf32",
    float8_e4m3fn: "e4m3",
    float8_e5m2: "e5m2",
    int8: "s8",
    uint8: "u8",
}
# By the warpgroups. ptxas wants one instruction to fit in the launch's registers, whatever they
# become later, and four warpgroups start with 128 each.
_MAX_COLUMNS = {1: 256, 2: 256, 3: 192, 4: 128}
_TURN_THREADS = 2 * WARPGROUP * WARP
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class _Operands(NamedTuple):
    """What a product reads for as long as it is in flight."""

    words: list[Typed]
    buffers: list[Buffer | None]


def _in_flight(context: Context) -> list[_Operands]:
    queue: list[_Operands] = context.state(_Operands, list)
    return queue


def operand_corner(operand: Value, corner: tuple[int, ...], k_axis: int, k: int) -> tuple[int, ...]:
    """The element of an operand where the instruction for a corner of the result starts."""
    shape = shape_of(operand)
    return tuple(
        k if axis == k_axis % len(shape) else at % shape[axis] for axis, at in enumerate(corner)
    )


class _Descriptors:
    """Describes the pieces of an operand in shared memory to the tensor cores.

    A descriptor holds an address, the distance between panels and the distance between groups of
    eight rows, each in units of 16 bytes, at bits 0, 16 and 32; and the swizzle at bit 62.
    """

    def __init__(self, context: Context, op: Product, operand: Value, k_axis: int) -> None:
        tile = context.shared[operand]
        self._operand, self._layout, self._k_axis = (
            operand,
            tile.layout,
            k_axis % len(tile.layout.shape),
        )
        layout, row_bytes = tile.layout, tile.layout.swizzle_bytes
        self.is_transposed = int(layout.minor_axis != self._k_axis)

        def weight(digit: Digit) -> int:
            is_within_group = digit in op.layout.warp[:2]
            is_skipped = is_within_group or digit.axis == self._k_axis
            return 0 if is_skipped else layout.weight(digit) >> 4

        chunk = tile.chunk or chunk_of(tile.address)
        chunk += digit_sum(context.threads.warp, op.layout.warp, weight)
        panel_bytes = row_bytes * layout.shape[self._k_axis] if self.is_transposed else 16
        low = chunk + (panel_bytes >> 4 << 16)
        high = (_SWIZZLE_MODES[row_bytes] << 30) | ((SWIZZLE_ROWS * row_bytes) >> 4)
        # Hidden from LLVM, which would part the halves again and carry between them.
        joined = context.writer.pure_ptx(f"mov.b64 $0, {{$1, {high}}};", "i64", low.typed)
        self._first = context.threads.word(joined, "i64")
        context.threads.touch(tile.buffer, writes=False)
        self.buffer = tile.buffer

    def at(self, corner: tuple[int, ...], k: int) -> Word:
        return self._first + (
            self._layout.offset(operand_corner(self._operand, corner, self._k_axis, k)) >> 4
        )


def emit_wgmma(op: Product, context: Context) -> list[str]:
    """All the instructions go in one statement, so that nothing can come between them."""
    layout, dtype, writer = op.layout, op.a.dtype, context.writer
    columns = leading(
        layout.run(len(layout.shape) - 1, layout.register + layout.lane),
        _MAX_COLUMNS[context.threads.warps // WARPGROUP],
    )
    digits = tuple(
        dict.fromkeys(products.accumulator_digits(layout.shape) + without(columns, layout.lane))
    )
    depth, type = products.depth(dtype.itemsize), llvm_type(op.acc.dtype)
    is_integer = dtype.kind in Kind.INTEGER
    kinds = (
        "satfinite.s32" if is_integer else "f32",
        OPERAND_NAMES[dtype],
        OPERAND_NAMES[op.b.dtype],
    )
    instruction = f"wgmma.mma_async.sync.aligned.m64n{span(columns)}k{depth}.{'.'.join(kinds)}"
    initial = [] if is_zero(op.acc) else context.tile(op.acc, layout)
    inputs: dict[Typed, str] = {}

    def operand(value: Typed) -> str:
        return inputs.setdefault(value, f"${layout.registers + len(inputs)}")

    left = _Descriptors(context, op, op.a, products.COLUMNS) if op.a in context.shared else None
    if left is None:
        a_layout = products.left_operand(layout, op.a.shape, dtype.itemsize)
        a_elements = context.tile(op.a, a_layout)
        fragment = a_layout.offsets(products.left_digits(op.a.shape, dtype.itemsize))
    right = _Descriptors(context, op, op.b, products.ROWS)
    flags = [] if is_integer else [1, 1]  # the signs of the operands
    if dtype.itemsize == 2:
        flags += [left.is_transposed, right.is_transposed] if left else [right.is_transposed]

    _in_flight(context).append(
        reading := _Operands([], [right.buffer, left.buffer if left else None])
    )
    lines = ["wgmma.fence.sync.aligned;"]
    for k in range(0, shape_of(op.a)[-1], depth):
        for group in layout.groups(digits):
            corner = layout.coordinates[group[0]]
            if left:
                a = operand(left.at(corner, k).typed)
            else:
                first = a_layout.coordinates.index(
                    operand_corner(op.a, corner, products.COLUMNS, k)
                )
                words = packing.pack(writer, dtype, [a_elements[first + r] for r in fragment])
                a = "{" + ", ".join(map(operand, words)) + "}"
                reading.words.extend(words)
            result = "{" + ", ".join(f"${register}" for register in group) + "}"
            rest = ", ".join(map(str, [int(bool(initial or k)), *flags]))
            lines.append(
                f"{instruction} {result}, {a}, {operand(right.at(corner, k).typed)}, {rest};"
            )
    text = "\\0A\\09".join([*lines, "wgmma.commit_group.sync.aligned;"])
    if initial:
        return writer.ptx(text, *inputs, updates=[Typed(type, element) for element in initial])
    return writer.ptx(text, *inputs, outputs=[type] * layout.registers)


@emit_op.register
def _as_pending(op: AsPending, context: Context) -> None:
    context.define(op.result, context.tile(op.x, context.layouts[op.result]))


@emit_op.register
def _await(op: Await, context: Context) -> None:
    """The accumulators pass through the statement, so that LLVM cannot read them before it.

    It takes the operands in registers too, so that LLVM cannot overwrite those before it.
    """
    queue = _in_flight(context)
    ended = queue[: max(len(queue) - op.pending, 0)]
    del queue[: len(ended)]
    words = dict.fromkeys(word for each in ended for word in each.words)
    layouts = [context.held_layout(value) for value in op.accumulators]
    updates = [
        Typed(llvm_type(value.dtype), element)
        for value, layout in zip(op.accumulators, layouts, strict=True)
        for element in context.tile(value, layout)
    ]
    if op.stays_late:
        context.writer.fence_schedule()  # or ptxas hoists the wait above the arithmetic
    elements = context.writer.ptx(
        f"wgmma.wait_group.sync.aligned {op.pending};", *words, updates=updates
    )
    for result, layout in zip(op.results, layouts, strict=True):
        context.define(result, elements[: layout.registers], layout)
        elements = elements[layout.registers :]
    for buffer in (buffer for each in ended for buffer in each.buffers):
        context.threads.touch(buffer, writes=False)


@emit_op.register
def _complete(op: Complete, context: Context) -> None:
    """LLVM and ptxas would both put the arithmetic off until the tiles are used."""
    for tile in op.tiles:
        elements = context.tile(tile, context.held_layout(tile))
        registers = packing.pack(context.writer, tile.dtype, elements)
        context.writer.ptx("", *registers)
    context.writer.fence_schedule()


def _turn(context: Context, ahead: int) -> Word:
    """The named barrier of a warpgroup, at which it meets the one before it."""
    group = (context.threads.warp >> 2) + ahead
    return group.where(group < context.threads.warps // WARPGROUP, 0) + FIRST_TURN_BARRIER


def start_turns(context: Context) -> None:
    if any(isinstance(op, TakeTurn) for op in context.dependences.region):
        is_last = _turn(context, 1).equals(FIRST_TURN_BARRIER)
        with context.threads.turn(is_taken=False):
            context.writer.ptx(f"bar.arrive {FIRST_TURN_BARRIER}, {_TURN_THREADS};", when=is_last)


@emit_op.register
def _take_turn(op: TakeTurn, context: Context) -> None:
    with context.threads.turn(is_taken=True):
        context.writer.ptx(f"bar.sync $0, {_TURN_THREADS};", _turn(context, 0))


@emit_op.register
def _pass_turn(op: PassTurn, context: Context) -> None:
    with context.threads.turn(is_taken=False):
        context.writer.ptx(f"bar.arrive $0, {_TURN_THREADS};", _turn(context, 1))
