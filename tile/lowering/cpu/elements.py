"""Gathers and scatters, and the loads and stores that are of one element or have an order."""

from __future__ import annotations

from collections.abc import Sequence

from tile.enums import MemoryOrder
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.buffers import (
    Buffer,
    Place,
    each_place,
    from_memory,
    read_each,
    read_run,
    stored_element,
    to_memory,
    write_run,
)
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.lanes import address_of, in_order, locate
from tile.lowering.cpu.prefetching import next_move
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Ramp, Vector
from tile.lowering.cpu.waiting import observe
from tile.ops.memory import Gather, Load, Scatter, Store


@emit_op.register
def access_elements(op: Gather | Scatter | Load | Store, context: Context) -> None:
    with in_order(op, context):
        if op.order is not MemoryOrder.WEAK and not context.is_aligned(op):
            refer(op, context)
        elif isinstance(op, Load | Gather):
            _read_all(op, context)
        else:
            _write_all(op, context)


def _start_of_run(elements: Buffer, indices: Sequence[Vector], lanes: int) -> Vector | None:
    """The address of the first lane, if the others follow it in memory."""
    pairs = zip(indices, elements.strides, strict=True)
    varying = [(index.ramp, stride) for index, stride in pairs if index.lanes > 1]
    match varying:
        case [] if lanes == 1:
            return address_of(elements, indices)
        case [(Ramp(step=1), stride)] if stride.number == elements.dtype.itemsize:
            return address_of(elements, [x.ramp.first if x.ramp else x for x in indices])
    return None


def _read_apart(elements: Buffer, indices: Sequence[Vector], mask: Vector) -> Vector:
    """The lanes that must not touch the array read something else that exists."""
    code, element = mask.code, stored_element(elements.dtype)
    spare = code.variable(WORD_BYTES)
    varying = [axis for axis, index in enumerate(indices) if index.lanes > 1]
    if len(varying) != 1:
        return read_each(mask.select(address_of(elements, indices), spare).split(), element)
    (axis,), zero = varying, code.constant(0)
    line = address_of(elements, [zero if k == axis else x for k, x in enumerate(indices)])
    start, places = mask.anywhere().select(line, spare), mask.select(indices[axis], 0).split()
    offsets = (each.resized("i64", is_signed=False) * elements.strides[axis] for each in places)
    return read_each([start + offset for offset in offsets], element)


def _read_all(op: Load | Gather, context: Context) -> None:
    code, dtype, elements = context.code, op.array.dtype, context.array(op.array).elements
    element, is_weak = stored_element(dtype), op.order is MemoryOrder.WEAK
    first = address_of(elements, locate(op, context.origin(op.result), context)[0])
    move = next_move(first, op.result.tile_type.size * dtype.itemsize) if is_weak else 0

    def read_one(address: Vector) -> list[Vector]:
        return [address.load(element) if is_weak else address.load_atomically(element)]

    def read(place: Place) -> Vector:
        indices, mask = locate(op, place, context)
        padding = to_memory(context.read(op.padding, place))
        address = _start_of_run(elements, indices, place.lanes)
        if address is None:
            x = mask.select(_read_apart(elements, indices, mask), padding)
        elif place.lanes > 1:
            (address + move).prefetch()
            x = read_run(address, mask, padding.spread(place.lanes))
        else:
            (x,) = code.when(mask, lambda: read_one(address), lambda: [padding])
            observe(x, context)
        return from_memory(x, dtype)

    if is_weak:
        context.define(op.result, read)
    else:
        home = context.home(op.result)
        each_place(code, op.result.shape, None, lambda place: home.write(place, read(place)))


def _write_all(op: Store | Scatter, context: Context) -> None:
    """In row-major order, so that the same lane wins in each field of a record."""
    code, elements = context.code, context.array(op.array).elements
    is_weak = op.order is MemoryOrder.WEAK

    def write(place: Place) -> None:
        indices, mask = locate(op, place, context)
        x = to_memory(context.read(op.tile, place))
        address = _start_of_run(elements, indices, place.lanes)
        if address is None:
            targets = mask.select(address_of(elements, indices), code.stack(WORD_BYTES))
            for target, lane in zip(targets.split(place.lanes), x.split(place.lanes), strict=True):
                target.store(lane)
        elif place.lanes > 1:
            write_run(address, mask, x.spread(place.lanes))
        elif is_weak:
            code.when(mask, lambda: address.store(x))
        else:
            text = f"store atomic {x}, {address} monotonic, align {op.array.dtype.itemsize}"
            code.when(mask, lambda: code.statement(text))

    each_place(code, access_shape(op), last_long_axis(op.tile) if is_weak else None, write)
