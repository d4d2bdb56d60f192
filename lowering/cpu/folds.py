"""Reductions and scans. Each starts from its first elements, so none needs an identity."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile.lowering.cpu.buffers import Place, each_index, lanes_within, place_at, vector_start
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.pointwise import compute_region, is_lanewise
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Vector
from tile.ops.reductions import Fold, Reduce, Scan

_UNROLLED_STEPS = 4
_PARTIAL_VECTORS = 4  # that are folded side by side, so that none waits for the last


@emit_op.register
def _fold(op: Fold, context: Context) -> None:
    if not is_lanewise(op.combine):
        refer(op, context)
        return
    shape, axis = op.tiles[0].shape, context.axes[op.tiles[0]]
    homes = [context.home(each) for each in op.results]
    is_along = axis == op.axis and isinstance(op, Reduce) and op.commutes
    if axis is None or (axis == op.axis and not is_along):
        lanes = 1
    else:
        is_long = shape[op.axis] > _UNROLLED_STEPS
        most = context.code.processor.lanes * (_PARTIAL_VECTORS if is_long else 1)
        lanes = lanes_within(shape[axis], most)

    def write(place: Place, results: Sequence[Vector]) -> None:
        for home, x in zip(homes, results, strict=True):
            home.write(place, x)

    def fold_line(indices: list[Vector]) -> None:
        place = place_at(indices, axis, lanes)
        if is_along:
            write(place_at(indices), _in_any_order(op, place, context))
        elif isinstance(op, Scan):
            _in_order(op, place, context, write)
        else:
            write(place, _in_order(op, place, context))

    lines = tuple(1 if k == op.axis else extent for k, extent in enumerate(shape))
    widths = [lanes if k == axis != op.axis else 1 for k in range(len(shape))]
    each_index(context.code, lines, widths, fold_line)


def _read(op: Fold, place: Place, context: Context) -> list[Vector]:
    return [context.read(tile, place).spread(place.lanes) for tile in op.tiles]


def _combined(
    op: Fold, earlier: Sequence[Vector], later: Sequence[Vector], context: Context
) -> list[Vector]:
    results = compute_region(op.combine, [*earlier, *later], context.registers)
    return [each.spread(earlier[0].lanes) for each in results]


def _steps(
    count: int, step: Callable[..., list[Vector]], totals: list[Vector], context: Context
) -> list[Vector]:
    """Take steps 1 to `count - 1`."""
    if count > _UNROLLED_STEPS:
        return context.code.loop(count - 1, lambda k, *sums: step(k + 1, *sums), *totals)
    for number in range(1, count):
        totals = step(context.code.constant(number), *totals)
    return totals


def _in_order(
    op: Fold,
    place: Place,
    context: Context,
    report: Callable[[Place, Sequence[Vector]], None] = lambda *_: None,
) -> list[Vector]:
    """Each lane folds a line of its own. `report` sees every partial result."""
    extent = op.tiles[0].shape[op.axis]

    def step(number: Vector, *totals: Vector) -> list[Vector]:
        is_backward = isinstance(op, Scan) and op.reverse
        here = place.moved(op.axis, number * -1 + (extent - 1) if is_backward else number)
        elements = _read(op, here, context)
        results = _combined(op, totals, elements, context) if totals else elements
        report(here, results)
        return results

    return _steps(extent, step, step(context.code.constant(0)), context)


def _in_any_order(op: Fold, place: Place, context: Context) -> list[Vector]:
    """The lanes share one line, and are folded together at its end."""
    code, lanes, extent = context.code, place.lanes, op.tiles[0].shape[op.axis]

    def step(number: Vector, *totals: Vector) -> list[Vector]:
        start = vector_start(number, lanes, extent)
        elements = _read(op, place.moved(op.axis, start, 1), context)
        results = _combined(op, totals, elements, context)
        if extent % lanes == 0:
            return results
        is_new = code.numbers(range(lanes), "i32") >= (number * lanes - start).resized("i32")
        return [is_new.select(new, old) for new, old in zip(results, totals, strict=True)]

    totals = _steps(-(-extent // lanes), step, _read(op, place, context), context)
    while (half := totals[0].lanes // 2) > 0:
        low, high = ([x.shuffled(range(k, k + half)) for x in totals] for k in (0, half))
        totals = _combined(op, low, high, context)
    return totals
