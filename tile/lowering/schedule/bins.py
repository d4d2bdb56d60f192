"""Keeps a launched block's own copy of a small array that the kernel only accumulates into.

Updates at places that the data choose, as in a histogram, then meet in shared memory. The block
walks many of the user's blocks, several at a time, and adds its copy to the array once at the end.
Whether the array is small enough is seen when the kernel runs.
"""

from __future__ import annotations

from typing import NamedTuple

from tile.dtypes import Kind
from tile.enums import RELEASES, MemoryOrder, MemoryScope
from tile.ir.core import Function, Value
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_reduction, pattern
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values
from tile.lowering.notes import Notes
from tile.lowering.target import WARP
from tile.ops.memory import Access, Atomic, AtomicKind

_MOST_BYTES, _MOST_ARRAYS, _LONG_ROW = 64 * 1024, 4, 512
_SHARE = 0.29  # of a multiprocessor's shared memory, so that three blocks fit
_WARPS, _MOST_TEAMS_WITH_BARRIERS = 16, 8


class Bins(NamedTuple):
    array: Value
    kind: AtomicKind
    capacity: int  # in elements


def choose_bins(function: Function, facts: Facts, shared_bytes: int, notes: Notes) -> list[Bins]:
    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    if not (ordered := [op for op in accesses if op.order is not MemoryOrder.WEAK]):
        return []
    uses, free = use_counts(function.body), free_values(function)
    # Otherwise someone may look at the array before the kernel has ended.
    if any(op.order in RELEASES or not is_reduction(op, uses) for op in ordered):
        return []
    found: dict[Value, Atomic] = {}
    for op in (x for x in ordered if isinstance(x, Atomic) and x.array not in found):
        is_scattered = op.mask.tile_type.size >= WARP and not free.issuperset(op.indices)
        if is_scattered and _has_shared_form(op, facts):
            groups = facts.groups(op.array)
            others = (x for x in accesses if groups & facts.groups(x.array))
            if all(isinstance(x, Atomic) and _manner(x) == _manner(op) for x in others):
                found[op.array] = op
    chosen = list(found.values())[:_MOST_ARRAYS]
    each = min(_MOST_BYTES, int(shared_bytes * _SHARE)) // max(len(chosen), 1)
    bins = [Bins(op.array, op.kind, each // op.array.dtype.itemsize) for op in chosen]
    for op, own in zip(chosen, bins, strict=True):
        notes.add(
            op, f"updates meet in shared memory, if the array has at most {own.capacity} elements"
        )
    return bins


def _manner(op: Atomic) -> tuple[object, ...]:
    return op.kind, op.scope, op.array.dtype


def _has_shared_form(op: Atomic, facts: Facts) -> bool:
    dtype = op.array.dtype
    access = pattern(op, facts)
    if access.axis is not None and access.shape[access.axis] >= _LONG_ROW:
        return False  # only an array of a few such rows would fit
    is_aligned = access.alignment == dtype.itemsize
    is_whole = facts.parameter(op.array) is not None and bool(op.indices)
    has_instruction = dtype.itemsize >= 4 and (dtype.kind in Kind.INTEGER or op.kind == "add")
    return is_aligned and is_whole and has_instruction and op.scope is not MemoryScope.SYS


def teams_for_bins(warps: int) -> int:
    """The more threads share a copy, the fewer copies there are to add up."""
    return _WARPS if warps == 1 else max(1, min(_WARPS // warps, _MOST_TEAMS_WITH_BARRIERS))
