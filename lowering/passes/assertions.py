"""Makes a failed assertion name the user's block, which need not be the hardware's."""

from __future__ import annotations

from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region
from tile.ir.rewrite import rewrite
from tile.ops.control import BlockId, If
from tile.ops.debug import Assert, Print


def describe_assertions(function: Function) -> None:
    def describe(op: Op) -> None:
        if isinstance(op, Assert):
            place = f"{op.loc.file}:{op.loc.line}: " if op.loc else ""
            texts = (f"{place}assertion failed in block (", ", ", ", ", f"): {op.message}\n")
            with new_region() as report:
                append(Print(tuple(emit(BlockId(axis)) for axis in range(3)), texts, ("%d",) * 3))
            append(If(op.condition, Region(), report))

    rewrite(function.body, describe)
