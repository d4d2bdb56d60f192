"""Makes a failed assertion name the user's block, which need not be the hardware's."""

from __future__ import annotations

from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region
from tile.ir.rewrite import rewrite
from tile.ops.control import BlockId, If
from tile.ops.debug import Assert, Print


def as_c_text(text: str) -> str:
    """With escapes for what a C string in UTF-8 cannot hold: a NUL or a lone surrogate."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def describe_assertions(function: Function) -> None:
    def describe(op: Op) -> None:
        if isinstance(op, Assert):
            place = as_c_text(f"{op.loc.file}:{op.loc.line}: ") if op.loc else ""
            op.message = as_c_text(op.message)
            texts = (f"{place}assertion failed in block (", ", ", ", ", f"): {op.message}\n")
            with new_region() as report:
                append(Print(tuple(emit(BlockId(axis)) for axis in range(3)), texts, ("%d",) * 3))
            append(If(op.condition, Region(), report))

    rewrite(function.body, describe)
