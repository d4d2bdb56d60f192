"""Gives each thread its own copy of a small array that the kernel only counts into.

The cores would otherwise fight over the bins of a histogram. A thread adds its copy to the array
when it ends. The sums are of integers, so they come out the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tile.dtypes import Kind
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.core import Value
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import is_reduction
from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.buffers import Buffer, Place, each_index, place_at
from tile.lowering.cpu.context import Context
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.lanes import locate
from tile.lowering.cpu.pointwise import constant
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.scratch import ALIGNMENT
from tile.lowering.cpu.vectors import Vector, element_of
from tile.ops.memory import Access, Atomic
from tile.passes.identities import uniform_literal

_MOST_BYTES = 1 << 18
_BANKS, _MOST_BANK_BYTES = 4, 1 << 12
_TRIPS = 64  # that a loop is taken to make
_DELAY = 8  # in vectors


class PrivateCounters:
    """The state of a kernel's private copies. It is made before the first block."""

    def __init__(self, context: Context) -> None:
        self._copies = [_Copy(array, sums, context) for array, sums in _counters(context).items()]
        self._queues = {op: queue for each in self._copies for op, queue in each.queues.items()}

    def update(self, op: Atomic, atomically: Callable[[], None]) -> None:
        if queue := self._queues.get(op):
            queue.code.when(queue.copy.is_used, queue.add_tile, atomically)
        else:
            atomically()

    def add_to_arrays(self) -> None:
        for copy in self._copies:
            copy.code.when(copy.is_used, copy.add_to_array)


class _Copy:
    """It is used only if the launch makes more updates than the array has elements."""

    def __init__(self, parameter: Value, sums: list[Atomic], context: Context) -> None:
        self.code = code = context.code
        self.array, itemsize = context.array(parameter), parameter.dtype.itemsize
        size, strides = code.constant(itemsize), list[Vector]()
        for extent in reversed(self.array.extents):
            strides.insert(0, size)
            size *= extent
        trips = {op: _TRIPS if context.fusion.loops_around(op) else 1 for op in sums}
        updates = code.constant(sum(op.result.tile_type.size * trips[op] for op in sums))
        updates *= context.grid[0] * context.grid[1] * context.grid[2]
        self.is_used = (size > 0) & (size <= (updates * itemsize).call("smin", _MOST_BYTES))
        # Of a very small array, neighbouring lanes take different banks, and so seldom collide.
        self.bank_bytes = (size <= _MOST_BANK_BYTES).select(size, 0)
        address = _for_good(ALIGNMENT + _MOST_BYTES, context)  # a spare line comes first
        _clear(address, self.is_used.select(size + self.bank_bytes * (_BANKS - 1) + ALIGNMENT, 0))
        self.memory = Buffer(address + ALIGNMENT, tuple(strides), parameter.dtype)
        self.queues = {op: _Queue(op, self, context) for op in sums}

    def add_to_array(self) -> None:
        for queue in self.queues.values():
            self.code.loop(_DELAY, queue.add_slot)
        self._add_elements()

    def _add_elements(self, *indices: Vector) -> None:
        elements, extents = self.array
        if len(indices) < len(extents):
            self.code.loop(extents[len(indices)], partial(self._add_elements, *indices))
            return
        first, element = self.memory.address_of(indices), element_of(elements.dtype)
        count = first.load(element)
        for bank in range(1, _BANKS):
            count += (self.bank_bytes > 0).select((first + self.bank_bytes * bank).load(element), 0)
        address = elements.address_of(indices)
        self.code.when(count.test("ne", 0), lambda: [address.modify("add", count)], lambda: [count])


class _Queue:
    """Places are found in vectors, and their counters raised one by one a few vectors later.

    The two then overlap, and no update waits for its address.
    """

    def __init__(self, op: Atomic, copy: _Copy, context: Context) -> None:
        self.op, self.copy, self.context, self.code = op, copy, context, context.code
        self.axis = last_long_axis(op.result) or 0
        self.lanes = math.gcd(op.result.shape[self.axis], 16)  # so that no vectors overlap
        self.literal = uniform_literal(op.inputs[0])
        self.next_slot, size = self.code.stack(WORD_BYTES), _DELAY * self.lanes * WORD_BYTES
        self.next_slot.store(self.code.constant(0))
        banks = self.code.ramp(self.code.constant(0, "i32"), 1, self.lanes) & (_BANKS - 1)
        self.first_offsets = banks * copy.bank_bytes.resized("i32") + ALIGNMENT  # 0 is spare
        self.offsets, self.terms = _for_good(size, context), _for_good(size, context)
        _clear(self.offsets, self.code.constant(size))
        _clear(self.terms, self.code.constant(size))

    def add_tile(self) -> None:
        shape = self.op.result.shape
        widths = [self.lanes if axis == self.axis else 1 for axis in range(len(shape))]
        each_index(
            self.code, shape, widths, lambda at: self._pass(place_at(at, self.axis, self.lanes))
        )

    def _pass(self, place: Place) -> None:
        slot = self.next_slot.load("i64")
        self.next_slot.store((slot + 1) & (_DELAY - 1))
        self.add_slot(slot)
        indices, mask = locate(self.op, place, self.context)
        offset = self.first_offsets
        for index, stride in zip(indices, self.copy.memory.strides, strict=True):
            offset += index.resized("i32") * stride.resized("i32")
        self.offsets.indexed("i32", slot * self.lanes).store(
            mask.select(offset, 0).spread(self.lanes)
        )
        if not self.literal:
            term = self.context.read(self.op.inputs[0], place).spread(self.lanes)
            self.terms.indexed(term.element, slot * self.lanes).store(term)

    def add_slot(self, slot: Vector) -> None:
        element, spare_line = element_of(self.op.array.dtype), self.copy.memory.address + -ALIGNMENT
        offsets = self.offsets.indexed("i32", slot * self.lanes)
        terms = self.terms.indexed(element, slot * self.lanes)
        for lane in map(self.code.constant, range(self.lanes)):
            counter = spare_line + offsets.indexed("i32", lane).load("i32").resized("i64", False)
            if self.literal:
                counter.store(counter.load(element) + constant(self.code, self.literal))
            else:
                counter.store(counter.load(element) + terms.indexed(element, lane).load(element))


def _for_good(size: int, context: Context) -> Vector:
    return context.scratch.take(size, 0, context.fusion.position[context.function.body])


def _clear(address: Vector, size: Vector) -> None:
    address.code.statement(f"call void @llvm.memset({address}, i8 0, {size}, i1 false)")


def _counters(context: Context) -> dict[Value, list[Atomic]]:
    """The parameters that nothing touches but sums of tiles, and those sums."""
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
            counters[parameter] = sums
    return counters


def _may_signal(op: Access) -> bool:
    """Whether another kernel or the host may learn from an update that earlier ones are done."""
    is_flag = not is_tile(op.result) and op.order is not MemoryOrder.RELAXED
    return is_flag or op.scope is MemoryScope.SYS
