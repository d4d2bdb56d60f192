"""A first run in a process of its own, since nothing else can stop a kernel that never ends.

That process gets the kernel's IR and copies of its arguments, and needs none of the user's code.
"""

from __future__ import annotations

import io
import os
import pickle
import subprocess
import sys
from typing import Any

from tile.errors import TileDeadlockError
from tile.interop.arrays import OwnArray
from tile.interop.view import ArrayView, view_of_numpy
from tile.ops.pointwise import FUNCTIONS, ScalarFunction
from tile.records.dtypes import RecordType, record_dtype
from tile.runtime.arrays.device_array import to_device
from tile.runtime.binding.facts import specialise
from tile.runtime.compiling.translation import Translation
from tile.runtime.definition import Definition
from tile.runtime.gpu import synchronize
from tile.runtime.launch.general import gpu_for, run
from tile.runtime.settings import current_device

READY = b"tile: about to launch\n"
NEVER_ENDS = 3  # the exit status, if the CPU finds that out


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ArrayView):
            host = value if value.on_host else to_device(OwnArray(value))
            return view_of_numpy, (host.to_numpy(),)
        if isinstance(value, RecordType):
            return record_dtype, (value.layout,)
        if isinstance(value, ScalarFunction):
            return _scalar_function, (value.name,)
        return NotImplemented


def _scalar_function(name: str) -> ScalarFunction:
    return FUNCTIONS[name]


def run_with_timeout(chosen: Definition, grid: Any, args: tuple[Any, ...], seconds: float) -> None:
    """Raise `TimeoutError` if the launch overruns. Other failures are left to the real run."""
    values = chosen.values(args, {})
    binding = chosen.bind(values, as_cutile=True)
    translation, request = chosen.translate(binding), io.BytesIO()
    source = translation.function, translation.options
    _HostPickler(request).dump((source, binding.arguments, chosen.grid(grid, values)))
    path = os.pathsep.join(each or os.curdir for each in sys.path)
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": path, "TILE_DEVICE": current_device()},
    ) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(request.getvalue())
            child.stdin.close()
            has_started = any(line.endswith(READY) for line in child.stdout)
            if has_started and child.wait(seconds) == NEVER_ENDS:
                raise TimeoutError("the kernel never ends")
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the kernel ran for more than {seconds} seconds") from None
        finally:
            child.kill()


def _serve() -> None:
    source, arguments, grid = pickle.loads(sys.stdin.buffer.read())
    translation = Translation(*source)
    if gpu := gpu_for(arguments):
        with gpu.active():
            facts = specialise(arguments, grid, gpu.card.processors)
            gpu.load(translation.program(facts, gpu.target()))
    os.write(1, READY)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # nobody reads what the kernel prints
    try:
        run(translation, arguments, grid, None)
    except TileDeadlockError:
        sys.exit(NEVER_ENDS)
    synchronize()


if __name__ == "__main__":
    _serve()
