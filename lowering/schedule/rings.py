"""Moves the loads that feed matrix products into rings, for a producer to fill ahead of time.

    a = load(A, ...)               reserve(ring);  copy(A, ...);  copy(B, ...);  publish(ring)
    b = load(B, ...)        ->     a', b' = receive(ring)
    acc = mma(a, b, acc)           acc = mma(from_shared(a'), from_shared(b'), acc)
                                   release(ring)

Both sides still stand in one function here. `roles.py` parts them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise

from tile.dtypes import float32, tfloat32
from tile.enums import ACQUIRES, MemoryOrder, RoundingMode
from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import inputs, use_counts
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.dependence import Dependences, elementwise_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import is_zero
from tile.lowering.layouts.shared import panels
from tile.lowering.notes import ALIGN_ROWS, Notes
from tile.lowering.ops.rings import (
    Copier,
    CopyGathered,
    CopyTile,
    Publish,
    Receive,
    Release,
    Reserve,
    Ring,
)
from tile.lowering.ops.shared import FromShared, SharedType, SharedView
from tile.lowering.schedule import tensor_maps
from tile.lowering.target import Target
from tile.ops.control import Control
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Gather, Load
from tile.ops.pointwise import Cast
from tile.ops.reductions import Fold
from tile.ops.views import View

Read = Load | Gather
_LEAST_BYTES = 256  # less is not worth a place in a slot


@dataclass(eq=False)
class _Group:
    """Reads that fill one slot together."""

    reads: list[Read]
    products: set[Op]
    ring: Ring


def form_rings(function: Function, facts: Facts, target: Target, notes: Notes) -> list[Ring]:
    dependences = Dependences(function)
    groups = _group(_movable_reads(function, facts, dependences, notes), dependences)
    for group in groups:
        for read in group.reads:
            group.ring.members.append(member := _member(read, facts))
            group.ring.copiers.append(_choose_copier(read, member, facts, target, notes))
    absorbed = _absorb_roundings(function, groups)
    _share_rings(groups, dependences)
    group_of: dict[Op, _Group] = {read: group for group in groups for read in group.reads}
    received: dict[Ring, Receive] = {}

    def stage(op: Op) -> Sequence[Value] | None:
        if op in absorbed:
            return op.operands
        if op not in group_of:
            return None
        assert isinstance(op, Read)
        ring, member = group_of[op].ring, group_of[op].reads.index(op)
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
    return list(dict.fromkeys(group.ring for group in groups))


def _share_rings(groups: list[_Group], dependences: Dependences) -> None:
    """The steps of an unrolled or peeled loop take turns in one ring.

    Such a group supplies both operands of its products, and is done before the next begins.
    """

    def is_step(group: _Group) -> bool:
        operands = (x for op in group.products for x in op.operands[:2])
        is_local = all(
            dependences.region[op] is dependences.region[group.reads[0]] for op in group.products
        )
        return is_local and all(set(elementwise_sources(x)) & set(group.reads) for x in operands)

    for earlier, later in pairwise(groups):
        is_alike = (earlier.ring.members, earlier.ring.copiers) == (
            later.ring.members,
            later.ring.copiers,
        )
        end = max(dependences.position[op] for op in earlier.products)
        if (
            is_alike
            and is_step(earlier)
            and is_step(later)
            and end < dependences.position[later.reads[0]]
        ):
            later.ring = earlier.ring
            later.ring.in_loop = True


def _absorb_roundings(function: Function, groups: list[_Group]) -> set[Op]:
    """TMA can round float32 to tfloat32 on the way. Retype such tiles, and give the casts saved."""
    uses, absorbed = use_counts(function.body), set[Op]()
    places = {
        read.result: (group.ring, i) for group in groups for i, read in enumerate(group.reads)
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
    slot_of: dict[Value, Receive] = {}
    last_reader: dict[Receive, Op] = {}
    for op in region.ops:
        for inner in op.regions:
            place_releases(inner)
        if isinstance(op, Receive):
            slot_of.update(dict.fromkeys(op.results, op))
            last_reader[op] = op
        elif isinstance(op, SharedView) and op.x in slot_of:
            slot_of[op.result] = slot_of[op.x]
        elif slot_of:
            last_reader.update({slot_of[value]: op for value in inputs(op) if value in slot_of})
    for receive, reader in last_reader.items():
        release = Release(receive.ring)
        release.loc = reader.loc
        region.ops.insert(region.ops.index(reader) + 1, release)


def _movable_reads(
    function: Function, facts: Facts, dependences: Dependences, notes: Notes
) -> dict[Read, set[Op]]:
    """The reads that may run ahead, each with the products that it feeds."""
    feeds: dict[Read, set[Op]] = {}
    for mma in function.body.walk():
        for operand in (mma.a, mma.b) if isinstance(mma, Mma) else ():
            sources = elementwise_sources(operand)
            # What joins another product's result, such as a bias, is best read in its layout.
            for read in () if any(isinstance(op, Mma) for op in sources) else sources:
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
    if read.order is not MemoryOrder.WEAK or any(op.order in ACQUIRES for op in earlier):
        return "it is ordered after an acquire"
    if any(op.writes and facts.groups(op.array) & facts.groups(read.array) for op in earlier):
        return "the block may have written to that memory before"
    for op in needed:
        if isinstance(op, Mma | Fold):
            return "where or whether it reads depends on a product or a reduction"
        if isinstance(op, Access) and (op.must_stay() or facts.groups(op.array) & facts.written):
            return "where or whether it reads depends on memory that the kernel writes"
    return None


def _group(feeds: dict[Read, set[Op]], dependences: Dependences) -> list[_Group]:
    """Reads that feed the same product, with no other ring's loop between them, share a slot."""

    def belongs(read: Read, group: _Group) -> bool:
        ops = dependences.region[read].ops
        if group.reads[0] not in ops or not feeds[read] & group.products:
            return False
        between = ops[ops.index(group.reads[0]) : ops.index(read)]
        return not any(isinstance(op, Control) and _holds_read(op, feeds) for op in between)

    groups: list[_Group] = []
    for read in sorted(feeds, key=dependences.position.__getitem__):
        group = next((each for each in groups if belongs(read, each)), None)
        if group is None:
            ring = Ring(f"ring{len(groups)}", in_loop=bool(dependences.loops(read)))
            groups.append(group := _Group([], set(), ring))
        group.reads.append(read)
        group.products |= feeds[read]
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
