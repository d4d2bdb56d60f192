"""What is made of Python floats and integers alone is computed in float64 where it meets one.

So is a scalar of that kind that a loop advances and tests, so that its trips are Python's.
"""

from __future__ import annotations

from tile.dtypes import Kind, float32, float64
from tile.ir.core import Function, Op, Value
from tile.ir.types import TileType
from tile.ops.control import Loop
from tile.ops.debug import Print
from tile.ops.memory import Access
from tile.ops.pointwise import Cast, Elementwise
from tile.ops.provisional import has_float64_form
from tile.passes.dead_code import needed_by
from tile.passes.widening.twins import Edges, Twins, reached, reversed_edges, sources_of

_SCALAR = TileType(float32)


def widen_floats(function: Function) -> bool:
    """Say whether anything changed."""
    ops = list(function.body.walk())
    doubles = [value for op in ops for value in op.results if value.dtype is float64]
    carried = [x for op in ops if isinstance(op, Loop) for x in op.carried if x.type == _SCALAR]
    if not doubles and not carried:
        return False
    sources = sources_of(function, [float32], has_float64_form)
    typed = (each for inputs in sources.values() for each in inputs if each not in sources)
    provisional = sources.keys() - reached(typed, reversed_edges(sources))

    # A test or an index that float64 values depend on must agree with them, as in `while t < end`.
    printed = {value for op in ops if isinstance(op, Print) for value in op.tiles}
    accesses = [op for op in ops if isinstance(op, Access) and op.array.dtype is float64]
    feeds_float64 = needed_by(function, [*accesses, *(x for x in doubles if x not in printed)])

    def takes_twins(op: Op) -> bool:
        if not _leaves_float32(op) or not provisional.issuperset(op.operands):
            return False
        is_printed_number = op.result in printed and op.result.is_scalar
        return is_printed_number or not feeds_float64.isdisjoint(op.operands)

    takers = {*filter(takes_twins, ops), *_clockwork(ops, carried, provisional, sources)}
    needs = (x for op in takers for x in (*op.operands, *op.results) if x in sources)
    wanted = reached(needs, sources)
    if wanted:
        Twins([float32], float64, wanted, takers).add_to(function.body)
    return bool(wanted)


def _clockwork(
    ops: list[Op], carried: list[Value], provisional: set[Value], sources: Edges
) -> list[Op]:
    """The tests of the scalars that loops advance, as in `while t < end`, and those steps.

    Each step then rounds its float64 value, so other uses see the time that was tested.
    """
    users = reversed_edges(sources)
    scalars = provisional - reached((x for x in provisional if not x.is_scalar), users)
    times = reached(carried, users, scalars.__contains__)
    tests = [
        op
        for op in ops
        if not times.isdisjoint(op.operands) and scalars.issuperset(op.operands)
        if _leaves_float32(op) and op.result.dtype is not float64
    ]
    tested = times & reached((x for op in tests for x in op.operands), sources)
    return [*tests, *(x.op for x in tested if isinstance(x.op, Elementwise))]


def _leaves_float32(op: Op) -> bool:
    if isinstance(op, Cast):
        return op.dtype is float64 or op.dtype.kind not in Kind.ANY_FLOAT
    return isinstance(op, Elementwise) and op.function.is_test
