"""Compares int64 positions with a bound in int32, which takes half the vectors and fewer steps.

    start + arange(n) < length   ->   arange(n) < clamp(length - start)

Every masked load and `in_bounds` makes such a test.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tile.dtypes import int64
from tile.ir.core import Op, Value
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu.buffers import Place
from tile.lowering.cpu.vectors import Code, Vector
from tile.lowering.passes.affine import Affine, affine
from tile.ops.pointwise import Elementwise

_PREDICATES = {"less": "slt", "less_equal": "sle", "greater": "sgt", "greater_equal": "sge"}
_FAR = 2**31 - 1


def difference_of_positions(op: Op, facts: Facts) -> Affine | None:
    """The left side less the right, if an op is such a test and nothing in it can wrap."""
    if not isinstance(op, Elementwise) or op.function.name not in _PREDICATES:
        return None
    if any(x.dtype is not int64 or max(-facts[x].low, facts[x].high) >> 61 for x in op.inputs):
        return None
    left, right = map(affine, op.inputs)
    difference = left and right and left + right.scaled(-1)
    is_near = difference and max(map(abs, difference.reach(op.result.shape))) < _FAR
    return difference if is_near else None


def compare_positions(
    op: Elementwise,
    difference: Affine,
    place: Place,
    code: Code,
    scalars: Mapping[Value, Sequence[Vector]],
) -> Vector:
    bound, first, step = code.constant(0), code.constant(0), 0
    for factor, scalar in difference.terms:
        bound += scalars[scalar][0] * -factor
    for slope, coordinate in zip(difference.slopes, place.coordinates, strict=True):
        first, step = first + coordinate.first * slope, step + coordinate.step * slope
    positions = code.ramp(first.resized("i32"), step, place.lanes)
    near = bound.call("smax", -_FAR).call("smin", _FAR).resized("i32")
    return positions.test(_PREDICATES[op.function.name], near)
