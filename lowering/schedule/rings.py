"""Moves the loads that feed matrix products into rings, for a producer to fill ahead of time.

    a = load(A, ...)               reserve(ring);  copy(A, ...);  copy(B, ...);  publish(ring)
    b = load(B, ...)        ->     a', b' = receive(ring)
    acc = mma(a, b, acc)           acc = mma(from_shared(a'), from_shared(b'), acc)
                                   release(ring)

Both sides still stand in one function here. `roles.py` parts them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace

from tile.dtypes import float32, tfloat32
from tile.enums import MemoryOrder, RoundingMode
from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.dependence import Dependences, elementwise_sources, inputs, use_counts
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.layouts.shared import panels
from tile.lowering.notes import ALIGN_ROWS, Notes
from tile.lowering.schedule import tensor_maps
from tile.lowering.schedule.ops import (
    Copier,
    CopyGathered,
    CopyTile,
    FromShared,
    Publish,
    Receive,
    Release,
    Reserve,
    Ring,
    SharedType,
    SharedView,
)
from tile.lowering.target import Target
from tile.ops.control import Control
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Gather, Load
from tile.ops.pointwise import Cast
from tile.ops.reductions import Fold
from tile.ops.views import View

Read = Load | Gather
_LEAST_BYTES = 256  # less is not worth a place in a slot
_ACQUIRES = (MemoryOrder.ACQUIRE, MemoryOrder.ACQ_REL)


def form_rings(function: Function, facts: Facts, target: Target, notes: Notes) -> list[Ring]:
    dependences = Dependences(function)
    groups = _group(_movable_reads(function, facts, dependences, notes), dependences)
    rings = {
        Ring(f"ring{i}", in_loop=bool(dependences.loops(group[0]))): group
        for i, group in enumerate(groups)
    }
    for ring, group in rings.items():
        for read in group:
            ring.members.append(_member(read, facts))
            ring.copiers.append(_choose_copier(read, ring.members[-1], facts, target, notes))

    absorbed = _absorb_roundings(function, rings)
    ring_of: dict[Op, Ring] = {read: ring for ring, group in rings.items() for read in group}
    received: dict[Ring, Receive] = {}

    def stage(op: Op) -> Sequence[Value] | None:
        if op in absorbed:
            return op.operands
        if (ring := ring_of.get(op)) is None:
            return None
        assert isinstance(op, Read)
        member = rings[ring].index(op)
        if member == 0:
            append(Reserve(ring))
            received[ring] = append(Receive(ring))
        copy = CopyTile if isinstance(op, Load) else CopyGathered
        append(
            copy(
                **{each.name: getattr(op, each.name) for each in fields(op)},
                ring=ring,
                member=member,
            )
        )
        if member == len(ring.members) - 1:
            append(Publish(ring))
        return [emit(FromShared(received[ring].results[member]))]

    rewrite(function.body, stage)
    return list(rings)


def _absorb_roundings(function: Function, rings: dict[Ring, list[Read]]) -> set[Op]:
    """TMA can round float32 to tfloat32 on the way. Retype such tiles, and give the casts saved."""
    uses, absorbed = use_counts(function.body), set[Op]()
    places = {
        read.result: (ring, i) for ring, group in rings.items() for i, read in enumerate(group)
    }
    for op in function.body.walk():
        if not (isinstance(op, Cast) and (op.x.dtype, op.dtype) == (float32, tfloat32)):
            continue
        chain = [op.x]
        while isinstance(view := chain[-1].op, View):
            chain.append(view.x)
        if chain[-1] in places and op.rounding in (None, RoundingMode.RN):
            ring, member = places[chain[-1]]
            if ring.copiers[member] is Copier.TMA and all(uses[value] == 1 for value in chain):
                ring.members[member] = replace(ring.members[member], dtype=tfloat32)
                for value in chain:
                    value.type = replace(value.type, dtype=tfloat32)
                absorbed.add(op)
    return absorbed


def place_releases(region: Region) -> None:
    """Release each slot after the last op that reads it."""
    ring_of: dict[Value, Ring] = {}
    last_reader: dict[Ring, Op] = {}
    for op in region.ops:
        for inner in op.regions:
            place_releases(inner)
        if isinstance(op, Receive):
            ring_of.update(dict.fromkeys(op.results, op.ring))
            last_reader[op.ring] = op
        elif isinstance(op, SharedView) and op.x in ring_of:
            ring_of[op.result] = ring_of[op.x]
        elif ring_of:
            last_reader.update({ring_of[value]: op for value in inputs(op) if value in ring_of})
    for ring, reader in last_reader.items():
        release = Release(ring)
        release.loc = reader.loc
        region.ops.insert(region.ops.index(reader) + 1, release)


def _movable_reads(
    function: Function, facts: Facts, dependences: Dependences, notes: Notes
) -> dict[Read, set[Op]]:
    """The reads that may run ahead, each with the products that it feeds."""
    feeds: dict[Read, set[Op]] = {}
    for mma in function.body.walk():
        if isinstance(mma, Mma):
            for read in elementwise_sources(mma.a) + elementwise_sources(mma.b):
                if (
                    isinstance(read, Read)
                    and read.result.tile_type.size * read.result.dtype.itemsize >= _LEAST_BYTES
                ):
                    feeds.setdefault(read, set()).add(mma)

    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    movable: dict[Read, set[Op]] = {}
    addressing: set[Op] = set()
    for read, mmas in feeds.items():
        needed = dependences.needed_by(read)
        earlier = [op for op in accesses if dependences.may_precede(op, read)]
        if obstacle := _obstacle(read, needed, earlier, facts):
            advice = "Read operands from arrays that the kernel does not write, before any atomic."
            notes.add(read, f"load is not pipelined: {obstacle}", advice)
        else:
            movable[read] = mmas
            addressing |= needed
    return {read: mmas for read, mmas in movable.items() if read not in addressing}


def _obstacle(read: Read, needed: set[Op], earlier: list[Access], facts: Facts) -> str | None:
    """Why a read may not run ahead of the rest of its block.

    It must see no write of the block, come after no acquire, and need nothing for its address
    or its conditions that the producer cannot compute for itself.
    """
    if read.order is not MemoryOrder.WEAK or any(op.order in _ACQUIRES for op in earlier):
        return "it is ordered after an acquire"
    if any(op.writes and facts.groups(op.array) & facts.groups(read.array) for op in earlier):
        return "the block may have written to that memory before"
    for op in needed:
        if isinstance(op, Mma | Fold):
            return "where or whether it reads depends on a product or a reduction"
        if isinstance(op, Access) and (op.must_stay() or facts.groups(op.array) & facts.written):
            return "where or whether it reads depends on memory that the kernel writes"
    return None


def _group(feeds: dict[Read, set[Op]], dependences: Dependences) -> list[list[Read]]:
    """Reads that feed the same product, with no control flow between them, share a ring."""
    groups: list[list[Read]] = []
    for read in sorted(feeds, key=dependences.position.__getitem__):
        ops = dependences.region[read].ops
        for group in groups:
            if group[0] in ops and any(feeds[read] & feeds[other] for other in group):
                between = ops[ops.index(group[0]) : ops.index(read)]
                if not any(isinstance(op, Control) and _holds_read(op, feeds) for op in between):
                    group.append(read)
                    break
        else:
            groups.append([read])
    return groups


def _holds_read(op: Op, feeds: dict[Read, set[Op]]) -> bool:
    return any(inner in feeds for inner in op.walk())


def _member(read: Read, facts: Facts) -> SharedType:
    shape, axis = read.result.shape, pattern(read, facts).axis
    if axis is None:
        axis = max(i for i, extent in enumerate(shape) if extent > 1)
    return SharedType(read.result.dtype, panels(shape, read.result.dtype.itemsize, axis))


def _choose_copier(
    read: Read, member: SharedType, facts: Facts, target: Target, notes: Notes
) -> Copier:
    pads_with_zero = is_zero(read.padding) or (isinstance(read, Load) and not read.check_bounds)
    obstacle: str | None
    if not pads_with_zero:
        obstacle = "its padding is not zero"
    elif isinstance(read, Gather):
        obstacle = "it is a gather"
    else:
        obstacle = tensor_maps.obstacle(read, member.layout, facts, target)
    vector_bytes = pattern(read, facts).checked_width * member.dtype.itemsize
    is_aligned = pattern(read, facts).alignment == member.dtype.itemsize
    if obstacle is None:
        copier = Copier.TMA
    else:
        copier = (
            Copier.ASYNC if pads_with_zero and is_aligned and vector_bytes >= 4 else Copier.PLAIN
        )
    advice = (
        "" if copier is not Copier.PLAIN else ALIGN_ROWS if pads_with_zero else "Pad with zero."
    )
    reason = f" (no TMA: {obstacle})" if obstacle else ""
    notes.add(read, f"load is pipelined by {copier.value}{reason}", advice)
    return copier
