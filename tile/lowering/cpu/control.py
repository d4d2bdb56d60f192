"""Branches and loops. Tiles pass through them in buffers, and all else in registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tile.ir.core import Region, Value
from tile.lowering.cpu.buffers import Buffer, copy, lanes_within
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.pointwise import has_vector_code
from tile.lowering.cpu.vectors import Vector
from tile.lowering.cpu.waiting import Watch
from tile.ops.control import For, If, Loop, Repeat
from tile.ops.matmul import Mma


def _words(values: Iterable[Value], context: Context) -> list[Vector]:
    return [word for x in values if not is_tile(x) for word in context.registers[x]]


def _hold(
    holders: Sequence[Value], models: Sequence[Value], words: Sequence[Vector], context: Context
) -> None:
    """The reverse of `_words(models)`."""
    remaining = iter(words)
    for holder, model in zip(holders, models, strict=True):
        if not is_tile(holder):
            context.registers[holder] = tuple(next(remaining) for _ in context.registers[model])


@emit_op.register
def _if(op: If, context: Context) -> None:
    end = context.fusion.end[op]
    homes = {k: context.home(x, until=end) for k, x in enumerate(op.results) if is_tile(x)}

    def arm(region: Region) -> list[Vector]:
        context.emit(region)
        for position, home in homes.items():
            context.assign(home, region.yields[position])
        return _words(region.yields, context)

    condition = context.scalar(op.condition)
    words = context.code.when(condition, lambda: arm(op.then), lambda: arm(op.otherwise))
    _hold(op.results, op.then.yields, words, context)


@emit_op.register
def _for(op: For, context: Context) -> None:
    code, initial = context.code, _enter(op, context)
    start, stop, step = (context.scalar(each) for each in op.steering())
    # The index never wraps, so the trips are counted without a sign.
    rises, falls = (step > 0) & (start < stop), (step < 0) & (start > stop)
    distance, stride = (step > 0).select(stop - start, start - stop), (step > 0).select(step, -step)

    def trip(number: Vector, *words: Vector) -> list[Vector]:
        context.registers[op.index] = (start + number.resized(start.element) * step,)
        return _trip(op, words, context)

    def all_trips() -> list[Vector]:
        count = (distance - 1).apply("udiv", stride).resized("i64", is_signed=False) + 1
        return code.loop(count, trip, *initial)

    _hold(op.results, op.initial, code.when(rises | falls, all_trips, lambda: initial), context)


@emit_op.register
def _repeat(op: Repeat, context: Context) -> None:
    initial, watch = _enter(op, context), Watch(op, context)

    def trip(*words: Vector) -> tuple[Vector, list[Vector]]:
        watch.begin_trip()
        updated = _trip(op, words, context)
        watch.end_trip()
        return ~context.scalar(op.body.yields[0]), updated

    _hold(op.results, op.initial, context.code.until(initial, trip), context)


def _enter(loop: Loop, context: Context) -> list[Vector]:
    """A carried tile has one buffer, from its first value to the loop's result."""
    columns = zip(loop.initial, loop.carried, loop.updated, loop.results, strict=True)
    for initial, carried, updated, result in columns:
        if is_tile(carried):
            home = context.buffers[carried] = context.home(result, until=context.fusion.end[loop])
            context.assign(home, initial)
            if updated not in context.buffers and _may_overwrite(
                carried, home, updated, loop, context
            ):
                context.buffers[updated] = home
    return _words(loop.initial, context)


def _may_overwrite(
    carried: Value, home: Buffer, updated: Value, loop: Loop, context: Context
) -> bool:
    """Whether the op that makes a tile's next value can write it over the present one."""
    fusion, op = context.fusion, updated.op
    if op is None or op not in loop.body.ops or updated in fusion.deferred:
        return False
    axis = home.contiguous_axis(carried.shape)
    extent = 1 if axis is None else carried.shape[axis]
    has_overlap = extent % lanes_within(extent, context.code.processor.lanes)  # see `vector_start`
    if not (isinstance(op, Mma) or (has_vector_code(op) and not has_overlap)):
        return False
    reads_own_elements = not any(x.path for x in fusion.readings[carried] if x.reader is op)
    return reads_own_elements and fusion.last_read(carried) <= fusion.position[op]


def _trip(loop: Loop, words: Sequence[Vector], context: Context) -> list[Vector]:
    _hold(loop.carried, loop.initial, words, context)
    context.events.account_for(loop.body)
    context.emit(loop.body)
    homes = [context.buffers[each] for each in loop.carried if is_tile(each)]
    moves: list[tuple[Buffer, Value]] = []
    for carried, updated in zip(loop.carried, loop.updated, strict=True):
        if is_tile(carried) and context.buffers.get(updated) is not context.buffers[carried]:
            source = context.buffers.get(updated)
            if source is None or any(source is home for home in homes):
                # It may be made of carried tiles, which are about to change.
                source = context.allocate(carried.dtype, carried.shape, context.axes[carried])
                context.assign(source, updated)
            moves.append((source, carried))
    for source, carried in moves:
        copy(source, context.buffers[carried], carried.shape, context.unrolled)
    return _words(loop.updated, context)
