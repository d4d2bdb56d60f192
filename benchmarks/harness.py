"""Contenders that have been checked, on operands that do not fit in the cache."""

import math
import statistics
from dataclasses import dataclass
from functools import partial

ROTATED_BYTES = 256 << 20
RATE_UNITS = {"TFLOP/s": 1e12, "GB/s": 1e9}
TIME_UNITS = {"us": 1e-6, "ms": 1e-3}


@dataclass
class Result:
    name: str
    samples: tuple  # seconds per call
    amount: float = 1  # operations or bytes per call
    goal: float | None = None  # the least that our rate over this one's should be

    @property
    def rate(self):
        return self.amount / statistics.median(self.samples)

    def summary(self, unit):
        seconds = statistics.median(self.samples)
        value = self.rate / RATE_UNITS[unit] if unit in RATE_UNITS else seconds / TIME_UNITS[unit]
        return {"name": self.name, "value": value, "seconds": seconds, "samples": self.samples}


@dataclass
class Contender:
    name: str
    calls: list  # the same work on each set of operands
    amount: float
    goal: float | None


class Problem:
    """Sets of tensors from `make()`, the last of each an output, and what it should become.

    `reference` takes a set and returns the exact result. `amount` is the operations or bytes of
    one call; by default, each tensor is moved once.
    """

    def __init__(self, make, reference, *, amount=None, tolerance=4e-3, in_place=False):
        first = make()
        size = sum(tensor.nbytes for tensor in first)
        self.sets = [first, *(make() for _ in range(max(1, math.ceil(ROTATED_BYTES / size) - 1)))]
        self.reference, self.amount = reference, amount or size
        self.tolerance, self.in_place = tolerance, in_place

    def contender(self, name, run, goal=None):
        """`run` takes a set, and writes the output or returns it, whole or as a tuple of rows."""
        operands = self.sets[0]
        if not self.in_place:
            operands[-1].fill_(math.nan if operands[-1].is_floating_point() else -1)
        exact = self.reference(*operands)
        result = run(*operands)
        result = operands[-1] if result is None else result
        parts = zip(result, exact, strict=True) if isinstance(result, tuple) else [(result, exact)]
        error = math.hypot(*((x.to(y.dtype) - y).norm() for x, y in parts)) / float(exact.norm())
        assert error <= self.tolerance, f"{name} is wrong: its relative error is {error}"
        return Contender(name, [partial(run, *each) for each in self.sets], self.amount, goal)


def cost(kernel, *args, **kwargs):
    """The registers of a kernel on this GPU, and its spills if it has any."""
    from tile.runtime.compiling.ptxas import assemble
    from tile.runtime.gpu import find_gpu

    assembly = assemble(kernel.compile(*args, arch=find_gpu().target().name, **kwargs).ptx)
    spills = f" (+{assembly.spill_bytes} B spilled)" if assembly.spill_bytes else ""
    return f"{assembly.registers}{spills}"
