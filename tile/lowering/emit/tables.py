"""Emits reads of constant tables, which lie in global memory and are read through the cache."""

from __future__ import annotations

from tile.lowering.emit.writer import Writer
from tile.ops.tables import Lookup


def emit_lookup(writer: Writer, op: Lookup, index: str, result: str) -> str:
    """One element, as the LLVM type `result`."""
    table = op.table
    name, word = f"table{table.digest}", f"i{8 * table.dtype.itemsize}"
    if name not in writer.declarations:
        contents = f'[{len(table.data)} x i8] c"' + "\\" + table.data.hex("\\") + '"'
        writer.declarations[name] = f"@{name} = private addrspace(1) constant {contents}, align 8"
    for bound, limit in (("smax", 0), ("smin", table.items.size - 1)):
        index = writer.call("i32", f"llvm.{bound}.i32", f"i32 {index}", f"i32 {limit}")
    address = writer.pure(f"getelementptr {word}, ptr addrspace(1) @{name}, i32 {index}")
    bits = writer.pure(f"load {word}, ptr addrspace(1) {address}, align {table.dtype.itemsize}")
    if result == word:
        return bits
    return writer.pure(f"{'trunc' if result == 'i1' else 'bitcast'} {word} {bits} to {result}")
