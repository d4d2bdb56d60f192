"""Moves rows of narrow elements in whole vectors, though they start at any address.

Each row gets a place in shared memory that is misaligned just as the row is. Aligned chunks then
go between the two memories as vectors, and threads take or leave their elements one by one:

    global   . . a b | c d e f | g h i j | k . . .      The chunks at the two ends move element by
    shared   _ _ a b | c d e f | g h i j | k _ _ _      element, so no other byte is ever touched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tile.lowering.emit import packing
from tile.lowering.emit.context import Context
from tile.lowering.emit.words import Word
from tile.lowering.layouts.digits import Digits, along
from tile.lowering.layouts.patterns import Pattern
from tile.lowering.layouts.registers import Layout, blocked
from tile.lowering.program import VECTOR_BYTES
from tile.ops.memory import Load, Store


class _Row(NamedTuple):
    """Positions in a row count bytes from the start of its first chunk."""

    in_global: Word
    in_shared: Word
    skew: Word  # the position of the tile's first element
    start: Word  # from here
    stop: Word  # to here, the row is inside the array

    @property
    def end_chunks(self) -> list[Word]:
        return [self.start & -VECTOR_BYTES, self.stop & -VECTOR_BYTES]


class _Piece(NamedTuple):
    """A chunk or one element, at `offset` bytes from each of the two addresses."""

    in_global: Word
    in_shared: Word
    offset: int
    elements: int
    is_inside: str
    is_staged: str  # whether this thread fills its place in shared memory


class Realigner:
    def __init__(self, context: Context, op: Load | Store, access: Pattern) -> None:
        assert access.axis is not None
        self._context, self._op, self._dtype = context, op, op.array.dtype
        self._shape, self._axis = access.shape, access.axis
        self._length = self._shape[self._axis] * self._dtype.itemsize
        self._count = VECTOR_BYTES // self._dtype.itemsize  # the elements of a chunk
        self._rows = self._with_columns(1)
        size = math.prod(self._rows) * (self._length + VECTOR_BYTES)
        self._buffer = context.threads.memory.scratch(size, VECTOR_BYTES)

    def load(self, layout: Layout, padding: str, space: str) -> list[str]:
        threads, dtype = self._context.threads, self._dtype

        def read(pieces: Iterable[_Piece]) -> list[tuple[_Piece, list[str]]]:
            return [
                (
                    x,
                    packing.load(
                        space,
                        x.in_global,
                        x.offset,
                        dtype,
                        x.elements,
                        x.is_inside,
                        [padding] * x.elements,
                    ),
                )
                for x in pieces
            ]

        def stage(loaded: list[tuple[_Piece, list[str]]]) -> None:
            for x, elements in loaded:
                packing.store("shared", x.in_shared, x.offset, dtype, elements, x.is_staged)

        chunks = read(self._chunks())
        threads.touch(self._buffer, writes=True)
        self._at_the_ends(lambda pieces: stage(read(pieces)))  # while the chunks are on their way
        stage(chunks)
        threads.touch(self._buffer, writes=False)
        return [packing.load("shared", *place, dtype, 1)[0] for place in self._elements(layout)]

    def store(self, layout: Layout, elements: Sequence[str], space: str) -> None:
        threads, dtype = self._context.threads, self._dtype

        def write(pieces: Iterable[_Piece]) -> None:
            staged = [
                (x, packing.load("shared", x.in_shared, x.offset, dtype, x.elements))
                for x in pieces
            ]
            for x, values in staged:
                packing.store(space, x.in_global, x.offset, dtype, values, x.is_inside)

        threads.touch(self._buffer, writes=True)
        for place, element in zip(self._elements(layout), elements, strict=True):
            packing.store("shared", *place, dtype, [element], threads.is_owner(layout))
        threads.touch(self._buffer, writes=False)
        write(self._chunks())
        self._at_the_ends(write)

    def _with_columns(self, count: int) -> tuple[int, ...]:
        return (*self._shape[: self._axis], count, *self._shape[self._axis + 1 :])

    def _elements(self, layout: Layout) -> Iterator[tuple[Word, int]]:
        """Where in shared memory each of a thread's elements lies."""
        for row, own, offset in self._walk(layout, ()):
            yield row.in_shared + row.skew + own, offset

    def _chunks(self) -> Iterator[_Piece]:
        """This thread's share of the chunks that no end of a row can cut."""
        threads, all_of = self._context.threads, self._context.writer.all_of
        layout = blocked(self._shape, threads.warps, self._axis, self._count, shrinks=False)
        is_owner = threads.is_owner(layout)
        for row, own, offset in self._walk(layout, layout.vector(self._axis, self._count)):
            first, last = (chunk - own for chunk in row.end_chunks)
            yield _Piece(
                row.in_global + own.to("i64"),
                row.in_shared + own,
                offset,
                self._count,
                all_of(is_owner, first < offset, last > offset),
                all_of(is_owner, first.test("ne", offset), last.test("ne", offset)),
            )

    def _at_the_ends(self, move: Callable[[Iterable[_Piece]], None]) -> None:
        """Move the elements of the other chunks. Most warps have none, and skip the code."""
        threads, writer = self._context.threads, self._context.writer
        layout = blocked(self._with_columns(self._count), threads.warps, self._axis)

        def pieces() -> Iterator[_Piece]:
            for row, own, offset in self._walk(layout, ()):
                chunks = row.end_chunks
                if isinstance(self._op, Load):  # padding may reach into the chunk that skew adds
                    chunks.append(own.like(self._length))
                for position in (chunk + own + offset for chunk in chunks):
                    is_inside = writer.all_of(position >= row.start, position < row.stop)
                    in_global = row.in_global + position.to("i64")
                    yield _Piece(in_global, row.in_shared + position, 0, 1, is_inside, "true")

        writer.branch(threads.is_owner(layout), lambda: move(pieces()))

    def _walk(self, layout: Layout, digits: Digits) -> Iterator[tuple[_Row, Word, int]]:
        """For each vector: its row, and its column in bytes as the thread's part and a constant."""
        itemsize, rows = self._dtype.itemsize, dict[tuple[int, ...], _Row]()
        own = self._context.threads.sum(layout, along(self._axis)) * itemsize
        for group in layout.groups(digits):
            at = layout.coordinates[group[0]]
            key = (*at[: self._axis], 0, *at[self._axis + 1 :])
            if key not in rows:
                rows[key] = self._row(layout, key)
            yield rows[key], own, at[self._axis] * itemsize

    def _row(self, layout: Layout, at: tuple[int, ...]) -> _Row:
        context, op, itemsize = self._context, self._op, self._dtype.itemsize
        address, extents, strides = context.arrays[op.array]
        number, tests = context.threads.word(0), []
        for axis, rows in enumerate(self._rows):
            index = context.word(op.offsets[axis])
            if axis != self._axis:
                coordinate = context.threads.sum(layout, along(axis)) + at[axis]
                index, number = index + coordinate.to("i64"), number * rows + coordinate
                tests.append(index.test("ult", extents[axis]))
            address += index * strides[axis]

        skew = address.to("i32") & (VECTOR_BYTES - 1)
        start, stop = skew, skew + self._length
        if op.check_bounds:
            offset, columns = context.word(op.offsets[self._axis]), self._shape[self._axis]
            extent = extents[self._axis]
            before, inside = (
                (n - offset).clamp(0, columns).to("i32") for n in (offset.like(0), extent)
            )
            if context.facts[op.offsets[self._axis]].low < 0:
                start += before * itemsize
            stop = inside * itemsize + skew
            stop = stop.where(context.writer.all_of(*tests), start)
        in_shared = self._buffer.address.word + number * (self._length + VECTOR_BYTES)
        return _Row(address & -VECTOR_BYTES, in_shared, skew, start, stop)
