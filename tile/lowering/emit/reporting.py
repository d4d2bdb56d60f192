"""Tells `explain()` what each source line costs in barriers, moves between threads and fences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from tile.dtypes import Kind
from tile.enums import ACQUIRES, RELEASES
from tile.ir.core import Op
from tile.lowering.emit.hazards import Barrier, Buffer, Event, Move, Nest, Touch, is_barrier
from tile.lowering.emit.threads import Threads
from tile.lowering.notes import Notes
from tile.ops.memory import Access, Atomic
from tile.ops.reductions import Fold

_RELAX = 'If no other access depends on it, give `memory_order="RELAXED"`.'


class _Cost(NamedTuple):
    line: tuple[str, int]
    noun: str
    detail: str
    is_in_loop: bool


def report_trace(threads: Threads, notes: Notes) -> None:
    """Count once the barriers are placed. Of the arms of a branch, the dearest counts."""
    ops: dict[tuple[str, int], Op] = {}

    def count(events: list[Event], is_in_loop: bool) -> Counter[_Cost]:
        total = Counter[_Cost]()
        for event in events:
            if isinstance(event, Nest):
                repeats = is_in_loop or (event.repeats and not event.is_block_loop)
                total += reduce(or_, (count(arm, repeats) for arm in event.arms), Counter())
            elif (op := threads.causes.get(event)) and op.loc:
                ops[line := (op.loc.file, op.loc.line)] = op
                total.update(_Cost(line, *x, is_in_loop) for x in _costs(event, op, threads.warps))
        return total

    for (line, noun, detail, is_in_loop), times in count(threads.trace, False).items():
        when = " in each trip" if is_in_loop else ""
        notes.add(ops[line], f"{times} {noun}{'s' if times > 1 else ''}{when}, {detail}")


def _costs(event: Event, op: Op, warps: int) -> Iterator[tuple[str, str]]:
    if isinstance(event, Move):
        way = "by shuffles" if event.is_by_shuffles else "through shared memory"
        yield "exchange" if isinstance(op, Fold) else "layout conversion", way
    elif warps > 1 and is_barrier(event):
        if isinstance(event, Touch) and not isinstance(event.use.memory, Buffer):
            yield "barrier", "to keep accesses to an array in program order"
        elif isinstance(event, Barrier) and isinstance(op, Access):
            yield "barrier", "for the memory order"
        elif isinstance(op, Fold):
            yield "barrier", "for warps to combine their parts"
        else:
            yield "barrier", "around shared memory"


def report_order(op: Access, notes: Notes) -> None:
    sides = [side for side, x in (("before", RELEASES), ("after", ACQUIRES)) if op.order in x]
    if sides:
        # A lock, a flag or an order that was asked for is there to order other accesses.
        may_relax = isinstance(op, Atomic) and op.kind not in ("cas", "exch")
        text = f"a fence {' and one '.join(sides)} the access, for its memory order"
        notes.add(op, text, _RELAX if may_relax else "")


def report_atomic(op: Atomic, is_by_loop: bool, notes: Notes) -> None:
    dtype, size = op.array.dtype, op.result.tile_type.size
    text = f"atomic {op.kind} of {size} {dtype} {'elements' if size > 1 else 'element'}"
    if is_by_loop:
        cure = "Use integers of 32 bits." if dtype.kind in Kind.INTEGER else ""
        notes.add(op, f"{text}, each by a loop of compare-and-swap", cure)
    else:
        notes.add(op, text)
