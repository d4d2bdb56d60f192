"""From a kernel's optimised IR to native code."""

from __future__ import annotations

from tile.ir.core import Function
from tile.ir.rewrite import clone_function
from tile.lowering.analysis.facts import Facts
from tile.lowering.cpu.kernel import emit_module
from tile.lowering.cpu.machine import compile_to_object
from tile.lowering.cpu.program import Processor
from tile.lowering.passes.orders import relax_orders
from tile.lowering.program import Specialisation
from tile.ops.memory import Access

_MOST_RELAXED_ACCESSES = 400  # every pair is compared, and a CPU's fences cost little


def lower(function: Function, facts: Specialisation, processor: Processor) -> bytes:
    """The object file of a kernel, which is left unchanged."""
    function = clone_function(function)
    # No pass may add or remove an op: the runtime knows them by number.
    if sum(isinstance(op, Access) for op in function.body.walk()) <= _MOST_RELAXED_ACCESSES:
        relax_orders(function)
    source = emit_module(function, Facts(function, facts), processor)
    return compile_to_object(source, processor)
