"""NVIDIA's bindings on the simulator, with the rules of an old driver and of graph capture."""

import ctypes
import itertools
import threading
from ctypes import CFUNCTYPE, POINTER, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

from tests.sim.driver import SimulatedDriver
from tests.sim.entry_points import ENCODER_TYPES
from tile.interop.view import host_bytes

Status = cu.CUresult
OK, RELAXED = Status.CUDA_SUCCESS, 2


@dataclass
class Graph:
    number: int
    is_spoilt: bool = False
    nodes: list = field(default_factory=list)  # the parameters of each kernel
    destructors: list = field(default_factory=list)

    def destroy(self):
        for destructor, argument in self.destructors:
            CFUNCTYPE(None, c_void_p)(destructor)(argument)


def in_c(*types):
    """Marks a function that only `cuGetProcAddress` finds."""
    return lambda function: setattr(function, "prototype", CFUNCTYPE(c_int, *types)) or function


class FakeCuda:
    """Work runs at once, captured or not. Streams from 100 on synchronise with the default one."""

    def __init__(self, has_pools=True):
        self.has_pools, self.simulator = has_pools, SimulatedDriver()
        self.captures, self.allocated, self.query_status = {}, set(), OK
        self._thread, self._numbers = threading.local(), itertools.count(200)
        self.records = []  # the stream of each event
        self.waits = []  # a stream, and the one that it waited for
        self._entries, self._objects, self.stream_ids = [], {}, {}

    def __getattr__(self, name):
        if name.startswith(("CU", "cuuint")):
            return getattr(cu, name)
        raise RuntimeError(f'Function "{name}" not found')

    def begin_capture(self, stream):
        return self.captures.setdefault(stream, Graph(next(self._numbers)))

    def _spoil(self, graphs):
        for graph in graphs:
            graph.is_spoilt = True
        return Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if graphs else OK

    def _unsafe(self):
        return self._spoil([] if getattr(self._thread, "mode", 0) == RELAXED else self._graphs())

    def _graphs(self, first_stream=0):
        return [graph for stream, graph in self.captures.items() if stream >= first_stream]

    def _use(self, stream):
        return self._spoil([] if stream else self._graphs(100))

    def cuGetProcAddress(self, name, version, flags):
        assert version == 12000
        function = getattr(self, f"c_{name.decode()}")
        self._entries.append(function.prototype(lambda *values: int(function(*values) or 0)))
        return OK, ctypes.cast(self._entries[-1], c_void_p).value, 0

    def cuDeviceGetAttribute(self, key, ordinal):
        values = {"MAJOR": 9, "MINOR": 0, "COUNT": 2, "SUPPORTED": self.has_pools, "SIZE": 64}
        values |= {"OPTIN": 227 << 10, "RATE": 10**6, "WIDTH": 256}
        return OK, values[key.name.rpartition("_")[2]]

    def _constant(*results):
        return lambda self, *arguments: (OK, *results)

    cuInit = cuCtxSetCurrent = cuFuncSetAttribute = cuMemPoolSetAttribute = _constant()
    cuDriverGetVersion, cuDeviceGetName = _constant(12020), _constant(b"Fake")
    cuDeviceGetCount = cuDevicePrimaryCtxRetain = cuCtxGetCurrent = cuEventCreate = _constant(1)
    cuOccupancyMaxActiveBlocksPerMultiprocessor, cuCtxGetDevice = _constant(1), _constant(0)
    cuGetErrorString = _constant(b"refused")

    def cuPointerGetAttribute(self, key, address):
        return OK if address in self.allocated else Status.CUDA_ERROR_INVALID_VALUE, 0

    def cuStreamCreate(self, flags):
        return OK, 99 if flags else next(self._numbers)

    def cuModuleLoadDataEx(self, text, *options):
        return OK, text[:-1].decode()

    def cuModuleGetFunction(self, ptx, entry):
        return OK, self.simulator.load(ptx, entry.decode(), 0)

    def _parameters(self, function, table):
        kernel = self.simulator._functions[function][0]
        return kernel, ctypes.string_at(c_void_p.from_address(table).value, kernel.parameter_bytes)

    def cuLaunchKernelEx(self, config, function, table, extra):
        if status := self._use(stream := int(config.hStream)):
            return (status,)
        kernel, parameters = self._parameters(function, table)
        if graph := self.captures.get(stream):
            graph.nodes.append(parameters)
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        shared = config.sharedMemBytes
        self.simulator.device.launch(kernel, grid, config.blockDimX, shared, parameters)
        return (OK,)

    @in_c(c_void_p, c_void_p, c_void_p, c_void_p)
    def c_cuLaunchKernelEx(self, config, *rest):
        return self.cuLaunchKernelEx(cu.CUlaunchConfig(_ptr=config), *rest)[0]

    @in_c(POINTER(c_uint64))
    def c_cuCtxGetCurrent(self, context):
        context[0] = 1

    @in_c(c_void_p)
    def c_cuCtxSetCurrent(self, context):
        pass

    @in_c(*ENCODER_TYPES)
    def c_cuTensorMapEncodeTiled(self, *arguments):
        self.simulator.in_c.encode(*arguments)

    def cuStreamGetId(self, stream):
        return OK, self.stream_ids.get(int(stream), int(stream))

    def cuMemPoolCreate(self, properties):
        return OK if self.has_pools else Status.CUDA_ERROR_NOT_SUPPORTED, 1

    def cuMemAlloc(self, size):
        self.allocated.add(address := self.simulator.allocate(size, 0))
        return self._unsafe(), address

    def cuMemFree(self, address):
        self.allocated.remove(address)
        self.simulator.free(address, 0)
        return (self._unsafe(),)

    def cuMemAllocFromPoolAsync(self, size, pool, stream):
        return (status, 0) if (status := self._use(stream)) else self.cuMemAlloc(size)

    def cuMemFreeAsync(self, address, stream):
        assert self.has_pools
        return (self._use(stream) or self.cuMemFree(address)[0],)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.simulator.upload(target, host_bytes(source, source + size), stream)
        return (self._use(stream),)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.simulator.download(host_bytes(target, target + size), source, stream)
        return (self._use(stream),)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.simulator.copy(target, source, size, stream)
        return (self._use(stream),)

    def cuMemsetD8Async(self, address, value, size, stream):
        return (self._use(stream),)

    def cuCtxSynchronize(self):
        return (self._spoil(self._graphs()),)

    def cuStreamSynchronize(self, stream):
        return (self._use(stream) or self._unsafe(),)

    def cuEventRecord(self, event, stream):
        self.records.append(int(stream))
        return (self._use(int(stream)),)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((int(stream), self.records[-1]))
        return (self._use(int(stream)),)

    def cuEventQuery(self, event):
        return (self._unsafe() or self.query_status,)

    def cuEventSynchronize(self, event):
        return (self._unsafe(),)

    @in_c(POINTER(c_float), c_void_p, c_void_p)
    def c_cuEventElapsedTime(self, milliseconds, start, stop):
        milliseconds[0] = 2

    @in_c(POINTER(c_int))
    def c_cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    def cuStreamIsCapturing(self, stream):
        stream = int(stream)
        is_forbidden = not stream and self._graphs(100)
        status = Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT if is_forbidden else OK
        return status, stream in self.captures

    @in_c(c_void_p, *map(POINTER, (c_int, c_uint64, c_void_p, c_void_p, c_size_t)))
    def c_cuStreamGetCaptureInfo(self, stream, status, number, handle, ends, count):
        if graph := self.captures.get(stream):
            status[0], number[0], handle[0] = 1, graph.number, stream

    @in_c(POINTER(c_void_p), c_void_p, c_void_p, c_int, c_int)
    def c_cuUserObjectCreate(self, handle, argument, destructor, references, flags):
        self._objects[argument], handle[0] = (destructor, argument), argument

    @in_c(c_void_p, c_void_p, c_int, c_int)
    def c_cuGraphRetainUserObject(self, stream, handle, references, flags):
        self.captures[stream].destructors.append(self._objects[handle])
