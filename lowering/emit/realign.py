"""Stores a long run of narrow elements that starts anywhere, in whole aligned vectors.

Element by element, a warp would write parts of sectors, and the L2 cache would be the limit. So
the run goes through shared memory, shifted to lie there as it will in global memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import uint32
from tile.enums import MemoryOrder
from tile.lowering.analysis.accesses import Pattern
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context
from tile.lowering.layouts.digits import along
from tile.lowering.layouts.registers import Layout
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import WARP
from tile.ops.memory import Store

_RUN_BYTES = range(2048, 32 * 1024 + 1, VECTOR_BYTES)


def gains_from_realigning(op: Store, access: Pattern) -> bool:
    itemsize, size = op.tile.dtype.itemsize, op.tile.tile_type.size
    is_run = access.axis is not None and op.tile.shape[access.axis] == size
    is_narrow = access.width * itemsize < 4 and access.alignment == itemsize
    return is_run and is_narrow and size * itemsize in _RUN_BYTES and op.order is MemoryOrder.WEAK


def store_realigned(
    context: Context, op: Store, layout: Layout, elements: Sequence[str], space: str
) -> None:
    """The tile must lie wholly inside its array."""
    threads, dtype = context.threads, op.tile.dtype
    size, axis = op.tile.tile_type.size * dtype.itemsize, layout.shape.index(max(layout.shape))
    base, _, strides = context.arrays[op.array]
    start = sum(
        (context.word(at) * stride for at, stride in zip(op.offsets, strides, strict=True)), base
    )
    shift, aligned = start.to("i32") & VECTOR_BYTES - 1, start & -VECTOR_BYTES
    buffer = threads.memory.scratch(size + VECTOR_BYTES, VECTOR_BYTES)

    threads.touch(buffer, writes=True)
    own = buffer.address.word + shift + threads.sum(layout, along(axis)) * dtype.itemsize
    for at, element in zip(layout.coordinates, elements, strict=True):
        packing.store(
            "shared", own, at[axis] * dtype.itemsize, dtype, [element], threads.is_owner(layout)
        )

    threads.touch(buffer, writes=False)
    thread, step = threads.warp * WARP + threads.lane, threads.warps * WARP * VECTOR_BYTES
    offset = thread * VECTOR_BYTES
    for first in range(0, size, step):
        when = context.writer.all_of(
            offset < size - first if first + step > size else "true",
            "true" if first else thread > 0,
        )
        words = packing.load(
            "shared", buffer.address.word + offset, first, uint32, 4, when, ["0"] * 4
        )
        packing.store(space, aligned + offset.to("i64"), first, uint32, words, when)

    # The first vector lacks `shift` bytes, and they are left over after the last.
    offset = thread * dtype.itemsize
    when, offset = offset < VECTOR_BYTES, offset.where(offset >= shift, offset + size)
    ends = packing.load(
        "shared", buffer.address.word + offset, 0, dtype, 1, when, ["zeroinitializer"]
    )
    packing.store(space, aligned + offset.to("i64"), 0, dtype, ends, when)
