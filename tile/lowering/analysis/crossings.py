"""Finds the digits along which a kernel brings elements together, so that registers hold those.

A slice or a reduction costs nothing across registers, a shuffle across lanes, and a barrier across
warps. A batch of small matrices therefore gets a thread for each. Where the digits are too many, as
in an FFT, the registers hold those that are needed soonest, and the tile is converted now and then.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from tile.ir.core import Function, Op, Value
from tile.lowering.analysis.classes import Classes
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.layouts.digits import Digit, Digits, all_digits, axis_digits, span, without
from tile.lowering.layouts.registers import LANE_DIGITS, Layout
from tile.lowering.ops.products import Product
from tile.lowering.ops.reductions import JoinWays
from tile.lowering.target import WARP
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.reductions import Reduce, Scan
from tile.ops.views import Broadcast, TakeBox

_TRIPS = 8  # a guess, for any loop
_LEAST_RUN = 128  # neighbours that a warp keeps, or its accesses would need a conversion
_Node = tuple[Value, Digit]  # a digit of a class


class Crossings:
    def __init__(self, function: Function, classes: Classes) -> None:
        self._classes = classes
        self._parents: dict[_Node, _Node] = {}
        # For each digit, followed through the views: when it is crossed, and by how many elements.
        self._uses: dict[_Node, list[tuple[int, float]]] = defaultdict(list)
        self._own: dict[Value, Counter[Digit]] = defaultdict(Counter)
        self._first: dict[Value, int] = {}
        self._slices: dict[Op, Value] = {}
        self._joins_ways = any(isinstance(op, JoinWays) for op in classes.ops)
        has_products = any(isinstance(op, Mma | Product) for op in classes.ops)
        if not has_products and any(isinstance(op, TakeBox | Reduce) for op in classes.ops):
            self._count(Dependences(function))
        for op in () if has_products else classes.ops:
            if isinstance(op, Scan) and classes.needs_layout(op.tiles[0]):
                self._count_scan(op)

    def _count_scan(self, op: Scan) -> None:
        """Down columns, the totals that cross a digit are the fewer the higher it is."""
        tile = op.tiles[0]
        if math.prod(tile.shape[op.axis + 1 :]) > 1:
            size, digits = tile.tile_type.size, axis_digits(tile.shape, op.axis)
            volumes = {digit: size // (2 * digit.step * digit.radix) for digit in digits}
            self._own[self._classes.leader(tile)].update(volumes)

    def _root(self, node: _Node) -> _Node:
        while (parent := self._parents.get(node, node)) != node:
            self._parents[node] = node = self._parents.get(parent, parent)
        return node

    def _count(self, dependences: Dependences) -> None:
        classes, crossings = self._classes, []
        # A conversion in a loop is paid on every trip.
        moved: Counter[Value] = Counter()
        for op in classes.ops:
            for tile in (*op.operands, *op.results) if isinstance(op, Access) else ():
                leader = classes.leader(tile)
                moved[leader] = max(moved[leader], len(dependences.loops(op)))
        for position, op in enumerate(classes.ops):
            if (digits := self._crossed(op)) and classes.needs_layout(op.operands[0]):
                leader = classes.leader(op.operands[0])
                depth = len(dependences.loops(op)) - moved[leader] if leader in moved else 0
                volume = op.results[0].tile_type.size * _TRIPS ** max(depth, 0)
                crossings += [((leader, digit), position, volume) for digit in digits]
                self._own[leader].update(dict.fromkeys(digits, volume))
                self._first.setdefault(leader, position)
        if not any(map(self._crossed_here, self._own)):
            return
        for op in classes.ops:  # what is put together from slices should stay where they are
            if isinstance(op, Broadcast):
                kept = {digit: digit for digit in all_digits(op.x.shape)}
                classes.link(op.x, op.result, kept, is_guess=True)
        for leader, edges in classes.edges.items():
            for to, renaming, _ in edges:
                for old, new in renaming.items():
                    self._parents[self._root((classes.leader(to), new))] = self._root((leader, old))
        for node, position, volume in crossings:
            self._uses[self._root(node)].append((position, volume))

    def _crossed(self, op: Op) -> Digits:
        if isinstance(op, Reduce):
            return axis_digits(op.tiles[0].shape, op.axis)
        if not isinstance(op, TakeBox) or (kept := self._classes.taken.get(op)) is None:
            return ()
        if len(kept) < len(all_digits(op.result.shape)):
            return ()
        self._slices[op] = self._classes.leader(op.x)
        return without(all_digits(op.x.shape), kept.values())

    def _crossed_here(self, leader: Value) -> list[Digit]:
        """The digits that would cost this class more in lanes than a conversion does."""
        own, size = self._own.get(leader) or Counter[Digit](), leader.tile_type.size
        return [digit for digit, volume in own.items() if digit.radix == 2 and 2 * volume > size]

    def _later(self, leader: Value, digit: Digit) -> list[tuple[int, float]]:
        return [
            use for use in self._uses[self._root((leader, digit))] if use[0] >= self._first[leader]
        ]

    def _needed(self, leader: Value) -> list[Digit]:
        """Those, and the digits that later classes cross as much: the soonest first."""
        here, soonest = self._crossed_here(leader), {}
        for digit in (x for x in all_digits(leader.shape) if x.radix == 2):
            later = self._later(leader, digit)
            if 2 * sum(volume for _, volume in later) > leader.tile_type.size:
                soonest[digit] = digit not in here, later[0][0]
        return sorted(soonest, key=soonest.__getitem__)

    def most_needed(self) -> tuple[int, int]:
        """The size of the largest tile that is much crossed, and how many of its digits are."""
        crossed = filter(self._crossed_here, self._own)
        return max(((x.tile_type.size, len(self._needed(x))) for x in crossed), default=(0, 0))

    def is_slice_of(self, op: Op, tile: Value) -> bool:
        return self._slices.get(op) is self._classes.leader(tile)

    def _kept_from_warps(self, leader: Value, layout: Layout) -> list[Digit]:
        """Across warps, even a quarter of a tile costs more than narrower vectors do."""
        own, size = self._own.get(leader) or Counter[Digit](), leader.tile_type.size
        dear = [digit for digit, volume in own.items() if digit.radix == 2 and 4 * volume >= size]
        run = span(layout.run(layout.lane[0].axis, layout.register + layout.lane))
        in_warps = span(digit for digit in dear if digit in layout.warp)
        return dear if 1 < in_warps <= run // _LEAST_RUN else []

    def _with_quiet_warps(self, leader: Value, layout: Layout) -> Layout:
        """Warps trade digits with the registers beyond a vector, for those crossed far less."""
        own = self._own.get(leader) or Counter[Digit]()
        lane = layout.lane[0]
        least_step = max(lane.step, _LEAST_RUN)
        near = [d for d in layout.register if d.axis == lane.axis and d.step < least_step]
        spare = [d for d in without(reversed(layout.register), near) if d.radix == 2]
        spare.sort(key=own.__getitem__)
        crossed = sorted((d for d in layout.warp if d.radix == 2), key=lambda d: (-own[d], d.step))
        traded = {
            old: new
            for old, new in zip(crossed, spare, strict=False)
            if own[old] >= 4 * own[new] and own[old] > WARP
        }
        traded |= {new: old for old, new in traded.items()}
        register, warp = (
            tuple(traded.get(d, d) for d in x) for x in (layout.register, layout.warp)
        )
        return Layout(layout.shape, register, layout.lane, warp)

    def improved(self, tile: Value, layout: Layout) -> Layout:
        """A layout with as many registers, that suits what is about to be done with a tile."""
        leader = self._classes.leader(tile)
        if layout.has_copies:
            return layout
        if here := self._crossed_here(leader):
            needed = self._needed(leader)
        elif self._joins_ways:  # which lie across warps by design
            return layout
        else:
            layout = self._with_quiet_warps(leader, layout)
            needed = here = self._kept_from_warps(leader, layout)
        own = [digit for digit in layout.register if digit.radix == 2]
        entering = [digit for digit in needed[: len(own)] if digit in layout.thread]
        if set(here).isdisjoint(entering):
            return layout
        # A vector's digits come first among the registers, and are the last to leave.
        leaving = without(reversed(own), needed[: len(own)])[: len(entering)]
        swapped = dict(zip(entering, leaving, strict=True))
        threads = [swapped.get(digit, digit) for digit in layout.thread if digit.radix == 2]
        # Warps keep the digits that they have, unless others are crossed less.
        count = len(threads) - LANE_DIGITS
        warp = sorted(
            threads,
            key=lambda d: (
                d in needed,
                bool(self._later(leader, d)),
                d not in layout.warp,
                d.axis,
                -d.step,
            ),
        )
        in_order = all_digits(layout.shape).index
        warp, lane = sorted(warp[:count], key=in_order), sorted(warp[count:], key=in_order)
        odd = [digit for digit in layout.warp if digit.radix > 2]
        register = (*without(layout.register, leaving), *entering)
        kept = layout.warp if set(warp) <= set(layout.warp) else (*warp, *odd)
        return Layout(layout.shape, register, tuple(lane), kept)
