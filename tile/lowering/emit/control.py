"""Emits branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tile.ir.core import Region, Values
from tile.ir.types import ArrayType, ListType
from tile.lowering.emit import packing
from tile.lowering.emit.context import ArrayInRegisters, Context, emit_op
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.ops.grid import BlockLoop
from tile.lowering.ops.products import PendingType
from tile.ops.control import For, If, Repeat

_MANY_COPIES = 16


def _flatten(context: Context, values: Values, holders: Values) -> list[Typed]:
    """The registers of `values`, in the layouts of the values that will hold them."""
    flat: list[Typed] = []
    for value, holder in zip(values, holders, strict=True):
        if isinstance(value.type, ArrayType | ListType):
            base, extents, strides = context.arrays[value]
            flat += [word.typed for word in (base, *extents, *strides)]
        else:
            elements = context.tile(value, context.layouts[holder])
            flat += packing.to_registers(context.writer, value.dtype, elements)
    return flat


def _bind(context: Context, holders: Values, names: Sequence[str]) -> None:
    remaining = iter(names)

    def words(count: int) -> tuple[Word, ...]:
        return tuple(context.threads.word(name, "i64") for name in islice(remaining, count))

    for holder in holders:
        if isinstance(holder.type, ArrayType):
            context.arrays[holder] = ArrayInRegisters(
                words(1)[0], words(holder.type.rank), words(holder.type.rank)
            )
        elif isinstance(holder.type, ListType):
            context.arrays[holder] = ArrayInRegisters(words(1)[0], words(1), ())
        else:
            count = context.layouts[holder].registers
            context.define(
                holder, packing.from_registers(context.writer, holder.dtype, count, remaining)
            )


def _kept_apart(context: Context, registers: list[Typed]) -> list[Typed]:
    """Keep an arm that fills many registers with one value from being merged into its branch.

    LLVM would fill them before the branch, whichever way that goes.
    """
    if len(registers) - len(set(registers)) >= _MANY_COPIES:
        context.writer.ptx("")
    return registers


@emit_op.register
def _if(op: If, context: Context) -> None:
    def arm(region: Region) -> list[Typed]:
        context.run(region)
        return _kept_apart(context, _flatten(context, region.yields, op.results))

    merged = context.branch(
        context.scalar(op.condition), lambda: arm(op.then), lambda: arm(op.otherwise)
    )
    _bind(context, op.results, merged)


def _trip(op: For | Repeat, context: Context, carried: Sequence[str]) -> list[str]:
    _bind(context, op.carried, carried)
    context.run(op.body)
    return [each.name for each in _flatten(context, op.updated, op.carried)]


@emit_op.register
def _repeat(op: Repeat, context: Context) -> None:
    def trip(carried: list[str]) -> tuple[str, list[str]]:
        updated = _trip(op, context, carried)
        return context.scalar(op.body.yields[0]), updated

    initial = _flatten(context, op.initial, op.carried)
    with context.threads.loop(is_block_loop=isinstance(op, BlockLoop)):
        final = context.writer.repeat(initial, trip)
    _bind(context, op.results, final)


@emit_op.register
def _for(op: For, context: Context) -> None:
    writer = context.writer
    start, stop, step = (context.word(bound) for bound in op.steering())
    ascends = "true" if context.facts[op.step].low > 0 else step > 0
    enters = start < stop
    if ascends != "true":
        enters = writer.select(ascends, "i1", enters, writer.all_of(step < 0, start > stop))

    def trip(carried: list[str]) -> tuple[str, list[str]]:
        index = start.like(carried[0])
        context.define(op.index, [index.name])
        updated = _trip(op, context, carried[1:])
        context.module.locate(op.loc)
        # Distances are unsigned, so that the test holds even where the next index would wrap.
        again = (stop - index).test("ugt", step)
        if ascends != "true":
            again = writer.select(
                ascends, "i1", again, (index - stop).test("ugt", step.like(0) - step)
            )
        return again, [(index + step).name, *updated]

    def run() -> list[Typed]:
        final = writer.repeat([start.typed, *initial], trip)[1:]
        if any(isinstance(value.type, PendingType) for value in op.updated):
            # ptxas serialises products that are still in flight where this path meets the other.
            writer.ptx("wgmma.wait_group.sync.aligned 0;")
        return [Typed(first.type, name) for first, name in zip(initial, final, strict=True)]

    initial = _flatten(context, op.initial, op.carried)
    with context.threads.loop():
        merged = writer.branch(enters, run, lambda: _kept_apart(context, initial))
    _bind(context, op.results, merged)
