"""Makes the small loads of several trips at once, so that a loop waits for memory once for all.

    for t in range(n):                  for t in range(0, n - n % 4, 4):
        h = f(h, load(x, t))      ->        a, b, c, d = load(x, t), ..., load(x, t + 3)
                                            h = f(f(f(f(h, a), b), c), d)
                                        and the loop as it was, for the trips that are left

A recurrence has few blocks and little in each trip, so nothing else would hide those waits.
"""

from __future__ import annotations

from tile.dtypes import int32, int64
from tile.enums import MemoryOrder
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Value, Values
from tile.ir.rewrite import append_clones, clone, rewrite
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_elements
from tile.lowering.notes import Notes
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.memory import Prefetch
from tile.lowering.target import WARP
from tile.ops.control import For, Loop
from tile.ops.creation import Literal, literal
from tile.ops.memory import Access, Gather, Load
from tile.ops.pointwise import Pointwise, apply, cast
from tile.passes.simplify import known_trips

_MOST_TRIPS, _LEAST_TRIPS = 8, 4
_MOST_REGISTERS, _MOST_OPERATIONS = 64, 2048  # of a thread, in one batch
_MOST_BYTES = 4096  # of a block, in one trip. More keep memory busy as they are
_LARGEST_STEP = 1 << 20


def load_in_batches(function: Function, facts: Facts, warps: int, notes: Notes) -> None:
    loops = (op for op in function.body.walk() if isinstance(op, For) and _suits(op))
    early = {loop: ops for loop in loops if (ops := _early_ops(loop, function, facts))}
    if not early:
        return
    layouts = Layouts(function, facts, warps)

    def batch(loop: Op) -> None:
        if not isinstance(loop, For) or loop not in early:
            return
        if (trips := _trips_in_batch(loop, early[loop], layouts, warps)) >= _LEAST_TRIPS:
            notes.add(loop, f"the loads of {trips} trips are made together")
            loop.start, loop.initial = _emit_batches(loop, early[loop], trips, facts)

    rewrite(function.body, batch)


def _trips_in_batch(loop: For, early: list[Op], layouts: Layouts, warps: int) -> int:
    loaded = [op.result for op in early if isinstance(op, Access)]
    if sum(tile_elements(x) * x.dtype.itemsize for x in loaded) > _MOST_BYTES:
        return 1
    registers = sum(-(-layouts[x].registers * x.dtype.itemsize // 4) for x in loaded)
    work = (op.result for op in loop.body.walk() if isinstance(op, Pointwise))
    operations = 1 + sum(-(-tile_elements(x) // (warps * WARP)) for x in work)
    most = min(_MOST_TRIPS, _MOST_REGISTERS // registers, _MOST_OPERATIONS // operations)
    return 1 << most.bit_length() >> 1


def _suits(loop: For) -> bool:
    step, trips = loop.step.op, known_trips(loop)
    if not (isinstance(step, Literal) and 0 < abs(step.number) < _LARGEST_STEP):
        return False
    is_long = trips is None or len(trips) >= 2 * _MOST_TRIPS
    is_plain = not any(isinstance(op, Loop | Prefetch) for op in loop.body.walk())
    return is_long and is_plain and loop.index.dtype is int32


def _early_ops(loop: For, function: Function, facts: Facts) -> list[Op]:
    """The reads that follow from the index alone, with all that they need."""
    accesses = [op for op in loop.body.walk() if isinstance(op, Access)]
    if any(op.reads and op.order is not MemoryOrder.WEAK for op in accesses):
        return []  # another block may be writing what it reads
    written = {group for op in accesses if op.writes for group in facts.groups(op.array)}
    late, known = set(loop.carried), list[Op]()
    for op in loop.body.ops:
        is_read = type(op) in (Load, Gather) and written.isdisjoint(facts.groups(op.operands[0]))
        is_pure = not (op.regions or op.must_stay() or isinstance(op, Access))
        if (is_read or is_pure) and late.isdisjoint(op.operands):
            known.append(op)
        else:
            late.update(op.results)
    if not (reads := [op for op in known if isinstance(op, Access)]):
        return []
    needed = Dependences(function).needed_for((), reads, ignores_control=True)
    return [op for op in known if op in needed]


def _emit_batches(loop: For, early: list[Op], trips: int, facts: Facts) -> tuple[Value, Values]:
    """Give the index and the carried values with which the rest of the loop starts."""
    assert isinstance(loop.step.op, Literal)
    step, known = int(loop.step.op.number), facts[loop.index]
    start, stop, stride = (
        cast(loop.start, int64),
        cast(loop.stop, int64),
        literal(step * trips, int64),
    )
    batches = apply(
        "maximum", apply("floordiv", apply("sub", stop, start), stride), literal(0, int64)
    )
    end = cast(apply("add", start, apply("mul", batches, stride)), int32)
    with new_region(*(x.type for x in loop.body.arguments)) as body:
        first, *carried = body.arguments
        indices = (apply("add", first, literal(k * step, int32)) for k in range(trips))
        copies = [{loop.index: emit(InRange(x, known.low, known.high))} for x in indices]
        for op in early:
            for own in copies:
                append(clone(op, own))
        for own in copies:
            own.update(zip(loop.carried, carried, strict=True))
            append_clones((op for op in loop.body.ops if op not in early), own)
            carried = [own.get(x, x) for x in loop.updated]
        body.yields = tuple(carried)
    return end, append(For(loop.start, end, cast(stride, int32), loop.initial, body)).results
