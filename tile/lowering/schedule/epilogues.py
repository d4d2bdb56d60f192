"""Stores a product's result in pieces, each computed just before it leaves.

    store(c, at, f(acc, load(d, at)))   ->   store(c, at + p, f(acc[p], load(d, at + p))), each p

The arithmetic then overlaps the writing of earlier pieces, only one piece's inputs are ever in
registers, and those inputs are small enough to come through the slots that the operands used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tile.enums import MemoryOrder
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import tile_registers
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.digits import Digits, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.pieces import Join, Piecewise
from tile.lowering.ops.products import Complete, Product
from tile.lowering.passes.slicing import (
    Cut,
    Slicer,
    are_topmost,
    cuts,
    exclusive_makers,
    piece_corner,
    shifted,
)
from tile.lowering.program import Specialisation
from tile.lowering.target import WARP
from tile.ops.memory import Access, Load, Store
from tile.ops.pointwise import Pointwise
from tile.ops.views import Permute
from tile.passes.dead_code import remove_dead_code

_PIECE_REGISTERS = 32


def split_epilogues(function: Function, facts: Facts, warps: int) -> None:
    dependences, uses = Dependences(function), use_counts(function.body)
    stores = [
        op
        for op in dependences.region
        if type(op) is Store
        if any(
            isinstance(x, Product) for x in dependences.needed_for([op.tile], ignores_control=True)
        )
    ]
    if not stores:
        return
    layouts = Layouts(function, facts, warps)
    plans: dict[Op, tuple[Digits, set[Op]]] = {}
    for op in stores:
        if op.order is MemoryOrder.WEAK and (digits := _piece_digits(layouts[op.tile])):
            makers = exclusive_makers(dependences.region[op], op, [op.tile], uses)
            plans[op] = digits, makers - _unsafe_reads(op, makers, facts, layouts[op.tile])

    def split(op: Op) -> Sequence[Value] | None:
        if op not in plans or not isinstance(op, Store):
            return None
        digits, makers = plans[op]
        with new_region() as body:
            for cut in cuts(digits):
                slicer = Slicer(lambda x: x in makers or not layouts.free.isdisjoint(x.results))
                offsets = shifted(op.offsets, piece_corner(op.tile.shape, cut))
                append(replace(op, offsets=offsets, tile=slicer.piece(op.tile, cut)))
        return append(Piecewise(body)).results

    rewrite(function.body, split)
    remove_dead_code(function)


def split_updates(function: Function, specialisation: Specialisation, warps: int) -> None:
    """Load in parts what joins a large result that stays. The whole would not fit beside it."""
    dependences, uses = Dependences(function), use_counts(function.body)
    room, updates = tile_registers(warps) * warps * WARP * 4, dict[Op, set[Op]]()

    def is_result(tile: Value) -> bool:
        needed = dependences.needed_for([tile], ignores_control=True)
        return any(isinstance(op, Product) for op in needed)

    for op, region in dependences.region.items():
        if isinstance(op, Pointwise) and 2 * tile_bytes(op.result) > room:
            loaded = [x for x in op.operands if not is_result(x)]
            makers = exclusive_makers(region, op, loaded, uses)
            size = sum(tile_bytes(x.result) for x in makers if isinstance(x, Load))
            if len(loaded) < len(op.operands) and size + tile_bytes(op.result) > room:
                updates[op] = makers
    if not updates:
        return
    layouts = Layouts(function, Facts(function, specialisation), warps)

    def split(op: Op) -> Sequence[Value] | None:
        if op not in updates:
            return None
        digits: Digits = ()
        size = tile_bytes(op.result)
        for digit in _piece_digits(layouts[op.result]):
            if size + size // span(digits) > room:
                digits += (digit,)

        def joined(cut: Cut) -> Value:
            if len(cut) == len(digits):
                piece = Slicer(lambda x: x is op or x in updates[op]).piece(op.result, cut)
                append(Complete((piece,)))
                return piece
            digit = digits[len(cut)]
            pieces = tuple(joined((*cut, (digit, n))) for n in range(digit.radix))
            return emit(Join(pieces, digit.axis))

        return [joined(())] if digits else None

    rewrite(function.body, split)
    remove_dead_code(function)


def _piece_digits(layout: Layout) -> Digits:
    """The last of a thread's registers, as far as they are whole ends of axes."""
    digits: Digits = ()
    for digit in reversed(layout.register):
        more = (*digits, digit)
        if layout.registers < span(more) * _PIECE_REGISTERS or not are_topmost(more, layout.shape):
            break
        digits = more
    return digits


def _unsafe_reads(store: Store, makers: set[Op], facts: Facts, layout: Layout) -> set[Op]:
    """Those that could see what an earlier piece wrote. A tile's own old value cannot, if
    each element is read only by the thread that writes it."""
    is_moved = layout.has_copies or any(isinstance(op, Permute) for op in makers)

    def is_own_place(op: Access) -> bool:
        place = isinstance(op, Load) and (op.array, op.offsets, op.shape)
        return place == (store.array, store.offsets, store.tile.shape) and not is_moved

    groups = facts.groups(store.array)
    reads = (op for op in makers if isinstance(op, Access) and groups & facts.groups(op.array))
    return {op for op in reads if not is_own_place(op)}
