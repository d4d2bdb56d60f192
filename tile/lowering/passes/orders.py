"""Weakens the memory orders that nothing could tell from weaker ones.

Atomics acquire and release by default. Each of those costs a fence and a barrier, and an acquire
also keeps loads from running ahead.
"""

from __future__ import annotations

from tile.dtypes import Kind
from tile.enums import ACQUIRES, RELEASES, MemoryOrder, MemoryScope
from tile.ir.core import Function
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_reduction
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.free import free_values
from tile.ops.memory import Access, Atomic

_ORDERS = {  # by whether they acquire, and whether they release
    (False, False): MemoryOrder.RELAXED,
    (True, False): MemoryOrder.ACQUIRE,
    (False, True): MemoryOrder.RELEASE,
    (True, True): MemoryOrder.ACQ_REL,
}


def relax_orders(function: Function) -> None:
    accesses = [op for op in function.body.walk() if isinstance(op, Access)]
    if not (atomic := [op for op in accesses if op.order is not MemoryOrder.WEAK]):
        return
    dependences, uses = Dependences(function), use_counts(function.body)
    free = free_values(function)
    # If all of them only accumulate, no block can learn of another's progress.
    only_accumulates = all(
        is_reduction(op, uses) and op.scope is not MemoryScope.SYS for op in atomic
    )

    def acquires(op: Access) -> bool:
        """It matters only if the block may access memory after it, knowing what it saw."""
        later = (dependences.may_precede(op, other) for other in reversed(accesses))
        return op.order in ACQUIRES and not only_accumulates and any(later)

    def releases(op: Access) -> bool:
        """It matters only if the block may have accessed memory before it.

        A tile that is only accumulated signals nothing about its own inputs and earlier terms. It
        signals nothing at all unless it is of counters, at places that the data do not choose.
        """
        if op.order not in RELEASES:
            return False
        earlier = (other for other in accesses if dependences.may_precede(other, op))
        may_relax = only_accumulates and op.order is not MemoryOrder.RELEASE  # never a default
        if not (may_relax and isinstance(op, Atomic) and op.mask.tile_type.size > 1):
            return any(True for _ in earlier)
        if op.array.dtype.kind not in Kind.INTEGER or not free.issuperset(op.indices):
            return False
        found, own = set(earlier), (op.array, op.kind)
        terms = [x for x in found if isinstance(x, Atomic) and (x.array, x.kind) == own]
        return bool(found - dependences.needed_for((), [op, *terms]))

    for op in atomic:
        op.order = _ORDERS[acquires(op), releases(op)]
