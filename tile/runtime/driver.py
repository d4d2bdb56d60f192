"""The one door to the GPU. Tests put a simulator behind it with `drivers.use_driver`.

Addresses and the handles of functions and streams are ints. Stream 0 is the
default stream. Calls act on the device that `activate` made current.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

Bytes = np.ndarray[Any, np.dtype[np.uint8]]  # a contiguous vector in host memory
Consumer = Callable[..., object]  # of an offset, and then the `Bytes` there of each range

# The driver's numbers for the options of a tensor map.
MAP_ELEMENTS = {
    "uint8": 0,
    "uint16": 1,
    "uint32": 2,
    "int32": 3,
    "uint64": 4,
    "int64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "tfloat32": 11,
}
MAP_SWIZZLES = 0, 32, 64, 128
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class DriverError(RuntimeError):
    """A driver call failed, or the GPU cannot be used."""


class NoGpuError(DriverError):
    """The machine has no GPU, or no driver for one."""


class Card(NamedTuple):
    """A GPU, as it describes itself."""

    name: str
    arch: str  # such as "sm_90"
    processors: int
    shared_bytes: int  # the most that a block may have
    cache_bytes: int  # of the L2
    bytes_per_second: int  # of its memory, at the peak


class Launch(NamedTuple):
    function: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    stream: int
    parameters: bytearray  # packed in order, each at its alignment
    offsets: tuple[int, ...]  # where each parameter starts
    starts_early: bool  # with programmatic stream serialisation


class TensorMap(NamedTuple):
    """A tiled view of unsigned integers, with axes from the contiguous one outwards."""

    address: int
    itemsize: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of every axis but the first
    box: tuple[int, ...]
    swizzle_bytes: int
    element: str = ""  # the name of a dtype, if the elements are not just bits

    def encoder_arguments(self, array: Callable[[list[Any], int], Any]) -> list[Any]:
        """Those of `cuTensorMapEncodeTiled` after the first. `array` takes values and a size."""
        rank = len(self.extents)
        return [
            MAP_ELEMENTS[self.element or f"uint{8 * self.itemsize}"],
            rank,
            self.address,
            array(list(self.extents), 8),
            array(list(self.strides or (0,)), 8),  # never null
            array(list(self.box), 4),
            array([1] * rank, 4),
            _NO_INTERLEAVE,
            MAP_SWIZZLES.index(self.swizzle_bytes),
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        ]


class EntryPoints(NamedTuple):
    """For machine code: a GPU's context, and the addresses of the driver's C functions."""

    context: int
    get_context: int  # cuCtxGetCurrent
    set_context: int  # cuCtxSetCurrent
    encode: int  # cuTensorMapEncodeTiled
    launch: int  # cuLaunchKernelEx


class Driver(ABC):
    """The methods with a body describe one device that finishes each call before it returns."""

    @abstractmethod
    def cards(self) -> list[Card]:
        """The devices, by ordinal."""

    @abstractmethod
    def load(self, ptx: str, entry: str, shared_bytes: int) -> int:
        """Assemble a kernel, and allow it that much dynamic shared memory."""

    def unload(self, function: int) -> None:
        """Nothing may be running it, or run it later."""
        return

    @abstractmethod
    def occupancy(self, function: int, threads: int, shared_bytes: int) -> int:
        """How many blocks one processor holds at once."""

    @abstractmethod
    def resident_clusters(self, function: int, threads: int, shared_bytes: int, blocks: int) -> int:
        """How many clusters of so many blocks the card holds at once. Some processors stay idle."""

    @abstractmethod
    def encode(self, tensor_map: TensorMap) -> bytes:
        """The 128 bytes that a kernel takes as a parameter."""

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abstractmethod
    def entry_points(self, ordinal: int) -> EntryPoints:
        """The device must be active. A call that fails has done nothing."""

    @abstractmethod
    def allocate(self, size: int, stream: int) -> int:
        """At least one byte, aligned to 256, for use in the order of `stream`."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, source: Bytes, stream: int) -> None:
        """`source` may be changed as soon as this returns."""

    @abstractmethod
    def download(self, target: Bytes, address: int, stream: int) -> None:
        """`target` is filled when this returns."""

    def read(self, addresses: Sequence[int], size: int, stream: int, consume: Consumer) -> None:
        """Show `consume` ranges of one size side by side, in parts and perhaps on many threads.

        Each part starts a multiple of 8 bytes into the ranges.
        """
        copies = np.empty((len(addresses), size), np.uint8)
        for copy, address in zip(copies, addresses, strict=True):
            self.download(copy, address, stream)
        consume(0, *copies)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Within the device."""
        data = np.empty(size, np.uint8)
        self.download(data, source, stream)
        self.upload(target, data, stream)

    def flush_cache(self, stream: int) -> None:
        """Push everything out of the device's last-level cache."""
        return

    def activate(self, ordinal: int) -> AbstractContextManager[None]:
        """Make a device current in this thread, and afterwards restore the one before.

        Meanwhile, the thread's calls do not disturb the captures of other streams.
        """
        return nullcontext()

    def current_ordinal(self) -> int:
        return 0

    def ordinal_of(self, address: int) -> int:
        return 0

    def synchronize(self) -> None:
        """Wait for all work on the device."""
        return

    def wait(self, stream: int) -> None:
        """Wait for one stream. Unlike `synchronize`, this is allowed while others are captured."""
        self.synchronize()

    def usable(self, stream: int) -> int:
        """`stream`, or a stand-in for the default one while a capture forbids its use.

        Every method but `launch` applies this itself.
        """
        return stream

    def order(self, first: int, then: int) -> None:
        """Hold back later work on stream `then` until what is now on `first` has finished."""
        return

    def orderer(self, first: int, then: int) -> Callable[[], bool]:
        """A quick `order` for the active device, which says whether it could do that.

        It may be called with none active. It declines whatever needs care, such as a capture.
        """
        return lambda: False

    def mark(self, stream: int) -> Callable[[], bool]:
        """A test of whether what is now on `stream` has finished."""
        return lambda: True

    def open_mark(self, stream: int, keeper: Any) -> tuple[Callable[[], bool], Callable[[], bool]]:
        """A `mark`, and a function that has it cover what is on `stream` by then, if it can.

        That says whether it did, and needs no active device. `keeper` is None, or an object that
        keeps the stream from being destroyed. The mark may then be put off until its first test.
        """
        return self.mark(stream), lambda: False

    def mark_graph(self, stream: int) -> Callable[[], bool]:
        """A test of whether the graph that `stream` is capturing is gone, with its instances."""
        return lambda: True

    def is_capturing(self, stream: int) -> bool:
        return False

    def create_stream(self) -> int:
        """A stream that does not synchronise with the default one, and is never destroyed."""
        return 0

    def capture(self, work: Callable[[], object], stream: int) -> Callable[[], object]:
        """Record what `work` queues on `stream`. The result queues it again."""
        return work

    def time(self, work: Callable[[], object], stream: int) -> float:
        """The seconds that the device takes over what `work` queues on `stream`."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
