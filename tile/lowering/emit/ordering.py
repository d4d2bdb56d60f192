"""Keeps a block's accesses in program order, and gives acquires and releases their fences."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tile.enums import ACQUIRES, RELEASES, MemoryOrder, MemoryScope
from tile.errors import TileUnsupportedFeatureError
from tile.lowering.analysis.accesses import is_reduction, pattern
from tile.lowering.emit.context import Context
from tile.lowering.emit.reporting import report_order
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.memory import BulkStore
from tile.ops.memory import Access, Atomic

_SCOPES = {MemoryScope.BLOCK: "cta", MemoryScope.DEVICE: "gpu", MemoryScope.SYS: "sys"}
_ALL_ORDERED = frozenset([-1])  # an alias group of all the accesses that are not weak


def semantics(op: Access) -> str:
    """The qualifiers of the instruction itself. `ordered` adds the rest as fences."""
    return "global" if op.order is MemoryOrder.WEAK else f"relaxed.{_SCOPES[op.scope]}.global"


def _follows_bulk_store(context: Context, op: Access) -> bool:
    stores = (other for other in context.dependences.region if isinstance(other, BulkStore))
    return any(context.dependences.may_precede(store, op) for store in stores)


def _only_reads_then_writes(context: Context, op: Access) -> bool:
    """Whether an addition only deals out places: inputs are read before it, and outputs written
    after it, at places that depend on its result. The barriers keep that order with no fence."""
    if not isinstance(op, Atomic) or op.kind != "add" or op.scope is MemoryScope.SYS:
        return False
    dependences, facts = context.dependences, context.facts
    others = (x for x in dependences.region if isinstance(x, Access) and x is not op)

    def is_harmless(other: Access) -> bool:
        if other.writes:
            return op in dependences.needed_by(other) and not dependences.may_precede(other, op)
        return not (facts.groups(other.array) & facts.written or dependences.may_precede(op, other))

    is_alone = len(context.module.plan.roles) == 1 and not dependences.may_precede(op, op)
    return is_alone and all(x.order is MemoryOrder.WEAK and is_harmless(x) for x in others)


@contextmanager
def ordered(context: Context, op: Access, layout: Layout) -> Iterator[None]:
    """Around the instructions of an access. With a barrier, one thread's fence serves them all."""
    threads, dtype = context.threads, op.array.dtype
    if op.order is not MemoryOrder.WEAK and pattern(op, context.facts).alignment < dtype.itemsize:
        raise TileUnsupportedFeatureError(
            f"atomics need elements aligned to their size, and these {dtype} are not",
            op.loc,
            hint="Any `memory_order` but WEAK is atomic. Lay the records out with padding.",
        )

    def fence() -> None:
        if not _only_reads_then_writes(context, op):
            context.writer.ptx(f"fence.acq_rel.{_SCOPES[op.scope]};", when=threads.is_owner(layout))

    report_order(op, context.module.notes)
    if op.order in RELEASES:
        if _follows_bulk_store(context, op):
            threads.drain_bulk_stores()
        threads.barrier()
        fence()
    groups, is_weak = context.facts.groups(op.array), op.order is MemoryOrder.WEAK
    # Updates that commute and give nothing need no order among themselves.
    kind = None
    if isinstance(op, Atomic) and is_reduction(op, context.uses):
        kind = f"atomic {op.kind} of {dtype}"
    with ExitStack() as stack:
        stack.enter_context(threads.touching(groups, op.writes or not is_weak, kind))
        if not is_weak:
            stack.enter_context(threads.touching(_ALL_ORDERED, True, kind and "updates"))
        yield
    if op.order in ACQUIRES:
        fence()
        threads.barrier()
