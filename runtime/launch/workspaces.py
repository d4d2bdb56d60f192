"""Scratch memory for the programs that ask for a workspace.

Launches on one stream run one after the other, so they share a buffer. So do those that a graph
captures from one stream, and the graph keeps that buffer. A buffer starts with `MAX_ZEROED_BYTES`
that every kernel leaves as zeros, and a workspace starts as far before their end as it needs.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from tile.lowering.program import MAX_ZEROED_BYTES, Program, WorkspaceSlot
from tile.runtime.gpu import Gpu
from tile.runtime.launch.recipes import launched_grid, workspace_bytes

MAX_STREAMS = 16  # that keep a buffer; on any other, each launch allocates its own


class Lease(int):
    """The address of a workspace, which must be kept until its launch has been queued."""

    release: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.release:
            self.release()


class _Buffer:
    def __init__(self, gpu: Gpu, size: int, stream: int) -> None:
        self.size = size
        self.address = gpu.driver.allocate(size, stream)
        gpu.driver.upload(self.address, np.zeros(MAX_ZEROED_BYTES, np.uint8), stream)


class Workspaces:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._of_streams: dict[Hashable, _Buffer] = {}
        self._of_graphs = weakref.WeakValueDictionary[Hashable, _Buffer]()

    def lender(self, program: Program, stream: int) -> Callable[[int, int, int], int]:
        """A `lease` that is quick where the buffer is there already."""
        slot, name_of = program.workspace, self._gpu.driver.queue_name
        assert slot
        resident, start = self._gpu.load(program).resident_blocks, _start(slot)

        def lease(*grid: int) -> int:
            buffer = self._of_streams.get(name := name_of(stream)) or self._of_graphs.get(name)
            if buffer and buffer.size >= start + workspace_bytes(
                slot, launched_grid(program, grid, resident)
            ):
                return buffer.address + start
            return self.lease(program, stream, *grid)

        return lease

    def lease(self, program: Program, stream: int, *grid: int) -> int:
        """The address for a launch that is about to be queued."""
        gpu, driver, slot = self._gpu, self._gpu.driver, program.workspace
        assert slot
        launched, start = (
            launched_grid(program, grid, gpu.load(program).resident_blocks),
            _start(slot),
        )
        size = start + workspace_bytes(slot, launched)
        with gpu.active(), self._lock:
            # A handle would not do: that of a destroyed stream is used again while its work runs.
            is_capturing, name = driver.is_capturing(stream), driver.queue_name(stream)
            known = self._of_graphs if is_capturing else self._of_streams
            buffer = known.get(name)
            if buffer and buffer.size >= size:
                return buffer.address + start
            if name is None or not (is_capturing or buffer or len(known) < MAX_STREAMS):
                address = _Buffer(gpu, size, stream).address
                lease = Lease(address + start)
                lease.release = partial(_free, gpu, address, stream)
                return lease
            # An outgrown buffer stays, since another thread may be about to launch on it.
            size = max(size, 2 * buffer.size if buffer else 0)
            make = self._for_graph if is_capturing else partial(_Buffer, gpu)
            known[name] = buffer = make(size, stream)
            return buffer.address + start

    def _for_graph(self, size: int, stream: int) -> _Buffer:
        """It is made outside the graph: one that allocates cannot be cloned, and is slower."""
        gpu = self._gpu
        buffer = _Buffer(gpu, size, gpu.private_stream)
        gpu.driver.wait(gpu.private_stream)
        weakref.finalize(buffer, gpu.release, buffer.address).atexit = False
        gpu.hold_for_graph([buffer], stream)
        return buffer


def _free(gpu: Gpu, address: int, stream: int) -> None:
    with gpu.active():
        gpu.driver.free(address, stream)


def _start(slot: WorkspaceSlot) -> int:
    return MAX_ZEROED_BYTES - slot.zeroed_bytes


def workspaces_of(gpu: Gpu) -> Workspaces:
    known: dict[str, Workspaces] = vars(gpu)  # they die with their GPU
    return known.get("_workspaces") or known.setdefault("_workspaces", Workspaces(gpu))
