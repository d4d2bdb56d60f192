"""The simulator behind the runtime's driver class."""

import threading

from tile.runtime.driver import Card, Driver

from .device import Device
from .entry_points import CEntryPoints
from .errors import UsageError
from .tensor_map import TensorMap


class SimulatedDriver(Driver):
    """Faults are raised by `launch` itself, as subclasses of `SimulationError`.

    `edit_ptx` is applied to each module as it is loaded, so that a test can plant a fault.
    """

    def __init__(self, arch="sm_90", seed=0, edit_ptx=None):
        self.arch, self.edit_ptx = arch, edit_ptx
        self.device = Device(arch, seed)
        self._functions = [None]  # a handle is an index, and is never 0
        self._lock = threading.Lock()
        self.in_c = CEntryPoints(self)

    def cards(self):
        sizes = self.device.processors, self.device.architecture.shared_per_block, 1 << 20
        return [Card(f"Simulated {self.arch}", self.arch, *sizes, 50 * 10**9)]

    def load(self, ptx, entry, shared_bytes):
        if shared_bytes > self.device.architecture.shared_per_block:
            raise UsageError(f"{shared_bytes} bytes of shared memory are too many for {self.arch}")
        with self._lock:
            kernels = self.device.load(self.edit_ptx(ptx) if self.edit_ptx else ptx)
            if entry not in kernels:
                raise UsageError(f"the module has no kernel named {entry}")
            self._functions.append((kernels[entry], max(shared_bytes, 48 * 1024)))
            return len(self._functions) - 1

    def unload(self, function):
        self._functions[function] = None

    def occupancy(self, function, threads, shared_bytes):
        """At most two, so that the loops of persistent kernels take several trips."""
        return min(2, self.device.blocks_per_processor(threads, shared_bytes))

    def resident_clusters(self, function, threads, shared_bytes, blocks):
        return self.occupancy(function, threads, shared_bytes) * self.device.processors // blocks

    def encode(self, tensor_map):
        self.in_c.raise_fault()
        layout = tensor_map.extents, tensor_map.strides, tensor_map.box
        return TensorMap(
            tensor_map.address,
            tensor_map.itemsize,
            *layout,
            tensor_map.swizzle_bytes,
            element=tensor_map.element,
        ).encode()

    def entry_points(self, ordinal):
        return self.in_c.for_gpu(ordinal)

    def launch(self, launch):
        self.in_c.raise_fault()
        if self._functions[launch.function] is None:
            raise UsageError("the kernel's module is not loaded")
        kernel, allowed_shared_bytes = self._functions[launch.function]
        if launch.shared_bytes > allowed_shared_bytes:
            raise UsageError(
                f"the kernel was allowed {allowed_shared_bytes} bytes of shared memory"
            )
        if tuple(launch.offsets) != kernel.parameter_offsets:
            raise UsageError(
                f"parameters are packed at {launch.offsets}, "
                f"but the kernel has them at {kernel.parameter_offsets}"
            )
        parameters = bytes(launch.parameters[: kernel.parameter_bytes])
        with self._lock:
            self.device.launch(kernel, launch.grid, launch.threads, launch.shared_bytes, parameters)

    def allocate(self, size, stream):
        with self._lock:
            return self.device.memory.allocate(size)

    def free(self, address, stream):
        self.device.memory.free(address)  # no lock: the garbage collector calls this at any time

    def upload(self, address, source, stream):
        self.device.memory.view(address, source.size)[:] = source

    def download(self, target, address, stream):
        target[:] = self.device.memory.view(address, target.size)
