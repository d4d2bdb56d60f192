"""Decides where to wait for `wgmma`, which runs in the background once it is issued."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.engines import ACCUMULATOR_REGISTERS
from tile.lowering.notes import Notes
from tile.lowering.ops.products import Await, Product, is_asynchronous
from tile.lowering.ops.rings import Receive, Release, Ring
from tile.lowering.ops.shared import SharedType, ToShared
from tile.lowering.schedule.rotation import plan_rotation, rotate
from tile.lowering.target import WARPGROUP
from tile.ops.control import For, Loop


def place_waits(function: Function, warps: int, may_overlap: bool, notes: Notes) -> None:
    """Wait for each product at once, except in loops where nothing looks at it until the end.

    for k:  receive                      for k:  receive
            acc = product(.., acc)  ->           acc = product(.., acc)
            release                              await(pending=1);  release(keep=1)
                                         acc = await(acc, pending=0);  release(keep=0)

    A loop that computes on one product's result to feed another is rotated instead.
    """
    loops = [op for op in function.body.walk() if may_overlap and isinstance(op, Loop)]
    streams = {loop: slots for loop in loops if (slots := _accumulating_slots(loop))}
    budget = ACCUMULATOR_REGISTERS.get(warps // WARPGROUP, 0)
    rotations = {loop for loop in loops if isinstance(loop, For) and plan_rotation(loop, budget)}
    scheduled = {op for loop in (*streams, *rotations) for op in loop.body.ops}

    def wait(op: Op) -> Sequence[Value] | None:
        if is_asynchronous(op) and op not in scheduled:
            return [emit(Await((emit(clone(op, {})),), pending=0))]
        if isinstance(op, Loop) and op in streams:
            notes.add(op, "products stay in flight from one trip to the next")
            return _stream(op, streams[op])
        # Planned afresh, as the waits placed in inner ops have changed the body.
        if isinstance(op, For) and op in rotations and (plan := plan_rotation(op, budget)):
            notes.add(op, "the last product runs one trip late, under the next trip's vector work")
            return rotate(plan, warps // WARPGROUP)
        return None

    rewrite(function.body, wait)


def _accumulating_slots(loop: Loop) -> list[int]:
    """The carried values that only pass through products, if all the loop's products are such."""
    uses = use_counts(loop.body)
    products = {op for op in loop.body.walk() if is_asynchronous(op)}
    slots = []
    for slot, value in enumerate(loop.updated):
        chain = set()
        while isinstance(value.op, Product) and value.op in loop.body.ops and uses[value] == 1:
            chain.add(value.op)
            value = value.op.acc
        # A left operand in registers, or in a single buffer, would be overwritten while in use.
        is_stable = all(isinstance(op.a.type, SharedType) for op in chain)
        if (
            chain
            and chain <= products
            and is_stable
            and value is loop.carried[slot]
            and uses[value] == 1
        ):
            slots.append(slot)
            products -= chain
    writes_operands = any(isinstance(op, ToShared) for op in loop.body.walk())
    return [] if products or writes_operands else slots


def _stream(loop: Loop, slots: list[int]) -> Sequence[Value]:
    issued: dict[Ring, int] = {}  # the products since each ring's latest slot was received

    def defer(op: Op) -> None:
        if isinstance(op, Receive):
            issued[op.ring] = 0
        elif is_asynchronous(op):
            issued.update({ring: count + 1 for ring, count in issued.items()})
        elif isinstance(op, Release) and op in own:
            append(Await((), pending=issued[op.ring]))
            op.keep = 1

    own = set(loop.body.ops)
    rewrite(loop.body, defer)
    rings = dict.fromkeys(op.ring for op in loop.body.ops if isinstance(op, Release))
    results = list(append(clone(loop, {})).results)
    finished = append(Await(tuple(results[slot] for slot in slots), pending=0))
    for slot, value in zip(slots, finished.results, strict=True):
        results[slot] = value
    for ring in rings:
        ring.require(2)
        append(Release(ring, keep=0))
    return results
