"""A first run in a process of its own, since nothing else can stop a kernel that never ends."""

from __future__ import annotations

import io
import os
import pickle
import subprocess
import sys
from typing import Any

import numpy as np

from tile.interop.arrays import is_array
from tile.runtime.device_array import to_device
from tile.runtime.facts import specialise
from tile.runtime.gpu import synchronize
from tile.runtime.kernel import kernel
from tile.runtime.launching import gpu_for, run
from tile.runtime.settings import current_device

READY = b"tile: about to launch\n"


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic) and is_array(value):
            return np.asarray, (to_device(value).to_numpy(),)
        return NotImplemented


def run_with_timeout(chosen: kernel, grid: Any, args: tuple[Any, ...], seconds: float) -> None:
    """Raise `TimeoutError` if the launch overruns. Other failures are left to the real run."""
    values = chosen._values(args, {})
    request = io.BytesIO()
    _HostPickler(request).dump((chosen, chosen._grid(grid, values), values))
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
            if any(line.endswith(READY) for line in child.stdout):
                child.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the kernel ran for more than {seconds} seconds") from None
        finally:
            child.kill()


def _serve() -> None:
    chosen, grid, values = pickle.loads(sys.stdin.buffer.read())
    binding = chosen._bind(values, as_cutile=True)
    translation = chosen._translate(binding)
    if gpu := gpu_for(binding.arguments):
        with gpu.active():
            gpu.load(translation.program(specialise(binding.arguments, grid), gpu.target()))
    os.write(1, READY)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # nobody reads what the kernel prints
    run(translation, binding.arguments, grid, None)
    synchronize()


if __name__ == "__main__":
    _serve()
