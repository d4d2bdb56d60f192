"""Gives every tile in registers a layout, in one pass and with no repairs afterwards.

Anchors (products first, then memory accesses by size) spread their layouts along the edges between
`classes`, and the first to reach a class wins. Wherever an op then wants another layout than its
operand has, the emitter converts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tile.dtypes import Kind
from tile.ir.core import Function, Op, Value
from tile.ir.types import TileType
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.classes import Classes
from tile.lowering.analysis.crossings import Crossings
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sharing import shared_runs
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Renaming, all_digits, span, without
from tile.lowering.layouts.registers import Layout, across_warps, blocked, patches
from tile.lowering.layouts.shared import SharedLayout
from tile.lowering.ops.memory import BulkStore, JoinedAtomic
from tile.lowering.ops.products import Fragments, Product
from tile.lowering.ops.records import RecordAccess
from tile.lowering.ops.reductions import COMPONENTS, JoinWays
from tile.lowering.ops.rings import WriteSlot
from tile.lowering.ops.shared import FromShared, ToShared, shared_layout
from tile.lowering.ops.strided import Fill, ReadBox
from tile.lowering.program import VECTOR_BYTES
from tile.ops.control import Loop
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.views import Broadcast, View


class Layouts:
    def __init__(self, function: Function, facts: Facts, warps: int) -> None:
        self._classes = classes = Classes(function)
        self.free, self.constants = classes.free, classes.constants
        # Slices whose operand is converted first, so that they only rename its registers.
        self.converted_first: dict[Op, Renaming] = {}
        self._warps = warps
        self._find, self._needs_layout = classes.leader, classes.needs_layout
        self._crossings = Crossings(function, classes)
        self._patched = patched_sizes(classes.ops)
        self._shared_runs = shared_runs(classes.ops, facts)
        self._chosen: dict[Value, Layout] = {}
        self._improved: set[Value] = set()
        self._pinned = dict(_pinned(classes.ops))

        anchors = [anchor for op in classes.ops for anchor in self._anchors(op, facts)]
        anchors.sort(key=lambda anchor: anchor[0], reverse=True)
        for _, value, layout in anchors:
            self._start(value, layout)
        for op in classes.ops:
            if isinstance(op, Broadcast) and (layout_of_parts := self._unpacked(op)):
                self._spread(op.result, layout_of_parts)
        rest = [value for op in classes.ops for value in op.results if self._needs_layout(value)]
        for value in sorted(rest, key=lambda value: value.tile_type.size, reverse=True):
            self._start(value, self._plain(value))

    def __getitem__(self, value: Value) -> Layout:
        """A tile's layout. A free tile has none, and gets a plain one if it is asked for."""
        layout = self._pinned.get(value) or self._chosen.get(self._find(value))
        return layout or blocked(value.shape, self._warps)

    def _plain(self, tile: Value) -> Layout:
        if tile.tile_type.size not in self._patched:
            return blocked(tile.shape, self._warps, *self._shared_runs.get(tile.shape, (None, 1)))
        minor = max(range(len(tile.shape)), key=lambda axis: (tile.shape[axis] > 1, axis))
        # It is not stored as it is, so probably reduced, which few lanes do with few shuffles.
        return patches(tile.shape, self._warps, minor, VECTOR_BYTES // tile.dtype.itemsize, lanes=8)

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
        elif isinstance(op, JoinWays):
            layout = across_warps(op.tiles[0].shape, self._warps, op.axis, COMPONENTS)
            yield (2,), op.tiles[0], layout
        elif isinstance(op, BulkStore):
            yield (2,), op.tile, op.layout
        elif isinstance(op, JoinedAtomic):
            yield (2,), op.result, blocked(op.result.shape, self._warps)
        elif isinstance(op, RecordAccess):
            for tile in filter(self._needs_layout, (*op.results, *op.operands)):
                yield (1, op.records.bytes), tile, op.records.field_layout(tile.shape, self._warps)
        elif isinstance(op, Access) and not isinstance(op, Fill):
            access = pattern(op, facts)
            for tile in filter(self._needs_layout, (*op.results, *op.operands)):
                priority = (1, tile.tile_type.size, access.axis is not None, access.width)
                is_patched = tile.tile_type.size in self._patched
                yield priority, tile, access.layout(self._warps, is_patched)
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

    def _start(self, value: Value, layout: Layout) -> None:
        if self._needs_layout(value) and self._find(value) not in self._chosen:
            better = self._crossings.improved(value, layout)
            self._improved.update([self._find(value)] if better != layout else [])
            self._spread(value, better)

    def is_improved(self, tile: Value) -> bool:
        """Whether its layout was chosen for what is done with it, over one that suits memory."""
        return self._find(tile) in self._improved

    def _spread(self, value: Value, layout: Layout) -> None:
        pending = [(value, layout)]
        while pending:
            value, layout = pending.pop(0)
            if not self._needs_layout(value) or self._find(value) in self._chosen:
                continue
            self._chosen[self._find(value)] = layout
            better = self._crossings.improved(value, layout)
            for to, renaming, is_guess in self._classes.edges[self._find(value)]:
                renamed = layout.renamed(to.shape, renaming)
                if better != layout and to.op and self._crossings.is_slice_of(to.op, value):
                    self.converted_first[to.op] = self._classes.taken[to.op]
                    renamed = better.renamed(to.shape, renaming)
                if (
                    not is_guess
                    or renamed.registers <= 2 * blocked(to.shape, self._warps).registers
                ):
                    pending.append((to, renamed))


def _pinned(ops: Sequence[Op]) -> Iterator[tuple[Value, Layout]]:
    for op in ops:
        if isinstance(op, Product):
            yield op.result, op.layout
        elif isinstance(op, Loop):  # a product may still be in flight, so it cannot be converted
            for holders, (_, updated) in op.merges():
                if isinstance(updated.op, Product):
                    yield from ((holder, updated.op.layout) for holder in holders)


def patched_sizes(ops: Sequence[Op]) -> set[int]:
    """Those of the tiles that are computed from views of shared memory."""
    made = set[Value]()
    for op in ops:
        reads = isinstance(op, Pointwise | View) and not made.isdisjoint(op.operands)
        if isinstance(op, ReadBox) or (reads and not op.result.is_scalar):
            made.add(op.result)
    return {tile.tile_type.size for tile in made}


def along_rows(shared: SharedLayout, warps: int) -> Layout:
    """The layout that moves a shared tile in the widest vectors."""
    return blocked(shared.shape, warps, shared.minor_axis, VECTOR_BYTES // shared.itemsize)
