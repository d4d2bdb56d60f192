"""Gives each thread its own copy of a small array that the kernel only counts into.

The cores would otherwise fight over the bins of a histogram. A thread adds its copy to the array
when it ends. The sums are of integers, so they come out the same.
"""

from __future__ import annotations

from functools import partial

from tile.dtypes import Kind
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.core import Value
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_reduction
from tile.lowering.cpu.buffers import Buffer
from tile.lowering.cpu.context import Array, Context
from tile.lowering.cpu.elements import modify
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.scratch import ALIGNMENT
from tile.lowering.cpu.vectors import Vector, element_of
from tile.ops.memory import Access, Atomic

_MOST_BYTES = 1 << 18
_TRIPS = 64  # that a loop is taken to make


def make_private_counters(context: Context, blocks: Vector) -> None:
    """A copy is used only if the launch makes more updates than the array has elements."""
    code = context.code
    for parameter, updates in _counters(context).items():
        extents, itemsize = context.array(parameter).extents, parameter.dtype.itemsize
        size, strides = code.constant(itemsize), list[Vector]()
        for extent in reversed(extents):
            strides.insert(0, size)
            size *= extent
        is_private = (size <= _MOST_BYTES) & (size <= blocks * (updates * itemsize)) & (size > 0)
        end = context.fusion.position[context.function.body]
        address = context.scratch.take(ALIGNMENT + _MOST_BYTES, 0, end)  # a spare line comes first
        used = is_private.select(size + ALIGNMENT, 0)
        code.statement(f"call void @llvm.memset({address}, i8 0, {used}, i1 false)")
        copy = Buffer(address + ALIGNMENT, tuple(strides), parameter.dtype)
        context.private[parameter] = is_private, copy


def add_private_counters(context: Context) -> None:
    for parameter, (is_private, copy) in context.private.items():
        context.code.when(is_private, partial(_add, copy, context.array(parameter)))


def _add(copy: Buffer, array: Array, *indices: Vector) -> None:
    code = copy.address.code
    if len(indices) < len(array.extents):
        code.loop(array.extents[len(indices)], partial(_add, copy, array, *indices))
        return
    count = copy.address_of(indices).load(element_of(copy.dtype))
    address = array.elements.address_of(indices)
    code.when(count.test("ne", 0), lambda: [modify("add", address, count)], lambda: [count])


def _counters(context: Context) -> dict[Value, int]:
    """The parameters that nothing touches but sums, with the updates that a block makes of each."""
    body, facts = context.function.body, context.facts
    accesses, uses = [op for op in body.walk() if isinstance(op, Access)], use_counts(body)
    ordered = [op for op in accesses if op.order is not MemoryOrder.WEAK]
    if not all(is_reduction(op, uses) and not _may_signal(op) for op in ordered):
        return {}
    counters = {}
    for parameter in {op.array: None for op in ordered if op.array in body.arguments}:
        sharers = [op for op in accesses if facts.groups(op.array) & facts.groups(parameter)]
        sums = [
            op
            for op in sharers
            if isinstance(op, Atomic) and (op.kind, op.array) == ("add", parameter)
            if is_tile(op.result) and context.is_aligned(op)
        ]
        if sums == sharers and parameter.dtype.kind in Kind.INTEGER:
            counters[parameter] = sum(
                op.result.tile_type.size * (_TRIPS if context.fusion.loops_around(op) else 1)
                for op in sums
            )
    return counters


def _may_signal(op: Access) -> bool:
    """Whether another kernel or the host may learn from an update that earlier ones are done."""
    is_flag = not is_tile(op.result) and op.order is not MemoryOrder.RELAXED
    return is_flag or op.scope is MemoryScope.SYS
