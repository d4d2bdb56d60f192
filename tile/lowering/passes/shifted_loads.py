"""Loads once what several loads take of one neighbourhood, and makes them its slices.

    a = load(x, n, 512);  b = load(x, n + 1, 512)   ->   halo = load(x, n, 513)
                                                         a = halo[:-1];  b = halo[1:]

Loads that are one element apart cannot all be aligned, and each would move its elements again.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from tile.dtypes import int32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.accesses import is_narrow
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.notes import Notes
from tile.lowering.passes.boxes import Span, take_box
from tile.lowering.passes.building import is_call
from tile.lowering.passes.slicing import shifted
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP
from tile.ops.creation import Literal
from tile.ops.memory import Load
from tile.ops.pointwise import Cast

_MANY_LOADS = 4  # would crowd the registers, even if all are aligned
_FURTHEST, _DEEPEST = 1 << 16, 8

Group = dict[Load, tuple[int, ...]]  # each with the constant parts of its offsets


def join_shifted_loads(function: Function, specialisation: Specialisation, notes: Notes) -> None:
    groups = [group for region in all_regions(function) for group in _groups(region)]
    if not groups:
        return
    facts = Facts(function, specialisation)
    group_of = {load: group for group in groups if _pays(group, facts) for load in group}
    halos: dict[Load, Value] = {}

    def take_slice(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Load) or not (group := group_of.get(op)):
            return None
        corner, shape = _hull(group)
        starts = [own - least for own, least in zip(group[op], corner, strict=True)]
        if op not in halos:
            offsets = shifted(op.offsets, [-start for start in starts])
            halos.update(dict.fromkeys(group, emit(replace(op, offsets=offsets, shape=shape))))
            notes.add(op, f"{len(group)} loads that overlap are made as one")
        return [take_box(halos[op], tuple(map(Span, starts, [1] * len(shape), op.shape)))]

    rewrite(function.body, take_slice)


def _groups(region: Region) -> Iterator[Group]:
    """Loads whose offsets differ by constants, with no write or fence between them."""
    groups: dict[Hashable, Group] = defaultdict(dict)
    effects = 0
    for op in region.ops:
        if any(inner.must_stay() for inner in op.walk()):
            effects += 1
        elif type(op) is Load and op.check_bounds and op.result.tile_type.size >= WARP:
            sums = [_terms(_unwidened(x)) for x in op.offsets]
            constants = tuple(each.pop(None, 0) for each in sums)
            key = effects, op.array, op.padding, op.shape, *(frozenset(x.items()) for x in sums)
            groups[key][op] = constants
    return (group for group in groups.values() if len(group) > 1)


def _unwidened(offset: Value) -> Value:
    """The int32 that it was. If that wrapped, its neighbours lie outside the array as it does."""
    return offset.op.x if isinstance(offset.op, Cast) and offset.op.x.dtype is int32 else offset


def _terms(x: Value, depth: int = 0) -> Counter[Value | None]:
    """The factor of each scalar in a sum, and under None its constant."""
    if isinstance(x.op, Literal):
        return Counter({None: int(x.op.number)})
    if not x.op or depth > _DEEPEST or not is_call(x, "add", "sub"):
        return Counter([x])
    total, other = (_terms(each, depth + 1) for each in x.op.operands)
    (total.update if is_call(x, "add") else total.subtract)(other)
    return total


def _hull(group: Group) -> tuple[list[int], tuple[int, ...]]:
    axes = list(zip(next(iter(group)).shape, zip(*group.values(), strict=True), strict=True))
    return [min(at) for _, at in axes], tuple(n + max(at) - min(at) for n, at in axes)


def _pays(group: Group, facts: Facts) -> bool:
    first, (corner, shape) = next(iter(group)), _hull(group)
    growth = math.prod(shape) / math.prod(first.shape)
    is_near = growth <= 0.75 * len(group) and max(map(abs, corner)) < _FURTHEST
    is_dear = len(group) >= _MANY_LOADS or any(is_narrow(load, facts) for load in group)
    return is_near and is_dear and facts.array(first.array).is_regular
