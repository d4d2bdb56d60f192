"""The one description that every kind of array is read into."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tile.dtypes import DTYPES, DType

if TYPE_CHECKING:
    from tile.interop.libraries import Library

_NOWHERE = 256  # for empty arrays: NumPy takes no null pointer

if TYPE_CHECKING:
    from numpy.typing import NDArray

PACKED_FLOATS = (
    "its 4-bit floats share bytes; pass those bytes as uint8, and call `tile.unpack_from_bytes`"
)


@dataclass(slots=True, eq=False)
class ArrayView:
    """Strided memory on the host or on a GPU. The NumPy dtype is the truth about an item."""

    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    element: np.dtype[Any] | DType  # one of ours saves the slow import of ml_dtypes
    owner: Any  # the memory lives as long as this does
    on_host: bool = False
    read_only: bool = False
    ordinal: int | None = None  # its GPU, if the producer says
    stream: int | None = None  # where the producer works on it; None needs no ordering
    library: Library | None = None
    hides_stream: bool = False  # its producer may go on to use it on any stream

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element if isinstance(self.element, np.dtype) else self.element.numpy

    @property
    def itemsize(self) -> int:
        return self.element.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def byte_range(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one past its highest."""
        low = high = self.address
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 0:
                return self.address, self.address
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high + self.itemsize

    def is_dense(self) -> bool:
        """Whether every byte of its range belongs to exactly one of its elements' fields."""
        covered = self.itemsize
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride != covered:
                return False
            covered *= extent
        return not has_holes(self.dtype)

    def to_numpy(self) -> NDArray[Any]:
        """The same host memory as a NumPy array."""
        interface = {
            "version": 3,
            "data": (self.address or _NOWHERE, self.read_only),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "descr": [("", f"|V{self.itemsize}")],  # NumPy 2.1.0 crashes without it
        }
        memory = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(memory).view(self.dtype)

    def derive(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> ArrayView:
        """Apply a NumPy function that makes a view. It must read nothing: this may be a GPU's."""
        changed = view_of_numpy(change(self.to_numpy()))
        address = changed.address if changed.size else self.address
        return replace(
            self,
            address=address,
            shape=changed.shape,
            strides=changed.strides,
            element=changed.dtype,
        )

    def leaves(self) -> Iterator[ArrayView]:
        """A view of each innermost field of an array of records, or else the array itself."""
        if self.dtype.names is None:
            yield self
        for name in self.dtype.names or ():
            yield from self.derive(itemgetter(name)).leaves()


@dataclass(slots=True)
class Run:
    """Views whose byte ranges meet, and the range that they cover together."""

    low: int
    high: int
    views: list[ArrayView]


def overlapping_runs(views: Iterable[ArrayView]) -> list[Run]:
    """In the order of their addresses. Empty views are in none."""
    runs: list[Run] = []
    for (low, high), view in sorted(((v.byte_range(), v) for v in views), key=itemgetter(0)):
        if low == high:
            continue
        if not runs or low >= runs[-1].high:
            runs.append(Run(low, high, []))
        runs[-1].views.append(view)
        runs[-1].high = max(runs[-1].high, high)
    return runs


def view_of_numpy(array: NDArray[Any]) -> ArrayView:
    return ArrayView(
        array.ctypes.data,
        array.shape,
        array.strides,
        array.dtype,
        array,
        on_host=True,
        read_only=not array.flags.writeable,
    )


def host_bytes(low: int, high: int) -> NDArray[np.uint8]:
    return ArrayView(low, (high - low,), (1,), np.dtype(np.uint8), None, on_host=True).to_numpy()


def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def assign(target: ArrayView, source: ArrayView) -> None:
    """Copy between host views of one dtype, leaving the holes in records as they are."""
    for to, leaf in zip(target.leaves(), source.leaves(), strict=True):
        to.to_numpy()[...] = leaf.to_numpy()


@cache
def has_holes(dtype: np.dtype[Any]) -> bool:
    """Whether some bytes of an item belong to no field."""
    if dtype.names is None:
        return False
    item = np.zeros(1, dtype)
    assign(view_of_numpy(item), view_of_numpy(np.frombuffer(b"\1" * dtype.itemsize, dtype)))
    return not item.view(np.uint8).all()


def element_named(name: str) -> np.dtype[Any] | DType:
    """The element with a name such as "float32"."""
    if hasattr(np, name):
        return np.dtype(name)
    for dtype in DTYPES:
        if dtype.name == name:
            return dtype
    raise TypeError(PACKED_FLOATS if "float4" in name else f"arrays of {name} are not supported")
