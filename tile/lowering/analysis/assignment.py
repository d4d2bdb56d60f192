"""Gives every tile in registers a layout, in one pass and with no repairs afterwards.

Tiles that meet in a pointwise op, a loop or a branch form a class with one layout. Views and
reductions are edges between classes. Anchors (products first, then memory accesses by size) spread
their layouts along the edges, and the first to reach a class wins. Wherever an op then wants
another layout than its operand has, the emitter converts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tile.dtypes import Kind
from tile.ir.core import Function, Op, Value
from tile.ir.types import Shape, TileType
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import Constants, free_values
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Renaming, all_digits, invert, span, without
from tile.lowering.layouts.registers import Layout, blocked
from tile.lowering.layouts.shared import SharedLayout
from tile.lowering.layouts.views import operand_digits, taken_digits
from tile.lowering.ops.memory import BulkStore
from tile.lowering.ops.pieces import Join, Piece
from tile.lowering.ops.products import AsPending, Await, Fragments, Product
from tile.lowering.ops.records import RecordAccess
from tile.lowering.ops.rings import WriteSlot
from tile.lowering.ops.shared import FromShared, ToShared, shared_layout
from tile.lowering.program import VECTOR_BYTES
from tile.ops.control import Control, Loop
from tile.ops.memory import Access, IndexedAccess
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Reduce, Scan
from tile.ops.repeats import LastOfRepeats
from tile.ops.views import Broadcast, Take, View


class _Edge(NamedTuple):
    to: Value
    renaming: Renaming
    is_guess: bool = False  # follow it only if it leaves no thread with more to hold


class Layouts:
    def __init__(self, function: Function, facts: Facts, warps: int) -> None:
        self.free = free_values(function)
        self.constants = Constants()
        self._warps = warps
        self._leader: dict[Value, Value] = {}
        self._edges: dict[Value, list[_Edge]] = defaultdict(list)
        self._chosen: dict[Value, Layout] = {}
        self._pinned: dict[Value, Layout] = {}

        ops = list(function.body.walk())
        for op in ops:
            self._unite(op)
        for op in ops:
            self._connect(op)
        anchors = [anchor for op in ops for anchor in self._anchors(op, facts)]
        anchors.sort(key=lambda anchor: anchor[0], reverse=True)
        for _, value, layout in anchors:
            self._spread(value, layout)
        for op in ops:
            if isinstance(op, Broadcast) and (layout_of_parts := self._unpacked(op)):
                self._spread(op.result, layout_of_parts)
        rest = [value for op in ops for value in op.results if self._needs_layout(value)]
        for value in sorted(rest, key=lambda value: value.tile_type.size, reverse=True):
            self._spread(value, blocked(value.shape, warps))

    def __getitem__(self, value: Value) -> Layout:
        """A tile's layout. A free tile has none, and gets a plain one if it is asked for."""
        layout = self._pinned.get(value) or self._chosen.get(self._find(value))
        return layout or blocked(value.shape, self._warps)

    def _needs_layout(self, value: Value) -> bool:
        return isinstance(value.type, TileType) and bool(value.shape) and value not in self.free

    def _find(self, value: Value) -> Value:
        while (leader := self._leader.get(value)) is not None:
            self._leader[value] = self._leader.get(leader, leader)
            value = leader
        return value

    def _join(self, values: Sequence[Value]) -> None:
        leaders = list(dict.fromkeys(self._find(x) for x in values if self._needs_layout(x)))
        self._leader.update(dict.fromkeys(leaders[1:], *leaders[:1]))

    def _unite(self, op: Op) -> None:
        match op:
            case Pointwise() | IndexedAccess() | LastOfRepeats() | Scan():
                self._join([*op.operands, *op.results])
            case Reduce():
                self._join(op.tiles)
                self._join(op.results)
            case Product():
                self._join([op.acc, op.result])
                self._pinned[op.result] = op.layout
            case AsPending():
                self._join([op.x, op.result])
            case Await():
                for pair in zip(op.accumulators, op.results, strict=True):
                    self._join(pair)
            case Control():
                for holders, sources in op.merges():
                    self._join(holders + sources)
        if isinstance(op, Loop):  # a product may still be in flight, so it cannot be converted
            for holders, (_, updated) in op.merges():
                if isinstance(updated.op, Product):
                    self._pinned.update(dict.fromkeys(holders, updated.op.layout))

    def _link(self, source: Value, to: Value, renaming: Renaming, is_guess: bool = False) -> None:
        if self._needs_layout(source) and self._needs_layout(to):
            self._edges[self._find(source)].append(_Edge(to, renaming, is_guess))

    def _connect(self, op: Op) -> None:
        """A large tile decides the layout of one that it is reduced to or stretched from."""
        if isinstance(op, View) and (renaming := operand_digits(op)) is not None:
            self._link(op.result, op.x, renaming)
            if not isinstance(op, Broadcast):
                self._link(op.x, op.result, invert(renaming))
        elif isinstance(op, Piece | Join):
            whole, pieces = (op.x, op.results) if isinstance(op, Piece) else (op.result, op.pieces)
            for piece in pieces:
                self._link(whole, piece, _identity(piece.shape))
                self._link(piece, whole, _identity(piece.shape))
        elif isinstance(op, Reduce):
            kept = all_digits(op.results[0].shape)
            self._link(op.tiles[0], op.results[0], dict(zip(kept, kept, strict=True)))
        elif isinstance(op, Take):
            self._link(op.result, op.index, _identity(op.index.shape))
            self._link(op.index, op.result, _identity(op.index.shape))
            if (index := self.constants[op.index]) is not None:
                index = np.clip(index, 0, op.x.tile_type.size - 1).astype(np.int64)
                renaming = taken_digits(index, op.x.shape)
                self._link(op.result, op.x, renaming, is_guess=True)
                self._link(op.x, op.result, invert(renaming), is_guess=True)

    def _anchors(self, op: Op, facts: Facts) -> Iterator[tuple[tuple[int, ...], Value, Layout]]:
        """The layouts that an op would like for its tiles, each with a priority."""
        if isinstance(op, Product):
            yield (3, op.result.tile_type.size), op.result, op.layout
            if isinstance(op.a.type, TileType):
                yield (2,), op.a, products.left_operand(op.layout, op.a.shape, op.a.dtype.itemsize)
            if isinstance(op.b.type, TileType) and op.has_own_operands:
                yield (2,), op.b, products.right_operand(op.layout, op.b.shape, op.b.dtype.itemsize)
        elif isinstance(op, Fragments):
            yield (3, 0), op.result, op.layout
        elif isinstance(op, BulkStore):
            yield (2,), op.tile, op.layout
        elif isinstance(op, RecordAccess):
            for tile in filter(self._needs_layout, (*op.results, *op.operands)):
                yield (1, op.records.bytes), tile, op.records.field_layout(tile.shape, self._warps)
        elif isinstance(op, Access):
            access = pattern(op, facts)
            for tile in filter(self._needs_layout, (*op.results, *op.operands)):
                priority = (1, tile.tile_type.size, access.axis is not None, access.width)
                yield priority, tile, access.layout(self._warps)
        elif isinstance(op, FromShared | ToShared | WriteSlot):
            other = op.destination if isinstance(op, WriteSlot) else op.result
            tile, shared = (other, op.x) if isinstance(op, FromShared) else (op.x, other)
            layout = along_rows(shared_layout(shared), self._warps)
            yield (1, tile.tile_type.size, True, VECTOR_BYTES // tile.dtype.itemsize), tile, layout

    def _unpacked(self, op: Broadcast) -> Layout | None:
        """Integers stretched a little, as they are to be cut into fields, stay in their threads."""
        source = self._chosen.get(self._find(op.x))
        if source is None or source.has_copies or op.x.dtype.kind not in Kind.INTEGER:
            return None
        added = without(all_digits(op.shape), all_digits(op.x.shape))
        if span(added) > op.x.dtype.bitwidth // 2:
            return None
        return Layout(op.shape, added + source.register, source.lane, source.warp)

    def _spread(self, value: Value, layout: Layout) -> None:
        pending = [(value, layout)]
        while pending:
            value, layout = pending.pop(0)
            if not self._needs_layout(value) or self._find(value) in self._chosen:
                continue
            self._chosen[self._find(value)] = layout
            for edge in self._edges[self._find(value)]:
                renamed = layout.renamed(edge.to.shape, edge.renaming)
                if (
                    not edge.is_guess
                    or renamed.registers <= 2 * blocked(edge.to.shape, self._warps).registers
                ):
                    pending.append((edge.to, renamed))


def along_rows(shared: SharedLayout, warps: int) -> Layout:
    """The layout that moves a shared tile in the widest vectors."""
    return blocked(shared.shape, warps, shared.minor_axis, VECTOR_BYTES // shared.itemsize)


def _identity(shape: Shape) -> Renaming:
    return {digit: digit for digit in all_digits(shape)}
