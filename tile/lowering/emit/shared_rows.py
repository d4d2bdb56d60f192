"""Addresses the rows of a gather once each, although several lanes read every row.

Where a row takes some arithmetic to find, as a pixel of a convolution does, each of those lanes
finds another row. They then hand the addresses round by shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator

from tile.dtypes import int64
from tile.lowering.emit import packing
from tile.lowering.emit.addresses import Vector, indexed_place
from tile.lowering.emit.context import Context
from tile.lowering.emit.widening import Widening
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import Digits, place_values, sums
from tile.lowering.layouts.registers import Layout
from tile.ops.memory import IndexedAccess

_LEAST_INDICES = 2  # one is quicker to compute than to shuffle


def row_vectors(
    context: Context, op: IndexedAccess, layout: Layout, digits: Digits
) -> Iterator[Vector] | None:
    """As `indexed_vectors`, or None if the lanes have too little to share."""
    if not digits:
        return None
    axis, threads, writer = digits[0].axis, context.threads, context.writer
    shared = [
        place
        for place, index in enumerate(op.indices)
        if index in context.layouts.free
        and context.facts[index].runs[axis].equal >= layout.shape[axis]
    ]
    lanes = [digit for digit in layout.lane if digit.axis == axis and not digit.is_copy]
    rows = [digit for digit in layout.register if digit.axis != axis and digit.radix == 2]
    swaps = tuple(zip(lanes, rows, strict=False))
    if len(shared) < _LEAST_INDICES or not swaps:
        return None

    own, finders = Widening(context, layout), Widening(context, layout, axis, swaps)
    others = [place for place in range(len(op.indices)) if place not in shared]
    bit_of = {row: 1 << layout.lane.index(lane) for lane, row in swaps}
    first_lane = threads.lane & ~sum(bit_of.values())
    finder = sums(layout.register, lambda digit: bit_of.get(digit, 0))
    row_place = place_values(finders.layout.register)
    found = sums(layout.register, lambda digit: row_place(digit) * (digit.axis != axis))

    def vector(group: list[int]) -> Vector:
        base, lane = context.arrays[op.array].base, int(finder[group[0]])
        row, is_inside = indexed_place(op, finders, int(found[group[0]]), shared, base)
        inside = writer.once(("ballot", is_inside), lambda: ballot(is_inside))
        row = row.like(packing.shuffle(writer, int64, row.name, "idx", first_lane | lane))
        address, is_in_row = indexed_place(op, own, group[0], others, row)
        conditions = (
            own.first(op.mask, group[0], False),
            ((threads.word(inside) >> first_lane) & (1 << lane)).test("ne", 0),
            is_in_row,
        )
        return Vector(group, address, 0, writer.all_of(*conditions))

    def ballot(condition: str) -> str:
        text = "vote.sync.ballot.b32 $0, $1, -1;"
        return writer.ptx(text, Typed("i1", condition), outputs=["i32"])[0]

    return map(vector, layout.groups(digits))
