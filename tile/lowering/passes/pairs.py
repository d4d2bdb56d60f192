"""Turns a reduction of broadcasts into a loop along its axis, so that no tile of pairs is built.

    min(a[:, :, None] + b[None], 1)   ->   for k:  best = minimum(best, a[:, k, None] + b[None, k])

The small tiles that vary along the axis lie in shared memory, and each thread keeps its own
results in registers. Reductions that share work share a loop.
"""

from __future__ import annotations

import math

from tile.ir.builder import appending_to
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import inputs, use_counts
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes, tile_elements
from tile.lowering.layouts.digits import binary_part
from tile.lowering.notes import Notes
from tile.lowering.ops.reductions import COMPONENTS
from tile.lowering.passes.boxes import (
    moves,
    taken_boxes,
)
from tile.lowering.passes.building import is_sum
from tile.lowering.passes.extremes import first_places
from tile.lowering.passes.pair_loops import (
    ENOUGH_THREADS,
    POSITION,
    STEPS_PER_TRIP,
    Member,
    PairCutter,
    PairLoop,
    is_short,
    terms_of,
)
from tile.lowering.passes.squares import shorten_squares
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP, Target
from tile.ops.control import Control, For
from tile.ops.creation import Iota
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Reduce
from tile.ops.views import TakeBox, View
from tile.passes.simplify import simplify

_LEAST_ELEMENTS, _LEAST_REUSE = 1024, 8
_ENOUGH_RESULTS = 32 * WARP
_MOST_WAYS, _LONG_WAY = 8, 8  # steps


def fuse_pairs(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    origins = _origins(function)
    candidates = [
        op
        for op in function.body.walk()
        if isinstance(op, Reduce) and (tile := op.tiles[0]).shape[op.axis] > COMPONENTS
        if tile.tile_type.size >= _LEAST_ELEMENTS
        if tile.tile_type.size >= _LEAST_REUSE * max(map(origins.__getitem__, op.tiles))
    ]
    if not candidates:
        return
    pairs = PairCutter(function, taken_boxes(function, Facts(function, specialisation)), origins)
    members = _chosen(function, pairs, candidates, target.shared_bytes // 2)
    replaced: dict[Value, Value] = {}
    uses = use_counts(function.body)
    for region in all_regions(function):
        for group in _grouped(region, members):
            notes.add(group[0].op, "this reduction runs as a loop, and its operand is never built")
            place = region.ops.index(group[0].op)
            with appending_to(loop := list[Op](), group[0].op.loc):
                replaced |= PairLoop(pairs, group, region, uses).emit()
            region.ops[place:place] = loop
    if members:
        rewrite(function.body, lambda _: None, replaced)
        simplify(function)
        shorten_squares(function)


def _origins(function: Function) -> dict[Value, int]:
    """For each tile, the size of the largest that it is computed from element by element."""
    origins = {x: tile_elements(x) for each in all_regions(function) for x in each.arguments}
    for op in function.body.walk():
        origins.update({result: tile_elements(result) for result in op.results})
        if isinstance(op, Pointwise | View | Iota | TakeBox) or is_short(op):
            largest = max(map(origins.__getitem__, op.operands), default=1)
            given = max(map(tile_elements, op.operands), default=1)
            shrinks = max(1, given // origins[op.results[0]])
            origins.update({x: min(origins[x], -(-largest // shrinks)) for x in op.results})
    return origins


def _chosen(
    function: Function, pairs: PairCutter, candidates: list[Reduce], room: int
) -> dict[Op, Member]:
    """Those that are small enough, and whose tiles of pairs nothing else needs."""
    places = first_places(function)
    looped = {x for op in function.body.walk() if isinstance(op, For) for x in op.body.ops}
    members: dict[Op, Member] = {}
    for op in candidates:
        ways = _ways(op, op in places, op in looped)
        member = Member(op, places.get(op) if ways == 1 else None, ways)
        box = member.box(0, POSITION)
        member.inner, member.leaves = pairs.reach([(x, box) for x in terms_of(op)])
        member.inner += [(x, box) for x in op.tiles if x not in terms_of(op)]
        members |= {op: member} if _pays(member, room) else {}
    while True:
        needed = _needed_whole(function, members) - pairs.free
        kept = {op: x for op, x in members.items() if needed.isdisjoint(t for t, _ in x.inner)}
        if len(kept) == len(members):
            following = {member.place for member in kept.values()}
            return {op: member for op, member in kept.items() if op not in following}
        members = kept


def _needed_whole(function: Function, members: dict[Op, Member]) -> set[Value]:
    """Views cost nothing, and are left out."""
    following = {member.place for member in members.values()}
    needed = {x for region in all_regions(function) for x in region.yields}
    for op in reversed([op for op in function.body.walk() if op not in following]):
        if op in members:
            needed.update(tile for tile, _ in members[op].leaves)
        elif op.must_stay() or isinstance(op, Control) or not needed.isdisjoint(op.results):
            needed.update(op.operands)
    return {x for x in needed if not isinstance(x.op, View)}


def _results(op: Reduce) -> int:
    """Those that threads can share out."""
    return math.prod(extent for extent in op.results[0].shape if extent > COMPONENTS)


def _ways(op: Reduce, has_place: bool, is_looped: bool) -> int:
    extent, results = op.tiles[0].shape[op.axis], _results(op)
    wanted = ENOUGH_THREADS // results if results < WARP or not has_place else 1
    if is_looped and is_sum(op):  # its ways are joined only after the outer loop
        wanted = max(wanted, min(_ENOUGH_RESULTS // results, extent // _LONG_WAY, _MOST_WAYS))
    ways = max(1, min(wanted, extent // STEPS_PER_TRIP[-1], binary_part(extent)))
    return 1 << (ways.bit_length() - 1) if op.commutes else 1


def _pays(member: Member, room: int) -> bool:
    shared = {tile for tile, box in member.leaves if moves(box)}
    is_small = all(2 * x.tile_type.size <= member.op.tiles[0].tile_type.size for x in shared)
    fits = sum(tile_bytes(x) for x in shared) <= room
    return is_small and fits and _results(member.op) * member.ways >= WARP // 2


def _grouped(region: Region, members: dict[Op, Member]) -> list[list[Member]]:
    """Bring the reductions that share work side by side, if none needs another's result."""
    groups: list[list[Member]] = []
    for member in [members[op] for op in region.ops if op in members]:
        work = {part for part in member.inner if not isinstance(part[0].op, View | Iota)}
        for group in reversed(groups):
            is_alike = (group[0].extent, group[0].ways) == (member.extent, member.ways)
            shares = any(not work.isdisjoint(each.inner) for each in group)
            if is_alike and shares and _sink(region, group, member.op, members):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def _sink(region: Region, group: list[Member], to: Op, members: dict[Op, Member]) -> bool:
    """Move a group to just before an op, and what uses its results to just after."""
    own: list[Op] = [each.op for each in group]
    first, last = region.ops.index(own[0]), region.ops.index(to)
    results, before, after = {x for op in own for x in op.results}, list[Op](), list[Op]()
    for op in region.ops[first + len(own) : last + 1]:
        if results.isdisjoint(inputs(op)):
            before.append(op)
        elif op in members or any(x.must_stay() or isinstance(x, Access) for x in op.walk()):
            return False
        else:
            after.append(op)
            results.update(op.results)
    region.ops[first : last + 1] = [*before[:-1], *own, to, *after]
    return True
