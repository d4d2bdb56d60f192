"""Timing a launch on the CPU without changing its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tile.interop.view import host_bytes, overlapping_runs
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid
from tile.runtime.compiling.translation import Translation
from tile.runtime.launch.general import native_code, run
from tile.runtime.launch.staging import with_copies
from tile.runtime.tuning.sampling import measure
from tile.runtime.tuning.timing import Clock, Work

_LINE_BYTES = 64


def machine() -> str:
    """What a choice holds for."""
    from tile.lowering.cpu.machine import this_processor
    from tile.runtime.native.threads import thread_limit

    return f"{this_processor().name}, {thread_limit()} threads"


def microseconds(
    translation: Translation, arguments: Sequence[Argument], grid: Grid, seconds: float
) -> float:
    """The kernel runs on copies of what it writes, which are made afresh before each run."""
    if native_code(translation, arguments) is None:
        return 0.0  # it has a breakpoint, which only the real launch may reach
    written = {view for position in translation.written for view in arguments[position].views}
    copies, refills = {}, []
    for each in overlapping_runs(view for argument in arguments for view in argument.views):
        if written.intersection(each.views):
            memory = np.empty(each.high - each.low + _LINE_BYTES, np.uint8)
            copy = memory[(each.low - memory.ctypes.data) % _LINE_BYTES :][: each.high - each.low]
            refills.append(partial(np.copyto, copy, host_bytes(each.low, each.high)))
            for view in each.views:
                address = copy.ctypes.data + view.address - each.low
                copies[view] = replace(view, address=address, owner=memory)

    def prepare() -> Work:
        for refill in refills:
            refill()
        return partial(run, translation, with_copies(arguments, copies), grid, None)

    return measure(None, prepare, Clock(None), seconds=seconds, flush=False).mean_us
