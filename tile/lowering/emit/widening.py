"""Gives each thread a whole vector of a row that a few neighbouring lanes share.

A product leaves two elements of a row in each of four lanes, and then the next eight likewise.
Swapping those lanes' digits with register digits, by shuffles, puts eight neighbours in one lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tile.dtypes import DType, uint32
from tile.ir.core import Value
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.layouts.digits import Digit, axis_digits, leading, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.target import SECTOR_BYTES


@dataclass(frozen=True)
class Widening:
    """How an access's tiles get from the layout that they have to the one that it moves them in."""

    context: Context
    source: Layout
    axis: int | None = None
    swaps: tuple[tuple[Digit, Digit], ...] = ()  # a lane digit, and a register digit

    @cached_property
    def layout(self) -> Layout:
        other = dict(self.swaps) | {register: lane for lane, register in self.swaps}
        register, lane = (
            tuple(other.get(digit, digit) for digit in digits)
            for digits in (self.source.register, self.source.lane)
        )
        return replace(self.source, register=register, lane=lane)

    def swapped(self, dtype: DType, elements: Sequence[str]) -> list[str]:
        """A tile's elements in the other of the two layouts."""
        writer, result = self.context.writer, list(elements)
        word = self.source.vector(self.axis, 4 // dtype.itemsize)
        for lane, register in self.swaps:
            is_upper, partner = self._is_set(lane), self.context.threads.word(self._bit(lane))
            for group in self.source.groups((*word, register)):
                halves = group[: span(word)], group[span(word) :]
                low, high = (packing.pack(writer, dtype, [result[r] for r in x])[0] for x in halves)
                sent = writer.select(is_upper, "i32", low.name, high.name)
                received = packing.shuffle(writer, uint32, sent, "bfly", partner)
                choices = (received, low.name), (high.name, received)
                for half, choice in zip(halves, choices, strict=True):
                    kept = writer.select(is_upper, "i32", *choice)
                    for r, x in zip(
                        half, packing.unpack(writer, dtype, [kept], len(half)), strict=True
                    ):
                        result[r] = x
        return result

    def first(self, tile: Value, register: int, rises: bool) -> str:
        """An index or a mask at the start of the vector from `register` on, with no shuffle.

        It is the same all along the vector, or `rises` by one, and the thread had a part of it.
        """
        context, type = self.context, llvm_type(tile.dtype)
        if tile in context.layouts.free or not self.swaps:
            return context.element(tile, self.layout, register)
        offsets = self.source.offsets([digit for _, digit in self.swaps])
        choices = [context.element(tile, self.source, register + offset) for offset in offsets]
        for lane, _ in self.swaps:
            pairs = zip(choices[1::2], choices[::2], strict=True)
            choices = [context.writer.select(self._is_set(lane), type, *pair) for pair in pairs]
        if not rises:
            return choices[0]
        lanes = dict(self.swaps)
        own = context.threads.sum(self.source, lambda digit: digit.step * (digit in lanes))
        return (context.threads.word(choices[0], type) - own.to(type)).name

    def _bit(self, lane: Digit) -> int:
        return 1 << self.source.lane.index(lane)

    def _is_set(self, lane: Digit) -> str:
        return (self.context.threads.lane & self._bit(lane)).test("ne", 0)


def widen(context: Context, layout: Layout, axis: int | None, width: int, dtype: DType) -> Widening:
    """Vectors of up to `width`, if without them an instruction moves only a sector of each row."""
    own = layout.vector(axis, width)
    if axis is None or span(own) * dtype.itemsize < 4 or dtype.itemsize > 4:
        return Widening(context, layout)
    shared = layout.run(axis, own + layout.lane)
    if span(shared) * dtype.itemsize > SECTOR_BYTES:
        return Widening(context, layout)
    beyond = axis_digits(layout.shape, axis)[len(shared) :]
    spare = [digit for digit in beyond if digit in layout.register and digit.radix == 2]
    lanes = leading(shared, width)[len(own) :]
    return Widening(context, layout, axis, tuple(zip(lanes, spare, strict=False)))


def side_by_side(context: Context, layout: Layout, axis: int | None) -> Widening:
    """The reverse, for an instruction that takes one word: it gives neighbours to different lanes,
    so that they fill a sector together."""
    if axis is None:
        return Widening(context, layout)
    sector = leading(axis_digits(layout.shape, axis), SECTOR_BYTES // 4)
    spare = [x for x in reversed(layout.lane) if x.radix == 2 and not (x.is_copy or x in sector)]
    own = layout.vector(axis, span(sector))
    return Widening(context, layout, axis, tuple(zip(spare, own, strict=False)))
