"""When TMA can move a tile, and the boxes that it moves it in."""

from __future__ import annotations

from tile.dtypes import DType
from tile.enums import MemoryOrder
from tile.ir.types import Shape
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import Digits, leading, minor_first, span
from tile.lowering.layouts.shared import (
    BANK_BYTES,
    MAX_BOX_EXTENT,
    SWIZZLE_ROWS,
    SharedLayout,
    panel_box,
)
from tile.lowering.program import VECTOR_BYTES, TensorMapSlot
from tile.lowering.target import Target
from tile.ops.memory import Load, Store

_MAX_RANK = 5


def box_digits(layout: SharedLayout) -> Digits:
    """The digits within one box: a panel, or as many of its rows as a box may have."""
    across, down = panel_box(layout.shape, layout.itemsize, layout.minor_axis)
    return across + leading(down, MAX_BOX_EXTENT)


def extents(digits: Digits, rank: int) -> Shape:
    return tuple(span(digit for digit in digits if digit.axis == axis) for axis in range(rank))


def obstacle(op: Load | Store, layout: SharedLayout, facts: Facts, target: Target) -> str | None:
    """Why TMA cannot move between an array and a tile in `layout`, which `panels` made."""
    array, minor, itemsize = facts.array(op.array), layout.minor_axis, layout.itemsize
    box = extents(box_digits(layout), len(layout.shape))
    strides = [divisor for axis, divisor in enumerate(array.stride_divisors) if axis != minor]
    box_bytes = span(box_digits(layout)) * itemsize
    if not target.is_hopper:
        return f"{target.name} has none"
    if facts.parameter(op.array) is None:
        return "the array is made inside the kernel"
    if op.order is not MemoryOrder.WEAK:
        return "the access has a memory order"
    if not array.is_regular or len(box) > _MAX_RANK:
        return "the array is empty or huge, has a stride that is not positive, or has over 5 axes"
    if array.contiguous_axis != minor:
        return "the tile does not run along a contiguous axis"
    if (
        min(array.base_divisor, facts[op.offsets[minor]].divisor * itemsize, *strides)
        < VECTOR_BYTES
    ):
        return "the array's rows, or the tile in them, do not start at multiples of 16 bytes"
    period = SWIZZLE_ROWS * layout.swizzle_bytes or BANK_BYTES
    if box[minor] * itemsize < VECTOR_BYTES or (box_bytes < layout.bytes and box_bytes % period):
        return "the tile's rows are too short or too few"
    if isinstance(op, Store):
        if array.extent_divisors[minor] * itemsize < VECTOR_BYTES:
            return "the array's rows do not end at multiples of 16 bytes"
        # A store may not start at a negative coordinate, so such a box must be wholly outside.
        if any(
            facts[at].low < 0 and facts[at].divisor < n
            for at, n in zip(op.offsets, box, strict=True)
        ):
            return "the tile may straddle the start of the array"
    return None


def tensor_map(op: Load | Store, layout: SharedLayout, facts: Facts, dtype: DType) -> TensorMapSlot:
    """The map between an array and a tile of `dtype` in shared memory."""
    parameter, minor = facts.parameter(op.array), layout.minor_axis
    assert parameter is not None
    axes = minor_first(len(layout.shape), minor)
    box = extents(box_digits(layout), len(axes))
    return TensorMapSlot(
        parameter,
        tuple(axes),
        tuple(box[a] for a in axes),
        layout.swizzle_bytes,
        dtype is not op.array.dtype,
    )
