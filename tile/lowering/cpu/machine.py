"""LLVM IR to an object file, through llvmlite's back ends for x86-64 and aarch64."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tile.lowering.cpu.program import Processor
from tile.lowering.llvm import parsed, run_passes

# LLVM's time grows faster than a function does. Past this it is asked for no good code.
_MOST_OPTIMISED_LINES = 60_000


@cache
def this_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""  # its name implies them
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def target_machine(processor: Processor, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=level, reloc="pic", codemodel="small"
    )


def compile_to_object(source: str, processor: Processor) -> bytes:
    is_huge = source.count("\n") > _MOST_OPTIMISED_LINES
    with parsed(source) as module:
        machine = target_machine(processor, 0 if is_huge else 2)
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        if not is_huge:
            run_passes(module, machine, thoroughly=False)
        return bytes(machine.emit_object(module))
