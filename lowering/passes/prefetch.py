"""Starts a loop's next load on its way to the cache, while this trip computes.

A block that folds each tile waits for memory and for its own threads by turns, and so has nothing
in flight for much of the time.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.enums import MemoryOrder
from tile.ir.builder import append, new_region
from tile.ir.core import Function, Op, Region, op
from tile.ir.rewrite import clone, rewrite
from tile.ir.types import Type
from tile.lowering.analysis.dependence import Dependences
from tile.ops.control import For, If
from tile.ops.creation import Literal
from tile.ops.memory import Load
from tile.ops.pointwise import Pointwise, apply
from tile.ops.reductions import Fold

_LEAST_BYTES = 1024
_WAITS = (Fold,)


@op
class Prefetch(Load):
    """A hint that this tile will soon be loaded."""

    def result_types(self) -> Sequence[Type]:
        return []

    def must_stay(self) -> bool:
        return True


def prefetch_loads(function: Function) -> None:
    dependences = Dependences(function)

    def add_prefetch(load: Op) -> None:
        loop = (
            dependences.owner.get(dependences.region[load]) if load in dependences.region else None
        )
        if not (type(load) is Load and isinstance(loop, For) and loop in folding):
            return
        size = load.result.tile_type.size * load.result.dtype.itemsize
        needed = dependences.needed_for(load.operands, ignores_control=True)
        inside = sorted(
            (x for x in needed if loop in dependences.enclosing(x)),
            key=dependences.position.__getitem__,
        )
        inputs = {value for x in (*inside, load) for value in x.operands}
        is_predictable = all(
            isinstance(x, Pointwise | Literal) for x in inside
        ) and inputs.isdisjoint(loop.carried)
        if (
            size < _LEAST_BYTES
            or load.order is not MemoryOrder.WEAK
            or not is_predictable
            or loop.index not in inputs
        ):
            return
        copies = {loop.index: apply("add", loop.index, loop.step)}
        with new_region() as ahead:
            for each in inside:
                append(clone(each, copies))
            next_load = clone(load, copies)
            append(Prefetch(next_load.array, next_load.offsets, next_load.padding, load.shape))
        append(If(apply("less", copies[loop.index], loop.stop), ahead, Region()))

    folding = {
        loop
        for x in dependences.region
        if isinstance(x, _WAITS)
        for loop in dependences.loops(x)[:1]
    }
    rewrite(function.body, add_prefetch)
