"""Starts a loop's next load on its way to the cache, while this trip computes.

A block that folds each tile waits for memory and for its own threads by turns, and so keeps too few
bytes in flight.
"""

from __future__ import annotations

from tile.ir.builder import append, new_region
from tile.ir.core import Function, Op, Region
from tile.ir.rewrite import append_clones, clone, rewrite
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.ops.memory import Prefetch
from tile.ops.control import BlockId, For, If
from tile.ops.creation import Literal
from tile.ops.memory import Load
from tile.ops.pointwise import Pointwise, apply
from tile.ops.reductions import Fold

_LEAST_ELEMENTS = 512


def prefetch_loads(function: Function) -> None:
    dependences = Dependences(function)
    loops = {
        load: loop
        for loop in function.body.walk()
        if isinstance(loop, For) and any(isinstance(each, Fold) for each in loop.body.ops)
        for load in loop.body.ops
        if type(load) is Load and load.result.tile_type.size >= _LEAST_ELEMENTS
    }

    def add_prefetch(load: Op) -> None:
        if not isinstance(load, Load) or load not in loops:
            return
        loop, needed = loops[load], dependences.needed_for(load.operands, ignores_control=True)
        steps = sorted(
            (x for x in needed if loop in dependences.enclosing(x)),
            key=dependences.position.__getitem__,
        )
        inputs = {value for each in (*steps, load) for value in each.operands}
        is_plain = all(isinstance(each, Pointwise | Literal | BlockId) for each in steps)
        merged = (
            x
            for x in inputs
            if x in loop.carried or (x.op and x.op.regions and loop in dependences.enclosing(x.op))
        )
        if not is_plain or loop.index not in inputs or any(merged):
            return
        copies = {loop.index: apply("add", loop.index, loop.step)}
        with new_region() as ahead:
            append_clones(steps, copies)
            next_load = clone(load, copies)
            append(Prefetch(next_load.array, next_load.offsets, next_load.padding, load.shape))
        append(If(apply("less", copies[loop.index], loop.stop), ahead, Region()))

    rewrite(function.body, add_prefetch)
