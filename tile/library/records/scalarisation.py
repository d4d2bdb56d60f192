"""Unrolling code on small tiles into code on scalars, as the function of a fold must be."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tile.dtypes import int32
from tile.ir.builder import append, emit
from tile.ir.core import Op, Region, Value
from tile.ir.rewrite import applied_to
from tile.ops.creation import Iota, Literal, literal
from tile.ops.matmul import Mma
from tile.ops.pointwise import Pointwise, apply, cast, emit_folded
from tile.ops.reductions import Reduce
from tile.ops.views import Take, View

Scalars = np.ndarray[Any, Any]  # a scalar `Value` for each element of a tile


class Scalariser:
    """Emits ops again, element by element. It stands in for the `Execution` of a view."""

    def __init__(self) -> None:
        self.scalars: dict[Value, Scalars] = {}

    def define(self, value: Value, elements: Sequence[Value]) -> None:
        self.scalars[value] = np.array(elements, object).reshape(value.shape)

    def __getitem__(self, value: Value) -> Scalars:
        if value not in self.scalars:  # it was made outside the code being unrolled
            places = range(value.tile_type.size)
            picked = [emit(Take(value, literal(i, int32))) for i in places] if value.shape else []
            self.define(value, picked or [value])
        return self.scalars[value]

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            match op:
                case Pointwise():
                    operands = zip(*(self[each].flat for each in op.operands), strict=True)
                    self.define(op.result, [emit_folded(applied_to(op, each)) for each in operands])
                case View():
                    execution: Any = self
                    (self.scalars[op.result],) = op.reference(execution)
                case Iota(size):
                    self.define(op.result, [literal(i, int32) for i in range(size)])
                case Take(x, index):
                    source = list(self[x].flat)
                    self.define(op.result, [_pick(source, i) for i in self[index].flat])
                case Reduce():
                    self._reduce(op)
                case Mma():
                    self._multiply(op)
                case _:  # a literal, or something that the fold will refuse
                    op.map_operands(lambda each: self[each].item() if each.is_scalar else each)
                    append(op)

    def _multiply(self, op: Mma) -> None:
        def step(total: Value, factors: tuple[Value, Value]) -> Value:
            return apply("add", total, apply("mul", *(cast(x, total.dtype) for x in factors)))

        # Both get the axes (..., M, N, K).
        rows, columns = self[op.a][..., None, :], self[op.b].swapaxes(-1, -2)[..., None, :, :]
        rows, columns = np.broadcast_arrays(rows, columns)
        totals = [
            reduce(step, zip(rows[at], columns[at], strict=True), total)
            for at, total in np.ndenumerate(self[op.acc])
        ]
        self.define(op.result, totals)

    def _reduce(self, op: Reduce) -> None:
        rows = [np.moveaxis(self[tile], op.axis, -1) for tile in op.tiles]
        totals = [
            reduce(
                lambda a, b: self._call(op.combine, [*a, *b]),
                zip(*(r[at] for r in rows), strict=True),
            )
            for at in np.ndindex(rows[0].shape[:-1])
        ]
        for result, elements in zip(op.results, zip(*totals, strict=True), strict=True):
            self.define(result, elements)

    def _call(self, region: Region, arguments: Sequence[Value]) -> tuple[Value, ...]:
        for parameter, argument in zip(region.arguments, arguments, strict=True):
            self.define(parameter, [argument])
        self.run(region.ops)
        return tuple(self[value].item() for value in region.yields)


def _pick(source: list[Value], index: Value) -> Value:
    """`source[index]`, clamped. With a constant index every choice folds away."""
    picked = source[0]
    for place, candidate in enumerate(source[1:], 1):
        reached = apply("greater_equal", index, literal(place, int32))
        if not isinstance(reached.op, Literal):
            picked = apply("where", reached, candidate, picked)
        elif reached.op.number:
            picked = candidate
    return picked
