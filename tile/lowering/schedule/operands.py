"""Puts each product's operands where its engine wants them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import axis_digits, invert
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, SharedLayout, panels
from tile.lowering.layouts.views import operand_digits
from tile.lowering.notes import SMALLER_TILES, Notes
from tile.lowering.ops.pieces import Piece
from tile.lowering.ops.products import Engine, Product, is_asynchronous
from tile.lowering.ops.rings import (
    CONSUMER,
    Copier,
    Publish,
    Receive,
    Reserve,
    Ring,
    SlotTile,
    WriteSlot,
)
from tile.lowering.ops.shared import FromShared, SharedType, SharedView, ToShared, shared_layout
from tile.lowering.schedule.budget import Budget
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.views import Permute, Reshape, View


class _Place(NamedTuple):
    member: Value
    layout: SharedLayout
    offset: int


def place_operands(
    function: Function, facts: Facts, warps: int, budget: Budget, notes: Notes
) -> list[Ring]:
    """Give the rings that this adds, through which the consumers pass tiles to each other."""
    placer = _Placer(function, facts, warps, budget, notes)
    rewrite(function.body, placer.place_both)
    # An operand that does not change in the loop is written once, where it is made.
    for (value, _), op in placer.invariant.items():
        assert value.op is not None
        ops, op.loc = placer.dependences.region[value.op].ops, value.op.loc
        ops.insert(ops.index(value.op) + 1, op)
    return placer.rings


class _Placer:
    def __init__(
        self, function: Function, facts: Facts, warps: int, budget: Budget, notes: Notes
    ) -> None:
        self.facts, self.budget, self.notes = facts, budget, notes
        self.dependences, self.layouts = Dependences(function), Layouts(function, facts, warps)
        self.invariant: dict[tuple[Value, SharedLayout], ToShared] = {}
        self.rings: list[Ring] = []

    def place_both(self, op: Op) -> Sequence[Value] | None:
        if isinstance(op, Product):
            op.a, op.b = self.place(op, op.a, is_left=True), self.place(op, op.b, is_left=False)
        return None

    def place(self, op: Product, value: Value, is_left: bool) -> Value:
        k_axis, loops = len(value.shape) - (1 if is_left else 2), self.dependences.loops
        place = _in_ring(value)
        if place and _can_read(op.engine, place.layout, k_axis):
            if isinstance(source := place.member.op, SlotTile):
                source.ring.feeds_wgmma |= is_asynchronous(op)
            return emit(SharedView(*place))
        is_invariant = value.op in self.dependences.region and loops(value.op) != loops(op)
        if op.has_own_operands and not is_left and not is_invariant:
            return value
        if is_left and op.engine is not Engine.SCALAR and not is_invariant:
            wanted = products.left_operand(op.layout, value.shape, value.dtype.itemsize)
            is_from_product = place is None and value not in self.layouts.free
            if not is_from_product or self.layouts[value].warp == wanted.warp:
                return value
        layout = panels(value.shape, value.dtype.itemsize, _natural_axis(value, self.facts, k_axis))
        if not _can_read(op.engine, layout, k_axis):
            layout = panels(value.shape, value.dtype.itemsize, k_axis)
        self._explain(op, "left" if is_left else "right", place, k_axis)
        if is_invariant:
            if (value, layout) not in self.invariant:
                self.invariant[value, layout] = ToShared(value, layout)
                self.budget.take(layout.bytes)
            return self.invariant[value, layout].result
        if is_asynchronous(op) and loops(op):
            if self.budget.offer(2 * layout.bytes):
                return self._through_ring(value, layout)
            text = "the warps meet before they write the operand: there is no room for a second one"
            self.notes.add(op, text, SMALLER_TILES)
        return emit(ToShared(value, layout))

    def _explain(self, op: Product, side: str, place: _Place | None, k_axis: int) -> None:
        is_across = place and place.layout.itemsize != 2 and place.layout.minor_axis != k_axis
        cure = "Unless it is 16-bit, its array must be contiguous along K." if is_across else ""
        self.notes.add(op, f"the {side} operand goes through registers to shared memory", cure)

    def _through_ring(self, value: Value, layout: SharedLayout) -> Value:
        """With two slots, no warp waits for the others to be done with the trip before."""
        size = -(-layout.bytes // SWIZZLE_PERIOD) * SWIZZLE_PERIOD
        name, type = f"operand ring {len(self.rings)}", SharedType(value.dtype, layout)
        ring = Ring(name, size, SWIZZLE_PERIOD, frozenset([Copier.PLAIN]), CONSUMER, least_slots=2)
        ring.feeds_wgmma = True
        self.rings.append(ring)
        slot = emit(Reserve(ring))
        append(WriteSlot(value, emit(SlotTile(slot, ring, 0, type)), ring))
        append(Publish(slot, ring))
        return emit(SlotTile(emit(Receive(ring)), ring, 0, type))


def _in_ring(value: Value) -> _Place | None:
    """If a tile is a ring's member, or a view or a piece of one: where it lies in that."""
    op = value.op
    if isinstance(op, FromShared):
        return _Place(op.x, shared_layout(op.x), 0)
    if not isinstance(op, Permute | Reshape | Piece) or not (whole := _in_ring(op.x)):
        return None
    if isinstance(op, Piece):
        layout, offset = whole.layout.piece(op.shape), whole.layout.offset(op.corner)
        is_dense = not any(digit.is_copy for digit in layout.digits)
        if is_dense and offset % SWIZZLE_PERIOD == 0:
            return _Place(whole.member, layout, whole.offset + offset)
    elif (renaming := operand_digits(op)) is not None:
        return whole._replace(layout=whole.layout.renamed(value.shape, invert(renaming)))
    return None


def _can_read(engine: Engine, layout: SharedLayout, k_axis: int) -> bool:
    """`wgmma` needs swizzled panels of the matrix, contiguous along K unless the data is 16-bit."""
    if engine is not Engine.WARPGROUP:
        return True
    rank, minor = len(layout.shape), layout.minor_axis
    if not layout.swizzle or minor < rank - 2 or (minor != k_axis and layout.itemsize != 2):
        return False
    matrix = len(axis_digits(layout.shape, rank - 1) + axis_digits(layout.shape, rank - 2))
    expected = panels(layout.shape, layout.itemsize, minor)
    return (layout.digits[:matrix], layout.swizzle) == (expected.digits[:matrix], expected.swizzle)


def _natural_axis(value: Value, facts: Facts, default: int) -> int:
    """The axis of a computed tile along which its main source is contiguous."""
    renamings = []
    while isinstance(value.op, Pointwise | View):
        if isinstance(value.op, View):
            renamings.append(invert(operand_digits(value.op) or {}))
        value = max(value.op.operands, key=_is_full_size)
    axis = None
    if isinstance(value.op, FromShared):
        axis = shared_layout(value.op.x).minor_axis
    elif isinstance(value.op, Access):
        axis = pattern(value.op, facts).axis
    elif isinstance(value.op, Product):
        axis = len(value.shape) - 1
    digits = () if axis is None or not value.shape else axis_digits(value.shape, axis)[:1]
    for renaming in reversed(renamings):
        digits = tuple(renaming[digit] for digit in digits if digit in renaming)
    return digits[0].axis if digits else default


def _is_full_size(value: Value) -> bool:
    return not isinstance(value.op, View) or value.op.x.tile_type.size == value.tile_type.size
