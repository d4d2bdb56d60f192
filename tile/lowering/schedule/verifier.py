"""Checks scheduled IR. A failure is a fault in the compiler, never in the kernel."""

from __future__ import annotations

from tile.errors import TileInternalError
from tile.ir.core import Function, Op, Value
from tile.ir.printer import op_name
from tile.lowering.ops.products import Await, PendingType, StartProduct, is_asynchronous
from tile.ops.control import Loop
from tile.passes.verifier import verify


def verify_schedule(function: Function) -> None:
    verify(function)
    for op in function.body.walk():
        used = [*op.operands, *(x for region in op.regions for x in region.yields)]
        if any(isinstance(x.type, PendingType) and not _may_take(op, x) for x in used):
            raise TileInternalError(f"invalid schedule: {op_name(op)} takes a pending tile", op.loc)
        if is_asynchronous(op) and not isinstance(op, StartProduct):
            raise TileInternalError("invalid schedule: nothing waits for a product", op.loc)


def _may_take(op: Op, pending: Value) -> bool:
    if isinstance(op, StartProduct):
        return pending not in (op.a, op.b)
    return isinstance(op, Await | Loop)
