"""Which of a loop's arithmetic ptxas may mix with the instructions of `mma.sync`.

A warp that mixes them keeps the tensor cores busy meanwhile, but needs more registers.
"""

from __future__ import annotations

from itertools import groupby, pairwise, takewhile

from tile.ir.core import Function, Op
from tile.ir.uses import inputs
from tile.lowering.analysis.registers import COMFORTABLE_REGISTERS
from tile.lowering.analysis.sizes import tile_elements
from tile.lowering.ops.products import Complete, Product
from tile.lowering.ops.rings import Receive, RingOp
from tile.lowering.ops.shared import SharedType
from tile.ops.control import Control, For


def complete_operands(function: Function) -> None:
    """Beside a very large sum, an operand's arithmetic would spill if it mixed with the product.
    This is for blocks that share their multiprocessor, where another fills the gap."""
    for loop in [op for op in function.body.walk() if isinstance(op, For)]:
        ops = loop.body.ops
        steps = [op for op in ops if isinstance(op, Product | Receive)]
        for wait, product in pairwise(steps):
            if not (isinstance(wait, Receive) and isinstance(product, Product)):
                continue
            before = ops[: ops.index(wait)]
            is_computed = product.a.op in before and not isinstance(product.a.type, SharedType)
            if is_computed and product.layout.registers >= COMFORTABLE_REGISTERS:
                carried = (x for x in loop.updated if x.op in before and tile_elements(x) > 1)
                ops.insert(len(before), complete := Complete((product.a, *carried)))
                complete.loc = wait.loc


def prepare_sums_first(function: Function) -> None:
    """Update each sum before computing the operands that go into it. With registers short, ptxas
    can mix an operand's arithmetic with the product, but it copies a sum that it mixes so."""
    for loop in [op for op in function.body.walk() if isinstance(op, For)]:
        ops = loop.body.ops
        wanted, first = {op.acc for op in ops if isinstance(op, Product)}, set[Op]()
        for op in reversed(ops):
            if not wanted.isdisjoint(op.results):
                first.add(op)
                wanted.update(inputs(op))
        runs = [(is_free, list(run)) for is_free, run in groupby(ops, _only_computes)]
        loop.body.ops = [
            op
            for is_free, run in runs
            for op in (sorted(run, key=first.__contains__, reverse=True) if is_free else run)
        ]


def receive_before_arithmetic(ops: list[Op]) -> None:
    """A wait on an mbarrier is a branch. Above the arithmetic between two products, it lets that
    mix with the second one's instructions."""
    for receive in [op for op in ops if isinstance(op, Receive) and not op.ring.is_lockstep]:
        start = ops.index(receive)
        arithmetic = list(takewhile(_only_computes, reversed(ops[:start])))
        first = start - len(arithmetic)
        if any(isinstance(op, Product) for op in ops[:first]):
            ops.insert(first, ops.pop(start))


def _only_computes(op: Op) -> bool:
    return not (isinstance(op, RingOp | Product | Control) or op.must_stay())
