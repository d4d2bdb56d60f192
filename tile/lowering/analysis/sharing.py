"""Finds the work that neighbouring elements share, which a thread that holds them does once.

After `n = position >> 2`, four neighbours compute the same from `n`. One call of a random generator
serves four elements in this way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tile.ir.core import Op, Value
from tile.ir.types import Shape
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import binary_part, copies
from tile.lowering.layouts.registers import Layout
from tile.ops.pointwise import Pointwise

_LEAST_OPS = 32  # that are worth choosing a layout for
_LONGEST_RUN = 4


def representatives(tile: Value, layout: Layout, facts: Facts) -> list[int]:
    """For each register of a pointwise result, the first that holds the same number.

    Only the op where a run begins needs this. Later ones find that their inputs are the same.
    """
    assert isinstance(tile.op, Pointwise)
    own = [run.equal for run in facts[tile].runs]
    given = (each for operand in tile.op.operands for each in enumerate(facts[operand].runs))
    begun = {axis for axis, run in given if run.equal < own[axis]}
    return layout.offsets(
        [
            copies(digit.radix) if digit.axis in begun and digit.step < own[digit.axis] else digit
            for digit in layout.register
        ]
    )


def shared_runs(ops: Iterable[Op], facts: Facts) -> dict[Shape, tuple[int, int]]:
    """For each shape whose neighbours share much work, the axis and how many of them do."""
    counts = Counter(
        (op.result.shape, axis, min(run.equal, _LONGEST_RUN))
        for op in ops
        if isinstance(op, Pointwise)
        for axis, run in enumerate(facts[op.result].runs)
        if 1 < run.equal < binary_part(op.result.shape[axis])
    )
    dear = sorted(key for key, count in counts.items() if count >= _LEAST_OPS)
    return {shape: (axis, length) for shape, axis, length in dear}
