"""Reduces tiles that were stacked only to be reduced, without stacking them.

    stack([a, b, c]).max(0)   ->   maximum(maximum(a, b), c)

The stack would be padded, and a slice of its reduction could not move up to the loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import elementwise_sources, users
from tile.lowering.passes.boxes import Cutter, Span, whole, with_span
from tile.lowering.passes.building import is_call
from tile.lowering.passes.pair_loops import combined
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Reduce
from tile.passes.simplify import simplify

_MOST_PIECES = 81


def reduce_stacks(function: Function) -> None:
    takers, replaced = users(function.body), dict[Value, Value]()

    def unstack(op: Op) -> Sequence[Value] | None:
        if (
            not isinstance(op, Reduce)
            or not 1 < (count := op.tiles[0].shape[op.axis]) <= _MOST_PIECES
        ):
            return None
        if not any(
            isinstance(x, Pointwise) and is_call(x.result, "where")
            for x in elementwise_sources(op.tiles[0])
        ):
            return None
        cutter, shape, size = Cutter({}), op.tiles[0].shape, op.results[0].tile_type.size
        boxes = [with_span(whole(shape), op.axis, Span(k, 1, 1)) for k in range(count)]
        inner, leaves = cutter.reach([(tile, box) for box in boxes for tile in op.tiles])
        joins = {
            x for x, box in inner if is_call(x, "where") and len(cutter.sources(x, box) or ()) == 1
        }
        passed = {op, *(tile.op for tile, _ in inner)}
        work = {
            x for x, _ in inner if isinstance(x.op, Pointwise) and x.tile_type.size > size
        } - joins
        is_cut = all(box == whole(x.shape) or x.tile_type.size <= count for x, box in leaves)
        is_repeated = any(not passed.issuperset(takers[x]) for x in work)
        if not joins or not is_cut or is_repeated:
            return None
        pieces = ([cutter.part(tile, box) for tile in op.tiles] for box in boxes)
        return reduce(partial(combined, op), pieces)

    rewrite(function.body, unstack, replaced)
    if replaced:
        simplify(function)
