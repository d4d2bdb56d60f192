"""Emits the rings between roles.

Each slot has a `full` and an `empty` mbarrier. Both sides go round the slots in order, and flip
the phase that they wait for on every lap. A ring in lockstep has none: see `lockstep.py`.
"""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from tile.dtypes import int32
from tile.lowering.emit import lockstep, packing, shared
from tile.lowering.emit.allocation import MBARRIER_BYTES, RingStorage
from tile.lowering.emit.clusters import in_block
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.shared import SharedTile
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Variable, Word, uniform
from tile.lowering.ops.rings import (
    Copier,
    Post,
    Publish,
    ReadPost,
    Receive,
    Release,
    Reserve,
    Ring,
    Settle,
    SlotCount,
    SlotTile,
    WriteSlot,
)
from tile.lowering.program import MAX_SLOTS, VECTOR_BYTES
from tile.lowering.schedule.plan import Plan
from tile.lowering.target import WARP, Feature

_BY_ONE_THREAD = {Copier.TMA, Copier.POST}
_PROXY_FENCE = "fence.proxy.async.shared::cta;"


def initialise_barriers(threads: Threads, plan: Plan) -> None:
    """`threads` are the whole block's. A warp sets up one barrier at a time, so all take part."""
    turn = 0
    for ring, storage in threads.memory.rings.items():
        if ring.is_lockstep:
            continue
        writers = plan.role(ring.writer).warps * WARP
        fillers = sum(1 if copier in _BY_ONE_THREAD else writers for copier in ring.copiers)
        warps = sum(plan.role(name).warps for name in ring.readers) * ring.blocks
        emptiers = warps * (WARP if _is_released_by_every_lane(ring) else 1)
        for barriers, arrivals in ((storage.full, fillers), (storage.empty, emptiers)):
            for first in range(0, MAX_SLOTS, threads.warps):
                slot = (threads.warp + turn) % threads.warps + first
                when = threads.writer.all_of(threads.is_elected, slot < storage.slots.word)
                text = f"mbarrier.init.shared.b64 [$0], {arrivals};"
                threads.writer.ptx(text, _barrier(barriers, slot), when=when)
            turn += threads.warps // 2


def _is_released_by_every_lane(ring: Ring) -> bool:
    """One lane can speak for its warp, after a warp barrier. But ptxas drops that barrier from
    converged code, and compute-sanitizer then reports the next write by a thread as a race.
    """
    return ring.copiers != {Copier.TMA}


def _barrier(barriers: Buffer, slot: Word) -> Word:
    return barriers.address.word + slot * MBARRIER_BYTES


def _storage(context: Context, ring: Ring) -> RingStorage:
    return context.threads.memory.rings[ring]


def full_barrier(context: Context, ring: Ring, slot: Word) -> Word:
    return _barrier(_storage(context, ring).full, slot)


class _Wait(NamedTuple):
    ring: Ring
    barrier: Word
    parity: Word


def _wait(context: Context, waits: list[_Wait], is_writer: bool) -> None:
    sleeps = context.target.has(Feature.SLEEPING_WAIT)
    test = f"mbarrier.{'try_wait' if sleeps else 'test_wait'}.parity.shared.b64"
    text = f"{test} p, [$0], $1; "
    for i in range(1, len(waits)):
        text += f"{test} q, [${2 * i}], ${2 * i + 1}; and.pred p, p, q; "
    # Otherwise a wait is a spin, and the producer's would take issue slots from the consumers.
    pause = "@!p nanosleep.u32 32; " if is_writer and not sleeps else ""
    operands = (x for wait in waits for x in (wait.barrier, wait.parity))
    context.writer.ptx(f"{{ .reg .pred p, q; WAIT: {text}{pause}@!p bra WAIT; }}", *operands)
    if not is_writer and any(Copier.ASYNC in x.ring.copiers and x.ring.feeds_wgmma for x in waits):
        context.writer.ptx(_PROXY_FENCE)


def cursor_of(context: Context, ring: Ring, is_writer: bool) -> Variable:
    cursor: Variable = context.state((ring, is_writer), lambda: Variable(context.writer))
    return cursor


def _next_slot(context: Context, ring: Ring, is_writer: bool) -> tuple[Word, _Wait]:
    """The slot that is next on this side of the ring, and what to wait for.

    The cursor's low bits are the slot, and the next one is the phase. All the slots start empty.
    """
    storage, position = _storage(context, ring), cursor_of(context, ring, is_writer).get()
    slot, phase = position % storage.lap.word, position // storage.lap.word & 1
    barrier = _barrier(storage.empty if is_writer else storage.full, slot)
    return slot, _Wait(ring, barrier, phase ^ int(is_writer))


def _advance(context: Context, op: Reserve | Receive, slot: Word) -> None:
    """A warp runs its instructions in order, so this follows the wait, to mix with other work."""
    storage = _storage(context, op.ring)
    cursor = cursor_of(context, op.ring, isinstance(op, Reserve))
    slots, lap = storage.slots.word, storage.lap.word
    cursor.set(cursor.get() + (lap - slots + 1).where(slot.equals(slots - 1), 1))
    context.define(op.result, [slot.name])


def takes_turns_to_fill(context: Context, ring: Ring) -> bool:
    """Whether each slot has one warp that waits for it and fills it, while the others multiply."""
    return context.multiplies and ring.writer in ring.readers and ring.copiers == {Copier.TMA}


def is_filler(context: Context, ring: Ring, slot: Word) -> str:
    """Whether this warp starts the copies into a slot. If one always did, it would fall behind."""
    threads = context.threads
    if not takes_turns_to_fill(context, ring):
        return threads.warp.equals(0)
    earlier = takewhile(lambda other: other is not ring, context.module.plan.rings)
    return threads.warp.equals((slot + sum(x.least_slots for x in earlier)) % threads.warps)


@emit_op.register
def _reserve(op: Reserve, context: Context) -> None:
    if op.ring.is_lockstep:
        lockstep.reserve(op, context)
        return
    ring, writer = op.ring, context.writer
    slot, wait = _next_slot(context, ring, is_writer=True)

    def take() -> None:
        _wait(context, [wait], is_writer=True)
        if ring.copiers & _BY_ONE_THREAD and ring.writer not in ring.readers:
            # The others may not fall a lap behind that thread, and wait for a phase that has gone.
            context.threads.barrier()
        if Copier.TMA in ring.copiers:
            if ring.is_read_by_threads:  # on this side, which has time to spare
                writer.ptx(_PROXY_FENCE)
            text = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {op.tma_bytes};"
            is_first = writer.all_of(is_filler(context, ring, slot), context.threads.lane.equals(0))
            writer.ptx(text, full_barrier(context, ring, slot), when=is_first)

    if takes_turns_to_fill(context, ring):
        writer.branch(is_filler(context, ring, slot), take)
    else:
        take()
    _advance(context, op, slot)


@emit_op.register
def _slot_count(op: SlotCount, context: Context) -> None:
    context.define(op.result, [_storage(context, op.ring).slots.word.name])


@emit_op.register
def _slot_tile(op: SlotTile, context: Context) -> None:
    data, slot, size = (
        _storage(context, op.ring).data.word,
        context.word(op.slot),
        op.ring.slot_bytes,
    )
    chunk = shared.chunk_of(data) + slot * (size // VECTOR_BYTES)
    first = SharedTile(data + slot * size, op.type.dtype, op.type.layout, chunk=chunk)
    context.shared[op.result] = first.moved(op.offset, op.type.layout)


@emit_op.register
def _write_slot(op: WriteSlot, context: Context) -> None:
    threads, layout = context.threads, context.held_layout(op.x)
    elements = context.tile(op.x, layout)
    shared.write(
        threads, context.shared[op.destination], layout, elements, threads.is_owner(layout)
    )


@emit_op.register
def _settle(op: Settle, context: Context) -> None:
    context.threads.touch(op.groups, writes=False)
    if context.target.has(Feature.TMA):
        context.writer.ptx("fence.proxy.async.global;")


@emit_op.register
def _post(op: Post, context: Context) -> None:
    scalars = [*map(context.scalar, op.scalars), "0", "0", "0"][:4]
    address = context.shared[op.destination].address
    packing.store("shared", address, 0, int32, scalars, context.threads.is_first)


@emit_op.register
def _read_post(op: ReadPost, context: Context) -> None:
    scalars = packing.load("shared", context.shared[op.x].address, 0, int32, 4)
    for result, scalar in zip(op.results, scalars, strict=False):
        context.define(result, [uniform(context.threads.word(scalar), context.target).name])


@emit_op.register
def _publish(op: Publish, context: Context) -> None:
    writer, copiers = context.writer, op.ring.copiers
    full = full_barrier(context, op.ring, context.word(op.slot))
    if Copier.ASYNC in copiers:
        writer.ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", full)
        context.at_exit["cp.async.wait_all;"] = None
    if Copier.PLAIN in copiers:
        if op.ring.feeds_wgmma:
            writer.ptx(_PROXY_FENCE)
        writer.ptx("mbarrier.arrive.shared.b64 _, [$0];", full)
    if Copier.POST in copiers:
        writer.ptx("mbarrier.arrive.shared.b64 _, [$0];", full, when=context.threads.is_first)


@emit_op.register
def _receive(op: Receive, context: Context) -> None:
    if op.ring.is_lockstep:
        lockstep.receive(op, context)
        return
    slot, wait = _next_slot(context, op.ring, is_writer=False)
    waits: list[_Wait] = context.state(_Wait, list)
    waits.append(wait)
    if not op.joins_next:
        _wait(context, waits, is_writer=False)
        waits.clear()
    _advance(context, op, slot)


@emit_op.register
def _release(op: Release, context: Context) -> None:
    if op.ring.is_lockstep:
        lockstep.release(op, context)
        return
    writer, slot, lane = context.writer, context.word(op.slot), context.threads.lane
    when = slot >= 0 if op.may_be_none else "true"
    blocks = op.ring.blocks
    if not _is_released_by_every_lane(op.ring):
        context.threads.sync_warp()
        when = writer.all_of(when, lane < blocks if blocks > 1 else lane.equals(0))
    empty, space = _barrier(_storage(context, op.ring).empty, slot), "shared"
    if blocks > 1:  # a lane for each block
        empty, space = in_block(empty, lane % blocks), "shared::cluster"
    writer.ptx(f"mbarrier.arrive.{space}.b64 _, [$0];", empty, when=when)
