"""From a kernel's optimised IR to native code."""

from __future__ import annotations

from tile.ir.core import Function
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu.kernel import emit_module
from tile.lowering.cpu.machine import compile_to_object
from tile.lowering.cpu.program import Processor
from tile.lowering.program import Specialisation


def lower(function: Function, facts: Specialisation, processor: Processor) -> bytes:
    """The object file of a kernel, which is left unchanged."""
    source = emit_module(function, Facts(function, facts), processor)
    return compile_to_object(source, processor)
