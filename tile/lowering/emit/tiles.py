"""Emits literals, views and gathers from tiles."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tile.ir.core import Value
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.emit import packing, shared
from tile.lowering.emit.context import Context, emit_op, operand_registers
from tile.lowering.emit.convert import Table, move_within_warps
from tile.lowering.emit.hazards import Move
from tile.lowering.emit.scalar import literal_text
from tile.lowering.emit.windows import flat_indices, needs_windows, pick_in_windows
from tile.lowering.emit.words import Word
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import dense
from tile.lowering.layouts.views import operand_digits
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.shared import FromShared, SharedView, ToShared
from tile.lowering.target import Feature
from tile.ops.creation import Literal
from tile.ops.debug import AssumeDivisible
from tile.ops.views import Take, View

_MOST_KEPT_BYTES = 16 * 1024


@emit_op.register
def _literal(op: Literal, context: Context) -> None:
    context.define(op.result, [literal_text(op)])


@emit_op.register
def _assume(op: AssumeDivisible, context: Context) -> None:
    context.define(op.result, [context.scalar(op.x)])


@emit_op.register
def _in_range(op: InRange, context: Context) -> None:
    if op.low >= 0:
        context.writer.call("void", "llvm.assume", f"i1 {context.word(op.x) >= 0}")
    context.define(op.result, [context.scalar(op.x)])


@emit_op.register
def _view(op: View, context: Context) -> None:
    layout = context.layouts[op.result]
    if operand_digits(op) is not None:
        source, registers = operand_registers(op, layout)
        elements = context.tile(op.x, source)
        context.define(op.result, [elements[register] for register in registers])
    elif not _move_cheaply(context, op.x, op.result, layout.elements):
        _pick(context, op.x, op.result, flat_indices(context.threads, layout))


@emit_op.register
def _take(op: Take, context: Context) -> None:
    layout, last = context.layouts[op.result], op.x.tile_type.size - 1
    if (known := context.layouts.constants[op.index]) is not None:
        wanted = np.clip(known, 0, last).astype(np.int64).ravel()[layout.elements]
        kept = context.layouts.converted_first.get(op)
        source = None if kept is None else layout.renamed(op.x.shape, kept)
        if _move_cheaply(context, op.x, op.result, wanted, source):
            return
    indices = context.tile(op.index, layout)
    _pick(
        context, op.x, op.result, (context.threads.word(index).clamp(0, last) for index in indices)
    )


def _move_cheaply(
    context: Context, x: Value, result: Value, wanted: Table, source: Layout | None = None
) -> bool:
    source = source or context.held_layout(x)
    moved = move_within_warps(context.threads, x.dtype, context.tile(x, source), source, wanted)
    if moved:
        context.define(result, moved)
    return bool(moved)


def to_dense(context: Context, x: Value) -> shared.SharedTile:
    """Put a tile in shared memory, row-major, ready for any thread to read."""
    threads, source = context.threads, context.held_layout(x)
    tile = shared.new_tile(threads, x.dtype, dense(x.shape, x.dtype.itemsize))
    shared.write(threads, tile, source, context.tile(x, source), threads.is_owner(source))
    return tile


def _pick(context: Context, x: Value, result: Value, wanted: Iterable[Word]) -> None:
    if needs_windows(context.threads, tile_bytes(x)):
        source = context.held_layout(x)
        picked = pick_in_windows(context.threads, x.dtype, context.tile(x, source), source, wanted)
        context.define(result, picked)
        return

    def write() -> shared.SharedTile:
        tile = to_dense(context, x)
        context.threads.make_visible(tile.buffer)
        return tile

    # Beside a product, or if it is large, the room is worth more than the writes.
    is_kept = not context.multiplies and tile_bytes(x) <= _MOST_KEPT_BYTES
    tile = context.once_for(x, "dense", write) if is_kept else write()
    context.threads.touch(tile.buffer, writes=False)
    context.threads.record(Move())
    addresses = (tile.address + index * x.dtype.itemsize for index in wanted)
    context.define(result, [packing.load("shared", at, 0, x.dtype, 1)[0] for at in addresses])


@emit_op.register
def _to_shared(op: ToShared, context: Context) -> None:
    threads, source = context.threads, context.held_layout(op.x)
    tile = context.shared[op.result] = shared.new_tile(
        threads, op.x.dtype, op.layout, for_hardware=True
    )
    shared.write(threads, tile, source, context.tile(op.x, source), threads.is_owner(source))
    if context.target.has(Feature.TMA):
        context.writer.ptx("fence.proxy.async.shared::cta;")


@emit_op.register
def _from_shared(op: FromShared, context: Context) -> None:
    context.define(
        op.result, shared.read(context.threads, context.shared[op.x], context.layouts[op.result])
    )


@emit_op.register
def _shared_view(op: SharedView, context: Context) -> None:
    context.shared[op.result] = context.shared[op.x].moved(op.offset, op.layout)
