"""A simulated GPU: memory, loaded modules, and launches that run to their end at once."""

import gc
import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .block import Block
from .errors import DeadlockError, UsageError
from .instructions.clusters import Cluster
from .memory import GlobalMemory
from .parser import Module
from .program import Program, lay_out, place_globals

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_CLUSTER = 8
_MAX_IDLE_TRIPS = 5_000  # of polling loops, during which nothing else happens
_MAX_TRIPS = 1_000_000


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int]
    shared_per_block: int
    threads_per_sm: int = 2048
    reserved_per_block: int = 1024

    @property
    def shared_per_sm(self):
        return self.shared_per_block + self.reserved_per_block


ARCHITECTURES = {
    "sm_75": Architecture((7, 5), 64 * 1024, 1024, reserved_per_block=0),
    "sm_80": Architecture((8, 0), 163 * 1024),
    "sm_86": Architecture((8, 6), 99 * 1024, 1536),
    "sm_87": Architecture((8, 7), 163 * 1024, 1536),
    "sm_89": Architecture((8, 9), 99 * 1024, 1536),
    "sm_90": Architecture((9, 0), 227 * 1024),
    "sm_100": Architecture((10, 0), 227 * 1024),
    "sm_103": Architecture((10, 3), 227 * 1024),
    "sm_110": Architecture((11, 0), 227 * 1024, 1536),
    "sm_120": Architecture((12, 0), 99 * 1024, 1536),
    "sm_121": Architecture((12, 1), 99 * 1024, 1536),
}


class Kernel:
    """An entry point of a loaded module."""

    def __init__(self, module, function, global_addresses):
        self.module, self.function, self.global_addresses = module, function, global_addresses
        offsets, self.parameter_bytes = lay_out(function.parameters)
        self.parameter_offsets = tuple(offsets.values())
        self._programs = {}

    def program(self, shape):
        if shape not in self._programs:
            self._programs[shape] = Program(
                self.module, self.function, shape, self.global_addresses
            )
        return self._programs[shape]


class Device:
    def __init__(self, arch="sm_90", seed=0, processors=2):
        self.architecture = ARCHITECTURES[arch]
        self.seed, self.processors = seed, processors
        self.memory = GlobalMemory()
        self.launch_numbers = itertools.count()

    def load(self, ptx):
        """The kernels of a PTX module, by name."""
        module = Module(ptx)
        least, own = (
            divmod(int(module.target[3:].rstrip("af") or 0), 10),
            self.architecture.capability,
        )
        if least > own or (module.target.endswith("a") and least != own):
            raise UsageError(f"PTX for {module.target} does not run on this device")
        addresses = place_globals(module, self.memory)
        entries = [function for function in module.functions.values() if function.is_entry]
        return {entry.name: Kernel(module, entry, addresses) for entry in entries}

    def blocks_per_processor(self, threads, shared_bytes):
        card = self.architecture
        by_memory = card.shared_per_sm // max(shared_bytes + card.reserved_per_block, 1)
        return min(32, card.threads_per_sm // threads, by_memory)

    def launch(self, kernel, grid, shape, shared_bytes, parameters):
        """Run a kernel, given its parameters packed as the driver takes them."""
        grid, shape = _triple(grid), _triple(shape)
        self._check_launch(kernel, grid, shape, parameters)
        program = kernel.program(shape)
        total_shared = program.static_shared_bytes + shared_bytes
        if total_shared > self.architecture.shared_per_block:
            raise UsageError(
                f"{total_shared} bytes of shared memory are more than a block can have"
            )
        self.memory.set_parameters(parameters)
        resident = self.processors * self.blocks_per_processor(program.size, total_shared)
        with np.errstate(all="ignore"), _collector_paused():
            Launch(self, program, grid, shared_bytes).run(resident)

    @staticmethod
    def _check_launch(kernel, grid, shape, parameters):
        tuning = kernel.function.tuning
        if not all(1 <= extent <= most for extent, most in zip(grid, _MAX_GRID, strict=True)):
            raise UsageError(f"{grid} is not a valid grid")
        most = math.prod(tuning.get("maxntid", (1024,)))
        if not 1 <= math.prod(shape) <= most or _triple(tuning.get("reqntid", shape)) != shape:
            raise UsageError(f"{kernel.function.name} cannot run in blocks of {shape} threads")
        if (size := tuning.get("reqnctapercluster", (1,))[0]) > _MAX_CLUSTER or grid[0] % size:
            raise UsageError(f"the grid {grid} cannot be made of clusters of {size} blocks")
        if len(parameters) != kernel.parameter_bytes:
            raise UsageError(
                f"{kernel.function.name} takes {kernel.parameter_bytes} bytes of parameters, "
                f"not {len(parameters)}"
            )


class Launch:
    """Blocks start in order, as many as fit, and take turns whenever one of them spins."""

    def __init__(self, device, program, grid, shared_bytes):
        self.memory, self.program, self.grid = device.memory, program, grid
        self.shared_bytes, self.number = shared_bytes, next(device.launch_numbers)
        self.random = np.random.default_rng(device.seed) if device.seed else None
        self._trips = self._idle_trips = 0

    def note_progress(self):
        self._idle_trips = 0

    def note_trip(self, polled):
        self._trips += 1
        self._idle_trips += polled

    def run(self, resident):
        (width, height, _), size = self.grid, self.program.cluster_size
        indices = (
            (i % width, i // width % height, i // width // height)
            for i in range(math.prod(self.grid))
        )

        def next_cluster():
            own = list(itertools.islice(indices, size))
            cluster = Cluster(len(own))
            return [(index, cluster) for index in own]

        # A block, or its index and cluster until it starts.
        queue = [each for _ in range(max(resident // size, 1)) for each in next_cluster()]
        while queue:
            block = queue.pop(self.random.integers(len(queue)) if self.random else 0)
            if isinstance(block, tuple):
                block = Block(self, *block)
            if block.run():
                queue += next_cluster() if block.cluster.has_ended() else []
                self._trips = self._idle_trips = 0
            elif self._idle_trips > _MAX_IDLE_TRIPS or self._trips > _MAX_TRIPS:
                raise DeadlockError(f"deadlock: a loop never ends\n{block.describe_waits()}")
            else:
                queue.append(block)


@contextmanager
def _collector_paused():
    """Decoding makes a great many closures that all live on, so collecting only wastes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _triple(extents):
    extents = (extents,) if isinstance(extents, int) else tuple(map(int, extents))
    return extents + (1,) * (3 - len(extents))
