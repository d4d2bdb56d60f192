"""When slots are released, and how many of each ring's a role holds at one time."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from tile.dtypes import Kind
from tile.errors import TileInternalError
from tile.ir.core import Function, Op, Region, Value
from tile.ir.uses import inputs
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.ops.products import is_asynchronous
from tile.lowering.ops.rings import Receive, Release, Reserve, Ring, SlotTile
from tile.lowering.ops.shared import FromShared, SharedType, SharedView
from tile.lowering.schedule.graph import slot_of
from tile.ops.control import Loop
from tile.ops.creation import Iota, Literal
from tile.ops.pointwise import Pointwise
from tile.ops.views import View


def read_after_loops(function: Function) -> None:
    """A tile that a loop reads in its slot, such as a residual, stays there until it is needed."""
    for region in all_regions(function):
        for read in [op for op in region.ops if isinstance(op, FromShared) and slot_of(op.x)]:
            moved, tiles, is_held = list[Op]([read]), {read.result}, False
            for op in region.ops[region.ops.index(read) + 1 :]:
                if tiles.isdisjoint(used := inputs(op)):
                    slots = (slot_of(x) for x in used if isinstance(x.type, SharedType))
                    is_held |= (
                        any(isinstance(x, Loop) for x in op.walk()) and slot_of(read.x) in slots
                    )
                elif isinstance(op, View):
                    moved.append(op)
                    tiles.add(op.result)
                else:
                    if is_held:
                        region.ops = [x for x in region.ops if x not in moved]
                        region.ops[region.ops.index(op) : region.ops.index(op)] = moved
                    break


def place_releases(region: Region) -> None:
    """Release each slot after the last op that reads it."""
    last_reader: dict[Value | None, Op] = {}
    for op in region.ops:
        for inner in op.regions:
            place_releases(inner)
        if isinstance(op, Receive):
            last_reader[op.result] = op
        for reader in op.walk() if last_reader else ():
            tiles = (x for x in reader.operands if isinstance(x.type, SharedType))
            for slot in last_reader.keys() & map(slot_of, tiles):
                last_reader[slot] = op
                if not (is_asynchronous(reader) or isinstance(reader, SharedView)):
                    _ring_of(slot).is_read_by_threads = True
    for slot, reader in reversed(last_reader.items()):
        assert slot is not None
        release = Release(slot, _ring_of(slot))
        release.loc = reader.loc
        region.ops.insert(region.ops.index(reader) + 1, release)


def _ring_of(slot: Value | None) -> Ring:
    assert slot is not None and isinstance(slot.op, Receive)
    return slot.op.ring


def join_waits(function: Function) -> None:
    """A warp stalls on each test of a barrier, so those that follow each other are made at once."""
    for region in all_regions(function):
        ops = [op for op in region.ops if not is_addressing(op)]
        for op, following in pairwise(ops):
            if isinstance(op, Receive) and isinstance(following, Receive):
                is_alike = op.ring.is_lockstep == following.ring.is_lockstep
                op.joins_next = is_alike and op.ring is not following.ring


def is_addressing(op: Op) -> bool:
    is_index = isinstance(op, Pointwise) and op.result.dtype.kind not in Kind.ANY_FLOAT
    is_small = is_index and not is_matrix(op.result)
    return is_small or isinstance(op, Literal | View | Iota | SlotTile | SharedView)


def count_held_slots(body: Region) -> None:
    """Give each ring as many slots as this role holds, and check that it releases them all."""
    if +(held := _count(body, Counter())) or -held:
        raise TileInternalError(f"invalid schedule: slots are left over: {dict(held)}")


def _count(region: Region, held: Counter[Ring]) -> Counter[Ring]:
    for op in region.ops:
        if isinstance(op, Receive) or (
            isinstance(op, Reserve) and op.ring.writer in op.ring.readers
        ):
            op.ring.least_slots = max(op.ring.least_slots, held[op.ring] + 1)
        if isinstance(op, Receive | Release):
            held[op.ring] += 1 if isinstance(op, Receive) else -1
        if isinstance(op, Loop):  # a slot that the first trip finds to be none counts as held
            held.update(
                x.ring
                for x in op.body.ops
                if isinstance(x, Release) and x.slot in op.carried and x.may_be_none
            )
        ends = [_count(inner, held.copy()) for inner in op.regions]
        if any(end != held for end in ends):
            raise TileInternalError("invalid schedule: a branch or a trip keeps a slot", op.loc)
    return held
