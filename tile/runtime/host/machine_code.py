"""From the LLVM IR of one function that names no symbol, to its address.

Such a function runs wherever its bytes are put. On Linux those come from the disk cache, so a
process that compiles nothing does not load LLVM.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from tile.errors import TileInternalError

ENTRY = "function"
PLACES_BYTES = sys.platform == "linux"


class MachineCode(NamedTuple):
    address: int
    memory: Any  # the code lasts as long as this does


@lru_cache(maxsize=512)
def machine_code(source: str) -> MachineCode:
    from tile.runtime.compiling import disk_cache

    if not PLACES_BYTES:
        return _linked_by_llvm(source)
    name = disk_cache.entry_name("host", os.uname().machine, source)
    if content := disk_cache.read(name, own=True):
        return _executable(bytes.fromhex(content["code"]))
    code = _compiled(source)
    disk_cache.write(name, {"entry": "(launcher)", "code": code.hex()})
    return _executable(code)


def machine_code_for_this_process(source: str) -> MachineCode:
    """For source that has addresses written into it, and so is of no use on disk."""
    return _executable(_compiled(source)) if PLACES_BYTES else _linked_by_llvm(source)


@contextmanager
def _parsed(source: str) -> Iterator[tuple[Any, Any]]:
    """A module, and a machine for any processor of this one's family."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # Optimising would take four times as long, to save a tenth of a microsecond a launch.
    machine = target.create_target_machine(
        opt=0, reloc="pic", codemodel="small", jit=not PLACES_BYTES
    )
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.verify()
        module.data_layout = str(machine.target_data)
        yield module, machine


def _compiled(source: str) -> bytes:
    import llvmlite.binding as llvm

    with _parsed(source) as (module, machine):
        image = llvm.ObjectFileRef.from_data(machine.emit_object(module))
    sections = {each.name(): each.data() for each in image.sections()}
    if b".rela.text" in sections:
        raise TileInternalError("a host function refers to something outside itself")
    return bytes(sections[b".text"])


def _executable(code: bytes) -> MachineCode:
    import mmap

    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    span = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
    if protect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return MachineCode(address, memory)


def _linked_by_llvm(source: str) -> MachineCode:
    import llvmlite.binding as llvm

    with _parsed(source) as (module, machine):
        image = llvm.ObjectFileRef.from_data(machine.emit_object(module))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(image)
    engine.finalize_object()
    return MachineCode(engine.get_function_address(ENTRY), engine)
