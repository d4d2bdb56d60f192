"""Stores the result of a product by TMA, so that the warp can go on to its next tile at once.

Each warp has two small buffers of its own. It fills one while TMA drains the other, and never
waits for another warp.
"""

from __future__ import annotations

from dataclasses import replace

from tile.enums import MemoryOrder
from tile.lowering.emit import shared, tma
from tile.lowering.emit.context import Context
from tile.lowering.emit.words import Variable
from tile.lowering.layouts.digits import Digits, along, copies, leading, span, without
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, panel_box, panels
from tile.lowering.schedule import tensor_maps
from tile.lowering.target import SECTOR_BYTES
from tile.ops.memory import Access, Store

_BUFFER_BYTES = 2048


def try_bulk_store(context: Context, op: Store) -> bool:
    minor, ops = context.facts.array(op.array).contiguous_axis, context.dependences.region
    if minor is None or op.tile in context.layouts.free or not context.target.is_hopper:
        return False
    if not context.multiplies or not context.module.plan.options.bulk_stores:
        return False
    layout = context.held_layout(op.tile)
    box = _box(layout, minor, op.tile.dtype.itemsize)
    if not box:
        return False
    staging = panels(tensor_maps.extents(box, len(layout.shape)), op.tile.dtype.itemsize, minor)
    obstacle = tensor_maps.obstacle(op, staging, context.facts, context.target)
    if any(isinstance(other, Access) and other.order is not MemoryOrder.WEAK for other in ops):
        obstacle = "the kernel has atomics or ordered accesses"
    context.module.notes.add(op, f"store has no TMA: {obstacle}" if obstacle else "store by TMA")
    if not obstacle:
        _store(
            context,
            op,
            layout,
            box,
            shared.SharedTile(context.threads.word(0), op.tile.dtype, staging),
        )
    return not obstacle


def _box(layout: Layout, minor: int, itemsize: int) -> Digits:
    """The digits of a block that lies in one warp, uses all its lanes and fills whole sectors."""
    held = layout.register + layout.lane
    across, down = panel_box(layout.shape, itemsize, minor)
    across = layout.run(minor, held)[: len(across)]
    rows = (digit for digit in layout.run(down[0].axis, held) if digit.radix == 2) if down else ()
    box = across + leading(rows, _BUFFER_BYTES // (span(across) * itemsize))
    return box if set(layout.lane) <= set(box) and span(across) * itemsize >= SECTOR_BYTES else ()


def _store(
    context: Context, op: Store, layout: Layout, box: Digits, staging: shared.SharedTile
) -> None:
    threads, writer = context.threads, context.writer
    buffers, turn = context.state(
        "staging",
        lambda: (
            threads.memory.permanent(threads.warps * 2 * _BUFFER_BYTES, SWIZZLE_PERIOD),
            Variable(writer),
        ),
    )
    elements = context.tile(op.tile, layout)
    piece = layout.dropping(without(layout.register + layout.warp, box))
    warp_only = replace(layout, lane=(copies(),) * len(layout.lane))
    axes = range(len(layout.shape))
    origin = [
        at + threads.sum(warp_only, along(a))
        for a, at in zip(axes, tma.tile_origin(context, op), strict=True)
    ]
    slot = tensor_maps.tensor_map(op, staging.layout, context.facts, staging.dtype)
    leader = threads.lane.equals(0)

    groups = context.facts.groups(op.array)
    threads.touch(groups, writes=True, is_bulk=True)
    others = (x for x in context.dependences.region if isinstance(x, Access) and x is not op)
    if any(groups & context.facts.groups(other.array) for other in others):
        writer.ptx("fence.proxy.async.global;")
    for group in layout.groups(piece.register):
        values = [elements[register] for register in group]
        context.module.locate(op.loc)
        offset = turn.get()
        turn.set(offset ^ _BUFFER_BYTES)
        address = buffers.address.word + threads.warp * (2 * _BUFFER_BYTES) + offset
        writer.ptx("cp.async.bulk.wait_group.read 1; bar.warp.sync -1;")
        shared.write(threads, replace(staging, address=address), piece, values, "true")
        writer.ptx("fence.proxy.async.shared::cta; bar.warp.sync -1;")

        corner = [at + step for at, step in zip(origin, layout.coordinates[group[0]], strict=True)]
        signed = [corner[axis] >= 0 for axis in axes if context.facts[op.offsets[axis]].low < 0]
        target, operands = tma.box_operands(context, slot, corner, 1)
        text = f"cp.async.bulk.tensor.{len(axes)}d.global.shared::cta.bulk_group {target}, [$0];"
        writer.ptx(
            text, address, *operands, when=writer.all_of(leader, threads.is_owner(layout), *signed)
        )
        writer.ptx("cp.async.bulk.commit_group;")
        if op.tile in context.only_stored:
            writer.fence_schedule()  # or ptxas does all the arithmetic first
    context.at_exit["cp.async.bulk.wait_group.read 0;"] = None
