"""What one thread does: read the launch, and run blocks until none is left."""

from __future__ import annotations

import math

from tile.enums import MemoryOrder
from tile.ir.core import Function
from tile.ir.types import ArrayType, ListType
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu import atomics, control, folds, moves, products, windows  # noqa: F401
from tile.lowering.cpu.arrays import read_array
from tile.lowering.cpu.buffers import from_memory, stored_element
from tile.lowering.cpu.context import Context
from tile.lowering.cpu.counters import PrivateCounters
from tile.lowering.cpu.events import EXIT, module_text
from tile.lowering.cpu.program import FIRST_PARAMETER, WORD_BYTES, Processor, State
from tile.lowering.cpu.vectors import Code, Vector
from tile.lowering.cpu.waiting import may_wait
from tile.ops.control import BlockId
from tile.ops.debug import Assert, Print
from tile.ops.memory import Access, Load, Store


def emit_module(function: Function, facts: Facts, processor: Processor) -> str:
    code = Code(processor)
    context, state = Context(function, facts, code), Vector(code, "ptr", 1, "%state")
    words = (state + State.WORDS * WORD_BYTES).load("ptr")
    taken, shares = state + State.TAKEN * WORD_BYTES, state + State.SHARES * WORD_BYTES
    context.grid = [(words + axis * WORD_BYTES).load("i64") for axis in range(3)]
    total = context.grid[0] * context.grid[1] * context.grid[2]
    _read_parameters(words + FIRST_PARAMETER * WORD_BYTES, context)
    counters = context.state(PrivateCounters)

    def take_blocks() -> tuple[Vector, list[Vector]]:
        count = code.constant(1)  # a block that waits must hold up no other
        if not may_wait(function):
            left = total - taken.load_atomically("i64")
            count = left.apply("sdiv", shares.load_atomically("i64")).call("smax", 1)
        first = taken.modify("add", count)
        code.jump_if(first >= total, EXIT)
        code.loop(count.call("smin", total - first), lambda k: _run_block(first + k, context))
        return code.constant(False, "i1"), []

    code.until([], take_blocks)
    code.arrive_at(EXIT)
    counters.add_to_arrays()
    return module_text(code.text(), "\n".join(code.declarations.values()), context.scratch.size)


def _read_parameters(words: Vector, context: Context) -> None:
    for parameter in context.function.parameters:
        type, dtype = parameter.type, parameter.dtype
        if isinstance(type, ArrayType):
            held = read_array(words, type)
        elif isinstance(type, ListType):
            held = words.load("i64"), (words + WORD_BYTES).load("ptr")
        else:
            held = (from_memory(words.load(stored_element(dtype)), dtype),)
        context.registers[parameter] = held
        words += len(held) * WORD_BYTES


def _run_block(number: Vector, context: Context) -> None:
    (width, height, _), indices = context.grid, {}
    *faster, slowest = _grid_order(context.function, context.facts)
    number = number.resized("i32")  # whose division is quicker
    for axis in faster:
        extent = context.grid[axis].resized("i32")
        number, indices[axis] = number.apply("udiv", extent), number.apply("urem", extent)
    indices[slowest] = number
    x, y, z = context.block = [indices[axis].resized("i64") for axis in range(3)]
    context.block_number = (z * height + y) * width + x
    context.events.account_for(context.function.body)
    context.emit(context.function.body)


def _grid_order(function: Function, facts: Facts) -> list[int]:
    """The grid's axes, fastest first. Blocks follow memory, unless their order could be noticed."""
    ops, order = list(function.body.walk()), [0, 1, 2]
    boxes = [op for op in ops if isinstance(op, Load | Store)]
    is_ordered = any(isinstance(op, Access) and op.order is not MemoryOrder.WEAK for op in ops)
    if not boxes or is_ordered or any(isinstance(op, Print | Assert) for op in ops):
        return order
    largest = max(boxes, key=lambda op: math.prod(access_shape(op)))
    axis = facts.array(largest.array).contiguous_axis
    if axis is None:
        return order
    sources = Dependences(function).needed_for([largest.offsets[axis]], ignores_control=True)
    along_memory = {op.axis for op in sources if isinstance(op, BlockId)}
    return sorted(order, key=lambda each: each not in along_memory)
