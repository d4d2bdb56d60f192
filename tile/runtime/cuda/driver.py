"""The CUDA driver, through NVIDIA's bindings. Every result is checked."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from tile.interop.streams import PER_THREAD
from tile.lowering.program import TENSOR_MAP_BYTES
from tile.runtime.cuda.calls import OLDEST_VERSION, Calls, pointer
from tile.runtime.cuda.events import Event, Events
from tile.runtime.cuda.graphs import Lifetimes, capture_on
from tile.runtime.cuda.launching import configuration, launch_once
from tile.runtime.cuda.memory import PlainMemory, PooledMemory
from tile.runtime.cuda.transfers import PinnedBuffers
from tile.runtime.driver import (
    Bytes,
    Card,
    Consumer,
    Driver,
    DriverError,
    EntryPoints,
    Launch,
    NoGpuError,
    TensorMap,
)

LARGE_COPY_BYTES = 16 << 20
LOG_BYTES = 1 << 14
_RELAXED_CAPTURE, _CAPTURE_IMPLICIT = 2, 906
_IDLE = 0, 0  # what `cuStreamIsCapturing` gives outside any capture

_FORKED = (
    "this process was forked from one that had used the GPU, which CUDA does not allow. "
    "Start workers with multiprocessing.get_context('spawn')."
)
_ON_THE_CPU = "Host arrays can run without one under TILE_DEVICE=cpu."


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class CudaDriver(Driver):
    def __init__(self, bindings: Any) -> None:
        self.cu = cu = bindings
        self._call = Calls(bindings)
        try:
            self.version: int = self._call(cu.cuDriverGetVersion)
        except (RuntimeError, OSError):
            raise NoGpuError(
                "no NVIDIA driver was found. To use a GPU, install release 525 or later from "
                f"https://www.nvidia.com/drivers. {_ON_THE_CPU}"
            ) from None
        if self.version < OLDEST_VERSION:
            raise DriverError(
                f"the NVIDIA driver supports CUDA {_version_text(self.version)}, but tile needs "
                f"{_version_text(OLDEST_VERSION)}. Install driver release 525 or later."
            )
        (status,) = cu.cuInit(0)
        if status.name == "CUDA_ERROR_NOT_INITIALIZED":  # another library used it before a fork
            raise DriverError(_FORKED)
        if status:
            raise (NoGpuError if status.name == "CUDA_ERROR_NO_DEVICE" else DriverError)(
                f"the NVIDIA driver found no usable GPU ({status.name}). Check nvidia-smi and "
                f"CUDA_VISIBLE_DEVICES. {_ON_THE_CPU}"
            )
        self._process = os.getpid()
        self._contexts: dict[int, int] = {}
        self._modules: dict[int, Any] = {}  # by function
        self._memories: dict[int, PooledMemory | PlainMemory] = {}
        self._stand_ins: dict[int, int] = {}
        self._events, self._lifetimes = Events(self._call), Lifetimes(self._call)
        self._cards = [self._card(ordinal) for ordinal in range(self._call(cu.cuDeviceGetCount))]

    def _attribute(self, name: str, ordinal: int) -> int:
        key = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call(self.cu.cuDeviceGetAttribute, key, ordinal))

    def _card(self, ordinal: int) -> Card:
        attribute = partial(self._attribute, ordinal=ordinal)
        name = self._call(self.cu.cuDeviceGetName, 256, ordinal).partition(b"\0")[0].decode()
        arch = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        sizes = "MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "L2_CACHE_SIZE"
        transfers = 2 * 1000 * attribute("MEMORY_CLOCK_RATE")  # on both edges, from kilohertz
        rate = transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
        processors, shared_bytes, cache_bytes = map(attribute, sizes)
        return Card(name, arch, processors, shared_bytes, cache_bytes, rate)

    def __str__(self) -> str:
        return f"CUDA {_version_text(self.version)}"

    def cards(self) -> list[Card]:
        return self._cards

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise DriverError(_FORKED)

    def activate(self, ordinal: int) -> _Activation:
        self._check_process()
        if ordinal not in self._contexts:
            self._contexts[ordinal] = int(self._call(self.cu.cuDevicePrimaryCtxRetain, ordinal))
        return _Activation(self, self._contexts[ordinal])

    def current_ordinal(self) -> int:
        self._check_process()
        if not int(self._call(self.cu.cuCtxGetCurrent)):
            return 0
        return int(self._call(self.cu.cuCtxGetDevice))

    def ordinal_of(self, address: int) -> int:
        key = self.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with self.activate(self.current_ordinal()):
            return int(self._call(self.cu.cuPointerGetAttribute, key, address))

    def load(self, ptx: str, entry: str, shared_bytes: int) -> int:
        _check_ptx_version(ptx, self.version)
        cu, log = self.cu, bytearray(LOG_BYTES)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
            cu.CUjit_option.CU_JIT_GENERATE_LINE_INFO,
        ]

        module = self._call(
            cu.cuModuleLoadDataEx,
            ptx.encode() + b"\0",
            len(options),
            options,
            [log, LOG_BYTES, 1],
            detail=lambda: "\n" + log.partition(b"\0")[0].decode(errors="replace"),
        )
        function = self._call(cu.cuModuleGetFunction, module, entry.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
        self._modules[int(function)] = module
        return int(function)

    def unload(self, function: int) -> None:
        self._call(self.cu.cuModuleUnload, self._modules.pop(function))

    def occupancy(self, function: int, threads: int, shared_bytes: int) -> int:
        query = self.cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(self._call(query, function, threads, shared_bytes))

    def resident_clusters(self, function: int, threads: int, shared_bytes: int, blocks: int) -> int:
        config = configuration(self.cu, (blocks, 1, 1), threads, shared_bytes)
        return int(self._call(self.cu.cuOccupancyMaxActiveClusters, function, config))

    def encode(self, tensor_map: TensorMap) -> bytes:
        def array(values: list[int], size: int) -> Any:
            return ((ctypes.c_uint64 if size == 8 else ctypes.c_uint32) * len(values))(*values)

        memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        place = ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES
        arguments = (
            pointer(each) if isinstance(each, int) else each
            for each in (place, *tensor_map.encoder_arguments(array))
        )
        self._call.in_c("cuTensorMapEncodeTiled", *arguments, detail=lambda: f" for {tensor_map}")
        return ctypes.string_at(place, TENSOR_MAP_BYTES)

    def entry_points(self, ordinal: int) -> EntryPoints:
        names = "cuCtxGetCurrent", "cuCtxSetCurrent", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"
        return EntryPoints(self._contexts[ordinal], *map(self._call.address, names))

    def launch(self, launch: Launch) -> None:
        launch_once(self._call, launch)

    def _memory(self) -> PooledMemory | PlainMemory:
        ordinal = self.current_ordinal()
        if ordinal in self._memories:
            return self._memories[ordinal]
        if self._attribute("MEMORY_POOLS_SUPPORTED", ordinal):
            return self._memories.setdefault(ordinal, PooledMemory(self._call, ordinal))
        return self._memories.setdefault(ordinal, PlainMemory(self._call, self._lifetimes))

    def allocate(self, size: int, stream: int) -> int:
        return self._memory().allocate(size, self.usable(stream))

    def free(self, address: int, stream: int) -> None:
        self._memory().free(address, self.usable(stream))

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        copy, span = self.cu.cuMemcpyHtoDAsync, (address, source.ctypes.data, source.size)
        stream = self.usable(stream)
        if source.size >= LARGE_COPY_BYTES:
            self._pinned.upload(*span, partial(self._transfer, copy, stream))
        else:
            self._call(copy, *span, stream)
            if self._is_pinned(source.ctypes.data):  # only pageable memory has been read by now
                self.wait(stream)

    def _is_pinned(self, address: int) -> bool:
        key = self.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return not self.cu.cuPointerGetAttribute(key, address)[0]  # it knows no other host memory

    def download(self, target: Bytes, address: int, stream: int) -> None:
        copy, span = self.cu.cuMemcpyDtoHAsync, (target.ctypes.data, address, target.size)
        stream = self.usable(stream)
        if target.size >= LARGE_COPY_BYTES:
            self._pinned.download(*span, partial(self._transfer, copy, stream))
        else:
            self._call(copy, *span, stream)
            self.wait(stream)

    def read(self, addresses: Sequence[int], size: int, stream: int, consume: Consumer) -> None:
        transfer = partial(self._transfer, self.cu.cuMemcpyDtoHAsync, self.usable(stream))
        if size >= LARGE_COPY_BYTES:
            self._pinned.read(addresses, size, transfer, consume)
        else:
            super().read(addresses, size, stream, consume)

    @cached_property
    def _pinned(self) -> PinnedBuffers:
        portable = self.cu.CU_MEMHOSTALLOC_PORTABLE
        return PinnedBuffers(lambda size: int(self._call(self.cu.cuMemHostAlloc, size, portable)))

    def _transfer(self, copy: Any, stream: int, *span: int) -> Callable[[], object]:
        self._call(copy, *span, stream)
        event = self._record(stream)
        return lambda: self._call(self.cu.cuEventSynchronize, event.handle)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(self.cu.cuMemcpyDtoDAsync, target, source, size, self.usable(stream))

    def flush_cache(self, stream: int) -> None:
        size = 4 * self._attribute("L2_CACHE_SIZE", self.current_ordinal())
        address = self.allocate(size, stream)
        self._call(self.cu.cuMemsetD8Async, address, 0, size, stream)
        self.free(address, stream)

    def synchronize(self) -> None:
        self._call(self.cu.cuCtxSynchronize)

    def wait(self, stream: int) -> None:
        self._call(self.cu.cuStreamSynchronize, self.usable(stream))

    def usable(self, stream: int) -> int:
        if stream or self.cu.cuStreamIsCapturing(0)[0] != _CAPTURE_IMPLICIT:
            return stream
        ordinal = self.current_ordinal()
        if ordinal not in self._stand_ins:  # CUDA orders such a stream with the default one
            self._stand_ins.setdefault(ordinal, int(self._call(self.cu.cuStreamCreate, 0)))
        return self._stand_ins[ordinal]

    def _record(self, stream: int, timing: bool = False) -> Event:
        return self._events.record(self.usable(stream), timing)

    def order(self, first: int, then: int) -> None:
        event, waiting = self._record(first), self.usable(then)
        self._call(self.cu.cuStreamWaitEvent, waiting, event.handle, 0)
        if waiting != then:
            self._record(waiting)  # work for the default stream to follow

    def _context(self) -> int:
        failure, context = self.cu.cuCtxGetCurrent()
        return 0 if failure else int(context)

    def orderer(self, first: int, then: int) -> Callable[[], bool]:
        if PER_THREAD in (first, then):  # threads share the event
            return super().orderer(first, then)
        cu, event = self.cu, self._events.take()
        source, target, context = cu.CUstream(first), cu.CUstream(then), self._context()
        status_of, record, wait = cu.cuStreamIsCapturing, cu.cuEventRecord, cu.cuStreamWaitEvent

        def order() -> bool:
            if self._context() != context or not _IDLE == status_of(source) == status_of(target):
                return False
            return not (record(event.handle, source)[0] or wait(target, event.handle, 0)[0])

        return order

    def mark(self, stream: int) -> Callable[[], bool]:
        return self._record(stream)

    def open_mark(self, stream: int, keeper: Any) -> tuple[Callable[[], bool], Callable[[], bool]]:
        if keeper is not None:
            late = _LateMark(self, stream, keeper)
            return late.is_finished, late.is_open
        cu, handle, event = self.cu, self.cu.CUstream(stream), self._record(stream)
        status_of, number_of, record = cu.cuStreamIsCapturing, cu.cuStreamGetId, cu.cuEventRecord
        number = number_of(handle)  # a new stream may get the handle of an old one

        def renew() -> bool:
            is_same = status_of(handle) == _IDLE and number_of(handle) == number
            return is_same and not record(event.handle, handle)[0]

        return event, renew if stream and not number[0] else lambda: False

    def mark_graph(self, stream: int) -> Callable[[], bool]:
        capture = capture_on(self._call, stream)
        return self._lifetimes.of(capture) if capture else lambda: True  # it has failed

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and self._call(self.cu.cuStreamIsCapturing, stream))

    def create_stream(self) -> int:
        flags = self.cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(self._call(self.cu.cuStreamCreate, flags))

    def capture(self, work: Callable[[], object], stream: int) -> Callable[[], object]:
        cu = self.cu
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # lets libraries allocate
        self._call(cu.cuStreamBeginCapture, stream, relaxed)
        try:
            work()
        finally:
            graph = self._call(cu.cuStreamEndCapture, stream)
        executable = self._call(cu.cuGraphInstantiate, graph, 0)
        self._call(cu.cuGraphDestroy, graph)
        replay = partial(self._call, cu.cuGraphLaunch, executable, stream)
        ordinal = self.current_ordinal()
        weakref.finalize(replay, self._destroy_graph, ordinal, executable).atexit = False
        return replay

    def _destroy_graph(self, ordinal: int, executable: Any) -> None:
        with suppress(DriverError), self.activate(ordinal):
            self.cu.cuGraphExecDestroy(executable)

    def time(self, work: Callable[[], object], stream: int) -> float:
        start = self._record(stream, timing=True)
        work()
        stop = self._record(stream, timing=True)
        self._call(self.cu.cuEventSynchronize, stop.handle)
        milliseconds, events = ctypes.c_float(), map(pointer, (start.handle, stop.handle))
        self._call.in_c("cuEventElapsedTime", ctypes.byref(milliseconds), *events)
        return milliseconds.value / 1000


class _LateMark:
    """An event costs half as much as a launch, so one serves all that come before it is needed."""

    def __init__(self, driver: CudaDriver, stream: int, keeper: Any) -> None:
        self._driver, self._stream, self._keeper = driver, stream, keeper
        self._status = partial(driver.cu.cuStreamIsCapturing, driver.cu.CUstream(stream))
        self._event: Event | None = None

    def is_open(self) -> bool:
        return self._event is None and self._status() == _IDLE

    def is_finished(self) -> bool:
        if self.is_open():
            event = self._driver._record(self._stream)
            # Another thread may just have begun a capture, which a query of this event would spoil.
            self._event = event if self.is_open() else None
        return self._event is not None and self._event()


class _Activation:
    """A thread that had no context keeps this one, as it would with the CUDA runtime.

    Meanwhile its capture mode is relaxed. Otherwise a query, a wait or an allocation would fail
    while any thread captures a graph, and would spoil that graph.
    """

    def __init__(self, driver: CudaDriver, context: int) -> None:
        self.driver, self.context = driver, context

    def __enter__(self) -> None:
        call, cu = self.driver._call, self.driver.cu
        self.before = int(call(cu.cuCtxGetCurrent))
        if self.before != self.context:
            call(cu.cuCtxSetCurrent, self.context)
        self.mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        self.exchange_mode = call.entry("cuThreadExchangeStreamCaptureMode")
        self.exchange_mode(self.mode)

    def __exit__(self, *exception: object) -> None:
        self.exchange_mode(self.mode)
        if self.before not in (0, self.context):
            self.driver._call(self.driver.cu.cuCtxSetCurrent, self.before)


def _check_ptx_version(ptx: str, driver_version: int) -> None:
    """PTX 8.x came with CUDA 12.x, and 9.x with 13.x."""
    version = ptx.partition(".version ")[2].split(maxsplit=1)[0]
    major, minor = map(int, version.split("."))
    needed = (major + 4) * 1000 + minor * 10
    if needed > driver_version:
        raise DriverError(
            f"this kernel needs PTX {version}, of CUDA {_version_text(needed)}, but the driver "
            f"supports CUDA {_version_text(driver_version)}. Install a newer NVIDIA driver."
        )


_lock = threading.Lock()
_driver: CudaDriver | None = None
_failure: DriverError | None = None


def cuda_driver() -> CudaDriver:
    """The process's driver. It is looked for only once."""
    global _driver, _failure
    with _lock:
        if _driver is None and _failure is None:
            try:
                from cuda.bindings import driver as bindings

                _driver = CudaDriver(bindings)
            except ImportError:
                _failure = NoGpuError(f"a GPU needs `pip install cuda-bindings`. {_ON_THE_CPU}")
            except DriverError as error:
                _failure = error.with_traceback(None)
    if _failure is not None:
        raise type(_failure)(*_failure.args)
    assert _driver is not None
    return _driver
