"""Emits the copies of loaded tiles straight to shared memory.

Each thread keeps the same few vectors of a row, and walks down the rows in a loop:

    threads   0  1  2  0  1  2       A vector whose elements are neighbours inside the array moves
              3  4  5  3  4  5       whole. Any other goes element by element.
              0  1  2  0  1  2
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tile.lowering.analysis.free import is_zero
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import InFlight, Use
from tile.lowering.emit.strided import buffer_of
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import minor_first
from tile.lowering.ops.strided import AwaitFills, Fill, NewStrided
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import CACHE_LINE_BYTES, WARP, Feature

_LEAST_ASYNC_BYTES = 4
_PER_LINE = CACHE_LINE_BYTES // VECTOR_BYTES
_PER_COLUMN, _PER_ROW, _PER_VECTOR = 12, 20, 4  # instructions


class _Column(NamedTuple):
    """One of a thread's vectors of each row."""

    target: Word  # its place in the first row, in shared memory
    exists: str
    is_whole: str
    distances: list[Word]  # of its elements from the start of the array's row, in bytes
    are_inside: list[str]
    size: Word  # of its part that is inside, if the fill is aligned


def _threads_across(vectors: int, rows: int, threads: int, vector_bytes: int) -> int:
    def cost(across: int) -> float:
        each, trips = -(-vectors // across), -(-rows // (threads // across))
        scatter = max(1, CACHE_LINE_BYTES / (across * vector_bytes)) if each > 1 else 1
        return each * _PER_COLUMN + trips * (_PER_ROW + each * _PER_VECTOR) * scatter

    # Eight lanes make one request for whole vectors, which should be for one cache line.
    unit = _PER_LINE if vector_bytes == VECTOR_BYTES and vectors >= _PER_LINE else 1
    least = -(-vectors // threads)
    return min((-(-vectors // (each * unit)) * unit for each in range(least, least + 4)), key=cost)


class _Filler:
    def __init__(self, op: Fill, context: Context) -> None:
        room = op.destination.op
        assert isinstance(room, NewStrided)
        self.op, self.context, self.writer, self.dtype = op, context, context.writer, room.dtype
        # Each element of a vector that may be cut takes code of its own.
        self.minor, self.width = room.minor, room.width if op.is_aligned else min(room.width, 4)
        self.strides, self.array = context.strides[op.destination], context.arrays[op.array]
        self.start = op.corner[room.minor] - (op.corner[room.minor] - room.phase) % self.width
        self.counts = list(op.shape)  # of vectors along the minor axis
        end = op.corner[room.minor] + op.shape[room.minor]
        self.counts[room.minor] = len(range(self.start, end, self.width))
        # Short lines, such as the fields of records, make up a row together.
        axes, size = minor_first(len(op.shape), room.minor), self.width * room.dtype.itemsize
        is_short = self.counts[room.minor] * size < CACHE_LINE_BYTES and len(axes) > 2
        self.column_axes, self.row_axes = axes[: 1 + is_short], axes[1 + is_short :]
        self.vectors = math.prod(self.counts[axis] for axis in self.column_axes)
        # The vectors before the first whole cache line go last.
        is_lined = size == VECTOR_BYTES and self.counts[room.minor] >= _PER_LINE
        self.early = (room.phase - self.start) // self.width % _PER_LINE if is_lined else 0

    def coordinates(self, number: Word, axes: list[int]) -> dict[int, Word]:
        found = {}
        for axis in axes:
            along = number if axis == axes[-1] else number % self.counts[axis]
            is_minor = axis == self.minor
            found[axis] = (
                along * self.width + self.start if is_minor else along + self.op.corner[axis]
            )
            number //= self.counts[axis]
        return found

    def in_shared(self, coordinates: dict[int, Word], first: Word) -> Word:
        return sum((at * self.strides.steps[axis] for axis, at in coordinates.items()), first)

    def in_array(self, coordinates: dict[int, Word], first: Word) -> tuple[Word, str]:
        places = self.places(coordinates)
        address = sum((at * self.array.strides[axis] for axis, (at, _) in places.items()), first)
        return address, self.writer.all_of(*(is_inside for _, is_inside in places.values()))

    def places(self, coordinates: dict[int, Word]) -> dict[int, tuple[Word, str]]:
        """Along some axes, the position in the array, and whether that is inside."""
        context, region = self.context, self.op.places
        for axis, argument in enumerate(region.arguments):
            context.define(argument, [coordinates[axis].name if axis in coordinates else "0"])
        context.run(region)
        found = {axis: context.word(region.yields[axis]) for axis in coordinates}
        return {axis: (at, at.test("ult", self.array.extents[axis])) for axis, at in found.items()}

    def column(self, number: Word, exists: str, address: Word) -> _Column:
        others = self.coordinates(number, self.column_axes)
        target, first = self.in_shared(others, address), others.pop(self.minor)
        line, has_line = self.in_array(others, self.context.threads.word(0, "i64"))
        places = [self.places({self.minor: first + i})[self.minor] for i in range(self.width)]
        positions = [position for position, _ in places]
        are_inside = [self.writer.all_of(has_line, is_inside) for _, is_inside in places]
        follow = (at.equals(positions[0] + i) for i, at in enumerate(positions) if i)
        is_aligned = (positions[0] & self.width - 1).equals(0)
        is_whole = self.writer.all_of(are_inside[0], are_inside[-1])
        if not self.op.is_aligned:
            is_whole = self.writer.all_of(is_whole, is_aligned, *follow)
        count = first.like(self.width)
        if self.context.facts.array(self.op.array).extent_divisors[self.minor] % self.width:
            count = (self.array.extents[self.minor] - positions[0]).clamp(0, self.width).to("i32")
        size = (count * self.dtype.itemsize).where(are_inside[0], 0)
        distances = [line + at * self.array.strides[self.minor] for at in positions]
        return _Column(target, exists, is_whole, distances, are_inside, size)

    def is_asynchronous(self, count: int) -> bool:
        is_wide = count * self.dtype.itemsize >= _LEAST_ASYNC_BYTES
        return is_wide and self.context.target.has(Feature.ASYNC_COPY)

    def pads_itself(self, count: int) -> bool:
        return is_zero(self.op.padding) and self.is_asynchronous(count)

    def copy(
        self, target: Word, source: Word, count: int, when: str, read: Word | None = None
    ) -> None:
        """If only so many bytes are `read`, the rest become zeros."""
        size = count * self.dtype.itemsize
        if self.is_asynchronous(count):
            # Through L1, which measures a tenth quicker for rows that start inside cache lines.
            text = f"cp.async.ca.shared.global [$0], [$1], {size}"
            sizes = [read] if read else []
            self.writer.ptx(
                f"{text}, $2;" if read else f"{text};", target, source, *sizes, when=when
            )
        else:
            unread = ["zeroinitializer"] * count
            elements = packing.load("global", source, 0, self.dtype, count, when, unread)
            packing.store("shared", target, 0, self.dtype, elements, when)

    def by_elements(self, target: Word, source: Word, is_inside: str, column: _Column) -> None:
        writer, itemsize, exists = self.writer, self.dtype.itemsize, column.exists
        for i, distance in enumerate(column.distances):
            own, is_read = target + i * itemsize, writer.all_of(is_inside, column.are_inside[i])
            if self.pads_itself(1):
                self.copy(own, source + distance, 1, exists, own.like(itemsize).where(is_read, 0))
                continue
            is_padded = writer.all_of(exists, writer.pure(f"xor i1 {is_read}, true"))
            self.copy(own, source + distance, 1, writer.all_of(exists, is_read))
            padding = self.context.scalar(self.op.padding)
            packing.store("shared", own, 0, self.dtype, [padding], is_padded)

    def row(self, number: Word, columns: Sequence[_Column]) -> None:
        writer, coordinates = self.writer, self.coordinates(number, self.row_axes)
        source, is_inside = self.in_array(coordinates, self.array.base)
        for column in columns:
            target = column.target + self.in_shared(coordinates, number.like(0))
            slowly = partial(self.by_elements, target, source, is_inside, column)
            whole = partial(self.copy, target, source + column.distances[0], self.width)
            if self.width == 1:
                slowly()
            elif self.op.is_aligned and self.pads_itself(self.width):
                whole(column.exists, column.size.where(is_inside, 0))
            else:
                when = writer.all_of(is_inside, column.is_whole, column.exists)
                writer.branch(when, partial(whole, "true"), slowly)

    def run(self, address: Word) -> None:
        threads, size = self.context.threads, self.width * self.dtype.itemsize
        rows = math.prod(self.counts[axis] for axis in self.row_axes)
        across = _threads_across(self.vectors, rows, threads.warps * WARP, size)
        down, thread = min(rows, threads.warps * WARP // across), threads.warp * WARP + threads.lane
        own, top = thread % across, thread // across

        def column(ahead: int) -> _Column:
            exists = own < self.vectors - ahead if ahead + across > self.vectors else "true"
            number = own + (ahead + self.early)
            if ahead + across + self.early > self.vectors and self.early:
                number = number.where(number < self.vectors, number - self.vectors)
            return self.column(number, exists, address + self.strides.origin)

        def walk() -> None:
            columns = list(map(column, range(0, self.vectors, across)))

            def trip(carried: list[str]) -> tuple[str, list[str]]:
                number = top.like(carried[0])
                self.row(number, columns)
                return number + down < rows, [(number + down).name]

            if down == rows:
                self.row(top, columns)
            else:
                self.writer.repeat([Typed("i32", top.name)], trip)

        self.writer.branch(top < down, walk)


def _uses(op: Fill, context: Context) -> list[Use]:
    """The fills of one tile write different bytes of it."""
    written = Use(buffer_of(context, op.destination), writes=True, peers=op.destination.op)
    return [Use(context.facts.groups(op.array), writes=False), written]


@emit_op.register
def _new_strided(op: NewStrided, context: Context) -> None:
    context.threads.announce(Use(buffer_of(context, op.result), writes=True, peers=op))


@emit_op.register
def _fill(op: Fill, context: Context) -> None:
    for use in _uses(op, context):
        context.threads.announce(use)
    _Filler(op, context).run(buffer_of(context, op.destination).address.word)


@emit_op.register
def _await_fills(op: AwaitFills, context: Context) -> None:
    if context.target.has(Feature.ASYNC_COPY):
        context.writer.ptx("cp.async.wait_all;")
    for fill in context.dependences.region:
        if isinstance(fill, Fill) and fill.destination in op.tiles:
            for use in _uses(fill, context):
                context.threads.record(InFlight(use))
