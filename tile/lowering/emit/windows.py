"""Passes a tile through shared memory a window at a time, where only a larger card holds it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tile.dtypes import DType
from tile.lowering.emit import packing
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.layouts.digits import row_major
from tile.lowering.layouts.registers import Layout
from tile.lowering.target import MOST_SHARED_BYTES


def needs_windows(threads: Threads, size: int) -> bool:
    """Also if it would only just fit, since barriers and other tiles need room beside it."""
    return threads.target.shared_bytes * 7 // 8 < size <= MOST_SHARED_BYTES


def flat_indices(threads: Threads, layout: Layout) -> list[Word]:
    """Where each of a thread's elements lies in the row-major tile."""
    first = threads.sum(layout, row_major(layout.shape))
    return [first + int(offset) for offset in layout.elements[0]]


def pick_in_windows(
    threads: Threads, dtype: DType, elements: Sequence[str], source: Layout, wanted: Iterable[Word]
) -> list[str]:
    """The elements at the `wanted` flat indices."""
    writer, length = threads.writer, threads.target.shared_bytes // 2 // dtype.itemsize
    buffer = threads.memory.scratch(length * dtype.itemsize, dtype.itemsize)
    held, wanted, owner = flat_indices(threads, source), list(wanted), threads.is_owner(source)

    def place(index: Word, start: int) -> tuple[Word, str]:
        within = index - start
        return buffer.address.word + within * dtype.itemsize, within.test("ult", length)

    results = [elements[0]] * len(wanted)
    for start in range(0, int(source.elements.max()) + 1, length):
        threads.touch(buffer, writes=True)
        for index, element in zip(held, elements, strict=True):
            address, is_in = place(index, start)
            packing.store("shared", address, 0, dtype, [element], writer.all_of(is_in, owner))
        threads.touch(buffer, writes=False)
        for i, index in enumerate(wanted):
            address, is_in = place(index, start)
            (results[i],) = packing.load("shared", address, 0, dtype, 1, is_in, [results[i]])
    return results
