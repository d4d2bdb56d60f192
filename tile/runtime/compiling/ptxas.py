"""NVIDIA's assembler, where it is installed: it tells what a kernel's PTX will cost.

Launches never need it, since the driver assembles PTX itself.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from tile.errors import TileCompilerExecutionError

_SOURCE_LINES = re.compile(r"\n(?:\t\.loc\t|\t\.file\t|\$L__tmp\d+:$).*", re.MULTILINE)


@dataclass(frozen=True)
class Assembly:
    registers: int
    spill_bytes: int  # stores and loads, per thread
    stack_bytes: int  # local memory per thread
    warnings: tuple[str, ...]  # also the notes on lost performance, such as serialised wgmma


@cache
def find_ptxas() -> str | None:
    """On the path, in the toolkit, or in NVIDIA's wheel."""
    wheel = importlib.util.find_spec("nvidia")
    roots = wheel.submodule_search_locations if wheel else None
    folders = [os.environ.get("PATH", "")]
    folders += [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    folders += [str(folder) for root in roots or () for folder in Path(root).glob("cu*/bin")]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


@dataclass(frozen=True)
class _Module:
    """Two are equal if they differ only in the kernel's name and source lines."""

    arch: str
    instructions: str
    ptx: str = field(compare=False)


def assemble(ptx: str, arch: str | None = None) -> Assembly:
    """Assemble for `arch`, by default the PTX's own target."""
    target = ptx.partition(".target ")[2].split(maxsplit=1)[0].rstrip(",")
    name = ptx.partition(".entry ")[2].partition("(")[0]
    instructions = _SOURCE_LINES.sub("", ptx.replace(name, "kernel") if name else ptx)
    return _assemble(
        _Module(target if arch in (None, target.rstrip("a")) else arch, instructions, ptx)
    )


def forget_assemblies() -> None:
    _assemble.cache_clear()


@lru_cache(maxsize=1024)
def _assemble(module: _Module) -> Assembly:
    ptxas = find_ptxas()
    if ptxas is None:
        raise FileNotFoundError("ptxas was not found; `pip install nvidia-cuda-nvcc` provides it")
    command = [ptxas, "-v", f"-arch={module.arch}", "-o", os.devnull, "-"]
    result = subprocess.run(command, input=module.ptx, capture_output=True, text=True, check=False)
    log = result.stdout + result.stderr
    if result.returncode:
        raise TileCompilerExecutionError(f"ptxas refused the PTX:\n{log}")

    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, log)]

    return Assembly(
        registers=max(numbers(r"Used (\d+) registers")),
        spill_bytes=sum(numbers(r"(\d+) bytes spill")),
        stack_bytes=sum(numbers(r"(\d+) bytes stack frame")),
        warnings=tuple(re.findall(r".*(?:warning|Performance Loss|\(C75\d\d\)).*", log)),
    )
