"""Loads and stores of whole tiles.

A tile that lies inside its array is read and written where it is. One that crosses an edge goes
through a buffer. The two differ only in an address and strides, so they share all other code.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tile.dtypes import bool_
from tile.enums import MemoryOrder
from tile.ir.core import Value
from tile.ir.types import Shape
from tile.lowering.cpu.buffers import Buffer, Place, copy, copy_box
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.elements import access_elements
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.prefetching import Forecast, next_move
from tile.lowering.cpu.vectors import Vector
from tile.ops.memory import Load, Store


class _Window:
    """The place of a tile in an array, whether or not all of it exists."""

    def __init__(self, op: Load | Store, shape: Shape, context: Context) -> None:
        self._code, self._shape = context.code, shape
        elements, extents = context.array(op.array)
        offsets = [context.scalar(each) for each in op.offsets]
        self.memory = elements.moved(offsets)
        self.axis = self.memory.contiguous_axis(shape)
        size = 0 if self.axis is None else math.prod(shape) * elements.dtype.itemsize
        move = next_move(self.memory.address, size)
        if self.axis is not None and move.number != 0:
            if op in context.operands:  # which the product fetches while it multiplies
                following = replace(self.memory, address=self.memory.address + move)
                context.forecasts.append(Forecast(following, shape, self.axis))
            else:
                self.memory = replace(self.memory, ahead=move)
        self._axes = list(zip(offsets, extents, shape, strict=True))
        self.is_inside = self._code.every(
            *((offset >= 0) & (offset <= extent - size) for offset, extent, size in self._axes)
        )

    def _existing(self) -> list[tuple[Vector, Vector]]:
        """Along each axis of the tile, where the array starts and stops."""
        return [
            (_clamped(-at, size), _clamped(extent - at, size)) for at, extent, size in self._axes
        ]

    def read_into(self, target: Buffer, padding: Vector, context: Context) -> None:
        """In vectors along memory, whose lanes outside the array are masked off."""
        code, ranges = self._code, [[x.resized("i32") for x in each] for each in self._existing()]

        def read(place: Place) -> Vector:
            tests = list[Vector]()
            for at, (start, stop) in zip(place.coordinates, ranges, strict=True):
                index = code.ramp(at.first.resized("i32"), at.step, place.lanes)
                tests += index >= start, index < stop
            return self.memory.read_where(place, code.every(*tests), padding)

        context.fill(target, self._shape, read)

    def copy_what_exists(self, source: Buffer, target: Buffer) -> None:
        starts = [start for start, _ in self._existing()]
        counts = [stop - start for start, stop in self._existing()]
        self._code.when(
            self._code.every(*(count > 0 for count in counts)),
            lambda: copy_box(source.moved(starts), target.moved(starts), self._shape, counts),
        )


def _clamped(index: Vector, size: int) -> Vector:
    return index.call("smax", 0).call("smin", size)


def _is_plain(op: Load | Store, tile: Value) -> bool:
    return is_tile(tile) and op.order is MemoryOrder.WEAK


@emit_op.register
def _load(op: Load, context: Context) -> None:
    if not _is_plain(op, op.result):
        access_elements(op, context)
        return
    code, window = context.code, _Window(op, op.shape, context)
    any_layout_serves = context.axes.is_read_by_elements(op.result)
    own = context.home(op.result, window.axis if any_layout_serves else None)
    # In an array, any byte but 0 is true, so bools are converted.
    is_in_line = window.axis == own.contiguous_axis(op.shape) and own.dtype is not bool_

    def pad() -> None:
        context.fill(own, op.shape, lambda _: context.scalar(op.padding))

    def read_edge() -> None:
        if is_in_line and code.processor.masks_loads(own.dtype.itemsize):
            window.read_into(own, context.scalar(op.padding), context)
        else:
            pad()
            window.copy_what_exists(window.memory, own)

    if window.axis is None:
        code.when(~window.is_inside, pad)
        window.copy_what_exists(window.memory, own)
    elif is_in_line and context.hazards.stays_unchanged(op):
        code.when(~window.is_inside, read_edge)
        context.buffers[op.result] = window.memory.otherwise(window.is_inside, own)
    else:
        code.when(window.is_inside, lambda: copy(window.memory, own, op.shape), read_edge)


@emit_op.register
def _store(op: Store, context: Context) -> None:
    if not _is_plain(op, op.tile):
        access_elements(op, context)
        return
    window = _Window(op, op.tile.shape, context)
    if window.axis is None:
        window.copy_what_exists(context.stored(op.tile), window.memory)
        return
    spare = context.allocate(op.tile.dtype, op.tile.shape, window.axis)
    context.assign(window.memory.otherwise(window.is_inside, spare), op.tile)
    context.code.when(~window.is_inside, lambda: window.copy_what_exists(spare, window.memory))
