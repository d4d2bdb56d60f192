"""Comparing native code with the interpreter, and compiling it for other processors."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import tile
from tests.ops.harness import assert_same
from tile.lowering.cpu import machine
from tile.lowering.cpu.program import Processor
from tile.runtime.native import kernels

HOST = machine.this_processor()
AARCH64 = Processor("aarch64-unknown-linux-gnu", "neoverse-n1")
# What this machine can run besides its own code, down to no FMA and no conversions of float16.
OLDER = {
    name: Processor(HOST.triple, name, features)
    for name, features in (("x86-64", ""), ("x86-64-v3", "+avx,+avx2,+fma,+f16c"))
    if HOST.is_x86 and (not features or HOST.has("avx2"))
}


def compiled_for(processor):
    return mock.patch.object(machine, "this_processor", lambda: processor)


@contextmanager
def wholly_native():
    """No op may be computed with NumPy."""
    with mock.patch.object(kernels, "run_reference", side_effect=AssertionError("not native")):
        yield


def agree(function, grid, *arguments):
    """Launch on copies of the arrays, natively and on the interpreter, and return the copies."""
    results = []
    for device in ("cpu", "interpreter"):
        copies = [np.array(x, order="K") if isinstance(x, np.ndarray) else x for x in arguments]
        with tile.device(device), wholly_native():
            tile.kernel(function)[grid](*copies)
        results.append([x for x in copies if isinstance(x, np.ndarray)])
    for ours, reference in zip(*results, strict=True):
        assert_same(ours, reference)
    return results[0]
