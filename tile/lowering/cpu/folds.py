"""Reductions and scans. Each starts from its first elements, so none needs an identity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tile.lowering.cpu.buffers import Place, each_index, lanes_within, place_at, vector_start
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.fusion import SHORT_AXIS, unrolled_axes
from tile.lowering.cpu.pointwise import compute_region, is_lanewise
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Vector
from tile.ops.reductions import Fold, Reduce, Scan

_PARTIAL_VECTORS = 4  # that are folded side by side, so that none waits for the last

# From the partial results of a line, if it has any, and the number of a step to the next ones.
Step = Callable[[Sequence[Vector], Vector], list[Vector]]


@emit_op.register
def _fold(op: Fold, context: Context) -> None:
    if is_lanewise(op.combine):
        _Folding(op, context).emit()
    else:
        refer(op, context)


class _Folding:
    def __init__(self, op: Fold, context: Context) -> None:
        self.op, self.context, self.code = op, context, context.code
        self.shape, self.homes = op.tiles[0].shape, [context.home(each) for each in op.results]
        self.extent, self.axis = self.shape[op.axis], context.axes[op.tiles[0]]
        if self.axis == op.axis and not (isinstance(op, Reduce) and op.commutes):
            self.axis = None
        self.unrolled = [axis for axis in unrolled_axes(op) if axis != self.axis]
        vectors = 1 if self.extent <= SHORT_AXIS else _PARTIAL_VECTORS // (1 + len(self.unrolled))
        most = self.code.processor.lanes * vectors
        self.lanes = 1 if self.axis is None else lanes_within(self.shape[self.axis], most)

    def emit(self) -> None:
        whole = (self.op.axis, *self.unrolled)
        lines = tuple(1 if k in whole else extent for k, extent in enumerate(self.shape))
        widths = [self.lanes if k == self.axis != self.op.axis else 1 for k in range(len(lines))]
        each_index(self.code, lines, widths, self._fold_lines)

    def _fold_lines(self, indices: list[Vector]) -> None:
        lines = [place_at(indices, self.axis, self.lanes)]
        for axis in self.unrolled:
            lines = [lines[0].moved(axis, self.code.constant(k)) for k in range(self.shape[axis])]
        if self.axis == self.op.axis:
            steps = [partial(self._in_any_order, line) for line in lines]
            results = self._run(-(-self.extent // self.lanes), steps)
            for line, totals in zip(lines, results, strict=True):
                self._write(place_at([x.first for x in line.coordinates]), self._of_lanes(totals))
            return
        results = self._run(self.extent, [partial(self._in_order, line) for line in lines])
        for line, totals in zip(lines, results, strict=True) if isinstance(self.op, Reduce) else ():
            self._write(line, totals)

    def _run(self, count: int, steps: Sequence[Step]) -> list[Sequence[Vector]]:
        """Take `count` steps along each line."""
        size = len(self.op.tiles)

        def by_line(totals: Sequence[Vector]) -> list[Sequence[Vector]]:
            return [totals[k * size : (k + 1) * size] for k in range(len(steps))]

        def advance(number: Vector, *totals: Vector) -> list[Vector]:
            pairs = zip(steps, by_line(totals), strict=True)
            return [x for step, own in pairs for x in step(own, number)]

        totals = advance(self.code.constant(0))
        if count > SHORT_AXIS:
            return by_line(self.code.loop(count - 1, lambda k, *x: advance(k + 1, *x), *totals))
        for number in range(1, count):
            totals = advance(self.code.constant(number), *totals)
        return by_line(totals)

    def _in_order(self, line: Place, totals: Sequence[Vector], number: Vector) -> list[Vector]:
        """Each lane folds a line of its own."""
        op = self.op
        is_backward = isinstance(op, Scan) and op.reverse
        place = line.moved(op.axis, number * -1 + (self.extent - 1) if is_backward else number)
        results = self._folded(totals, place)
        if isinstance(op, Scan):
            self._write(place, results)
        return results

    def _in_any_order(self, line: Place, totals: Sequence[Vector], number: Vector) -> list[Vector]:
        """The lanes share one line."""
        start = vector_start(number, self.lanes, self.extent)
        results = self._folded(totals, line.moved(self.op.axis, start, 1))
        if not totals or self.extent % self.lanes == 0:
            return results
        overlap = (number * self.lanes - start).resized("i32")
        is_new = self.code.numbers(range(self.lanes), "i32") >= overlap
        return [is_new.select(new, old) for new, old in zip(results, totals, strict=True)]

    def _of_lanes(self, totals: Sequence[Vector]) -> Sequence[Vector]:
        while totals[0].lanes > 1:
            low, high = zip(*(each.halves() for each in totals), strict=True)
            results = compute_region(self.op.combine, low + high, self.context.registers)
            totals = [each.spread(low[0].lanes) for each in results]
        return totals

    def _folded(self, totals: Sequence[Vector], place: Place) -> list[Vector]:
        return [each.spread(place.lanes) for each in self.context.folded(self.op, totals, place)]

    def _write(self, place: Place, results: Sequence[Vector]) -> None:
        for home, x in zip(self.homes, results, strict=True):
            home.write(place, x)
