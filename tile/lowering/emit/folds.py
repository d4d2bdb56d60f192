"""Emits reductions and scans, one digit of the axis at a time.

A digit in registers is folded within each thread, and one in lanes by a shuffle. Digits in warps
are first brought into registers, by an ordinary conversion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from tile.dtypes import bool_, int32, uint32
from tile.ir.core import Value, Values
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import convert
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import (
    Digit,
    Digits,
    all_digits,
    axis_digits,
    leading,
    place_values,
    span,
    sums,
    without,
)
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.reductions import AnyOwn
from tile.lowering.passes.building import factors_of
from tile.lowering.target import Feature
from tile.ops.reductions import Fold, Reduce, Scan

_VOTES = {"bitwise_or": "vote.sync.any.pred", "bitwise_and": "vote.sync.all.pred"}
_LONGEST_CHAIN = 8  # of multiply-adds, each of which waits for the one before
_MANY_RESULTS, _MANY_WAYS = 8, 8  # of a thread, and threads that share each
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

    def exchanged(self, item: Item, bit: Word) -> Item:
        """What the lane that differs in `bit` has for `item`."""
        writer, columns = self.context.threads.writer, zip(self.op.tiles, item, strict=True)
        return tuple(packing.shuffle(writer, t.dtype, x, "bfly", bit) for t, x in columns)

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
            other = self.exchanged(mine, bit)
            if keeps_order:
                mine, other = self.select(is_first, mine, other), self.select(is_first, other, mine)
            pairs.append((mine, other))
        return pairs

    def add_products(self, factors: Values, digits: Digits) -> None:
        """Fold digits of the registers by multiply-adds, in place of the products themselves."""
        writer, dtype = self.context.writer, factors[0].dtype
        type, (left, right) = llvm_type(dtype), (self.context.tile(x, self.layout) for x in factors)

        def step(total: str, register: int) -> str:
            operands = (Typed(type, x) for x in (left[register], right[register], total))
            return writer.call(type, f"llvm.fma.f{dtype.bitwidth}", *operands)

        groups = self.layout.groups(digits)
        self.items = [(reduce(step, others, self.items[first][0]),) for first, *others in groups]
        self.layout = self.layout.dropping(digits)

    def halve(self, digit: Digit, kept: Digit) -> None:
        """Fold a digit of the lanes, which then hold the digit `kept` in place of the registers.

        Each lane passes on half of its items and folds the other half, so the next step has less.
        """
        threads, layout = self.context.threads, self.layout
        bit = threads.word(1 << layout.lane.index(digit))
        is_first, items, self.items = (threads.lane & bit).equals(0), self.items, []
        for first, second in layout.groups([kept]):
            other = self.exchanged(self.select(is_first, items[second], items[first]), bit)
            self.items.append(
                self.combine(self.select(is_first, items[first], items[second]), other)
            )
        lane = tuple(kept if each == digit else each for each in layout.lane)
        self.layout = replace(layout.dropping([kept]), lane=lane)

    def reduce_lanes(self, instruction: str) -> None:
        """Fold all the digits of the lanes in one step."""
        writer, digits = self.context.writer, self.layout.lane
        text, type = f"{instruction} $0, $1, -1;", llvm_type(self.op.tiles[0].dtype)
        self.items = [(*writer.ptx(text, Typed(type, x), outputs=[type]),) for (x,) in self.items]
        self.layout = self.layout.dropping(digits)

    def define_results(self, items: Sequence[Item], layout: Layout) -> None:
        for result, elements in zip(self.op.results, zip(*items, strict=True), strict=True):
            self.context.define(result, elements, layout)


def _redux_instruction(op: Reduce) -> str | None:
    """What a warp has for this fold of bools or 32-bit integers, if anything."""
    result, *others = op.combine.yields
    if others or result.dtype not in (bool_, int32, uint32) or not op.commutes:
        return None
    if result.dtype is bool_:
        return _VOTES.get(op.step(0))
    sign = "s32" if result.dtype is int32 else "u32"
    instructions = {"add": f"add.{sign}", "minimum": f"min.{sign}", "maximum": f"max.{sign}"}
    instructions |= {f"bitwise_{name}": f"{name}.b32" for name in ("and", "or", "xor")}
    found = instructions.get(op.step(0))
    return found and f"redux.sync.{found}"


def _can_fuse(product: Value, layout: Layout, context: Context) -> bool:
    is_wide, is_as_made = product.dtype.itemsize >= 4, layout == context.layouts[product]
    return is_wide and is_as_made and context.uses[product] == 1 and not context.multiplies


@emit_op.register
def _reduce(op: Reduce, context: Context) -> None:
    folder = _Folder(op, context)
    digits, start = axis_digits(op.tiles[0].shape, op.axis), folder.layout
    if op.commutes:
        digits = tuple(digit for digit in start.register + start.thread if digit in digits)
    has_redux = context.target.has(Feature.WARP_REDUCE) and set(start.lane) <= set(digits)
    instruction = _redux_instruction(op) if has_redux else None
    if (factors := factors_of(op)) and _can_fuse(op.tiles[0], start, context):
        chain = leading((digit for digit in digits if digit in start.register), _LONGEST_CHAIN)
        folder.add_products(factors, chain)
        digits = without(digits, chain)
    results = span(without(start.register, axis_digits(start.shape, op.axis)))
    ways = span(digit for digit in digits if digit in start.thread)
    halves = op.commutes and results >= _MANY_RESULTS and ways >= _MANY_WAYS
    for digit in digits:
        if instruction and digit in start.lane:
            if digit in folder.layout.lane:
                folder.reduce_lanes(instruction)
            continue
        spare = [x for x in without(folder.layout.register, digits) if x.radix == 2]
        if halves and spare and digit in start.lane:
            folder.halve(digit, spare[-1])
            continue
        if digit in folder.layout.warp:
            folder.collect(tuple(each for each in digits if each in folder.layout.warp))
        folder.items = [
            reduce(folder.combine, items) for items in folder.split(digit, not op.commutes)
        ]
    shape = op.results[0].shape
    kept = {digit: digit for digit in all_digits(shape)}
    folder.define_results(folder.items, folder.layout.renamed(shape, kept))


@emit_op.register
def _any_own(op: AnyOwn, context: Context) -> None:
    own = context.tile(op.busy, context.layouts[op.held[0]])
    context.define(op.result, [context.writer.any_of(*own)])


class _Carry(NamedTuple):
    """The fold of all that comes before a group, if anything does."""

    exists: str
    item: Item


class _Scanner(_Folder):
    def onto(self, carry: _Carry | None, item: Item) -> Item:
        return self.select(carry.exists, self.combine(carry.item, item), item) if carry else item

    def scanned(self, items: Sequence[Item], reverse: bool) -> list[Item]:
        """In the order of the scan."""
        return list(accumulate(reversed(items) if reverse else items, self.combine))

    def before(self, place: int | Word, totals: list[Item]) -> _Carry | None:
        if isinstance(place, int):
            return _Carry("true", totals[place - 1]) if place else None
        item = totals[0]
        for i in range(2, len(totals)):
            item = self.select(place.equals(i), totals[i - 1], item)
        return _Carry(place > 0, item)

    def joined(self, earlier: _Carry | None, later: _Carry | None) -> _Carry | None:
        if not earlier or not later:
            return earlier or later
        item = self.select(later.exists, self.onto(earlier, later.item), earlier.item)
        if "true" in (earlier.exists, later.exists):
            return _Carry("true", item)
        return _Carry(self.context.writer.any_of(earlier.exists, later.exists), item)

    def carries(self, digits: Digits, reverse: bool) -> list[_Carry | None]:
        """For each register, the fold of what comes before it along `digits`."""
        layout, first = self.layout, None
        if self.op.is_builtin and not self.op.combine.ops[-1].attributes.get("flush_to_zero"):
            first = _Carry("true", tuple(map(self.context.scalar, self.op.identities)))
        carries = [first] * layout.registers
        for digit in digits:
            running = [self.scanned(items, reverse) for items in self.split(digit, True)]
            self.items = [totals[-1] for totals in running]
            last, weight = digit.radix - 1, place_values([digit])
            forward = sums(layout.register, weight)
            places: Sequence[int | Word] = (last - forward if reverse else forward).tolist()
            if digit in layout.thread:
                own = self.context.threads.sum(layout, weight)
                places = [own.like(last) - own if reverse else own] * layout.registers
            groups = sums(layout.register, place_values(self.layout.register))
            carries = [
                self.joined(self.before(place, running[group]), carry)
                for place, group, carry in zip(places, groups, carries, strict=True)
            ]
        return carries


@emit_op.register
def _scan(op: Scan, context: Context) -> None:
    """A thread scans each of its runs of neighbours. Only their totals cross threads."""
    scanner = _Scanner(op, context)
    layout, prefixes = scanner.layout, list(scanner.items)
    run = layout.run(op.axis, layout.register)
    groups = layout.groups(run)
    runs = [scanner.scanned([prefixes[register] for register in x], op.reverse) for x in groups]
    scanner.items, scanner.layout = [each[-1] for each in runs], layout.dropping(run)
    carries = scanner.carries(axis_digits(layout.shape, op.axis)[len(run) :], op.reverse)
    for group, items, carry in zip(groups, runs, carries, strict=True):
        for register, item in zip(group[::-1] if op.reverse else group, items, strict=True):
            prefixes[register] = scanner.onto(carry, item)
    scanner.define_results(prefixes, layout)
