"""When TMA can move a tile, and the boxes that it moves it in."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tile.dtypes import DType, int64
from tile.enums import MemoryOrder
from tile.ir.builder import emit
from tile.ir.core import Value, Values
from tile.lowering.analysis.accesses import access_shape, alignment_cure, is_field
from tile.lowering.analysis.facts import REGULAR_EXTENTS, Facts
from tile.lowering.layouts.digits import Digits, axis_digits, leading, minor_first, span
from tile.lowering.layouts.shared import MAX_BOX_EXTENT, SharedLayout
from tile.lowering.notes import ALIGN_ROWS, Obstacle
from tile.lowering.passes.building import all_of
from tile.lowering.program import SLIDE_STRIDES, VECTOR_BYTES, TensorMapSlot
from tile.lowering.target import Feature, Target
from tile.ops.arrays import Extent, ListItem, SliceArray
from tile.ops.creation import literal
from tile.ops.memory import Load, Store
from tile.ops.pointwise import apply, cast

_MAX_RANK = 5


def box_digits(layout: SharedLayout) -> Digits:
    """The digits within one box: as many as count along one axis after another, from 0."""
    box: Digits = ()
    for axis, run in groupby(layout.digits, lambda digit: None if digit.is_copy else digit.axis):
        digits = tuple(run)
        if axis is None or digits != axis_digits(layout.shape, axis)[: len(digits)]:
            break
        is_panel = not box and layout.swizzle
        box += (
            taken := leading(
                digits, layout.swizzle_bytes // layout.itemsize if is_panel else MAX_BOX_EXTENT
            )
        )
        if taken != digits:
            break
    return box


def box_shape(digits: Digits, rank: int) -> tuple[int, ...]:
    return tuple(span(digit for digit in digits if digit.axis == axis) for axis in range(rank))


class _Source(NamedTuple):
    """An array, as a part of a whole argument or of an item of a list."""

    whole: Value
    slices: list[SliceArray]

    @classmethod
    def of(cls, array: Value) -> _Source:
        slices = []
        while isinstance(array.op, SliceArray):
            slices.append(array.op)
            array = array.op.array
        return cls(array, slices)

    @property
    def argument(self) -> Value:
        return self.whole.op.array if isinstance(self.whole.op, ListItem) else self.whole

    @property
    def sliced_axes(self) -> list[int]:
        return sorted({each.axis for each in self.slices})

    def clipped_axes(self, op: Load | Store) -> list[int]:
        """Those along which a slice may end inside the tile."""
        return [axis for axis in self.sliced_axes if access_shape(op)[axis] > 1]


def _mapped_axes(box: Sequence[int], minor: int, clipped: Sequence[int]) -> list[int]:
    kept = {minor, *clipped} if clipped else range(len(box))
    return [axis for axis, size in enumerate(box) if size > 1 or axis in kept]


def obstacle(
    op: Load | Store, layout: SharedLayout, facts: Facts, target: Target
) -> Obstacle | None:
    """Why TMA cannot move between an array and a tile that lies in `layout`."""
    source, array, minor = _Source.of(op.array), facts.array(op.array), layout.minor_axis
    box, itemsize = box_shape(box_digits(layout), len(layout.shape)), layout.itemsize
    strides = [divisor for axis, divisor in enumerate(array.stride_divisors) if axis != minor]
    clipped, is_store = source.clipped_axes(op), isinstance(op, Store)
    if not target.has(Feature.TMA):
        return Obstacle(f"{target.name} has none")
    if is_field(op.array):
        return Obstacle("the array is a field of records")
    if facts.parameter(source.argument) is None:
        cure = "Choose an index into one array or into a list, not between arrays."
        return Obstacle("the array is chosen by a branch or a loop", cure)
    if op.order is not MemoryOrder.WEAK:
        return Obstacle("the access has a memory order", "Order it by a separate atomic.")
    if not facts.array(source.argument).is_regular:
        cure = "Pass a contiguous copy, or a part of it with extents below 2^30."
        return Obstacle("the array is empty or huge, or has a stride that is not positive", cure)
    rank = len(_mapped_axes(box, minor, clipped)) + len(SLIDE_STRIDES) * bool(clipped)
    if rank > _MAX_RANK or len(clipped) > 1:
        cure = "Use at most 5 axes. In a slice, let the tile span at most 3, and one sliced one."
        return Obstacle(
            "the array has too many axes, or is sliced along several of the tile's", cure
        )
    if is_store and source.argument is not source.whole:
        return Obstacle("the array is an item of a list", "Stack the list into one array.")
    if is_store and source.slices:
        return Obstacle("this is only for the tiles that cross the edge of a slice")
    if array.contiguous_axis != minor or not box_digits(layout):
        return Obstacle("the tile does not run along a contiguous axis", ALIGN_ROWS)
    if (
        min(array.base_divisor, facts[op.offsets[minor]].divisor * itemsize, *strides)
        < VECTOR_BYTES
    ):
        reason = "the array's rows, or the tile in them, do not start at multiples of 16 bytes"
        return Obstacle(reason, alignment_cure(op, facts))
    box_bytes, tile_bytes = (span(x) * itemsize for x in (box_digits(layout), layout.digits))
    if box[minor] * itemsize % VECTOR_BYTES or (
        box_bytes < tile_bytes and box_bytes % layout.alignment
    ):
        cure = "Make its rows multiples of 16 bytes, and their number a multiple of 8."
        return Obstacle("the tile's rows are too short or too few", cure)
    if box[minor] * itemsize < layout.swizzle_bytes:
        cure = "Keep the contiguous axis apart, or give it 128 bytes."
        return Obstacle("a reshape joins the contiguous axis, which is short, with another", cure)
    if (is_store or minor in clipped) and array.extent_divisors[minor] * itemsize < VECTOR_BYTES:
        cure = "Make the length of the rows a multiple of 16 bytes."
        return Obstacle("the array's rows do not end at multiples of 16 bytes", cure)
    # Neither a store nor a slice can leave out the start of a box, so that must be wholly outside.
    shape = box if is_store else layout.shape
    for axis in range(len(box)) if is_store else clipped:
        if facts[op.offsets[axis]].low < 0 and facts[op.offsets[axis]].divisor < shape[axis]:
            cure = "Give the offset as `max(offset, 0)`, or as an index of tiles."
            return Obstacle("the tile may straddle the start of the array", cure)
    return None


def tensor_map(
    op: Load | Store, layout: SharedLayout, facts: Facts, element: DType | None = None
) -> TensorMapSlot:
    """The map between an array and a tile in shared memory."""
    source, digits = _Source.of(op.array), box_digits(layout)
    parameter, rank = facts.parameter(source.argument), len(layout.shape)
    assert parameter is not None
    box, clipped = box_shape(digits, rank), source.clipped_axes(op)
    order = dict.fromkeys([*(d.axis for d in digits), *minor_first(rank, layout.minor_axis)])
    axes = tuple(axis for axis in order if axis in _mapped_axes(box, layout.minor_axis, clipped))
    return TensorMapSlot(
        parameter,
        axes,
        tuple(box[axis] for axis in axes),
        layout.swizzle_bytes,
        element,
        next(iter(clipped), None),
        is_list=source.argument is not source.whole,
    )


def emit_place(op: Load) -> tuple[Value, Values, Values]:
    """A load from a slice in terms of the whole: that, its offsets, and where it is clipped."""
    source, offsets, ends = _Source.of(op.array), list(op.offsets), list[Value]()
    zero = literal(0, int64)

    def extent(array: Value, axis: int) -> Value:
        return cast(emit(Extent(array, axis)), int64)

    # An item that a list does not have is empty, which its first axis shows.
    is_item = source.argument is not source.whole
    for axis in sorted({*source.sliced_axes, *([0] if is_item else [])}):
        start, at, length = zero, offsets[axis], extent(op.array, axis)
        for each in (x for x in source.slices if x.axis == axis):
            skipped = apply("minimum", apply("maximum", each.start, zero), extent(each.array, axis))
            start = apply("add", start, skipped)
        is_inside = apply("greater", length, zero)
        if axis in source.sliced_axes:
            is_inside = all_of([apply("greater_equal", at, zero), apply("less", at, length)])
        outside = literal(REGULAR_EXTENTS, int64)
        offsets[axis] = apply("where", is_inside, apply("add", start, at), outside)
        if axis in source.clipped_axes(op):
            ends.append(apply("add", start, length))
    return source.whole, tuple(offsets), tuple(ends)
