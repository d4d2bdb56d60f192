"""A card's memory, in the order of streams."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from tile.runtime.cuda.calls import Calls
from tile.runtime.cuda.graphs import Lifetimes, capture_on

POOL_BYTES = 1 << 30  # freed memory that is kept for the next allocation


class PooledMemory:
    def __init__(self, call: Calls, ordinal: int) -> None:
        self._call, cu = call, call.cu
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool = call(cu.cuMemPoolCreate, properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cu.cuMemPoolSetAttribute, self._pool, threshold, cu.cuuint64_t(POOL_BYTES))

    def allocate(self, size: int, stream: int) -> int:
        call, cu = self._call, self._call.cu
        if stream and call(cu.cuStreamIsCapturing, stream):  # the graph will own it
            return int(call(cu.cuMemAllocAsync, size, stream))
        allocate = cu.cuMemAllocFromPoolAsync
        return int(call(allocate, size, self._pool, stream, detail=lambda: f": {size} B"))

    def free(self, address: int, stream: int) -> None:
        self._call(self._call.cu.cuMemFreeAsync, address, stream)


class _Lent(NamedTuple):
    """Memory that a stream's part of a graph has finished with, and so may use again."""

    address: int
    size: int
    stream: int
    is_gone: Callable[[], bool]  # the graph


class PlainMemory:
    """For a card with no pools, such as some virtual GPUs. Freeing waits for the stream."""

    def __init__(self, call: Calls, lifetimes: Lifetimes) -> None:
        self._call, self._lifetimes = call, lifetimes
        self._sizes: dict[int, int] = {}
        self._lent: list[_Lent] = []
        self._lock = threading.RLock()

    def allocate(self, size: int, stream: int) -> int:
        call = self._call
        capture = capture_on(call, stream)
        graph = capture and self._lifetimes.of(capture)
        with self._lock:
            for lent in list(self._lent):
                if (lent.is_gone, lent.stream, lent.size) == (graph, stream, size):
                    self._lent.remove(lent)
                    return lent.address
                if lent.is_gone():
                    self._lent.remove(lent)
                    self._release(lent.address)
        address = int(call(call.cu.cuMemAlloc, size, detail=lambda: f": {size} B"))
        self._sizes[address] = size
        return address

    def free(self, address: int, stream: int) -> None:
        if capture := capture_on(self._call, stream):
            is_gone = self._lifetimes.of(capture)
            self._lent.append(_Lent(address, self._sizes[address], stream, is_gone))
        else:
            self._call(self._call.cu.cuStreamSynchronize, stream)
            self._release(address)

    def _release(self, address: int) -> None:
        del self._sizes[address]
        self._call(self._call.cu.cuMemFree, address)
