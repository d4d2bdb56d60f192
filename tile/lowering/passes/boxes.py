"""Computes any box of a tile from boxes of what the tile is made of.

    (a * b)[1:33]  ->  a[1:33] * b[1:33]          x[None, :][:, k]  ->  x[k]

A pass chooses where that stops, and what becomes of the tiles that it stops at.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tile.dtypes import int32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import applied_to
from tile.ir.types import Shape
from tile.lowering.analysis.facts import Facts
from tile.lowering.ops.strided import ReadBox
from tile.lowering.passes.building import coordinates, splat
from tile.ops.creation import Iota, Literal, literal
from tile.ops.pointwise import Pointwise, apply
from tile.ops.views import Broadcast, Permute, Reshape, TakeBox, broadcast, permuted, reshaped


class Span(NamedTuple):
    """A slice of one axis. It starts at `start`, plus multiples of the run-time scalars."""

    start: int
    step: int
    length: int
    shifts: tuple[tuple[int, Value], ...] = ()

    def within(self, outer: Span) -> Span:
        """This slice of the slice `outer`."""
        shifts = outer.shifts + tuple((n * outer.step, x) for n, x in self.shifts)
        step = self.step * outer.step if self.length > 1 else 1
        return Span(outer.start + self.start * outer.step, step, self.length, shifts)

    def emit_shift(self) -> Value:
        total = literal(0, int32)
        for factor, scalar in self.shifts:
            total = apply("add", total, apply("mul", scalar, literal(factor, int32)))
        return total

    def emit_start(self) -> Value:
        return apply("add", self.emit_shift(), literal(self.start, int32))


Box = tuple[Span, ...]
Part = tuple[Value, Box]


def whole(shape: Shape) -> Box:
    return tuple(Span(0, 1, extent) for extent in shape)


def box_shape(box: Box) -> Shape:
    return tuple(span.length for span in box)


def with_span(box: Box, axis: int, span: Span) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def moves(box: Box) -> bool:
    """Whether its place is known only at run time."""
    return any(span.shifts for span in box)


def taken_boxes(function: Function, facts: Facts) -> dict[Op, Box]:
    """The slices that are known to lie inside their tiles, so that nothing is clamped."""

    def span(start: Value, step: int, length: int, extent: int) -> Span | None:
        known, reach = facts[start], step * (length - 1)
        if known.low + min(reach, 0) < 0 or known.high + max(reach, 0) >= extent:
            return None
        step = step if length > 1 else 1
        is_constant = known.low == known.high
        return (
            Span(known.low, step, length) if is_constant else Span(0, step, length, ((1, start),))
        )

    found: dict[Op, Box] = {}
    for op in function.body.walk():
        if isinstance(op, TakeBox):
            spans = list(map(span, op.starts, op.steps, op.result.shape, op.x.shape))
            if all(spans):
                found[op] = tuple(filter(None, spans))
    return found


def _reshaped_box(box: Box, shape: Shape, source: Shape) -> Box | None:
    """The axes that a box cuts must come through the reshape as they are."""
    found = whole(source)
    for axis, span in enumerate(box):
        if span != Span(0, 1, shape[axis]) and shape[axis] > 1:
            wanted = shape[axis], math.prod(shape[axis:])
            same = [k for k, n in enumerate(source) if (n, math.prod(source[k:])) == wanted]
            if not same:
                return None
            found = with_span(found, same[0], span)
    return found


class Cutter:
    """Emits boxes of tiles, each once. A subclass says where to stop, and what to do there."""

    def __init__(self, boxes: dict[Op, Box]) -> None:
        self.boxes = boxes
        self.made: dict[Part, Value] = {}

    def stops_at(self, tile: Value, box: Box) -> bool:
        return box == whole(tile.shape)

    def leaf(self, tile: Value, box: Box) -> Value:
        return take_box(tile, box)

    def sources(self, tile: Value, box: Box) -> list[Part] | None:
        """The parts that a box is computed from, or None for a leaf."""
        if self.stops_at(tile, box):
            return None
        match tile.op:
            case Pointwise() | Iota() as op:
                return [(x, box) for x in op.operands]
            case Broadcast(x):
                spans = zip(box, x.shape, strict=False)
                return [(x, tuple(span if n > 1 else Span(0, 1, 1) for span, n in spans))]
            case Permute(x, axes):
                return [(x, tuple(box[axes.index(axis)] for axis in range(len(axes))))]
            case Reshape(x, shape) if (inner := _reshaped_box(box, shape, x.shape)) is not None:
                return [(x, inner)]
            case TakeBox(x) as op if op in self.boxes:
                return [(x, tuple(map(Span.within, box, self.boxes[op])))]
        return None

    def assemble(self, tile: Value, box: Box, parts: Sequence[Value]) -> Value:
        shape = box_shape(box)
        match tile.op:
            case Pointwise() as op:
                return emit(applied_to(op, parts))
            case Iota():
                return _positions(box[0], shape, 0)
            case Broadcast():
                return broadcast(parts[0], shape)
            case Permute(_, axes):
                return permuted(parts[0], axes)
        return reshaped(parts[0], shape)

    def part(self, tile: Value, box: Box) -> Value:
        pending = [(tile, box)]
        while pending:  # not by recursion: a chain of ops may be long
            wanted = pending[-1]
            parts = None if wanted in self.made else self.sources(*wanted)
            if missing := [each for each in parts or () if each not in self.made]:
                pending += reversed(missing)
            elif pending.pop() not in self.made:
                self.made[wanted] = (
                    self.leaf(*wanted)
                    if parts is None
                    else self.assemble(*wanted, [self.made[each] for each in parts])
                )
        return self.made[tile, box]

    def reach(self, parts: Sequence[Part]) -> tuple[list[Part], list[Part]]:
        """The parts that these would be computed through, and the leaves."""
        inner, leaves, pending = dict[Part, None](), dict[Part, None](), list(parts)
        while pending:
            if (wanted := pending.pop()) not in inner:
                sources = self.sources(*wanted)
                (leaves if sources is None else inner)[wanted] = None
                pending += sources or ()
        return list(inner), list(leaves)


def _positions(span: Span, shape: Shape, axis: int) -> Value:
    along = coordinates(shape, axis)
    along = apply("mul", along, splat(span.step, along))
    return apply("add", along, broadcast(span.emit_start(), shape))


def take_box(tile: Value, box: Box) -> Value:
    """A box of a tile that is in registers."""
    if box == whole(tile.shape):
        return tile
    shape = box_shape(box)
    index = broadcast(literal(0, int32), shape)
    for axis, span in enumerate(box):
        index = apply("mul", index, splat(tile.shape[axis], index))
        index = apply("add", index, _positions(span, shape, axis))
    starts, steps = tuple(span.emit_start() for span in box), tuple(span.step for span in box)
    return emit(TakeBox(tile, index, starts, steps))


def read_box(source: Value, box: Box) -> Value:
    """A box of a tile that is in shared memory."""
    shifts, corner = [span.emit_shift() for span in box], [span.start for span in box]
    for axis, shift in enumerate(shifts):
        if isinstance(shift.op, Literal):
            corner[axis], shifts[axis] = corner[axis] + int(shift.op.number), literal(0, int32)
    steps, shape = tuple(span.step for span in box), box_shape(box)
    return emit(ReadBox(source, tuple(shifts), tuple(corner), steps, shape, shape))
