"""From a kernel's IR to native code in this process, made once and kept on disk."""

from __future__ import annotations

import base64
import itertools
import os
import platform
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from tile.dtypes import Kind
from tile.ir.core import Function, Value
from tile.ir.printer import format_function
from tile.ir.recursion import room_to_compile
from tile.lowering.program import ArrayFacts, ScalarFacts, Specialisation
from tile.ops.debug import Breakpoint
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.facts import specialise
from tile.runtime.compiling.translation import Translation, compile_in_time
from tile.runtime.memo import Memo
from tile.runtime.native.kernels import NativeKernel

HAS_BACK_END = os.name == "posix" and platform.machine() in ("x86_64", "aarch64", "arm64")

_kernels: WeakKeyDictionary[Translation, Memo[Specialisation, NativeKernel | None]]
_kernels = WeakKeyDictionary()
_library_numbers = itertools.count()


def native_kernel(translation: Translation, arguments: Sequence[Argument]) -> NativeKernel | None:
    """The code for these arguments. None stands for a kernel that needs the interpreter."""
    function = translation.function
    known = zip(function.parameters, specialise(arguments).arguments, strict=True)
    facts = Specialisation(tuple(_that_matter(*pair) for pair in known))
    memo = _kernels.get(translation) or _kernels.setdefault(translation, Memo())
    return memo.get(facts, lambda: _load(function, facts))


def _that_matter(parameter: Value, facts: ScalarFacts | ArrayFacts) -> ScalarFacts | ArrayFacts:
    """A CPU gains nothing from the rest, so other shapes and offsets compile nothing."""
    if isinstance(facts, ScalarFacts):
        return ScalarFacts()
    widest = 8 if parameter.dtype.kind is Kind.RECORD else parameter.dtype.itemsize
    return replace(
        facts,
        base_divisor=min(facts.base_divisor, widest),
        stride_divisors=tuple(min(each, widest) for each in facts.stride_divisors),
        extent_divisors=(1,) * len(facts.extent_divisors),
        is_regular=False,
    )


def _load(function: Function, facts: Specialisation) -> NativeKernel | None:
    if not HAS_BACK_END or any(isinstance(op, Breakpoint) for op in function.body.walk()):
        return None
    import llvmlite.binding as llvm

    library = llvm.JITLibraryBuilder().add_object_img(_object_code(function, facts))
    library.add_current_process().export_symbol("start").export_symbol("join")
    try:
        return NativeKernel(function, library.link(_linker(), f"tile{next(_library_numbers)}"))
    except RuntimeError as error:  # as where a process may not make executable memory
        message = f"kernels are interpreted, since native code cannot be loaded: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def _object_code(function: Function, facts: Specialisation) -> bytes:
    from tile.lowering.cpu.machine import this_processor
    from tile.runtime.compiling import disk_cache

    with room_to_compile(function.name):
        inputs = format_function(function), repr((facts, this_processor()))
    name = disk_cache.entry_name("native", disk_cache.compiler_version(), *inputs)
    if content := disk_cache.read(name, own=True):
        return base64.b64decode(content["code"])

    from tile.lowering.cpu.compiler import lower

    code = compile_in_time(function, partial(lower, facts=facts, processor=this_processor()))
    disk_cache.write(name, {"entry": function.name, "code": base64.b64encode(code).decode()})
    return code


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)  # which keeps code near its constants
