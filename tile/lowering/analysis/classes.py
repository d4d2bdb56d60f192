"""The classes of tiles that share one layout, and the edges along which layouts spread.

Tiles that meet in a pointwise op, a loop or a branch form a class. Views, slices and reductions are
edges between classes, each of which renames digits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tile.ir.core import Function, Op, Value
from tile.ir.types import Shape, TileType
from tile.lowering.analysis.free import Constants, free_values
from tile.lowering.layouts.digits import Renaming, all_digits, invert
from tile.lowering.layouts.views import operand_digits, taken_digits
from tile.lowering.ops.pieces import Join, Piece
from tile.lowering.ops.products import AsPending, Await, Product
from tile.lowering.ops.reductions import AnyOwn
from tile.ops.control import Control
from tile.ops.memory import IndexedAccess
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Reduce, Scan
from tile.ops.repeats import LastOfRepeats
from tile.ops.scattering import ScatterInto
from tile.ops.views import Broadcast, Take, View


class Edge(NamedTuple):
    to: Value
    renaming: Renaming
    is_guess: bool = False  # follow it only if it leaves no thread with more to hold


class Classes:
    def __init__(self, function: Function) -> None:
        self.free, self.constants = free_values(function), Constants()
        self.edges: dict[Value, list[Edge]] = defaultdict(list)  # by the class's leader
        self.taken: dict[Op, Renaming] = {}  # the operand's digits, where the index is constant
        self._leader: dict[Value, Value] = {}
        self.ops = list(function.body.walk())
        for op in self.ops:
            self._unite(op)
        for op in self.ops:
            self._connect(op)

    def needs_layout(self, value: Value) -> bool:
        return isinstance(value.type, TileType) and bool(value.shape) and value not in self.free

    def leader(self, value: Value) -> Value:
        while (leader := self._leader.get(value)) is not None:
            self._leader[value] = self._leader.get(leader, leader)
            value = leader
        return value

    def _join(self, values: Sequence[Value]) -> None:
        leaders = list(dict.fromkeys(self.leader(x) for x in values if self.needs_layout(x)))
        self._leader.update(dict.fromkeys(leaders[1:], *leaders[:1]))

    def _unite(self, op: Op) -> None:
        match op:
            case Pointwise() | IndexedAccess() | LastOfRepeats() | Scan() | AnyOwn():
                self._join([*op.operands, *op.results])
            case ScatterInto():
                self._join([op.base, op.result])
                self._join([op.index, op.update])
            case Reduce():
                self._join(op.tiles)
                self._join(op.results)
            case Product():
                self._join([op.acc, op.result])
            case AsPending():
                self._join([op.x, op.result])
            case Await():
                for pair in zip(op.accumulators, op.results, strict=True):
                    self._join(pair)
            case Control():
                for holders, sources in op.merges():
                    self._join(holders + sources)

    def link(self, source: Value, to: Value, renaming: Renaming, is_guess: bool = False) -> None:
        if self.needs_layout(source) and self.needs_layout(to):
            self.edges[self.leader(source)].append(Edge(to, renaming, is_guess))

    def _connect(self, op: Op) -> None:
        """A large tile decides the layout of one that it is reduced to or stretched from."""
        if isinstance(op, View) and (renaming := operand_digits(op)) is not None:
            self.link(op.result, op.x, renaming)
            if not isinstance(op, Broadcast):
                self.link(op.x, op.result, invert(renaming))
        elif isinstance(op, Piece | Join):
            whole, pieces = (op.x, op.results) if isinstance(op, Piece) else (op.result, op.pieces)
            for piece in pieces:
                self.link(whole, piece, _identity(piece.shape))
                self.link(piece, whole, _identity(piece.shape))
        elif isinstance(op, Reduce):
            kept = all_digits(op.results[0].shape)
            self.link(op.tiles[0], op.results[0], dict(zip(kept, kept, strict=True)))
        elif isinstance(op, Take):
            self.link(op.result, op.index, _identity(op.index.shape))
            self.link(op.index, op.result, _identity(op.index.shape))
            if (index := self.constants[op.index]) is not None:
                index = np.clip(index, 0, op.x.tile_type.size - 1).astype(np.int64)
                renaming = self.taken[op] = taken_digits(index, op.x.shape)
                self.link(op.result, op.x, renaming, is_guess=True)
                self.link(op.x, op.result, invert(renaming), is_guess=True)


def _identity(shape: Shape) -> Renaming:
    return {digit: digit for digit in all_digits(shape)}
