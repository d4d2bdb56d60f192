"""Lets the result of a product be stored to a slice by TMA, which knows only whole arguments.

store(slice(c, start, stop), at, x)   ->   if x ends inside the slice:  store(c, start + at, x)
                                           else:                        the original store
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int64
from tile.ir.builder import append, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.passes.building import all_of, lies_within
from tile.lowering.target import Target
from tile.ops.arrays import SliceArray
from tile.ops.control import If
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Store
from tile.ops.pointwise import apply


def store_through_slices(function: Function, target: Target) -> None:
    dependences = Dependences(function)
    chosen = {
        op
        for op in function.body.walk()
        if target.is_hopper and isinstance(op, Store) and isinstance(op.array.op, SliceArray)
        if any(isinstance(source, Mma) for source in dependences.needed_for([op.tile]))
    }

    def widen(op: Op) -> Sequence[Value] | None:
        if op not in chosen or not isinstance(op, Store):
            return None
        array, offsets, sliced_axes = op.array, list(op.offsets), []
        with new_region() as whole:
            while isinstance(view := array.op, SliceArray):
                sliced_axes.append(view.axis)
                start = apply("maximum", view.start, literal(0, int64))
                array, offsets[view.axis] = view.array, apply("add", offsets[view.axis], start)
            append(Store(array, tuple(offsets), op.tile, op.check_bounds, op.order, op.scope))
        with new_region() as clipped:
            append(clone(op, {}))
        inside = [
            lies_within(op.array, axis, op.offsets[axis], op.tile.shape[axis])
            for axis in sliced_axes
        ]
        return append(If(all_of(inside), whole, clipped)).results

    rewrite(function.body, widen)
