"""What `kernel.compile` returns."""

from __future__ import annotations

import linecache
import os
from collections import defaultdict
from dataclasses import dataclass

from tile.lowering.program import Program
from tile.runtime.ptxas import assemble, find_ptxas


@dataclass(frozen=True, repr=False)
class CompiledKernel:
    """A kernel at each stage of its compilation, for one specialisation and architecture."""

    name: str
    arch: str
    ir: str
    program: Program

    @property
    def llvm(self) -> str:
        return self.program.llvm

    @property
    def ptx(self) -> str:
        return self.program.ptx

    def explain(self) -> str:
        """What the scheduler did, and why it passed over faster paths, by source line."""
        program = self.program
        summary = f"{program.threads} threads, {program.shared_bytes} bytes of shared memory"
        if find_ptxas():
            cost = assemble(program.ptx)
            spills = f"{cost.spill_bytes} bytes spilled" if cost.spill_bytes else "no spills"
            summary += f", {cost.registers} registers, {spills}"
        lines = [f"{self.name} on {self.arch}: {summary}"]
        lines += [f"  {note.text}" for note in program.notes if not note.line]

        notes: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
        for note in program.notes:
            if note.line:
                notes[note.file, note.line][note.text] = None
        for (file, line), texts in sorted(notes.items()):
            source = linecache.getline(file, line).strip()
            lines += ["", f"{os.path.basename(file)}:{line}  {source}"]
            lines += [f"  {text}" for text in texts]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.arch}>"
