"""What ptxas found that costs speed, each with the cure that fits its cause."""

from __future__ import annotations

import re

from tile.lowering.program import Demands, Note, Program
from tile.lowering.target import MOST_REGISTERS, WARP, thread_registers
from tile.runtime.compiling.ptxas import Assembly

# By a part of ptxas's own words.
_CURES = {
    "register resources": "Use smaller tiles.",
    "function": "Take `print` and `assert` out of the kernel, since they call functions.",
}


def assembly_notes(program: Program, demands: Demands, assembly: Assembly) -> list[Note]:
    notes = [_warning(text) for text in assembly.warnings]
    if assembly.spill_bytes:
        notes.append(Note("", 0, *_spills(program, demands, assembly)))
    return notes


def _warning(line: str) -> Note:
    text = re.sub(r"^.*?: (\(C\d+\) )?(Potential Performance Loss: )?", "", line)
    text = re.sub(r" in around line \d+| (in|for)( the)? function '.*", "", text)
    cure = next((cure for cause, cure in _CURES.items() if cause in text), "")
    return Note("", 0, f"ptxas: {text}", cure)


def _spills(program: Program, demands: Demands, assembly: Assembly) -> tuple[str, str]:
    """Why there are too few registers, and the cure."""
    most = thread_registers(program.threads // WARP, 1)
    if (demands.blocks_per_sm or 1) > 1 and assembly.registers < most:
        cure = "Ask for fewer `blocks_per_sm`, or use smaller tiles."
        return f"it spills since {demands.blocks_per_sm} blocks share the registers", cure
    if ".minnctapersm" not in program.ptx and assembly.registers < most:
        cure = "Give `blocks_per_sm=1`, and it may use all the registers."
        return "ptxas chose to spill, so that more blocks fit a multiprocessor", cure
    cure = "Use smaller tiles, or keep fewer at a time."
    if demands.warps:
        cure = "Try another number of `warps`, or use smaller tiles."
    elif program.threads >= 16 * WARP:
        cure = "Ask for fewer `warps`, whose threads may have more registers, or use smaller tiles."
    elif most == MOST_REGISTERS and program.threads < 8 * WARP:
        cure = "Ask for more `warps`, or use smaller tiles."
    return "it spills since a thread keeps more values than its registers hold", cure
