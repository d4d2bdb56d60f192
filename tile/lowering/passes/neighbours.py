"""Joins atomics that update neighbours, as the corners of a cell or the components of a force are.

    atomic_add(a, i, x)          ->    atomic_add(a, i[:, None] + [0, 1], stack([x, y], 1))
    atomic_add(a, i + 1, y)

The L2 cache takes a request for each sector that an instruction touches, so lanes side by side
then share one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields

from tile.enums import MemoryOrder
from tile.ir.builder import append, appending_to
from tile.ir.core import Function, Op, Value
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_reduction, pattern
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.ops.memory import JoinedAtomic
from tile.lowering.passes.building import coordinates, is_plain_call, splat
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP
from tile.ops.memory import Access, Atomic
from tile.ops.pointwise import apply
from tile.ops.views import broadcast, reshaped
from tile.passes.identities import uniform_literal

_MOST_JOINED = 4


def join_neighbouring_atomics(function: Function, specialisation: Specialisation) -> None:
    if sum(isinstance(op, Atomic) for op in function.body.walk()) < 2:
        return
    facts, uses = Facts(function, specialisation), use_counts(function.body)
    for region in list(all_regions(function)):
        movable = {
            op
            for op in region.ops
            if isinstance(op, Atomic) and op.order is MemoryOrder.RELAXED and is_reduction(op, uses)
        }
        joined: dict[Op, list[Op]] = {}
        for run in _commuting_runs(region.ops, movable):
            for group in _neighbours(run, facts):
                joined |= {op: [] for op in group}
                with appending_to(joined[group[-1]], group[-1].loc):
                    _emit_joined(group)
        region.ops = [new for op in region.ops for new in joined.get(op, [op])]


def _commuting_runs(ops: Sequence[Op], movable: set[Atomic]) -> Iterator[list[Atomic]]:
    """Atomics that may each wait for the last, whichever arrays share memory."""
    run: list[Atomic] = []
    for op in ops:
        is_barrier = op not in movable and any(
            isinstance(x, Access) or x.must_stay() for x in op.walk()
        )
        if run and (is_barrier or (isinstance(op, Atomic) and _manner(op) != _manner(run[0]))):
            yield run
            run = []
        if isinstance(op, Atomic) and op in movable:
            run.append(op)
    yield run


def _manner(op: Atomic) -> Hashable:
    return op.kind, op.array.dtype, op.scope, op.check_bounds


def _neighbours(run: Sequence[Atomic], facts: Facts) -> Iterator[list[Atomic]]:
    """Those whose places differ only by a small constant along memory, in their own order."""
    rows: dict[Hashable, dict[Atomic, int]] = defaultdict(dict)
    for op in run:
        axis = facts.array(op.array).contiguous_axis
        if axis is not None and op.mask.tile_type.size >= WARP and pattern(op, facts).axis is None:
            base, shift = _without_constant(op.indices[axis])
            others = op.indices[:axis] + op.indices[axis + 1 :]
            rows[op.array, op.mask.shape, others, base][op] = shift
    for shifts in rows.values():
        while shifts:
            end = min(shifts.values()) + _MOST_JOINED
            group = [op for op, shift in shifts.items() if shift < end][:_MOST_JOINED]
            shifts = {op: shift for op, shift in shifts.items() if op not in group}
            if len(group) > 1:
                yield group


def _without_constant(index: Value) -> tuple[Hashable, int]:
    if constant := uniform_literal(index):
        return index.dtype, int(constant.array)
    if is_plain_call(index, "add", "sub") and index.op:
        first, second = index.op.operands
        if constant := uniform_literal(second):
            base, shift = _without_constant(first)
            return base, shift + int(constant.array) * (1 if is_plain_call(index, "add") else -1)
    return index, 0


def _emit_joined(group: Sequence[Atomic]) -> None:
    count = 1 << (len(group) - 1).bit_length()
    shape = (*group[0].mask.shape, count)
    position = coordinates(shape, len(shape) - 1)

    def stacked(tiles: Sequence[Value]) -> Value:
        result, *others = (broadcast(reshaped(x, (*x.shape, 1)), shape) for x in tiles)
        for i, other in enumerate(others if len(set(tiles)) > 1 else (), 1):
            result = apply("where", apply("equal", position, splat(i, position)), other, result)
        return result

    mask = stacked([op.mask for op in group])
    if len(group) < count:
        mask = apply("bitwise_and", mask, apply("less", position, splat(len(group), position)))
    indices = tuple(map(stacked, zip(*(op.indices for op in group), strict=True)))
    inputs = (stacked([op.inputs[0] for op in group]),)
    own = {each.name: getattr(group[0], each.name) for each in fields(Atomic)}
    own.update(indices=indices, mask=mask, inputs=inputs)
    append(JoinedAtomic(**own))
