"""Arrays that tile owns, for programs that use no other GPU library."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from tile.dtypes import find_dtype
from tile.interop.array_interface import export_interface
from tile.interop.arrays import OwnArray, is_array, view_of
from tile.interop.dlpack import dlpack_device, export_dlpack
from tile.interop.libraries import Library, ambient_stream, empty_tensor, library_of
from tile.interop.streams import DEFAULT, LEGACY, stream_handle
from tile.interop.tracing import is_traced, require_graphs, traceable, under_dynamo, untraced
from tile.interop.view import (
    ArrayView,
    assign,
    host_bytes,
    overlapping_runs,
    row_major_strides,
    view_of_numpy,
)
from tile.interop.writes import is_tensor, note_writes
from tile.runtime.arrays import strided_copy
from tile.runtime.gpu import Gpu, current_gpu, find_gpu
from tile.runtime.launch.ordering import Ordering, choose_stream
from tile.runtime.launch.staging import download

T = TypeVar("T")
ShapeLike = SupportsIndex | Sequence[SupportsIndex]


class _OwnLibrary(Library):
    """Our arrays belong to the default stream: work elsewhere is ordered against it both ways."""

    def __init__(self) -> None:
        self.current_stream = ambient_stream


class _Owned(_OwnLibrary):
    def guard(self, stream: int, ordinal: int) -> Callable[[Any], None]:
        return lambda array: None  # it is freed on the default stream, which waits for `stream`


class _Borrowed(_OwnLibrary):
    """The memory is another library's, which works on it on its current stream."""

    def __init__(self, lender: Library | None) -> None:
        super().__init__()
        if lender:
            self.knows_graphs = lender.knows_graphs
            self.current_stream = lambda ordinal: (
                stream
                if (stream := lender.current_stream(ordinal)) > LEGACY
                else ambient_stream(ordinal)
            )

    def other_producers(self, ordinal: int) -> set[int]:
        return {self.current_stream(ordinal)}


_OWNED, _borrowed_from = _Owned(), cache(_Borrowed)


class _Allocation:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address = 0
        if size:
            with gpu.active():
                _refuse_capture(gpu, "allocated")
                self.address = gpu.driver.allocate(size, DEFAULT)
            weakref.finalize(self, gpu.release, self.address).atexit = False


def _refuse_capture(gpu: Gpu, action: str) -> None:
    if gpu.driver.is_capturing(ambient_stream(gpu.ordinal)):
        raise RuntimeError(f"an array cannot be {action} while a graph is being captured")


@untraced
class DeviceArray(OwnArray):
    """Memory on a GPU, or on the host if the device is "cpu". See `empty` and `to_device`.

    Slices and fields are views. Other libraries take it with no copy, through DLPack or the CUDA
    array interface. It has no arithmetic.
    """

    def __init__(self, view: ArrayView, gpu: Gpu | None) -> None:
        super().__init__(view)
        self._gpu, self._nbytes = gpu, view.size * view.itemsize
        # A launch is repeated on arrays of an equal kind, whatever their addresses and shapes.
        place = gpu, view.library, view.stream, view.hides_stream
        self._kind = view.dtype, view.read_only, is_tensor(view.owner), *place

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._view.strides

    @property
    def address(self) -> int:
        """Of the first element."""
        return self._view.address

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device(self) -> str:
        return f"cuda:{self._gpu.ordinal}" if self._gpu else "cpu"

    @property
    def T(self) -> DeviceArray:
        return DeviceArray(self._view.derive(np.transpose), self._gpu)

    @property
    def mT(self) -> DeviceArray:
        return DeviceArray(self._view.derive(np.matrix_transpose), self._gpu)

    def view(self, dtype: Any) -> DeviceArray:
        """The same bytes as another dtype, by NumPy's rule: the last extent changes to suit."""
        item = numpy_dtype(dtype)
        return DeviceArray(self._view.derive(lambda array: array.view(item)), self._gpu)

    def may_overlap(self, other: Any) -> bool:
        """Whether its range of bytes meets that of any other array."""
        views = self._view, view_of(other)
        is_joined = any(len(run.views) == 2 for run in overlapping_runs(views))
        return is_joined and views[0].on_host == views[1].on_host

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.to_numpy(),)

    def __getitem__(self, key: Any) -> DeviceArray:
        return DeviceArray(self._view.derive(operator.itemgetter(_view_key(key))), self._gpu)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_from(value)

    def fill(self, value: Any) -> None:
        """Set every element to one value."""
        self.copy_from(np.array(value, self.dtype).reshape(()))

    def copy_from(self, source: Any) -> None:
        """Copy any array, broadcast to this one's shape. Host data is converted to its dtype."""
        target, view = self._view, _source_view(source)
        if target.read_only:
            raise ValueError("this array is read-only")
        if self._gpu is None and not view.on_host:
            view = _to_host(view)
        if view.on_host and view.dtype != self.dtype:
            view = view_of_numpy(view.to_numpy().astype(self.dtype))
        if view.dtype != self.dtype:
            raise TypeError(f"cannot copy device data of {view.dtype} to an array of {self.dtype}")
        view = view.derive(lambda array: np.broadcast_to(array, self.shape))
        note_writes([target.owner])

        if self._gpu is None:
            assign(target, view)
        elif view.on_host and view.strides == target.strides and target.is_dense() and self.size:
            self._upload(self._gpu, view)
        elif self.may_overlap(OwnArray(view)):
            strided_copy.copy(target, _copy_on(self._gpu, view)._view)
        else:
            strided_copy.copy(target, view)

    def _upload(self, gpu: Gpu, source: ArrayView) -> None:
        address, data = self._view.byte_range()[0], host_bytes(*source.byte_range())
        _transfer(gpu, self._view, partial(gpu.driver.upload, address, data))

    def to_numpy(self) -> NDArray[Any]:
        """A row-major copy on the host, once the work queued on this array has finished."""
        if self._gpu is None:
            return self._view.to_numpy().copy()
        return np.asarray(_to_host(self._view, self._gpu).to_numpy(), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self._gpu is not None:
            raise TypeError("this array is on the GPU; copy it to the host with .to_numpy()")
        return np.array(self._view.to_numpy(), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._gpu is None:
            raise AttributeError("this array is on the host")
        stream = self._view.stream or DEFAULT
        if isinstance(self._view.library, _Borrowed):
            stream = self._view.library.current_stream(self._gpu.ordinal)
            self._make_ready(self._gpu, stream)
        return export_interface(replace(self._view, stream=stream))

    def _make_ready(self, gpu: Gpu, stream: int) -> None:
        """Have `stream` wait for all the work that is pending on this array."""
        with gpu.active():
            Ordering(gpu, stream, [self._view]).wait(gpu.driver.is_capturing(stream))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._view)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != (1, 0):
                raise BufferError(f"this array is on {self.device}, not DLPack device {dl_device}")
            return export_dlpack(view_of_numpy(self.to_numpy()), max_version, is_copy=True)
        array = _copy_on(self._gpu, self._view) if copy else self
        if (gpu := self._gpu) and stream != -1:
            array._make_ready(gpu, DEFAULT if stream is None else stream_handle(stream))
        return export_dlpack(array._view, max_version, is_copy=bool(copy))


def _view_key(key: Any) -> Any:
    """An index with which NumPy makes a view, and so reads no element."""
    if isinstance(key, str) or (isinstance(key, list) and key and isinstance(key[0], str)):
        return key
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if not (is_integer or isinstance(item, slice) or item is None or item is ...):
            raise TypeError(
                "a DeviceArray takes integers, slices, None, ... and field names as an index, "
                f"not a {type(item).__name__}"
            )
    return items if ... in items else (*items, ...)


def _source_view(source: Any) -> ArrayView:
    is_host_value = isinstance(source, np.generic) or not is_array(source)
    return view_of(np.asarray(source) if is_host_value else source)


def gpu_holding(view: ArrayView) -> Gpu:
    if view.ordinal is None and view.size:
        return find_gpu(find_gpu().driver.ordinal_of(view.address))
    return find_gpu(view.ordinal)


def _to_host(view: ArrayView, gpu: Gpu | None = None) -> ArrayView:
    gpu = gpu or gpu_holding(view)
    return _transfer(gpu, view, partial(download, gpu.driver, view))


def _transfer(gpu: Gpu, view: ArrayView, on_stream: Callable[[int], T]) -> T:
    """Copy to or from the host, in the order that a launch on `view` would have."""
    with gpu.active():
        _refuse_capture(gpu, "copied to or from the host")
        stream = choose_stream(gpu, [view])
        return Ordering(gpu, stream, [view]).around(partial(on_stream, stream), [view.owner])


def _empty_on(gpu: Gpu | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds Python objects, which a kernel cannot use")
    if dtype.subdtype:
        shape, dtype = shape + dtype.shape, dtype.base
    if gpu is None:
        return DeviceArray(view_of_numpy(np.empty(shape, dtype)), None)
    memory = _Allocation(gpu, math.prod(shape) * dtype.itemsize)
    strides = row_major_strides(shape, dtype.itemsize)
    view = ArrayView(memory.address, shape, strides, dtype, memory)
    return DeviceArray(replace(view, ordinal=gpu.ordinal, stream=DEFAULT, library=_OWNED), gpu)


def _copy_on(gpu: Gpu | None, source: ArrayView) -> DeviceArray:
    array = _empty_on(gpu, source.shape, source.dtype)
    if gpu and source.on_host and source.size:  # a new array's holes are ours to write
        array._upload(gpu, view_of_numpy(np.asarray(source.to_numpy(), order="C")))
    else:
        array.copy_from(OwnArray(source))
    return array


def checked_shape(shape: ShapeLike) -> tuple[int, ...]:
    extents = tuple(
        map(operator.index, shape if isinstance(shape, (tuple, Sequence)) else (shape,))
    )
    if extents and min(extents) < 0:
        raise ValueError(f"a shape cannot have negative extents: {shape}")
    return extents


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    found = find_dtype(dtype)
    return found.numpy if found else np.dtype(dtype)


@untraced
def empty(shape: ShapeLike, dtype: Any) -> DeviceArray:
    """A new row-major array on the current device, with arbitrary contents."""
    return _empty_on(current_gpu(), checked_shape(shape), numpy_dtype(dtype))


@untraced
def to_device(x: Any) -> DeviceArray:
    """A row-major copy of any array on the current device, or on its own GPU if it is on one."""
    source, gpu = _source_view(x), current_gpu()
    return _copy_on(gpu_holding(source) if gpu and not source.on_host else gpu, source)


@untraced
def asarray(x: Any) -> DeviceArray:
    """Any array as a `DeviceArray` on the same memory, for example to `view` bytes as records."""
    if isinstance(x, DeviceArray):
        return x
    view = view_of(x)
    if view.on_host:
        return DeviceArray(view, None)
    gpu = gpu_holding(view)
    view.ordinal = gpu.ordinal
    if view.library or view.stream is None:  # its stream is whichever is current when it is used
        view.stream, view.library = DEFAULT, _borrowed_from(view.library)
    return DeviceArray(view, gpu)


@traceable
def empty_like(
    x: Any, shape: ShapeLike | None = None, dtype: Any = None, order: Sequence[int] | None = None
) -> Any:
    """A new array of `x`'s library and device, by default with its shape and dtype.

    It is row-major, unless `order` lists its axes from the outermost in memory to the innermost.
    For a library whose arrays we cannot make or write, such as JAX, it is a `DeviceArray`.
    """
    if under_dynamo():
        require_graphs()
        from tile.runtime.tracing.dynamo import in_graph

        return in_graph(empty_like, x, shape, dtype, order)
    chosen = None if dtype is None else find_dtype(dtype) or np.dtype(dtype)
    if order is not None:
        return _empty_in_order(x, shape, chosen, tuple(order))
    if is_tensor(x):
        if shape is None:
            return empty_tensor(x, None, chosen)
        if is_traced(x):  # whose sizes may be symbols
            return empty_tensor(x, shape if isinstance(shape, Sequence) else (shape,), chosen)
        return empty_tensor(x, checked_shape(shape), chosen)
    view = view_of(x)
    extents = view.shape if shape is None else checked_shape(shape)
    pattern = replace(view, shape=extents, element=view.element if chosen is None else chosen)
    if library := library_of(x):
        return library.empty(x, pattern)
    item = pattern.dtype
    if isinstance(x, np.ndarray):
        return np.empty(extents, item)
    if isinstance(x, DeviceArray):
        return _empty_on(x._gpu, extents, item)
    if type(x).__module__.startswith("numba"):
        return sys.modules["numba.cuda"].device_array(extents, item, stream=x.stream)
    return _empty_on(None if view.on_host else gpu_holding(view), extents, item)


def _empty_in_order(x: Any, shape: Any, dtype: Any, order: tuple[int, ...]) -> Any:
    if shape is None:
        shape = x.shape if is_tensor(x) else view_of(x).shape
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if sorted(order) != list(range(len(extents))):
        raise ValueError(f"order {order} must name each of the {len(extents)} axes once")
    if is_tensor(x):  # not a view, which autograd would keep from being written
        return empty_tensor(x, extents if is_traced(x) else checked_shape(extents), dtype, order)
    array = empty_like(x, [extents[axis] for axis in order], dtype)
    axes = tuple(map(order.index, range(len(order))))
    if isinstance(array, np.ndarray) or library_of(array):
        return array.transpose(axes)
    view = view_of(array).derive(lambda each: each.transpose(axes))
    if isinstance(array, DeviceArray):
        return DeviceArray(view, array._gpu)
    return type(array)(view.shape, view.strides, array.dtype, array.stream, array.gpu_data)  # Numba
