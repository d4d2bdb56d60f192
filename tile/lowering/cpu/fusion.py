"""Which tiles are never stored, and how long the others must be kept.

A *deferred* tile is computed a vector at a time, inside the loops of each op that reads it. That is
so for every view, for whatever is cheap to compute again, and for a pointwise op whose elements are
each needed once. Any other tile is written to a buffer where its op stands.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import TileType
from tile.lowering.cpu.pointwise import has_vector_code, is_lanewise
from tile.lowering.cpu.views import Renaming, find_renaming
from tile.ops.control import Control, Loop
from tile.ops.creation import Iota
from tile.ops.matmul import Mma
from tile.ops.memory import IndexedAccess
from tile.ops.pointwise import Bitcast, Cast, Elementwise
from tile.ops.reductions import Fold, Reduce

SHORT_AXIS = 4
_LONGEST_CHAIN = 300  # of deferred ops, which are followed by recursion
_MOST_REPEATED_OPS = 8  # in an index or a mask that each reader computes for itself
_MOST_TERMS = 16  # of nested short reductions, each of which has its own code
_SIMPLE_FUNCTIONS = {"add", "sub", "mul", "negative", "where", "minimum", "maximum"} | {
    f"bitwise_{name}" for name in ("and", "or", "xor", "not", "lshift", "rshift")
}


class Reading(NamedTuple):
    """One way in which the elements of a tile are read."""

    reader: Op | Region  # whose loops do it; a region reads what it yields
    path: tuple[Hashable, ...] = ()  # empty if each element of the result reads its own
    repeats: bool = False  # an element is read in several trips of the reader's loops
    unrolled: frozenset[int] = frozenset()  # the axes of which each trip reads the whole

    def through(self, op: Op, renaming: Renaming) -> Reading:
        """How the source of a view is read."""
        long_axes = {axis for axis, extent in enumerate(op.result.shape) if extent > 1}
        stretched = long_axes - {axis for axis, _, _ in renaming.steps} - self.unrolled
        unrolled = frozenset(old for axis, old, _ in renaming.steps if axis in self.unrolled)
        return Reading(self.reader, (*self.path, op), self.repeats or bool(stretched), unrolled)


def is_tile(value: Value) -> bool:
    """Whether a value has several elements. A single one stays in a register."""
    return isinstance(value.type, TileType) and value.type.size > 1


def is_short_reduction(op: Op) -> bool:
    """Whether an op folds so few elements, such as x, y and z, that it counts as pointwise."""
    if not isinstance(op, Reduce) or len(op.tiles) > 1:
        return False
    return op.tiles[0].shape[op.axis] <= SHORT_AXIS and is_lanewise(op.combine)


def unrolled_axes(op: Fold) -> list[int]:
    """A short axis, if there is one, whose lines are folded side by side and share their terms."""
    extents = enumerate(op.tiles[0].shape)
    return [axis for axis, extent in extents if 1 < extent <= SHORT_AXIS and axis != op.axis][-1:]


class Fusion:
    def __init__(self, function: Function) -> None:
        self.renamings: dict[Op, Renaming] = {}
        self.deferred: set[Value] = set()
        self.free: set[Value] = set()  # deferred, and made from scalars and ranges alone
        # Ops are numbered in program order. A region's number is that of its end.
        self.position: dict[Op | Region, int] = {}
        self.end: dict[Op, int] = {}
        self.readings: dict[Value, set[Reading]] = defaultdict(set)
        self._loops: dict[Op | Region | Value, tuple[Loop, ...]] = {}
        self._depths: dict[Value, int] = defaultdict(int)
        self._costs: dict[Value, int] = {}  # of the free tiles, in ops
        self._number(function.body, (), itertools.count())
        self._decide(function.body)

    def loops_around(self, op: Op) -> int:
        return len(self._loops[op])

    def last_read(self, value: Value) -> int:
        """The position after which nothing needs a tile that is not deferred."""
        last = 0
        for reader, *_ in self.readings[value]:
            repeating = self._loops[reader][len(self._loops[value]) :]  # every trip reads it
            last = max(last, self.end[repeating[0]] if repeating else self.position[reader])
        return last

    def _number(self, region: Region, loops: tuple[Loop, ...], numbers: Iterator[int]) -> None:
        self._loops.update(dict.fromkeys((region, *region.arguments), loops))
        for op in region.ops:
            self.position[op] = next(numbers)
            self._loops.update(dict.fromkeys((op, *op.results), loops))
            if renaming := find_renaming(op):
                self.renamings[op] = renaming
            self._note_cost(op)
            for inner in op.regions if isinstance(op, Control) else ():
                self._number(inner, (*loops, op) if isinstance(op, Loop) else loops, numbers)
            self.end[op] = next(numbers)
        self.position[region] = next(numbers)

    def _sources(self, op: Op) -> list[Value]:
        return [self.renamings[op].source] if op in self.renamings else op.operands

    def _note_cost(self, op: Op) -> None:
        if not (isinstance(op, Iota) or op in self.renamings or has_vector_code(op)):
            return
        tiles = list(filter(is_tile, self._sources(op)))
        if all(each in self._costs for each in tiles):
            cost = sum(self._costs[each] for each in tiles) + (op not in self.renamings)
            if cost <= _MOST_REPEATED_OPS and (op in self.renamings or _is_simple(op)):
                self._costs[op.result] = cost

    def _decide(self, region: Region) -> None:
        """Backward, so that the readers of a tile are known when its turn comes."""
        for value in region.yields:
            self.readings[value].add(Reading(region, (region,)))
        for op in reversed(region.ops):
            for inner in op.regions if isinstance(op, Control) else ():
                self._decide(inner)
            if len(op.results) == 1 and is_tile(op.result) and self._may_defer(op):
                self._defer(op)
            else:
                unrolled = frozenset(unrolled_axes(op) if isinstance(op, Fold) else ())
                for number, operand in enumerate(self._sources(op)):
                    self.readings[operand].add(Reading(op, self._path(op, number), False, unrolled))

    def _may_defer(self, op: Op) -> bool:
        if self._depths[op.result] >= _LONGEST_CHAIN:
            return isinstance(op, Iota)
        if op in self.renamings or op.result in self._costs:
            return True
        if not (has_vector_code(op) or is_short_reduction(op)):
            return False
        readings = self.readings[op.result]
        if any(isinstance(each.reader, Region) and not each.path[1:] for each in readings):
            return False  # it can be computed straight into the buffer that a loop carries
        if isinstance(op, Reduce) and any(_terms(op, *x.path) > _MOST_TERMS for x in readings):
            return False
        if _is_simple(op) and all(self._is_broadcast(each.op) for each in op.operands):
            return True  # such as a table of differences, which is larger than its operands
        return len(readings) <= 1 and all(
            not repeats and self._loops[reader] == self._loops[op]
            for reader, _, repeats, _ in readings
        )

    def _defer(self, op: Op) -> None:
        self.deferred.add(op.result)
        if op.result in self._costs:
            self.free.add(op.result)
        readings = self.readings[op.result]
        if op in self.renamings:
            readings = {each.through(op, self.renamings[op]) for each in readings}
        elif isinstance(op, Reduce):
            readings = {each._replace(path=(*each.path, op)) for each in readings}
        for operand in filter(is_tile, self._sources(op)):
            self.readings[operand] |= readings
            self._depths[operand] = max(self._depths[operand], self._depths[op.result] + 1)

    def _is_broadcast(self, op: Op | None) -> bool:
        renaming = self.renamings.get(op) if op else None
        return bool(op and renaming and renaming.source.tile_type.size < op.result.tile_type.size)

    def _path(self, op: Op, operand: int) -> tuple[Hashable, ...]:
        if has_vector_code(op) or (isinstance(op, Mma) and operand == 2):
            return ()
        return (op,) if isinstance(op, IndexedAccess | Fold) else (op, operand)


def _terms(*path: Hashable) -> int:
    """How many times the reductions on a path repeat the code of what they read."""
    extents = (op.tiles[0].shape[op.axis] for op in path if isinstance(op, Reduce))
    return math.prod(extent for extent in extents if extent <= SHORT_AXIS)


def _is_simple(op: Op) -> bool:
    """Whether an op is about one instruction."""
    if isinstance(op, Elementwise):
        return op.function.is_test or op.function.name in _SIMPLE_FUNCTIONS
    return isinstance(op, Iota | Cast | Bitcast)
