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
from tile.lowering.cpu.buffers import Buffer, copy, copy_box
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.elements import access_elements
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.prefetching import Forecast, next_move
from tile.ops.memory import Load, Store


class _Window:
    """The place of a tile in an array, whether or not all of it exists."""

    def __init__(self, op: Load | Store, shape: Shape, context: Context) -> None:
        self._code, self._shape = context.code, shape
        elements, extents = context.array(op.array)
        offsets = [context.scalar(each) for each in op.offsets]
        self.memory = elements.moved(offsets)
        self.axis = self.memory.contiguous_axis(shape)
        self.following: Forecast | None = None
        if self.axis is not None:
            move = next_move(self.memory.address, math.prod(shape) * elements.dtype.itemsize)
            following = Forecast(
                replace(self.memory, address=self.memory.address + move), shape, self.axis
            )
            if op in context.operands:  # which the product fetches while it multiplies
                context.forecasts.append(following)
            elif move.number != 0:
                self.memory, self.following = replace(self.memory, ahead=move), following
        columns = list(zip(offsets, extents, shape, strict=True))
        self._starts = [(-offset).call("smax", 0) for offset in offsets]
        self._stops = [(extent - offset).call("smin", size) for offset, extent, size in columns]
        self.is_inside = self._code.every(
            *((offset >= 0) & (offset <= extent - size) for offset, extent, size in columns)
        )

    def copy_what_exists(self, source: Buffer, target: Buffer) -> None:
        pairs = list(zip(self._starts, self._stops, strict=True))
        counts = [stop - start for start, stop in pairs]
        self._code.when(
            self._code.every(*(start < stop for start, stop in pairs)),
            lambda: copy_box(
                source.moved(self._starts), target.moved(self._starts), self._shape, counts
            ),
        )


def _is_plain(op: Load | Store, tile: Value) -> bool:
    return is_tile(tile) and op.order is MemoryOrder.WEAK


@emit_op.register
def _load(op: Load, context: Context) -> None:
    if not _is_plain(op, op.result):
        access_elements(op, context)
        return
    code, window, own = context.code, _Window(op, op.shape, context), context.home(op.result)

    def pad() -> None:
        context.fill(own, op.shape, lambda _: context.scalar(op.padding))

    def read_edge() -> None:
        pad()
        window.copy_what_exists(window.memory, own)
        if window.following:
            window.following.fetch()

    # In an array, any byte but 0 is true.
    is_usable = window.axis == own.contiguous_axis(op.shape) and own.dtype is not bool_
    if window.axis is None:
        code.when(~window.is_inside, pad)
        window.copy_what_exists(window.memory, own)
    elif is_usable and context.hazards.stays_unchanged(op):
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
