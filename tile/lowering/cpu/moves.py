"""The rearrangements that are more than a renaming. They work on tiles in row-major order."""

from __future__ import annotations

from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.buffers import (
    Buffer,
    Place,
    each_place,
    place_at,
    read_items,
)
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.vectors import Vector
from tile.ops.scattering import ScatterInto
from tile.ops.views import Reshape, Take


@emit_op.register
def _reshape(op: Reshape, context: Context) -> None:
    home = context.home(op.result, last_long_axis(op.result))
    context.assign(Buffer.dense(home.address, op.x.dtype, op.x.shape, None), op.x)


@emit_op.register
def _take(op: Take, context: Context) -> None:
    dtype, size = op.x.dtype, op.x.tile_type.size
    flat = Buffer.dense(context.in_rows(op.x).address, dtype, (size,), 0)
    known = context.facts[op.index]
    is_in_range = known.low >= 0 and known.high < size

    def elements(place: Place) -> Vector:
        index = context.read(op.index, place)
        if index.ramp and index.ramp.step == 1 and is_in_range:
            return flat.read(place_at([index.ramp.first.resized("i64")], 0, place.lanes))
        clamped = index if is_in_range else index.call("smax", 0).call("smin", size - 1)
        return read_items(flat.address, dtype, clamped)

    context.define(op.result, elements)


@emit_op.register
def _scatter_into(op: ScatterInto, context: Context) -> None:
    code, dtype, shape = context.code, op.base.dtype, op.base.shape
    address = context.home(op.result, last_long_axis(op.result)).address
    context.assign(Buffer.dense(address, dtype, shape, None), op.base)
    flat = Buffer.dense(address, dtype, (op.base.tile_type.size,), 0)

    def add(place: Place) -> None:
        index, update = (context.read(each, place) for each in (op.index, op.update))
        target = place_at([index.resized("i64")])

        def combine() -> None:
            old = flat.read(target)
            new = old + update if op.kind == "add" else (old > update).select(old, update)
            flat.write(target, new)

        code.when(index.test("sge", index.like(0)), combine)

    each_place(code, op.index.shape, None, add)
