"""Joins the reductions of neighbouring axes, so that registers are folded before any shuffle."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import use_counts
from tile.lowering.layouts.digits import binary_part
from tile.ops.pointwise import Elementwise
from tile.ops.reductions import Reduce
from tile.ops.views import reshaped
from tile.passes.dead_code import remove_dead_code


def join_reductions(function: Function) -> None:
    """Extents must have been padded."""
    uses = use_counts(function.body)
    joined: list[Op] = []

    def join(outer: Op) -> Sequence[Value] | None:
        if not isinstance(outer, Reduce) or not (step := _builtin_step(outer)):
            return None
        (partial,), axis = outer.tiles, outer.axis
        inner = partial.op
        if not isinstance(inner, Reduce) or _builtin_step(inner) != step or uses[partial] > 1:
            return None
        shape = inner.tiles[0].shape
        if inner.axis != axis + 1 or binary_part(shape[inner.axis]) != shape[inner.axis]:
            return None
        flat = (*shape[:axis], shape[axis] * shape[axis + 1], 1, *shape[axis + 2 :])
        tile = reshaped(inner.tiles[0], flat)
        joined.append(twin := Reduce((tile,), outer.identities, outer.combine, axis, True, True))
        uses[twin.result] = uses[outer.result]
        return [emit(twin)]

    rewrite(function.body, join)
    if joined:
        remove_dead_code(function)


def _builtin_step(op: Reduce) -> dict[str, object] | None:
    step = op.combine.yields[0].op
    is_one = op.is_builtin and len(op.tiles) == 1
    return step.attributes if is_one and isinstance(step, Elementwise) else None
