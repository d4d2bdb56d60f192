"""LLVM IR to PTX, through llvmlite's NVPTX back end."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tile.errors import TileInternalError
from tile.lowering.libdevice import find_libdevice
from tile.lowering.target import Target

_lock = threading.Lock()


def compile_to_ptx(source: str, target: Target, least_version: int = 0) -> str:
    """`least_version` is that of PTX which some instruction needs, times ten."""
    with parsed(source) as module:
        machine = _machine(target.llvm_cpu, max(_ptx_version(source, target), least_version))
        module.data_layout = str(machine.target_data)
        uses_libdevice = "@__nv_" in source
        if uses_libdevice:
            _link_libdevice(module)
        run_passes(module, machine, thoroughly=uses_libdevice)
        return str(machine.emit_assembly(module))


@contextmanager
def parsed(source: str) -> Iterator[Any]:
    # A module must go before its context, which the garbage collector would not ensure.
    with _lock, llvm.create_context() as context, _parse(source, context) as module:
        yield module


def _ptx_version(source: str, target: Target) -> int:
    """The lowest that serves, since each needs a newer driver."""
    has_float8 = ".e4m3x2" in source or ".e5m2x2" in source
    return max(target.ptx_version, target.float8_ptx_version if has_float8 else 0)


def _parse(source: str, context: Any) -> Any:
    try:
        module = llvm.parse_assembly(source, context)
    except RuntimeError as error:
        raise TileInternalError(f"LLVM refused the generated code: {error}") from None
    try:
        module.verify()
    except RuntimeError as error:
        module.close()
        raise TileInternalError(f"LLVM refused the generated code: {error}") from None
    return module


@cache
def _machine(cpu: str, ptx_version: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Straight-line strength reduction, which only GPU targets run, can take minutes on index tiles.
    llvm.set_option("tile", "--opt-disable=slsr")
    nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=cpu, features=f"+ptx{ptx_version}", opt=2)


def run_passes(module: Any, machine: Any, thoroughly: bool) -> None:
    """The emitter's code is nearly final: a few passes serve, unless there are calls to inline."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.slp_vectorization = options.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    if thoroughly:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    # llvmlite's own `close` finds a base class's empty `_dispose` first, and leaks the passes.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def _link_libdevice(module: Any) -> None:
    library = llvm.parse_bitcode(find_libdevice().read_bytes(), module._context)
    library.triple, library.data_layout = module.triple, module.data_layout
    # A function that may be discarded is linked only if something calls it.
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"
    module.link_in(library)
    for function in module.functions:
        if function.name.startswith("__nv_") and not function.is_declaration:
            function.linkage = "internal"
