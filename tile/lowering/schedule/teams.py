"""Lets two teams of consumers take alternate blocks, so that each hides the other's epilogue.

    team 0:   take over;  loop of products;  hand over;  epilogue;          take over; ...
    team 1:                                  take over;  loop of products;  hand over; ...

The teams run one function and read the same rings. Only the team that has taken over receives, and
it hands over its place in each ring. So the rings see a single reader, whatever the trips.
"""

from __future__ import annotations

from tile.dtypes import bool_
from tile.ir.builder import append, appending_to
from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences, is_loaded
from tile.lowering.analysis.engines import products_of, suits_warpgroups
from tile.lowering.analysis.registers import COMFORTABLE_REGISTERS, GROUP_THREADS, peak_words
from tile.lowering.ops.rings import HandOver, Receive
from tile.lowering.passes.building import next_index, precedes
from tile.lowering.program import Demands
from tile.lowering.target import Target
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.memory import Access

TEAMS = 2


def suits_teams(function: Function, target: Target, demands: Demands) -> bool:
    """Whether one warpgroup can hold the sums of a block that would otherwise get two."""
    is_shared = demands.blocks_in_cluster > 1 or demands.workspace is not None  # a block's loop
    if demands.warps or demands.blocks_per_sm or is_shared:
        return False
    mmas, dependences = products_of(function), Dependences(function)
    nests = {tuple(dependences.enclosing(op)) for op in mmas}
    if len(nests) != 1 or not all(suits_warpgroups(op, target) for op in mmas):
        return False
    (nest,), size = nests, max(op.acc.tile_type.size for op in mmas)
    loops = [op for op in nest if isinstance(op, For)]
    if not loops or len(loops) < len(nest) or any(op.must_stay() for op in loops[-1].walk()):
        return False
    if not all(x.result in loops[0].updated and is_loaded(x.a) and is_loaded(x.b) for x in mmas):
        return False
    if not 1 / 2 < peak_words(function) / (GROUP_THREADS * COMFORTABLE_REGISTERS) <= 1:
        return False
    ops = function.body.ops
    after = [x for op in ops[ops.index(loops[-1]) + 1 :] for x in op.walk()]
    large = [op for op in after if any(_size(x) >= size for x in (*op.operands, *op.results))]
    # A large input of the epilogue would have to wait for its turn at the rings.
    return not any(isinstance(op, Access) and not op.writes for op in large)


def _size(value: Value) -> int:
    return value.type.size if isinstance(value.type, TileType) else 0


def hand_over_early(work: Region) -> None:
    """As soon as a block has received all that it will: if it can be known, in its last trip."""
    place = max(i for i, op in enumerate(work.ops) if _receives(op))
    last, ops = work.ops[place], list[Op]()
    with appending_to(ops, last.loc):
        if isinstance(last, For):
            inside: list[Op] = []
            with appending_to(inside):
                goes_on = next_index(last.index, last.stop, last.step)[1]
                append(HandOver(unless=goes_on))
            end = max(i for i, op in enumerate(last.body.ops) if _receives(op)) + 1
            last.body.ops[end:end] = inside
            append(HandOver(unless=precedes(last.start, last.stop, last.step)))
        else:
            append(HandOver(unless=literal(False, bool_)))
    work.ops[place + 1 : place + 1] = ops


def _receives(op: Op) -> bool:
    return any(isinstance(each, Receive) for each in op.walk())
