"""What TMA loads and stores share: a tensor map and the coordinates of a box."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tile.ir.core import Value
from tile.lowering.emit.addresses import narrow_offset
from tile.lowering.emit.context import ArrayInRegisters, Context, emit_op
from tile.lowering.emit.shared import SharedTile
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, operand_list
from tile.lowering.layouts.digits import Digits, all_digits, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.rings import AcquireMap, StoreBoxes
from tile.lowering.program import SLIDE_STRIDES, TENSOR_MAP_BYTES, TensorMapSlot
from tile.ops.arrays import ListItem
from tile.ops.memory import Load, Store


def tile_origin(context: Context, op: Load | Store | StoreBoxes) -> list[Word]:
    return [narrow_offset(context.word(offset)) for offset in op.offsets]


def between_boxes(tile: SharedTile, slot: TensorMapSlot) -> Digits:
    """The digits that tell one box of a tile from another."""
    box = dict(zip(slot.axes, slot.box, strict=True))
    return tuple(x for x in all_digits(tile.layout.shape) if x.step >= box.get(x.axis, 1))


def boxes(
    tile: SharedTile, slot: TensorMapSlot, origin: Sequence[Word]
) -> Iterator[tuple[Word, list[Word]]]:
    """Where each box of a tile lies: its address in shared memory, and its corner in the array."""
    for steps in Layout(tile.layout.shape, between_boxes(tile, slot), (), ()).coordinates:
        corner = [at + step for at, step in zip(origin, steps, strict=True)]
        yield tile.address + tile.layout.offset(steps), corner


def boxes_of_warp(
    tile: SharedTile, slot: TensorMapSlot, origin: Sequence[Word], threads: Threads
) -> Iterator[tuple[Word, list[Word], str]]:
    """The same, dealt out among the warps, and whether this warp has such a box."""
    digits = between_boxes(tile, slot)
    for first in range(0, count := span(digits), threads.warps):
        address, corner, number = tile.address, list(origin), threads.warp + first
        exists = number < count if first + threads.warps > count else "true"
        for digit in digits:
            address += number % digit.radix * tile.layout.weight(digit)
            corner[digit.axis] += number % digit.radix * digit.step
            number //= digit.radix
        yield address, corner, exists


def map_address(context: Context, array: Value, slot: TensorMapSlot) -> Typed:
    name = context.module.parameter(slot)
    if not isinstance(item := array.op, ListItem):
        return Typed("ptr", name)
    index, (length,) = context.word(item.index), context.arrays[item.array].extents
    address = index.like(name) + index.where(index.test("ult", length), 0) * TENSOR_MAP_BYTES
    return address.typed


@emit_op.register
def _acquire_map(op: AcquireMap, context: Context) -> None:
    context.writer.require_ptx(83)
    text = f"fence.proxy.tensormap::generic.acquire.sys [$0], {TENSOR_MAP_BYTES};"
    address = map_address(context, op.array, op.tensor_map)
    context.writer.ptx(text, address, when=context.threads.is_elected)


def coordinates(
    array: ArrayInRegisters, slot: TensorMapSlot, corner: Sequence[Word], end: Word | None
) -> list[Word]:
    """Of a box, in the map's order. `end` is where the clipped axis ends, if the map has one."""
    result, clipped = [corner[axis] for axis in slot.axes], slot.clipped_axis
    if clipped is None or end is None:
        return result
    place = slot.axes.index(clipped)
    size, count = end.like(slot.box[place]), (end - corner[clipped]).clamp(0, slot.box[place])
    offset = (corner[clipped] + count - size).to("i64") * array.strides[clipped]
    for axis in (axis for axis in range(len(corner)) if axis not in slot.axes):
        offset += corner[axis].to("i64") * array.strides[axis]
        count = count.where(corner[axis].test("ult", array.extents[axis].to("i32")), 0)
    result[place] = size - count
    fine, coarse = SLIDE_STRIDES
    return [*result, (offset % coarse // fine).to("i32"), (offset // coarse).to("i32")]


def box_operands(address: Typed, at: Sequence[Word], first: int) -> tuple[str, list[Typed]]:
    """The operand `[map, {x, y, ...}]`, numbered from `first`, and its values."""
    return f"[${first}, {operand_list(first + 1, len(at))}]", [address, *(x.typed for x in at)]
