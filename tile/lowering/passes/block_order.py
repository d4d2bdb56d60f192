"""Numbers the blocks so that those which run together work on neighbouring memory.

The hardware counts along the grid's first axis first, and kernels give that to their rows. A column
of short rows uses little of each page of memory, and finds no neighbour's halo in the cache.
"""

from __future__ import annotations

from typing import TypeGuard

from tile.dtypes import int32, uint32
from tile.enums import MemoryOrder
from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import access_shape, is_reduction
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import LARGEST_BLOCK_ID, Facts
from tile.lowering.notes import Notes
from tile.lowering.ops.hints import InRange
from tile.lowering.program import Specialisation
from tile.ops.control import BlockCount, BlockId
from tile.ops.memory import Access, Load, Store
from tile.ops.pointwise import apply, cast


def order_blocks(function: Function, specialisation: Specialisation, notes: Notes) -> None:
    ops = list(function.body.walk())
    if len({op.axis for op in ops if isinstance(op, BlockId)}) < 2:
        return
    uses, accesses = use_counts(function.body), [op for op in ops if isinstance(op, Access)]
    if not all(op.order is MemoryOrder.WEAK or is_reduction(op, uses) for op in accesses):
        return  # a block may wait for one that the grid's own order starts earlier
    facts, dependences = Facts(function, specialisation), Dependences(function)
    wishes = {
        axes
        for op in accesses
        if isinstance(op, Load | Store) and len(axes := _fastest_first(op, facts, dependences)) > 1
    }
    best = max(wishes, key=len, default=())
    agree = all(wish == tuple(axis for axis in best if axis in wish) for wish in wishes)
    if agree and best != tuple(sorted(best)):
        notes.add(None, f"blocks are numbered along grid axis {best[0]} first, as memory runs")
        with appending_to(prologue := list[Op]()):
            ids = _renumbered(best)
        rewrite(function.body, lambda op: [ids[op.axis]] if _is_among(op, ids) else None)
        function.body.ops[:0] = prologue


def _is_among(op: Op, ids: dict[int, Value]) -> TypeGuard[BlockId]:
    return isinstance(op, BlockId) and op.axis in ids


def _fastest_first(op: Load | Store, facts: Facts, dependences: Dependences) -> tuple[int, ...]:
    """The grid axes that move a tile of several rows, by how far they move it in memory."""
    is_fortran = facts.array(op.array).contiguous_axis == 0
    found: dict[int, None] = {}
    for offset in op.offsets if is_fortran else reversed(op.offsets):
        needed = dependences.needed_for([offset], ignores_control=True)
        axes = {each.axis for each in needed if isinstance(each, BlockId)}
        if len(axes) > 1:
            return ()
        found.update(dict.fromkeys(axes))
    return tuple(found) if sum(extent > 1 for extent in access_shape(op)) > 1 else ()


def _renumbered(axes: tuple[int, ...]) -> dict[int, Value]:
    counts = {axis: cast(emit(BlockCount(axis)), uint32) for axis in axes}
    slowest, *others = sorted(axes, reverse=True)
    position, ids = cast(emit(BlockId(slowest)), uint32), {}
    for axis in others:
        position = apply(
            "add", apply("mul", position, counts[axis]), cast(emit(BlockId(axis)), uint32)
        )
    for axis in axes[:-1]:
        ids[axis], position = (apply(name, position, counts[axis]) for name in ("mod", "floordiv"))
    ids[axes[-1]] = position
    return {axis: emit(InRange(cast(x, int32), 0, LARGEST_BLOCK_ID)) for axis, x in ids.items()}
