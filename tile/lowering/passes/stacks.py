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
from tile.lowering.passes.boxes import Box, Cutter, Span, whole, with_span
from tile.lowering.passes.building import is_call
from tile.lowering.passes.pair_loops import combined
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Reduce
from tile.passes.simplify import simplify

_MOST_PIECES = 81


def reduce_stacks(function: Function) -> None:
    takers, replaced = users(function.body), dict[Value, Value]()

    def unstack(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Reduce) or not _is_of_stack(op, takers, cutter := Cutter({})):
            return None
        pieces = (tuple(cutter.part(tile, box) for tile in op.tiles) for box in _boxes(op))
        return reduce(partial(combined, op), pieces)

    rewrite(function.body, unstack, replaced)
    if replaced:
        simplify(function)


def _boxes(op: Reduce) -> list[Box]:
    shape = op.tiles[0].shape
    return [with_span(whole(shape), op.axis, Span(k, 1, 1)) for k in range(shape[op.axis])]


def _is_of_stack(op: Reduce, takers: dict[Value, list[Op | None]], cutter: Cutter) -> bool:
    """Whether its pieces are at hand, and no work on the stack would be done twice."""
    count, sources = op.tiles[0].shape[op.axis], elementwise_sources(op.tiles[0])
    choices = sum(isinstance(x, Pointwise) and is_call(x.result, "where") for x in sources)
    if not 1 < count <= min(choices + 1, _MOST_PIECES):
        return False
    inner, leaves = cutter.reach([(tile, box) for box in _boxes(op) for tile in op.tiles])
    chosen = ((x, cutter.sources(x, box) or ()) for x, box in inner if is_call(x, "where"))
    joins = {x for x, parts in chosen if len(parts) == 1}
    size, passed = op.results[0].tile_type.size, {op, *(tile.op for tile, _ in inner)}
    work = {x for x, _ in inner if isinstance(x.op, Pointwise) and x.tile_type.size > size}
    return (
        len(joins) >= count - 1
        and all(box == whole(x.shape) or x.tile_type.size <= count for x, box in leaves)
        and all(passed.issuperset(takers[x]) for x in work - joins)
    )
