"""Emits reductions and scans, one digit of the axis at a time.

A digit in registers is folded within each thread, and one in lanes by a shuffle. Digits in warps
are first brought into registers, by an ordinary conversion.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tile.dtypes import int32, uint32
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import convert
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import Digit, Digits, all_digits, axis_digits, place_values, sums
from tile.lowering.layouts.registers import Layout
from tile.lowering.target import Feature
from tile.ops.pointwise import Elementwise
from tile.ops.reductions import Fold, Reduce, Scan

Item = tuple[str, ...]  # one element of each of the tiles that are folded together


class _Folder:
    """The partial results of a fold, and the layout of the digits not yet folded."""

    def __init__(self, op: Fold, context: Context) -> None:
        self.op, self.context = op, context
        self.layout = context.held_layout(op.tiles[0])
        tiles = [context.tile(tile, self.layout) for tile in op.tiles]
        self.items: list[Item] = list(zip(*tiles, strict=True))

    def combine(self, earlier: Item, later: Item) -> Item:
        region = self.op.combine
        for argument, element in zip(region.arguments, earlier + later, strict=True):
            self.context.define(argument, [element])
        self.context.run(region)
        return tuple(map(self.context.scalar, region.yields))

    def select(self, condition: str, yes: Item, no: Item) -> Item:
        columns = zip(self.op.tiles, yes, no, strict=True)
        return tuple(
            self.context.writer.select(condition, llvm_type(t.dtype), a, b) for t, a, b in columns
        )

    def collect(self, digits: Digits) -> None:
        """Bring digits of warps into registers."""
        threads, target = self.context.threads, self.layout.collecting(digits)
        columns = zip(self.op.tiles, zip(*self.items, strict=True), strict=True)
        tiles = [
            convert(threads, tile.dtype, column, self.layout, target) for tile, column in columns
        ]
        self.items, self.layout = list(zip(*tiles, strict=True)), target

    def split(self, digit: Digit, keeps_order: bool) -> list[Sequence[Item]]:
        """Drop a digit, and give for each remaining register the items at all its values."""
        if digit in self.layout.warp:
            self.collect((digit,))
        layout, self.layout = self.layout, self.layout.dropping([digit])
        if digit in layout.register:
            return [
                [self.items[register] for register in group] for group in layout.groups([digit])
            ]
        threads = self.context.threads
        bit = threads.word(1 << layout.lane.index(digit))
        is_first = (threads.lane & bit).equals(0)
        pairs: list[Sequence[Item]] = []
        for mine in self.items:
            columns = zip(self.op.tiles, mine, strict=True)
            other = tuple(
                packing.shuffle(threads.writer, t.dtype, x, "bfly", bit) for t, x in columns
            )
            if keeps_order:
                mine, other = self.select(is_first, mine, other), self.select(is_first, other, mine)
            pairs.append((mine, other))
        return pairs

    def reduce_lanes(self, instruction: str) -> None:
        """Fold all the digits of the lanes in one step."""
        writer, digits = self.context.writer, self.layout.lane
        text = f"redux.sync.{instruction} $0, $1, -1;"
        self.items = [(*writer.ptx(text, Typed("i32", x), outputs=["i32"]),) for (x,) in self.items]
        self.layout = self.layout.dropping(digits)

    def define_results(self, items: Sequence[Item], layout: Layout) -> None:
        for result, elements in zip(self.op.results, zip(*items, strict=True), strict=True):
            self.context.define(result, elements, layout)


def _redux_instruction(op: Reduce) -> str | None:
    """What a warp has for this fold of 32-bit integers, if anything."""
    (result, *others), arguments = op.combine.yields, op.combine.arguments
    if others or result.dtype not in (int32, uint32) or not isinstance(result.op, Elementwise):
        return None
    if set(result.op.inputs) != set(arguments) or not op.commutes:
        return None
    sign = "s32" if result.dtype is int32 else "u32"
    instructions = {"add": f"add.{sign}", "minimum": f"min.{sign}", "maximum": f"max.{sign}"}
    instructions |= {f"bitwise_{name}": f"{name}.b32" for name in ("and", "or", "xor")}
    return instructions.get(result.op.function.name)


@emit_op.register
def _reduce(op: Reduce, context: Context) -> None:
    folder = _Folder(op, context)
    digits, start = axis_digits(op.tiles[0].shape, op.axis), folder.layout
    if op.commutes:
        digits = tuple(digit for digit in start.register + start.thread if digit in digits)
    has_redux = context.target.has(Feature.WARP_REDUCE) and set(start.lane) <= set(digits)
    instruction = _redux_instruction(op) if has_redux else None
    for digit in digits:
        if instruction and digit in start.lane:
            if digit in folder.layout.lane:
                folder.reduce_lanes(instruction)
            continue
        if digit in folder.layout.warp:
            folder.collect(tuple(each for each in digits if each in folder.layout.warp))
        folder.items = [
            reduce(folder.combine, items) for items in folder.split(digit, not op.commutes)
        ]
    shape = op.results[0].shape
    folder.define_results(folder.items, start.renamed(shape, {d: d for d in all_digits(shape)}))


@emit_op.register
def _scan(op: Scan, context: Context) -> None:
    """After each digit, `prefixes` are scans within groups, and the folder holds their totals."""
    folder = _Folder(op, context)
    layout, prefixes = folder.layout, list(folder.items)
    for digit in axis_digits(layout.shape, op.axis):
        running = []
        for items in folder.split(digit, keeps_order=True):
            totals = list(reversed(items) if op.reverse else items)
            for i in range(1, len(totals)):
                totals[i] = folder.combine(totals[i - 1], totals[i])
            running.append(totals)
        folder.items = [totals[-1] for totals in running]

        group_of = sums(layout.register, place_values(folder.layout.register))
        place_of = sums(layout.register, place_values([digit]))
        place = context.threads.sum(layout, place_values([digit]))
        if op.reverse:
            place = place.like(digit.radix - 1) - place
        for register, prefix in enumerate(prefixes):
            totals = running[group_of[register]]
            if digit in layout.register:
                before = digit.radix - 1 - place_of[register] if op.reverse else place_of[register]
                prefixes[register] = (
                    folder.combine(totals[before - 1], prefix) if before else prefix
                )
                continue
            carry = totals[0]
            for i in range(2, digit.radix):
                carry = folder.select(place.equals(i), totals[i - 1], carry)
            prefixes[register] = folder.select(place > 0, folder.combine(carry, prefix), prefix)
    folder.define_results(prefixes, layout)
