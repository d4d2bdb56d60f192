"""Finds operands that are loads laid end to end, such as the pages of a cache.

`tile.cat` arrives as selections between gathered copies of its pieces. As a `Join`, each piece
can be copied straight to its place in shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import operand_sources, viewed
from tile.lowering.analysis.free import Constants
from tile.lowering.layouts.digits import binary_part
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Join
from tile.lowering.passes.building import is_call
from tile.ops.memory import Load
from tile.ops.views import Take
from tile.passes.dead_code import remove_dead_code


def recognise_joins(function: Function, notes: Notes) -> None:
    feeding = operand_sources(function)
    constants, replaced = Constants(), dict[Value, Value]()
    # Found first, since the selections of a longer `cat` hold those of a shorter one.
    joins = {
        op: found
        for op in feeding
        if len(op.results) == 1 and (found := _as_join(op.result, constants))
    }

    def join(op: Op) -> Sequence[Value] | None:
        if op not in joins:
            return None
        takes, axis = joins[op]
        pieces = tuple(take.x for take in takes)
        if obstacle := _obstacle(pieces, axis):
            notes.decline(op, "the pieces of an operand are joined in registers", obstacle)
            return None
        return [emit(Join(pieces, axis))]

    rewrite(function.body, join, replaced)
    if replaced:
        remove_dead_code(function)


def _obstacle(pieces: Sequence[Value], axis: int) -> Obstacle | None:
    if not all(isinstance(viewed(x).op, Load) for x in pieces):
        cure = "If the same is computed from each load, `cat` the loads first."
        return Obstacle("not all of them are loads", cure)
    extent = pieces[0].shape[axis]
    if extent != binary_part(extent) or any(x.shape[axis] != extent for x in pieces):
        cure = "Load pieces of one length, which is a power of two."
        return Obstacle("their lengths differ, or are no power of two", cure)
    return None


def _as_join(tile: Value, constants: Constants) -> tuple[list[Take], int] | None:
    masks, arms, rest = [], [], tile
    while rest.op and is_call(rest, "where") and constants[rest.op.operands[0]] is not None:
        mask, rest, arm = rest.op.operands
        masks.append(constants[mask])
        arms.append(arm)
    takes = [x.op for x in (rest, *reversed(arms)) if isinstance(x.op, Take)]
    indices = [constants[take.index] for take in takes]
    if not arms or len(takes) <= len(arms) or any(x is None for x in indices):
        return None

    # Number the elements of the pieces in turn, and see where each ends up.
    pieces, count = [], 0
    for take in takes:
        pieces.append(count + np.arange(take.x.tile_type.size).reshape(take.x.shape))
        count += pieces[-1].size
    numbers, *others = (
        piece.take(index, mode="clip") for piece, index in zip(pieces, indices, strict=True)
    )
    for mask, other in zip(reversed(masks), others, strict=True):
        numbers = np.where(mask, numbers, other)
    for axis in range(len(tile.shape)):
        across = {x.shape[:axis] + x.shape[axis + 1 :] for x in (numbers, *pieces)}
        is_alike = len(across) == 1 and all(x.ndim == len(tile.shape) for x in pieces)
        if is_alike and np.array_equal(np.concatenate(pieces, axis), numbers):
            return takes, axis
    return None
