"""Try each entrant once in a process of its own pool, before anything is timed.

That compiles them on all cores and fills the disk caches. One that is refused, crashes or hangs
costs only its own result.
"""

import contextlib
import multiprocessing
import os
import time
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.connection import wait
from unittest import mock

import numpy as np
import torch
import triton

import tile
from benchmarks.entrants import WORKLOADS, Course
from benchmarks.peers.common import allocate_descriptors_with_torch
from benchmarks.workloads.workload import clear
from tile.runtime.compiling.ptxas import assemble, forget_assemblies
from tile.runtime.gpu import find_gpu

PATIENCE = 30  # seconds for one entrant


@dataclass(frozen=True)
class Trial:
    failure: str | None = None
    compile_seconds: float = 0.0  # from source to cubin, of all the entrant's kernels
    spill_bytes: int = 0


def summary(error):
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:160]}"


@lru_cache(maxsize=1)
def _operands(name):
    torch.cuda.empty_cache()  # many processes share the card's memory
    return Course(WORKLOADS[name]).first


def _try_tile(entrant, x):
    launches, spill_bytes = WORKLOADS[entrant.workload].launches(x, **entrant.config), 0
    forget_assemblies()
    start = time.perf_counter()
    for launch in launches:
        launch.kernel = launch.kernel.replace_hints()  # which remembers no programs
        spill_bytes += assemble(launch.compile(find_gpu().target().name).ptx).spill_bytes
    seconds = time.perf_counter() - start
    for launch in launches:
        launch.run()
    return Trial(None, seconds, spill_bytes)


def _try_peer(entrant, x):
    seconds, compiled = [], []
    triton.knobs.compilation.listener = lambda *, times, **_: seconds.append(times.total / 1e6)
    triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: compiled.append(fn)
    try:
        call = entrant.prepare(x)
        call()
        if entrant.who != "Triton":  # some library calls crash the driver only in a graph
            tile.benchmark([call, call], seconds=1e-3, rounds=1)
    finally:
        for each in compiled:
            each.jit_function.device_caches.clear()
    return Trial(None, sum(seconds))


def _serve(connection):
    """Caches are written but never read, and what a process pays for only once is paid first."""
    allocate_descriptors_with_torch()
    triton.knobs.compilation.always_compile = True
    triton.runtime.cache.triton_key()
    with mock.patch("tile.runtime.compiling.disk_cache.read", return_value=None):
        clear(np.empty(1, np.float16)).compile()
        while True:
            entrant = connection.recv()
            attempt = _try_tile if entrant.who == "tile" else _try_peer
            try:
                trial = attempt(entrant, _operands(entrant.workload))
            except Exception as error:
                trial = Trial(summary(error))
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:  # the context is lost
                connection.send((Trial(summary(error)), False))
                return
            connection.send((trial, True))


class _Worker:
    def __init__(self, context):
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, entrant):
        self.entrant, self.deadline = entrant, time.monotonic() + PATIENCE
        self.connection.send(entrant)

    def answer(self):
        """The trial and whether this worker can go on, or None if it is still at work."""
        if self.connection.poll():
            with contextlib.suppress(EOFError, OSError):
                return self.connection.recv()
            return Trial("its process crashed"), False
        if time.monotonic() > self.deadline:
            return Trial(f"it did not compile and run in {PATIENCE} s"), False
        return None

    def end(self):
        self.process.kill()
        self.process.join()


def try_all(entrants):
    """A `Trial` for each."""
    context = multiprocessing.get_context("forkserver")
    # Not our own modules: the server would find them by other paths, which are in the caches' keys.
    context.set_forkserver_preload(["torch", "triton"])
    waiting, busy, idle, trials = deque(dict.fromkeys(entrants)), [], [], {}
    try:
        while waiting or busy:
            while waiting and len(busy) < min(os.cpu_count(), 16):
                busy.append(idle.pop() if idle else _Worker(context))
                busy[-1].give(waiting.popleft())
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if answer := worker.answer():
                    trials[worker.entrant], can_go_on = answer
                    print(worker.entrant, trials[worker.entrant], sep=": ")
                    busy.remove(worker)
                    idle.append(worker) if can_go_on else worker.end()
    finally:
        for worker in busy + idle:
            worker.process.kill()
        for worker in busy + idle:
            worker.process.join()
    return trials
