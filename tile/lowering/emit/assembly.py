"""Emits a user's own PTX."""

from __future__ import annotations

from collections.abc import Sequence

from tile.lowering.emit.writer import CONSTRAINTS, Typed, Writer
from tile.ops.assembly import InlinePtx

_TYPES = {letter: type for type, letter in CONSTRAINTS.items() if type != "ptr"}


def emit_inline_ptx(writer: Writer, op: InlinePtx, inputs: Sequence[Typed], result: str) -> str:
    """One element, as the LLVM type `result`. The ops for all the results share one instance."""
    count, types = len(op.dtypes), [_TYPES[letter] for letter in op.registers]
    arguments = [
        f"{type} {_bitcast(writer, x, type)}" for x, type in zip(inputs, types[count:], strict=True)
    ]
    returned = "{" + ", ".join(types[:count]) + "}" if count > 1 else types[0]

    def run() -> str:
        writer.require_ptx(81)
        # The braces give each instance its own registers and labels.
        text = "".join(map(_escaped, ("{\n", *op.pieces, "\n}")))
        letters = [*(f"=&{letter}" for letter in op.registers[:count]), *op.registers[count:]]
        return writer.asm(text, ",".join(letters), *arguments, result=returned, pure=True)

    name = writer.once((op.pieces, op.registers, *arguments), run)
    if count > 1:
        name = writer.pure(f"extractvalue {returned} {name}, {op.output}")
    return _bitcast(writer, Typed(types[op.output], name), result)


def _escaped(piece: str | int) -> str:
    """As part of an LLVM string. Only letters and digits are left for anything to misread."""
    if isinstance(piece, int):
        return f"${{{piece}}}"
    return "".join(c if c.isalnum() else f"\\{ord(c):02X}" for c in piece.replace("$", "$$"))


def _bitcast(writer: Writer, x: Typed, type: str) -> str:
    return x.name if x.type == type else writer.pure(f"bitcast {x} to {type}")
