"""Carries the slices of a halo from trip to trip, and not the halo.

    for z:  use(here[1:-1], here[2:]);  here = above   ->   for z:  use(a, b)
                                                                    a, b = above[1:-1], above[2:]

Slices that overlap hold the same numbers, so a thread keeps each only once.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.builder import appending_to
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import users
from tile.lowering.analysis.facts import Facts
from tile.lowering.passes.boxes import Box, box_shape, is_renaming, moves, take_box, taken_boxes
from tile.lowering.passes.building import append_retyped
from tile.lowering.program import Specialisation
from tile.ops.control import Loop
from tile.ops.views import TakeBox
from tile.passes.dead_code import remove_dead_code

_MOST_BOXES = 32


def carry_boxes(function: Function, specialisation: Specialisation) -> None:
    loops = [op for op in function.body.walk() if isinstance(op, Loop)]
    carried = {x for loop in loops for x in loop.carried}
    if not any(isinstance(op, TakeBox) and op.x in carried for op in function.body.walk()):
        return
    boxes, uses = taken_boxes(function, Facts(function, specialisation)), use_counts(function.body)
    plans = {
        loop: _boxes_to_carry(loop, boxes, {x for x in loop.results if uses[x]}) for loop in loops
    }

    def carry(loop: Op) -> Sequence[Value] | None:
        if not isinstance(loop, Loop) or not (plan := plans.get(loop)):
            return None
        parts = {
            (tile, box): Value(TileType(tile.dtype, box_shape(box)), name=tile.name)
            for tile, own in plan.items()
            for box in own
        }
        places = [(loop.carried.index(tile), box) for tile, box in parts]
        initial, count = loop.initial, len(loop.results)
        slices = {
            op: parts.get((op.operands[0], boxes[op])) for op in loop.body.walk() if op in boxes
        }
        rewrite(loop.body, lambda op: [part] if (part := slices.get(op)) else None)
        updated = loop.updated
        with appending_to(loop.body.ops):
            following = [
                parts.get((updated[k], box)) or take_box(updated[k], box) for k, box in places
            ]
        loop.initial += tuple(take_box(initial[k], box) for k, box in places)
        loop.body.arguments += tuple(parts.values())
        loop.body.yields += tuple(following)
        return append_retyped(loop)[:count]

    if any(plans.values()):
        rewrite(function.body, carry)
        remove_dead_code(function)


def _boxes_to_carry(
    loop: Loop, boxes: dict[Op, Box], kept: set[Value]
) -> dict[Value, dict[Box, None]]:
    """For each carried tile that is only sliced, or handed on to such a tile."""
    takers, plan = users(loop.body), dict[Value, dict[Box, None]]()
    for tile, result in zip(loop.carried, loop.results, strict=True):
        own = [boxes[op] for op in takers[tile] if op in boxes and not moves(boxes[op])]
        if result not in kept and len(own) + loop.updated.count(tile) == len(takers[tile]):
            plan[tile] = dict.fromkeys(own)
    handed = [
        (source, to)
        for source, to in zip(loop.updated, loop.carried, strict=True)
        if source in loop.carried
    ]
    for _ in handed:  # as many rounds as the longest chain may need
        for source, to in handed:
            if source in plan and to in plan:
                plan[source] |= plan[to]
            else:
                plan.pop(source, None)
    return {
        tile: own
        for tile, own in plan.items()
        if len(own) <= _MOST_BOXES
        and not all(all(map(is_renaming, box, tile.shape)) for box in own)
    }
