"""Emits the copies from global memory into the slots of rings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tile.lowering.emit import packing, tma
from tile.lowering.emit.addresses import lies_inside, narrow_offset, vectors
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.memory import load_vector
from tile.lowering.emit.rings import full_barrier, is_filler, takes_turns_to_fill
from tile.lowering.emit.shared import Addresses
from tile.lowering.emit.shared_rows import row_vectors
from tile.lowering.emit.unfinished import unfinished_copies
from tile.lowering.emit.words import Variable, Word, special_register
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import span
from tile.lowering.layouts.registers import blocked
from tile.lowering.ops.rings import Copier, CopyBoxes, CopyGathered, CopyTile
from tile.lowering.target import WARP, Feature

_MANY_VECTORS = 4
_EARLY_SHARE = 1 / 3  # of a product, for copies that are needed as soon as it ends
_ZEROING_PTX_VERSION = 75  # of `cp.async` with a predicate in place of a size
_LOADS_IN_FLIGHT = 32  # per producer thread, when it copies through its few registers


@emit_op.register
def _copy_boxes(op: CopyBoxes, context: Context) -> None:
    if takes_turns_to_fill(context, op.ring):  # the other warps have no time to compute addresses
        is_filling = is_filler(context, op.ring, context.word(op.slot))
        context.writer.branch(is_filling, partial(_start_copies, op, context))
    else:
        _start_copies(op, context)


def _start_copies(op: CopyBoxes, context: Context) -> None:
    full = full_barrier(context, op.ring, context.word(op.slot))
    tensor_map = tma.map_address(context, op.array, op.tensor_map)
    end = narrow_offset(context.word(op.ends[0])) if op.ends else None
    # Some cards would make each copy to a cluster's address by a call into the driver.
    space = "cluster" if context.target.has(Feature.CLUSTERS) else "cta"
    masks = [_sharers(context, op).mask] if op.common_axes else []
    cast, mask = (".multicast::cluster", ", $2") if masks else ("", "")
    for address, corner, is_own in _boxes(op, context):
        at = tma.coordinates(context.arrays[op.array], op.tensor_map, corner, end)
        source, operands = tma.box_operands(tensor_map, at, 2 + len(masks))
        instruction = f"cp.async.bulk.tensor.{len(at)}d.shared::{space}.global"
        context.writer.ptx(
            f"{instruction}.mbarrier::complete_tx::bytes{cast} [$0], {source}, [$1]{mask};",
            address,
            full,
            *masks,
            *operands,
            when=is_own,
        )


def _boxes(op: CopyBoxes, context: Context) -> Iterator[tuple[Word, list[Word], str]]:
    """Each box, and whether this thread copies it."""
    tile, origin = context.shared[op.destination], tma.tile_origin(context, op)
    threads = context.threads
    # A reader that started all the copies would keep the other readers waiting.
    all_wait = op.ring.writer in op.ring.readers and not context.multiplies
    if all_wait and span(tma.between_boxes(tile, op.tensor_map)) > 1:
        for address, corner, exists in tma.boxes_of_warp(tile, op.tensor_map, origin, threads):
            yield address, corner, context.writer.all_of(threads.is_elected, exists)
        return
    boxes = list(tma.boxes(tile, op.tensor_map, origin))
    turn, count = _take_turn(context, op) if op.common_axes else (None, 1)
    is_filling = is_filler(context, op.ring, context.word(op.slot))
    for box, (address, corner) in enumerate(boxes):
        is_own = "true" if turn is None else turn.equals(box % count)
        yield address, corner, context.writer.all_of(threads.is_elected, is_filling, is_own)


class _Sharers(NamedTuple):
    """The blocks of the cluster that load the same tile as this one."""

    total: int
    place: Word  # of this one among them
    mask: Word  # with a bit for the rank of each


def _sharers(context: Context, op: CopyBoxes) -> _Sharers:
    rank = special_register(context.writer, "cluster.ctarank")
    total, place, first, mask, step = 1, rank.like(0), rank, 1, 1
    for axis, extent in enumerate(context.module.plan.neighbours):
        if axis in op.common_axes:
            along = rank // step % extent
            total, place, first = total * extent, place + along * total, first - along * step
            mask = sum(mask << (i * step) for i in range(extent))
        step *= extent
    return _Sharers(total, place, (rank.like(mask) << first).to("i16"))


def _take_turn(context: Context, op: CopyBoxes) -> tuple[Word, int]:
    """A number that differs between the sharers and moves on at each copy, and their count."""
    total, place, _ = _sharers(context, op)
    copies: Variable = context.state(op, lambda: Variable(context.writer))
    copies.set(moved := (copies.get() + 1) % total)
    return (moved + place) % total, total


@emit_op.register
def _copy_by_threads(op: CopyTile | CopyGathered, context: Context) -> None:
    """Checks take most of a copy's instructions, so one test picks out the tiles that need none."""
    vectors_each = math.prod(op.access.shape) // (
        op.access.checked_width * context.threads.warps * WARP
    )
    has_many = op.copier is Copier.ASYNC and vectors_each >= _MANY_VECTORS
    if isinstance(op, CopyTile) and op.when and op.copier is Copier.ASYNC:
        share = 1 if op.ring.least_slots > 2 else _EARLY_SHARE
        steps = _copy_vectors(op, context, is_whole=False)
        next(steps)
        unfinished_copies(context).spread(steps, max(vectors_each, 1), share)
    elif isinstance(op, CopyTile) and op.check_bounds and has_many:
        arms = (partial(_copy_now, op, context, is_whole) for is_whole in (True, False))
        context.writer.branch(lies_inside(context, op), *arms)
    else:
        _copy_now(op, context, is_whole=False)


def _copy_now(op: CopyTile | CopyGathered, context: Context, is_whole: bool) -> None:
    for _ in _copy_vectors(op, context, is_whole):
        pass


def _copy_vectors(op: CopyTile | CopyGathered, context: Context, is_whole: bool) -> Iterator[None]:
    """It pauses before each asynchronous copy, whose address is then at hand."""
    threads, access, tile = context.threads, op.access, context.shared[op.destination]
    # Whole vectors, even if that leaves threads idle: `cp.async` moves at least four bytes.
    layout = blocked(access.shape, threads.warps, access.axis, access.checked_width, shrinks=False)
    digits = layout.vector(access.axis, access.checked_width)
    size, owner = span(digits) * tile.dtype.itemsize, threads.is_owner(layout)
    conditions = [context.scalar(x) for x in op.when] if isinstance(op, CopyTile) else []
    owner = context.writer.all_of(owner, *conditions)
    destinations = Addresses(threads, tile, layout)
    loaded: list[tuple[int, list[str]]] = []

    def flush() -> None:
        for register, elements in loaded:
            packing.store("shared", *destinations[register], tile.dtype, elements, owner)
        loaded.clear()

    rows = row_vectors(context, op, layout, digits) if isinstance(op, CopyGathered) else None
    for vector in rows or vectors(context, op, layout, digits, is_whole):
        if op.copier is Copier.ASYNC:
            address, offset = destinations[vector.registers[0]]
            is_zeroed = Typed("i1", context.writer.pure(f"xor i1 {vector.is_active}, true"))
            context.writer.require_ptx(_ZEROING_PTX_VERSION)
            cache = "cg" if size == 16 else "ca"
            text = (
                f"cp.async.{cache}.shared.global [$0+{offset}], [$1+{vector.offset}], {size}, $2;"
            )
            yield
            context.writer.ptx(text, address, vector.address, is_zeroed, when=owner)
            continue
        padding = [context.element(op.padding, layout, register) for register in vector.registers]
        if len(loaded) * max(1, size // 4) >= _LOADS_IN_FLIGHT:
            flush()
        vector = vector._replace(is_active=context.writer.all_of(vector.is_active, *conditions))
        loaded.append((vector.registers[0], load_vector(op, access, vector, padding)))
    if conditions:  # the product hides the loads' latency
        unfinished_copies(context).leave(flush)
    else:
        flush()
