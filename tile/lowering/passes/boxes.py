"""Computes any box of a tile from boxes of what the tile is made of.

    (a * b)[1:33]  ->  a[1:33] * b[1:33]          x[None, :][:, k]  ->  x[k]

A pass chooses where that stops, and what becomes of the tiles that it stops at.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tile.dtypes import int32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import applied_to
from tile.ir.types import Shape
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import Constants
from tile.lowering.layouts.digits import binary_part
from tile.lowering.ops.strided import ReadBox
from tile.lowering.passes.building import coordinates, is_call, splat
from tile.ops.creation import Iota, Literal, literal
from tile.ops.pointwise import Elementwise, Pointwise, apply
from tile.ops.rounding import NumpyArray
from tile.ops.views import Broadcast, Permute, Reshape, Take, TakeBox, broadcast, permuted, reshaped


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

    def places(self) -> list[int]:
        return [self.start + i * self.step for i in range(self.length)]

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


def is_renaming(span: Span, extent: int) -> bool:
    """Whether a slice only fixes some digits of its axis, or reverses them."""
    reach = abs(span.step) * span.length
    if span.length == 1 or reach == extent == span.length:
        return True
    is_binary = binary_part(abs(span.step)) == abs(span.step)
    if reach == extent or abs(span.step) > 1:
        return is_binary and reach == extent
    first = min(span.start, span.start + span.step * (span.length - 1))
    return not span.shifts and binary_part(reach) == reach and first % reach == extent % reach == 0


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


def _box_at(index: NumpyArray, shape: Shape) -> Box | None:
    """The box of a tile of this shape that a flat index picks, if it picks one."""
    if index.ndim != len(shape) or index.min() < 0 or index.max() >= math.prod(shape):
        return None
    box = []
    for axis, along in enumerate(np.unravel_index(index, shape)):
        line = np.moveaxis(along, axis, -1)
        first, *others = map(int, line.reshape(-1, line.shape[-1])[0])
        box.append(span := Span(first, others[0] - first if others else 1, len(others) + 1))
        if not span.step or (line != span.places()).any():
            return None
    return tuple(box)


class Cutter:
    """Emits boxes of tiles, each once. A subclass says where to stop, and what to do there."""

    def __init__(self, boxes: dict[Op, Box]) -> None:
        self.boxes, self.constants = boxes, Constants()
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
            case Elementwise(inputs=(condition, *arms)) if is_call(tile, "where") and (
                (known := self._known(condition, box)) is not None and known.all() == known.any()
            ):
                return [(arms[not known.any()], box)]  # as where tiles were joined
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
            case Take(x, index) if (known := self._known(index, box)) is not None:
                found = _box_at(known, x.shape)  # as a roll is, away from its seam
                return [(x, found)] if found else None
        return None

    def _known(self, tile: Value, box: Box) -> NumpyArray | None:
        items = None if moves(box) else self.constants[tile]
        return None if items is None else items[np.ix_(*(span.places() for span in box))]

    def assemble(self, tile: Value, box: Box, parts: Sequence[Value]) -> Value:
        shape = box_shape(box)
        match tile.op:
            case Pointwise() as op if len(parts) == len(op.operands):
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
