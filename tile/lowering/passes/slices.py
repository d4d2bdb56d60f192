"""Lets TMA store the result of a product where the edges of the view would forbid it.

TMA knows only whole arguments, and cannot start a store before an array's start. So:

    store(slice(c, start, stop), at, x)   ->   if x is inside the slice:  store(c, start + at, x)
                                               else:                      the original store
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import int64
from tile.ir.builder import append, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone, rewrite
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import binary_part
from tile.lowering.passes.building import all_of, lies_within
from tile.ops.arrays import SliceArray
from tile.ops.control import If
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Store
from tile.ops.pointwise import apply


def separate_inner_stores(function: Function, facts: Facts) -> None:
    dependences = Dependences(function)
    edges = {
        op: axes
        for op in function.body.walk()
        if isinstance(op, Store) and (axes := _awkward_axes(op, facts))
        if any(isinstance(source, Mma) for source in dependences.needed_for([op.tile]))
    }

    def separate(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Store) or op not in edges:
            return None
        array, offsets = op.array, list(op.offsets)
        with new_region() as inner:
            while isinstance(view := array.op, SliceArray):
                start = _at_least_zero(view.start)
                array, offsets[view.axis] = view.array, apply("add", offsets[view.axis], start)
            for axis in edges[op]:  # which changes nothing here, but shows the facts pass the sign
                offsets[axis] = _at_least_zero(offsets[axis])
            append(Store(array, tuple(offsets), op.tile, op.check_bounds, op.order, op.scope))
        with new_region() as clipped:
            append(clone(op, {}))
        inside = [lies_within(op.array, a, op.offsets[a], op.tile.shape[a]) for a in edges[op]]
        return append(If(all_of(inside), inner, clipped)).results

    rewrite(function.body, separate)


def _at_least_zero(offset: Value) -> Value:
    return apply("maximum", offset, literal(0, int64))


def _awkward_axes(op: Store, facts: Facts) -> list[int]:
    """The axes that are sliced, or along which the tile may straddle the array's start."""
    places = enumerate(zip(op.offsets, op.tile.shape, strict=True))
    axes = {i for i, (at, n) in places if facts[at].low < 0 and facts[at].divisor < binary_part(n)}
    array = op.array
    while isinstance(view := array.op, SliceArray):
        array, axes = view.array, axes | {view.axis}
    return sorted(axes)
