"""Makes the slices of a tile views, where they could not be renamings of its registers.

    x = load(u, (34, 130))               x = fill(u, (34, 130))          in shared memory, unpadded
    y = x * x                       ->   a = x[:-2, 1:-1];  b = x[2:, 1:-1]
    y[:-2, 1:-1] + y[2:, 1:-1]           a * a + b * b

Slices move up through the arithmetic, so no tile with an awkward shape is ever held in registers.
A thread has a patch of neighbours, and reads or computes each of them once. Slices of a load that
do not overlap become loads themselves.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import Dependences, all_regions
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.notes import Notes
from tile.lowering.ops.strided import ToStrided
from tile.lowering.passes.boxes import (
    Box,
    Cutter,
    box_shape,
    is_renaming,
    moves,
    read_box,
    take_box,
    taken_boxes,
    whole,
)
from tile.lowering.passes.carried_boxes import carry_boxes
from tile.lowering.passes.fills import await_fills, emit_fills, loads_of
from tile.lowering.passes.slicing import shifted
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP, Target
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Pointwise
from tile.ops.views import TakeBox
from tile.passes.simplify import simplify

_MOST_CLONES = 1500  # of ops, for each of the boxes that is wanted of them
_MANY_PICKS = 8  # of single elements, such as the weights of a filter
_MOST_NUMBERS = 16
_SHARE_OF_MEMORY = 0.8  # the rest is for moves between layouts, and for padded rows


def view_slices(
    function: Function, specialisation: Specialisation, target: Target, notes: Notes
) -> None:
    if not any(isinstance(op, TakeBox) for op in function.body.walk()):
        return
    carry_boxes(function, specialisation)
    facts = Facts(function, specialisation)
    halos = _Halos(function, facts, int(target.shared_bytes * _SHARE_OF_MEMORY), notes)
    if halos.slices:
        halos.find_demands(function)
        halos.visit(function.body)
        rewrite(function.body, lambda _: None, halos.replaced)
        simplify(function)
        await_fills(function.body)


class _Halos(Cutter):
    def __init__(self, function: Function, facts: Facts, room: int, notes: Notes) -> None:
        super().__init__(taken_boxes(function, facts))
        self.facts, self.room, self.notes = facts, room, notes
        self.free, dependences = free_values(function), Dependences(function)

        def is_awkward(op: Op, box: Box) -> bool:
            x = op.operands[0]
            is_invariant = x.op is not None and dependences.loops(x.op) != dependences.loops(op)
            return (moves(box) and is_invariant) or not all(map(is_renaming, box, x.shape))

        sliced = {op.operands[0] for op, box in self.boxes.items() if is_awkward(op, box)}
        picks = Counter(op.operands[0] for op in self.boxes if op.result.tile_type.size == 1)
        sliced.update(tile for tile, count in picks.items() if count >= _MANY_PICKS)
        self.slices = {op for op in self.boxes if op.operands[0] in sliced}
        loads = (op for op in dependences.region if isinstance(op, Load))
        self.looped = {op.result for op in loads if dependences.loops(op)}
        self.needed: set[Value] = set()  # whole
        self.demands: dict[Value, dict[Box, None]] = defaultdict(dict)
        self.leaves: set[Value] = set()
        self.loads: dict[Value, list[Load | Gather]] = {}
        self.shared: dict[Value, Value] = {}
        self.replaced: dict[Value, Value] = {}

    def find_demands(self, function: Function) -> None:
        self.needed.update(x for region in all_regions(function) for x in region.yields)
        clones = 0
        for op in reversed(list(function.body.walk())):
            is_needed = op.must_stay() or op.regions or not self.needed.isdisjoint(op.results)
            if is_needed and op in self.slices:
                self._demand(op.operands[0], self.boxes[op])
            elif is_needed:
                self.needed.update(op.operands)
            for tile in (x for x in op.results if x in self.demands):
                if isinstance(op, Pointwise) and tile not in self.free:
                    clones += len(self.demands[tile])
                    if is_needed or clones > _MOST_CLONES:
                        self.leaves.add(tile)
                for box in self.demands[tile]:
                    if (sources := self.sources(tile, box)) is not None:
                        for source in sources:
                            self._demand(*source)
                    else:
                        self._keep(tile)

    def _demand(self, tile: Value, box: Box) -> None:
        if box == whole(tile.shape):
            self.needed.add(tile)
        else:
            self.demands[tile][box] = None

    def _keep(self, tile: Value) -> None:
        """A leaf is computed as it was written, unless it can come straight from memory."""
        self.leaves.add(tile)
        if loads := loads_of(tile, self.facts):
            self.loads[tile] = loads
        elif tile.op:
            self.needed.add(tile)
            self.needed.update(tile.op.operands)

    def stops_at(self, tile: Value, box: Box) -> bool:
        return tile in self.leaves or super().stops_at(tile, box)

    def leaf(self, tile: Value, box: Box) -> Value:
        if tile in self.shared and box != whole(tile.shape):
            return read_box(self.shared[tile], box)
        return take_box(tile, box)

    def visit(self, region: Region) -> None:
        ops, region.ops, outer = region.ops, [], self.made
        self.made = dict(outer)
        with appending_to(region.ops) as cursor:
            for tile in (x for x in region.arguments if x in self.demands):
                self._share(tile)
            for op in ops:
                cursor.loc = op.loc
                leaves = [x for x in op.results if x in self.leaves]
                leaves = [x for x in leaves if not self._load_again(x)]
                for inner in op.regions:
                    self.visit(inner)
                region.ops.append(op)
                for tile in leaves:
                    self._share(tile)
                if op in self.slices and op.result in self.needed:
                    self.replaced[op.result] = self.part(op.operands[0], self.boxes[op])
        self.made = outer

    def _takes_room(self, tile: Value) -> bool:
        size = tile_bytes(tile)
        if size > self.room:
            return False
        self.room -= size
        self.notes.add(tile.op, f"a tile of {tile.shape} lies in shared memory, for its slices")
        return True

    def _share(self, tile: Value) -> None:
        if self._takes_room(tile):
            self.shared[tile] = emit(ToStrided(tile))

    def _are_in_lines(self, op: Op | None, boxes: Iterable[Box]) -> bool:
        """Whether boxes of a load run along memory."""
        axis = self.facts.array(op.array).contiguous_axis if isinstance(op, Load) else None
        return axis is not None and all(box[axis].length > 1 for box in boxes)

    def _load_again(self, tile: Value) -> bool:
        """Get the boxes of a tile from memory, if it is not needed in registers anyway."""
        op, boxes = tile.op, self.demands[tile]
        if tile in self.needed:
            return False
        are_tiles = all(not span.shifts and span.step == 1 for box in boxes for span in box)
        sizes = [math.prod(box_shape(box)) for box in boxes]
        are_apart = are_tiles and sum(sizes) <= tile.tile_type.size and min(sizes) >= WARP
        # In a loop, a few numbers are not worth two barriers on every trip.
        are_few = are_tiles and tile in self.looped and tile.tile_type.size <= _MOST_NUMBERS
        if not (are_few or (are_apart and self._are_in_lines(op, boxes))) and self._takes_room(
            tile
        ):
            self.shared[tile] = emit_fills(tile, self.loads[tile], boxes, self.facts)
        elif are_tiles and isinstance(op, Load):
            for box in boxes:
                offsets = shifted(op.offsets, [span.start for span in box])
                self.made[tile, box] = emit(replace(op, offsets=offsets, shape=box_shape(box)))
        return True
