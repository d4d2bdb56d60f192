"""What a `Recipe` means. Each rule takes integers, or the terms of generated code.

An *operand* is what a parameter gets: an array, or the bits of a scalar.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, assert_never

from tile.lowering.program import (
    SLIDE_STRIDES,
    TENSOR_MAP_ALIGNMENT,
    AddressSlot,
    ArrayFacts,
    ExtentSlot,
    GridSlot,
    Recipe,
    ScalarFacts,
    ScalarSlot,
    Slot,
    StrideSlot,
    TensorMapSlot,
)
from tile.runtime.binding.facts import is_large_grid, is_regular, overlap, span
from tile.runtime.driver import TensorMap
from tile.runtime.terms import Number, Strided, least

_LONGEST_SLIDE = 1 << 30  # of a clipped map; the kernel keeps it within the array


class Inputs(NamedTuple):
    operands: Sequence[Any]
    grid: Sequence[Number]  # the user's


def conditions(recipe: Recipe, inputs: Inputs) -> Iterator[Number]:
    """All of these hold if the program is right for a launch with no lists."""
    arrays = []
    for parameter, operand in zip(recipe.parameters, inputs.operands, strict=True):
        if isinstance(parameter.facts, ScalarFacts):
            yield from _scalar_conditions(parameter.facts, operand)
        else:
            yield from _array_conditions(parameter.facts, operand)
            arrays.append((parameter.facts.alias_group, parameter.is_written, operand))
    if len({group for group, _, _ in arrays}) > 1:
        spans = [(group, is_written, span(array)) for group, is_written, array in arrays]
        for first, second in itertools.combinations(spans, 2):
            if first[0] != second[0] and (first[1] or second[1]):
                yield overlap(first[2], second[2]) == 0
    if not recipe.persistent:
        yield is_large_grid(inputs.grid) == 0


def _multiples(values: Sequence[Number], divisors: Sequence[int]) -> Iterator[Number]:
    for value, divisor in zip(values, divisors, strict=True):
        if divisor > 1:
            yield (value & (divisor - 1)) == 0


def _scalar_conditions(facts: ScalarFacts, value: Number) -> Iterator[Number]:
    yield from _multiples([value], [facts.divisor])
    if facts.is_positive:
        yield value == 1 if facts.is_one else value > 0


def _array_conditions(facts: ArrayFacts, array: Strided) -> Iterator[Number]:
    yield from _multiples([array.address], [facts.base_divisor])
    yield from _multiples(array.strides, facts.stride_divisors)
    yield from _multiples(array.shape, facts.extent_divisors)
    if facts.contiguous_axis is not None:
        yield array.strides[facts.contiguous_axis] == array.itemsize
    if facts.is_regular:
        yield is_regular(array)


def launched_grid(recipe: Recipe, grid: Sequence[Number], resident: Number) -> tuple[Number, ...]:
    """`resident` is how many blocks the card holds at once."""
    size = recipe.blocks_in_cluster
    if recipe.neighbours:
        boxes = ((extent + n - 1) // n for extent, n in zip(grid, recipe.neighbours, strict=True))
        return least(math.prod(boxes), resident // size) * size, 1, 1
    if size > 1:  # the driver refuses too many, unless they wrap
        first, *rest = (math.prod(grid), 1, 1) if recipe.persistent else grid
        return least(first * size, 2**31), *rest
    if not recipe.persistent:
        return tuple(grid)
    total = math.prod(grid)
    return total if recipe.blocks_may_wait else least(total, resident), 1, 1


def slot_offsets(recipe: Recipe) -> tuple[tuple[int, ...], int]:
    """Where each slot starts among the packed parameters, and the size of them all."""
    offsets, end = [], 0
    for slot in recipe.slots:
        offsets.append(end + -end % min(slot.size, TENSOR_MAP_ALIGNMENT))
        end = offsets[-1] + slot.size
    return tuple(offsets), end + -end % 8


def slot_value(slot: Slot, inputs: Inputs) -> Number | TensorMap:
    """A number, of which the slot takes the lowest bytes, or a map to encode."""
    operands = inputs.operands
    match slot:
        case GridSlot():
            return inputs.grid[slot.axis]
        case ScalarSlot():
            return operands[slot.parameter]
        case AddressSlot():
            return operands[slot.parameter].address
        case ExtentSlot():
            return operands[slot.parameter].shape[slot.axis]
        case StrideSlot():
            return operands[slot.parameter].strides[slot.axis]
        case TensorMapSlot():
            return tensor_map(slot, operands[slot.parameter])
        case _:
            assert_never(slot)


def tensor_map(slot: TensorMapSlot, array: Strided) -> TensorMap:
    box = slot.box
    extents = [array.shape[axis] for axis in slot.axes]
    strides = [array.strides[axis] for axis in slot.axes]
    if slot.clipped_axis is not None:
        place = slot.axes.index(slot.clipped_axis)
        extents[place], box = box[place], (*box, 1, 1)
        extents += _LONGEST_SLIDE, _LONGEST_SLIDE
        strides += SLIDE_STRIDES
    return TensorMap(
        array.address,
        array.itemsize,
        tuple(extents),
        tuple(strides[1:]),
        box,
        slot.swizzle_bytes,
        slot.element.name if slot.element else "",
    )
