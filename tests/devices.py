"""The devices that tests run kernels on."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np

import tile
from tile.interop.view import view_of_numpy
from tile.lowering.target import find_target
from tile.runtime.compiling.ptxas import assemble, find_ptxas
from tile.runtime.cuda.driver import cuda_driver
from tile.runtime.driver import DriverError
from tile.runtime.drivers import use_driver
from tile.runtime.launch.staging import Staging

__all__ = ["ARCHS", "KINDS", "OTHER_ARCHS", "Device", "all_devices", "assemble", "has_gpu"]

KINDS = ("interpreter", "cpu", "sim", "cuda")
ARCHS = ("sm_80", "sm_90")
OTHER_ARCHS = ("sm_75", "sm_89", "sm_100", "sm_120")  # one for each other set of features


@cache
def has_gpu():
    try:
        return bool(cuda_driver().cards())
    except DriverError:
        return False


@dataclass(frozen=True)
class Device:
    kind: str
    arch: str | None = None

    def __str__(self):
        return f"{self.kind}-{self.arch}" if self.arch else self.kind

    @property
    def is_host(self):
        return self.kind in KINDS[:2]

    def is_available(self):
        if self.kind == "cuda":
            return has_gpu() and find_target(self.arch).runs_on(cuda_driver().cards()[0].arch)
        return True

    @contextmanager
    def activate(self, seed=0, assembles=True):
        """Through the environment too, which threads and child processes inherit."""
        name = self.kind if self.is_host else "cuda"
        with ExitStack() as stack:
            arch = {"TILE_ARCH": self.arch} if self.arch else {}
            stack.enter_context(mock.patch.dict(os.environ, TILE_DEVICE=name, **arch))
            stack.enter_context(tile.device(name))
            stack.enter_context(
                mock.patch("tile.runtime.launch.general.Staging", WholeBufferStaging)
            )
            if self.kind == "sim":
                check = assemble if assembles else parse
                stack.enter_context(use_driver(checking_simulator(self.arch, seed, check)))
            yield self


def all_devices(archs=ARCHS):
    return [*map(Device, KINDS[:2]), *(Device(kind, arch) for kind in KINDS[2:] for arch in archs)]


def parse(ptx, arch):
    """For a virtual architecture ptxas checks each instruction, but spends no time on code."""
    target = arch + "a" * (f".target {arch}a" in ptx)
    command = [find_ptxas(), f"-arch={target.replace('sm', 'compute')}", "-o", os.devnull, "-"]
    result = subprocess.run(command, input=ptx, capture_output=True, text=True, check=False)
    assert not result.returncode, result.stderr


def checking_simulator(arch, seed, check):
    from tests.sim.driver import SimulatedDriver

    class CheckingSimulator(SimulatedDriver):
        """Passes only PTX that ptxas accepts. That is checked while the kernel runs."""

        def load(self, ptx, entry, shared_bytes):
            assemblies.append(assembler.submit(check, ptx, arch))
            return super().load(ptx, entry, shared_bytes)

        def launch(self, launch):
            super().launch(launch)
            while assemblies:
                assemblies.pop().result()

    assembler, assemblies = ThreadPoolExecutor(1), []
    return CheckingSimulator(arch, seed)


class WholeBufferStaging(Staging):
    """Stages the whole array that a view was cut from, and brings all of it back.

    Ordinary staging moves only the view, which would hide a kernel's stray reads and writes.
    """

    def upload(self, views):
        self.buffers = {view: _whole_buffer(view) for view in views}
        super().upload([*views, *self.buffers.values()])

    def write_back(self, view):
        if view.size:
            super().write_back(self.buffers[view])


def _whole_buffer(view):
    array = view.owner
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    if not isinstance(array, np.ndarray) or not array.flags.forc or array.nbytes > 1 << 28:
        return view
    whole = view_of_numpy(array)
    return replace(whole, shape=(array.nbytes,), strides=(1,), element=np.dtype(np.uint8))
