"""Emits how the blocks of a cluster meet, and read sums from each other's shared memory."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tile.ir.builder import appending_to
from tile.ir.core import Value
from tile.ir.types import TileType
from tile.lowering.emit import packing, shared
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.shared import Addresses, SharedTile
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.layouts.shared import for_reader
from tile.lowering.ops.clusters import OfferParts, SumParts
from tile.ops.pointwise import Pointwise, apply

_WAIT = "barrier.cluster.wait.aligned;"


def in_block(address: Word, rank: Word) -> Word:
    """The same place in the shared memory of a block of the cluster."""
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    return address.like(address.writer.ptx(text, address, rank, outputs=["i32"])[0])


def meet_cluster(threads: Threads) -> None:
    """The block's own barrier ends its accesses. A release would wait for global stores too."""
    threads.barrier()
    threads.writer.ptx(f"barrier.cluster.arrive.relaxed.aligned; {_WAIT}")


@emit_op.register
def _offer_parts(op: OfferParts, context: Context) -> None:
    threads, readers = context.threads, context.dependences.region
    threads.barrier()  # every warp has finished with the rings
    for tile, parts in zip(op.tiles, op.results, strict=True):
        held = context.held_layout(tile)
        sums = (x.result for x in readers if isinstance(x, SumParts) and x.parts is parts)
        wanted = next((context.layouts[x] for x in sums), held)
        layout = for_reader(held, wanted, tile.dtype.itemsize)
        address = threads.memory.over_rings(layout.bytes).word
        context.shared[parts] = own = SharedTile(address, tile.dtype, layout)
        shared.write(threads, own, held, context.tile(tile, held), threads.is_owner(held))
    context.writer.ptx(f"barrier.cluster.arrive.aligned; {_WAIT}")


@emit_op.register
def _sum_parts(op: SumParts, context: Context) -> None:
    blocks, first = context.module.plan.demands.blocks_in_cluster, op.reader or 0
    # Each reader starts with its neighbour, so that no block serves them all at once.
    order = [(first + 1 + step) % blocks for step in range(blocks)]
    parts = {block: _read_part(op, context, block) for block in order}
    with appending_to([]):
        term = Value(TileType(op.result.dtype))
        add = apply("add", term, term).op
    assert isinstance(add, Pointwise)
    columns = zip(*(parts[block] for block in range(blocks)), strict=True)
    context.define(op.result, [reduce(lambda *x: context.compute(add, x), c) for c in columns])


def _read_part(op: SumParts, context: Context, block: int) -> list[str]:
    tile, layout, space = context.shared[op.parts], context.layouts[op.result], "shared"
    if block != op.reader:
        address = in_block(tile.address, tile.address.like(block))
        tile, space = replace(tile, address=address), "shared::cluster"
    addresses = Addresses(context.threads, tile, layout, tile.layout.offset(op.corner))
    elements = [""] * layout.registers
    for group in layout.groups(shared.vector_transfer(layout, tile.layout).digits):
        loaded = packing.load(space, *addresses[group[0]], tile.dtype, len(group))
        for register, element in zip(group, loaded, strict=True):
            elements[register] = element
    return elements
