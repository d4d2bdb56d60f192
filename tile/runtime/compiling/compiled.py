"""What `kernel.compile` returns."""

from __future__ import annotations

import linecache
import os
from collections import defaultdict
from dataclasses import dataclass

from tile.lowering.program import Demands, Note, Owners, Program
from tile.runtime.compiling.costs import assembly_notes
from tile.runtime.compiling.ptxas import assemble, find_ptxas

Section = tuple[str, list[Owners]]


class Explanation(str):
    """Text that a notebook shows with pictures of which thread holds which element."""

    sections: list[Section]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from html import escape

        from tile.runtime.compiling.drawing import draw

        return "".join(
            f"<pre>{escape(text)}</pre>{''.join(map(draw, layouts))}"
            for text, layouts in self.sections
        )


def _section(title: str, notes: list[Note]) -> Section:
    lines = [f"  {note.text}" for note in notes] + [
        f"  -> {note.advice}" for note in notes if note.advice
    ]
    layouts = dict.fromkeys(note.owners for note in notes if note.owners)
    return "\n".join([title, *dict.fromkeys(lines)]), list(layouts)


@dataclass(frozen=True, repr=False)
class CompiledKernel:
    """A kernel at each stage of its compilation, for one specialisation and architecture."""

    name: str
    arch: str
    ir: str
    program: Program
    demands: Demands

    @property
    def schedule(self) -> str:
        """The IR of each role, after the scheduler."""
        return self.program.schedule

    @property
    def llvm(self) -> str:
        return self.program.llvm

    @property
    def ptx(self) -> str:
        return self.program.ptx

    def explain(self) -> Explanation:
        """What the scheduler did, and why it passed over faster paths, by source line."""
        program, found = self.program, list(self.program.notes)
        summary = f"{program.threads} threads, {program.shared_bytes} bytes of shared memory"
        if find_ptxas():
            cost = assemble(program.ptx)
            spills = f"{cost.spill_bytes} bytes spilled" if cost.spill_bytes else "no spills"
            summary += f", {cost.registers} registers, {spills}"
            found += assembly_notes(program, self.demands, cost)

        by_line: dict[tuple[str, int], list[Note]] = defaultdict(list, {("", 0): []})
        for note in found:
            by_line[note.file, note.line].append(note)
        sections = []
        for (file, line), notes in sorted(by_line.items()):
            source = f"{os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}"
            sections.append(
                _section(source if line else f"{self.name} on {self.arch}: {summary}", notes)
            )
        explanation = Explanation("\n\n".join(text for text, _ in sections))
        explanation.sections = sections
        return explanation

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.arch}>"
