"""Emits stores by TMA: from a ring's slot, or from buffers that each warp has to itself."""

from __future__ import annotations

from dataclasses import replace

from tile.enums import ACQUIRES
from tile.lowering.emit import shared, tma
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.words import Variable, Word
from tile.lowering.layouts.digits import along, copies, without
from tile.lowering.layouts.shared import SWIZZLE_PERIOD
from tile.lowering.ops.memory import BulkStore
from tile.lowering.ops.rings import StoreBoxes
from tile.ops.memory import Access


@emit_op.register
def _bulk_store(op: BulkStore, context: Context) -> None:
    """A warp fills one of its two buffers while TMA drains the other."""
    threads, writer, layout = context.threads, context.writer, op.layout
    buffers, turn = context.state(
        "staging",
        lambda: (
            threads.memory.permanent(
                context.role.teams * threads.warps * 2 * op.buffer_bytes, SWIZZLE_PERIOD
            ),
            Variable(writer),
        ),
    )
    elements = context.tile(op.tile, layout)
    piece = layout.dropping(without(layout.register + layout.warp, op.staging.digits))
    warp_only = replace(layout, lane=(copies(),) * len(layout.lane))
    axes = range(len(layout.shape))
    origin = [
        at + threads.sum(warp_only, along(a))
        for a, at in zip(axes, tma.tile_origin(context, op), strict=True)
    ]
    groups = context.facts.groups(op.array)
    threads.touch(groups, writes=True, is_bulk=True, commutes_as=op.peers)
    others = (x for x in context.dependences.region if isinstance(x, Access))
    if any(
        x.order in ACQUIRES or groups & context.facts.groups(x.array)
        for x in others
        if not isinstance(x, BulkStore)
    ):
        writer.ptx("fence.proxy.async.global;")
    warp = threads.team * threads.warps + threads.warp
    for group in layout.groups(piece.register):
        values = [elements[register] for register in group]
        offset = turn.get()
        turn.set(offset ^ op.buffer_bytes)
        address = buffers.address.word + warp * (2 * op.buffer_bytes) + offset
        writer.ptx("cp.async.bulk.wait_group.read 1; bar.warp.sync -1;")
        shared.write(
            threads, shared.SharedTile(address, op.tile.dtype, op.staging), piece, values, "true"
        )
        writer.ptx("fence.proxy.async.shared::cta; bar.warp.sync -1;")

        corner = [at + step for at, step in zip(origin, layout.coordinates[group[0]], strict=True)]
        _store_box(context, op, address, corner, threads.is_owner(layout))
        writer.ptx("cp.async.bulk.commit_group;")
    context.at_exit["cp.async.bulk.wait_group.read 0;"] = None


@emit_op.register
def _store_boxes(op: StoreBoxes, context: Context) -> None:
    tile, groups = context.shared[op.source], context.facts.groups(op.array)
    context.threads.touch(groups, writes=True, is_bulk=True, commutes_as=op.peers)
    context.writer.ptx("fence.proxy.async.shared::cta;")
    for address, corner in tma.boxes(tile, op.tensor_map, tma.tile_origin(context, op)):
        _store_box(context, op, address, corner, "true")
    context.writer.ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


def _store_box(
    context: Context, op: BulkStore | StoreBoxes, address: Word, corner: list[Word], when: str
) -> None:
    """A box that starts before the array lies wholly outside it, and TMA would refuse it."""
    shape = f"tensor.{len(corner)}d.global.shared::cta"
    instruction = (
        f"cp.reduce.async.bulk.{shape}.{op.reduction}" if op.reduction else f"cp.async.bulk.{shape}"
    )
    places = zip(corner, op.offsets, strict=True)
    signed = [at >= 0 for at, offset in places if context.facts[offset].low < 0]
    tensor_map = tma.map_address(context, op.array, op.tensor_map)
    target, operands = tma.box_operands(tensor_map, [corner[x] for x in op.tensor_map.axes], 1)
    when = context.writer.all_of(context.threads.is_elected, when, *signed)
    context.writer.ptx(f"{instruction}.bulk_group {target}, [$0];", address, *operands, when=when)
