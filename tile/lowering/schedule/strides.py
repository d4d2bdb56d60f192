"""Chooses the strides of the tiles whose boxes are views, by what their reads would cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tile.ir.core import Function, Value
from tile.ir.types import Shape
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import minor_first
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.strided import Strides
from tile.lowering.ops.strided import NewStrided, ReadBox, ToStrided
from tile.lowering.program import VECTOR_BYTES

_WEIGHT_OF_WRITES = 0.25  # reads are often in a loop
_MOST_WASTE = 1.15  # of large tiles' memory, to avoid conflicts between banks
_SMALL_BYTES = 8192


def choose_strides(function: Function, facts: Facts, layouts: Layouts) -> dict[Value, Strides]:
    readers: dict[Value, list[ReadBox]] = defaultdict(list)
    for op in function.body.walk():
        if isinstance(op, ReadBox):
            readers[op.source].append(op)

    def cost(tile: NewStrided | ToStrided, strides: Strides) -> float:
        vectors: dict[tuple[Layout, Strides, int, object], set[int]] = defaultdict(set)
        for op in readers[tile.result]:
            box, layout = strides.box(op.corner, op.steps), layouts[op.result]
            size = box.vector_bytes(layout, shift_divisor(op, strides, facts))
            key = layout, box._replace(origin=0), size, op.shifts
            vectors[key].update(offset // size for offset in box.offsets(layout))
        total = sum(len(x) * box.passes(held, size) for (held, box, size, _), x in vectors.items())
        if isinstance(tile, ToStrided):
            layout = layouts[tile.x]
            count = len(written_vectors(strides, layout)[0])
            passes = strides.passes(layout, count * strides.itemsize)
            return total + _WEIGHT_OF_WRITES * passes * layout.registers / count
        return total

    chosen = {}
    for op in function.body.walk():
        if isinstance(op, NewStrided | ToStrided):
            candidates = list(dict.fromkeys(_candidates(op)))
            most = max(min(each.size for each in candidates) * _MOST_WASTE, _SMALL_BYTES)
            costs = {each: cost(op, each) for each in candidates if each.size <= most}
            chosen[op.result] = _with_margins(min(costs, key=costs.__getitem__), readers[op.result])
    return chosen


def shift_divisor(op: ReadBox, strides: Strides, facts: Facts) -> int:
    pairs = zip(op.shifts, strides.steps, strict=True)
    return math.gcd(*(facts[shift].divisor * step for shift, step in pairs))


def written_vectors(strides: Strides, layout: Layout) -> list[list[int]]:
    """A thread's registers, in the groups that are written at once."""
    minor = min(range(len(layout.shape)), key=lambda a: (layout.shape[a] == 1, strides.steps[a]))
    offsets, limit = strides.offsets(layout), strides.vector_bytes(layout) // strides.itemsize
    while True:
        groups = layout.groups(layout.vector(minor, limit))
        if all(offsets[group[0]] % (len(group) * strides.itemsize) == 0 for group in groups):
            return groups
        limit //= 2


def _candidates(op: NewStrided | ToStrided) -> Iterator[Strides]:
    itemsize = op.result.dtype.itemsize
    per_vector = VECTOR_BYTES // itemsize
    if isinstance(op, NewStrided):
        shape, minors, width, lead = op.shape, [op.minor], op.width, -op.phase % per_vector
    else:
        shape, width, lead = op.x.shape, 1, 0
        minors = [axis for axis in minor_first(len(shape), None) if shape[axis] > 1] or [0]
    for minor in minors:
        dense = _round_up(shape[minor] + lead % width, width)
        aligned = _round_up(dense, per_vector)
        for row in (dense, aligned, aligned + per_vector, dense + width):
            yield _laid_out(shape, minor, row, lead, itemsize)


def _laid_out(shape: Shape, minor: int, row: int, lead: int, itemsize: int) -> Strides:
    steps, size = [0] * len(shape), itemsize
    for axis in minor_first(len(shape), minor):
        steps[axis] = size
        size *= row if axis == minor else shape[axis]
    return Strides(itemsize, tuple(steps), lead * itemsize, size + lead * itemsize)


def _with_margins(strides: Strides, readers: Sequence[ReadBox]) -> Strides:
    """The elements that pad a box are read too, and may hold anything."""
    below = above = 0
    for op in readers:
        steps = strides.box(op.corner, op.steps).steps
        extra = [
            (n - real) * step for n, real, step in zip(op.shape, op.lengths, steps, strict=True)
        ]
        below = max(below, _round_up(-sum(n for n in extra if n < 0), VECTOR_BYTES))
        above = max(above, sum(n for n in extra if n > 0))
    size = _round_up(below + strides.size + above, VECTOR_BYTES)
    return strides._replace(origin=strides.origin + below, size=size)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
