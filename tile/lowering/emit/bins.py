"""Emits updates of shared memory: `scatter_add`, and a launched block's own copy of an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tile.dtypes import DType, Kind, float32
from tile.lowering.emit import packing, shared
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.scalar import literal_text, llvm_type
from tile.lowering.emit.tiles import to_dense
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer
from tile.lowering.schedule.bins import Bins
from tile.lowering.target import WARP
from tile.ops.creation import Literal
from tile.ops.memory import Atomic, AtomicKind
from tile.ops.scattering import ScatterInto

# There is no 64-bit addition in shared memory but a loop, so add the halves and the carry.
_ADD_HALVES = (
    "{ .reg .b32 low, high, old; .reg .pred p; mov.b64 {low, high}, $1; "
    "@$2 atom.relaxed.cta.shared.add.u32 old, [$0], low; add.u32 old, old, low; "
    "setp.lt.u32 p, old, low; @p add.u32 high, high, 1; setp.ne.and.u32 p, high, 0, $2; "
    "@p red.relaxed.cta.shared.add.u32 [$0+4], high; }"
)


def operation_name(kind: AtomicKind, dtype: DType) -> str:
    """How PTX names an update of 32 or 64 bits."""
    if kind not in ("add", "max", "min"):
        return f"{kind}.b{dtype.bitwidth}"
    is_signed = dtype.kind is Kind.SIGNED and kind != "add"
    return (
        f"{kind}.{'f' if dtype.kind is Kind.FLOAT else 's' if is_signed else 'u'}{dtype.bitwidth}"
    )


def _update(kind: AtomicKind, dtype: DType, address: Word, element: str, when: str) -> None:
    writer, name = address.writer, operation_name(kind, dtype)
    (word,) = packing.pack(writer, dtype, [element])
    if name == "add.u64":
        writer.ptx(_ADD_HALVES, address, word, Typed("i1", when))
    else:
        writer.ptx(f"red.relaxed.cta.shared.{name} [$0], $1;", address, word, when=when)


@emit_op.register
def _scatter_into(op: ScatterInto, context: Context) -> None:
    threads, dtype = context.threads, op.base.dtype
    layout = context.held_layout(op.update if op.index in context.layouts.free else op.index)
    pairs = list(zip(*(context.tile(x, layout) for x in (op.index, op.update)), strict=True))
    tile = to_dense(context, op.base)
    threads.touch(tile.buffer, writes=True)
    for index, element in ((threads.word(name), element) for name, element in pairs):
        when = context.writer.all_of(index >= 0, threads.is_owner(layout))
        _update(op.kind, dtype, tile.address + index * dtype.itemsize, element, when)
    context.define(op.result, shared.read(threads, tile, context.layouts[op.result]))


class Copy(NamedTuple):
    """A launched block's copy of an array, in row-major order."""

    address: Word
    is_used: str
    extents: list[Word]


def copy_for(op: Atomic, context: Context) -> Copy | None:
    copies: dict[object, Copy] = context.state(Copy, dict)
    return copies.get(op.array)


def update_copy(op: Atomic, copy: Copy, context: Context) -> None:
    threads, writer, dtype = context.threads, context.writer, op.array.dtype
    layout = context.layouts[op.result]
    for register, element in enumerate(context.tile(op.inputs[0], layout)):
        flat, when = threads.word(0), context.element(op.mask, layout, register)
        for tile, extent in zip(op.indices, copy.extents, strict=True):
            index = threads.word(context.element(tile, layout, register), llvm_type(tile.dtype))
            when = writer.all_of(when, index.test("ult", extent.to(index.type)))
            flat = flat * extent + index.to("i32")
        if dtype is float32:  # as an addition in global memory would
            element = writer.pure_ptx(
                "add.ftz.f32 $0, $1, 0f80000000;", "float", Typed("float", element)
            )
        when = writer.all_of(when, threads.is_owner(layout))
        _update(op.kind, dtype, copy.address + flat * dtype.itemsize, element, when)


def _neutral(bins: Bins) -> str:
    dtype = bins.array.dtype
    if dtype.kind is Kind.FLOAT:
        return literal_text(Literal.of(-0.0, dtype))
    if bins.kind == "and":
        return "-1"
    number = {"max": dtype.integers[0], "min": dtype.integers[-1]}.get(bins.kind, 0)
    return literal_text(Literal.of(number, dtype))


def _for_each_bin(context: Context, count: Word, visit: Callable[[Word], None]) -> None:
    """The threads of all the teams share the bins."""
    threads, writer, stride = context.threads, context.writer, context.module.plan.threads
    first = (threads.team * threads.warps + threads.warp) * WARP + threads.lane

    def trip(carried: list[str]) -> tuple[str, list[str]]:
        visit(number := first.like(carried[0]))
        return number + stride < count, [(number + stride).name]

    def walk() -> None:
        writer.repeat([first.typed], trip)

    writer.branch(first < count, walk)


def _meet(writer: Writer) -> None:
    writer.ptx("bar.sync 0;")


class _Keeper:
    def __init__(self, bins: Bins, context: Context) -> None:
        self.bins, self.context, self.dtype = bins, context, bins.array.dtype
        self.array, size = context.arrays[bins.array], context.threads.word(1, "i64")
        for extent in self.array.extents:  # so that the product cannot overflow
            size = (size * extent.clamp(0, bins.capacity + 1)).clamp(0, bins.capacity + 1)
        buffer = context.threads.memory.permanent(bins.capacity * self.dtype.itemsize, 16)
        extents = [extent.to("i32") for extent in self.array.extents]
        self.copy = Copy(buffer.address.word, size <= bins.capacity, extents)
        self.count = size.to("i32").where(self.copy.is_used, 0)

    def clear(self, number: Word) -> None:
        address = self.copy.address + number * self.dtype.itemsize
        packing.store("shared", address, 0, self.dtype, [_neutral(self.bins)])

    def hand_in(self, number: Word) -> None:
        writer, dtype, target = self.context.writer, self.dtype, self.array.base
        held = packing.load("shared", self.copy.address + number * dtype.itemsize, 0, dtype, 1)
        (word,), (neutral,) = (
            packing.pack(writer, dtype, x) for x in (held, [_neutral(self.bins)])
        )
        for axis, extent in reversed(list(enumerate(self.copy.extents))):
            target += (number % extent if axis else number).to("i64") * self.array.strides[axis]
            number //= extent if axis else 1
        text = f"red.relaxed.gpu.global.{operation_name(self.bins.kind, dtype)} [$0], $1;"
        writer.ptx(text, target, word, when=writer.pure(f"icmp ne {word}, {neutral.name}"))


@contextmanager
def keeping_bins(context: Context) -> Iterator[None]:
    """Around all the work of a launched block."""
    keepers = [_Keeper(bins, context) for bins in context.module.plan.bins]
    for keeper in keepers:
        context.state(Copy, dict)[keeper.bins.array] = keeper.copy
        _for_each_bin(context, keeper.count, keeper.clear)
    if keepers:
        _meet(context.writer)
    yield
    if keepers:
        _meet(context.writer)
    for keeper in keepers:
        _for_each_bin(context, keeper.count, keeper.hand_in)
