"""Along which of its axes each tile is cut into vectors.

Axes that line up in some op form a class. Each op charges a class for what it would lose if the
vectors ran that way, and a tile takes its cheapest axis. Any choice is right; a poor one is slow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tile.ir.core import Function, Op, Value
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu.buffers import lanes_within
from tile.lowering.cpu.fusion import Fusion, is_tile
from tile.ops.control import Control
from tile.ops.matmul import Mma
from tile.ops.memory import Gather, IndexedAccess, Load, Store
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Fold, Reduce
from tile.ops.views import Take

Axis = tuple[Value, int]

# In cycles.
_TRANSPOSED_ELEMENT = 0.2
_SINGLE_ELEMENT = 1.0
_FOLDED_VECTOR = 8.0
_TRIPS = 8  # that a loop is taken to make


class VectorAxes:
    def __init__(self, function: Function, facts: Facts, fusion: Fusion, lanes: int) -> None:
        self._facts, self._fusion, self._lanes = facts, fusion, lanes
        self._parents: dict[Axis, Axis] = {}
        self._charges: list[tuple[Axis, float]] = []
        self._trips = 1
        for op in function.body.walk():
            if op in fusion.position:
                self._trips = _TRIPS ** min(fusion.loops_around(op), 4)
                self._visit(op)
        self._costs: dict[Axis, float] = defaultdict(float)
        for axis, cost in self._charges:
            self._costs[self._class(axis)] += cost

    def __getitem__(self, tile: Value) -> int | None:
        """None for a single element."""
        axes = [axis for axis, extent in enumerate(tile.shape) if extent > 1]
        return min(
            axes[::-1], key=lambda axis: self._costs[self._class((tile, axis))], default=None
        )

    def is_read_by_elements(self, tile: Value) -> bool:
        """Whether its readers' vectors all run along other axes, so that any layout serves."""
        own = {self._class((tile, axis)) for axis in range(len(tile.shape))}
        for reader, *_ in self._fusion.readings[tile]:
            if not isinstance(reader, Pointwise | Fold):
                return False
            whole = reader.tiles[0] if isinstance(reader, Fold) else reader.result
            if (axis := self[whole]) is not None and self._class((whole, axis)) in own:
                return False
        return True

    def _class(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents.get(parent, parent)
        return axis

    def _join(self, first: Axis, second: Axis) -> None:
        """A free tile is computed for each reader, so it ties none of them together."""
        if all(x.shape[k] > 1 and x not in self._fusion.free for x, k in (first, second)):
            self._parents[self._class(first)] = self._class(second)

    def _line_up(self, values: Iterable[Value]) -> None:
        tiles = [each for each in values if is_tile(each) and each not in self._fusion.free]
        for tile in tiles[1:]:
            for axis in range(len(tile.shape)):
                self._join((tile, axis), (tiles[0], axis))

    def _charge(self, tile: Value, axis: int, per_element: float) -> None:
        self._charges.append(((tile, axis), per_element * tile.tile_type.size * self._trips))

    def _prefer(self, tile: Value, axis: int | None, per_element: float) -> None:
        if axis is not None and tile.shape[axis] > 1:
            for other in set(range(len(tile.shape))) - {axis}:
                self._charge(tile, other, per_element)

    def _prefer_rows(self, tile: Value, per_element: float) -> None:
        if is_tile(tile):
            self._prefer(tile, last_long_axis(tile), per_element)

    def _visit(self, op: Op) -> None:
        if renaming := self._fusion.renamings.get(op):
            for axis, source_axis, distance in renaming.steps:
                if abs(distance) == 1:
                    self._join((op.result, axis), (renaming.source, source_axis))
                else:
                    self._charge(op.result, axis, _SINGLE_ELEMENT)
            return
        match op:
            case Pointwise():
                self._line_up([op.result, *op.operands])
                self._charge_idle_lanes(op.result)
            case Control():
                for holders, sources in op.merges():
                    self._line_up(holders + sources)
            case Load() | Store():
                tile = op.result if isinstance(op, Load) else op.tile
                self._prefer(tile, self._facts.array(op.array).contiguous_axis, _TRANSPOSED_ELEMENT)
                self._charge_idle_lanes(tile)
            case IndexedAccess():
                self._visit_indexed(op)
            case Fold():
                self._line_up([*op.tiles, *op.results])
                in_vectors = isinstance(op, Reduce) and op.commutes
                for tile in op.tiles:
                    cost = _FOLDED_VECTOR / tile.shape[op.axis] if in_vectors else _SINGLE_ELEMENT
                    self._charge(tile, op.axis, cost)
                    self._charge_idle_lanes(tile)
            case Mma():  # it rearranges its operands anyway
                self._line_up([op.result, op.acc])
                self._charge_idle_lanes(op.result, op.a.shape[-1])
                for axis in range(len(op.result.shape) - 2):
                    self._charge(op.result, axis, _SINGLE_ELEMENT)
            case Take():
                self._line_up([op.result, op.index])
                self._prefer_rows(op.x, _TRANSPOSED_ELEMENT)
                self._charge_idle_lanes(op.result)
            case _:
                for tile in (*op.operands, *op.results):
                    self._prefer_rows(tile, _TRANSPOSED_ELEMENT)

    def _visit_indexed(self, op: IndexedAccess) -> None:
        tiles = [each for each in (*op.results, *op.operands) if is_tile(each)]
        self._line_up(tiles)
        held = next((each for each in tiles if each not in self._fusion.free), None)
        contiguous = self._facts.array(op.array).contiguous_axis
        if held and not isinstance(op, Gather):
            self._prefer_rows(held, _SINGLE_ELEMENT)
        elif held:
            self._charge_idle_lanes(held)
            runs = self._facts[op.indices[contiguous]].runs if contiguous is not None else ()
            for axis in (axis for axis, run in enumerate(runs) if run.rising > 1):
                self._prefer(held, axis, _SINGLE_ELEMENT)

    def _charge_idle_lanes(self, tile: Value, ops: int = 1) -> None:
        for axis, extent in enumerate(tile.shape):
            vectors = -(-extent // lanes_within(extent, self._lanes))
            self._charge(tile, axis, ops * (vectors / extent - 1 / self._lanes))


def last_long_axis(tile: Value) -> int | None:
    """The axis along which the elements follow each other in row-major order."""
    return max((axis for axis, extent in enumerate(tile.shape) if extent > 1), default=None)
