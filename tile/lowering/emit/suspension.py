"""Emits how a loop's tiles pass from one launched block to the next, through the workspace."""

from __future__ import annotations

from collections.abc import Iterator

from tile.ir.core import Value
from tile.lowering.emit import packing
from tile.lowering.emit.claims import claim_entry, entry_address, find_entry, free_entry, launch_key
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.words import Word, special_register
from tile.lowering.layouts.digits import leading
from tile.lowering.layouts.shared import SharedLayout
from tile.lowering.ops.grid import Resume, Suspend
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.schedule.stream_k import slot_offsets

_BLOCK_BITS = 16  # of a key. Far fewer blocks are launched


def _key(context: Context, block: Word) -> Word:
    return (launch_key(context) << _BLOCK_BITS) + block.to("i64")


def _vectors(
    context: Context, op: Resume, block: Word, tile: Value
) -> Iterator[tuple[list[int], Word, int]]:
    """The registers of each, its address and its offset. Lanes lie side by side."""
    layout, itemsize, offsets = context.layouts[tile], tile.dtype.itemsize, slot_offsets(op.results)
    vector = leading((x for x in layout.register if x.radix == 2), VECTOR_BYTES // itemsize)
    order = (x for x in (*vector, *layout.thread, *layout.register) if not x.is_copy)
    memory = SharedLayout(tile.shape, itemsize, tuple(dict.fromkeys(order)))
    slot = context.arrays[op.workspace].base + block.to("i64") * offsets[-1]
    own = slot + context.threads.sum(layout, memory.weight).to("i64")
    for group in layout.groups(vector):
        yield (
            group,
            own,
            offsets[op.results.index(tile)] + memory.offset(layout.coordinates[group[0]]),
        )


@emit_op.register
def _suspend(op: Suspend, context: Context) -> None:
    threads, block = context.threads, special_register(context.writer, "ctaid.x")
    resume = next(each for each in context.dependences.region if isinstance(each, Resume))
    for tile, resumed in zip(op.tiles, resume.results, strict=True):
        layout = context.layouts[resumed]
        elements, is_owner = context.tile(tile, layout), threads.is_owner(layout)
        for group, address, offset in _vectors(context, resume, block, resumed):
            packing.store(
                "global", address, offset, tile.dtype, [elements[r] for r in group], is_owner
            )
    threads.barrier()
    claim_entry(context, _key(context, block))


@emit_op.register
def _resume(op: Resume, context: Context) -> None:
    threads = context.threads
    block = special_register(context.writer, "ctaid.x") - context.module.plan.blocks_in_cluster
    entry = find_entry(context, _key(context, block))
    free_entry(context, entry_address(context, entry), threads.is_first, "relaxed")
    threads.barrier()
    for tile in op.results:
        elements: dict[int, str] = {}
        for group, address, offset in _vectors(context, op, block, tile):
            loaded = packing.load("global", address, offset, tile.dtype, len(group))
            elements.update(zip(group, loaded, strict=True))
        context.define(tile, [elements[register] for register in sorted(elements)])
