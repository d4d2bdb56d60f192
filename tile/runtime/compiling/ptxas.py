"""NVIDIA's assembler, where it is installed: it tells what a kernel's PTX will cost.

Launches never need it, since the driver assembles PTX itself.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from tile.errors import TileCompilerExecutionError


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


@lru_cache(maxsize=1024)
def assemble(ptx: str, arch: str | None = None) -> Assembly:
    """Assemble for `arch`, by default the PTX's own target."""
    ptxas = find_ptxas()
    if ptxas is None:
        raise FileNotFoundError("ptxas was not found; `pip install nvidia-cuda-nvcc` provides it")
    target = ptx.partition(".target ")[2].split(maxsplit=1)[0].rstrip(",")
    arch = target if arch in (None, target.rstrip("a")) else arch
    command = [ptxas, "-v", f"-arch={arch}", "-o", os.devnull, "-"]
    result = subprocess.run(command, input=ptx, capture_output=True, text=True, check=False)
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
