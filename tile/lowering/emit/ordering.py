"""Keeps a block's accesses in program order, and gives acquires and releases their fences."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tile.enums import ACQUIRES, RELEASES, MemoryOrder, MemoryScope
from tile.errors import TileUnsupportedFeatureError
from tile.lowering.analysis.accesses import pattern
from tile.lowering.emit.context import Context
from tile.lowering.emit.reporting import report_order
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.memory import BulkStore
from tile.ops.memory import Access

_SCOPES = {MemoryScope.BLOCK: "cta", MemoryScope.DEVICE: "gpu", MemoryScope.SYS: "sys"}
_ALL_ORDERED = frozenset([-1])  # an alias group of all the accesses that are not weak


def semantics(op: Access) -> str:
    """The qualifiers of the instruction itself. `ordered` adds the rest as fences."""
    return "global" if op.order is MemoryOrder.WEAK else f"relaxed.{_SCOPES[op.scope]}.global"


def _follows_bulk_store(context: Context, op: Access) -> bool:
    stores = (other for other in context.dependences.region if isinstance(other, BulkStore))
    return any(context.dependences.may_precede(store, op) for store in stores)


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
        context.writer.ptx(f"fence.acq_rel.{_SCOPES[op.scope]};", when=threads.is_owner(layout))

    report_order(op, context.module.notes)
    if op.order in RELEASES:
        if _follows_bulk_store(context, op):
            threads.drain_bulk_stores()
        threads.barrier()
        fence()
    groups, is_weak = context.facts.groups(op.array), op.order is MemoryOrder.WEAK
    with threads.touching(groups if is_weak else groups | _ALL_ORDERED, op.writes or not is_weak):
        yield
    if op.order in ACQUIRES:
        fence()
        threads.barrier()
