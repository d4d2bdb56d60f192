"""The array libraries whose attributes we read directly. None of them is imported for that."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.interop.streams import DEFAULT, LEGACY, PER_THREAD
from tile.interop.tracing import is_traced
from tile.interop.view import ArrayView, element_named


class Library(ABC):
    """A library whose arrays are used on its current stream."""

    current_stream: Callable[[int], int]  # from a GPU's ordinal
    # Its allocator keeps memory for a graph, and reuses it within one if we do not hold on to it.
    knows_graphs = False

    def other_producers(self, ordinal: int) -> set[int]:
        """The streams, besides the one that a view names, on which work on it may be pending."""
        return set()

    def guard(self, stream: int, ordinal: int) -> Callable[[Any], None] | None:
        """A function that keeps the library from reusing an array that `stream` still needs."""
        return None

    def stream_keeper(self, stream: int, ordinal: int) -> Any:
        """An object that keeps `stream` from being destroyed, if the library has one."""
        return None


class ForeignLibrary(Library):
    array_type: type

    @abstractmethod
    def __init__(self, module: Any) -> None: ...

    @abstractmethod
    def view(self, array: Any) -> ArrayView: ...

    @abstractmethod
    def empty(self, like: Any, pattern: ArrayView) -> Any:
        """A new array on the device of `like`, with the shape and dtype of `pattern`."""

    @abstractmethod
    def on_stream(self, stream: int, ordinal: int) -> AbstractContextManager[Any]: ...

    def uses_gpu(self) -> bool:
        return True


class Torch(ForeignLibrary):
    knows_graphs = True

    def __init__(self, module: Any) -> None:
        self.torch = module
        self.array_type = module.Tensor
        # The public way takes as long as a whole launch.
        self.current_stream = getattr(module._C, "_cuda_getCurrentRawStream", self._public_stream)

    def _public_stream(self, ordinal: int) -> int:
        return int(self.torch.cuda.current_stream(ordinal).cuda_stream)

    def view(self, array: Any) -> ArrayView:
        on_host = not array.is_cuda
        if on_host and not array.is_cpu:
            raise ValueError(f"the tensor is on {array.device}, not on a CUDA GPU or the host")
        if type(array) is not self.array_type and is_traced(array):
            raise ValueError("the tensor is fake, so it has no memory")
        dtype = torch_element(array)
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        view = ArrayView(array.data_ptr(), tuple(array.shape), strides, dtype, array, on_host)
        if not on_host:
            view.library, view.ordinal = self, array.get_device()
            view.stream = self.current_stream(array.get_device())
        return view

    def empty(self, like: Any, pattern: ArrayView) -> Any:
        return empty_tensor(like, pattern.shape, pattern.element)

    def on_stream(self, stream: int, ordinal: int) -> Any:
        return self.torch.cuda.stream(self.torch.cuda.ExternalStream(stream, ordinal))

    def uses_gpu(self) -> bool:
        return bool(self.torch.cuda.is_initialized())

    def guard(self, stream: int, ordinal: int) -> Callable[[Any], None] | None:
        current = self.torch.cuda.current_stream(ordinal)
        # Only PyTorch's own streams are sure to exist when its allocator looks at them. The id of
        # any other is its handle.
        if current.cuda_stream != stream or current.stream_id == stream:
            return None
        # At every launch: a storage can be freed and get the same address again, as under FSDP.
        return methodcaller("record_stream", current)


def torch_element(tensor: Any) -> np.dtype[Any] | DType:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_neg() or tensor.is_conj():
        raise TypeError("the tensor is sparse, or lazily negated or conjugated")
    return _torch_dtype(tensor.dtype)


def empty_tensor(
    like: Any,
    shape: Sequence[Any] | None,
    element: np.dtype[Any] | DType | None,
    order: Sequence[int] | None = None,
) -> Any:
    torch, dtype = sys.modules["torch"], like.dtype if element is None else _as_torch(element)
    if order is not None:
        return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
    if shape is None and type(like) is torch.Tensor and like.is_contiguous():
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    # PyTorch is slow to parse its own `Size`.
    return torch.empty(
        tuple(like.shape if shape is None else shape), dtype=dtype, device=like.device
    )


@cache
def _as_torch(element: np.dtype[Any] | DType) -> Any:
    if (dtype := getattr(sys.modules["torch"], element.name.rstrip("_"), None)) is None:
        raise TypeError(f"PyTorch has no dtype {element}")
    return dtype


@cache
def _torch_dtype(dtype: Any) -> np.dtype[Any] | DType:
    return element_named(str(dtype).removeprefix("torch."))


class CuPy(ForeignLibrary):
    def __init__(self, module: Any) -> None:
        self.cupy = module
        self.array_type = module.ndarray
        current = module.cuda.get_current_stream
        self.current_stream = lambda ordinal: current(ordinal).ptr

    def view(self, array: Any) -> ArrayView:
        ordinal = array.data.device_id
        stream = self.current_stream(ordinal)
        return ArrayView(
            array.data.ptr,
            array.shape,
            array.strides,
            array.dtype,
            array,
            ordinal=ordinal if ordinal >= 0 else None,
            stream=DEFAULT if stream == LEGACY else stream,
            library=self,
        )

    def empty(self, like: Any, pattern: ArrayView) -> Any:
        with like.device:
            return self.cupy.empty(pattern.shape, pattern.dtype)

    def stream_keeper(self, stream: int, ordinal: int) -> Any:
        current = self.cupy.cuda.get_current_stream(ordinal)
        is_own = getattr(current, "_foreign_stream_ref", True) is None
        is_made = type(current) is self.cupy.cuda.Stream and current.ptr == stream > PER_THREAD
        return current if is_own and is_made else None

    def on_stream(self, stream: int, ordinal: int) -> Any:
        streams = self.cupy.cuda
        if hasattr(streams.Stream, "from_external"):
            return streams.Stream.from_external(_Stream(stream))
        return streams.ExternalStream(stream, ordinal)


class _Stream:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


_KINDS: dict[str, type[ForeignLibrary]] = {"torch": Torch, "cupy": CuPy}
_loaded: dict[str, ForeignLibrary] = {}
_on_gpu: dict[str, ForeignLibrary] = {}
_own_stream: ContextVar[int] = ContextVar("stream", default=DEFAULT)


def _load(name: str) -> ForeignLibrary | None:
    """That library, once its import has finished. A finaliser or a thread may ask before then."""
    if name not in _loaded and hasattr(module := sys.modules.get(name), "__version__"):
        is_half_made = getattr(getattr(module, "__spec__", None), "_initializing", False)
        return None if is_half_made else _loaded.setdefault(name, _KINDS[name](module))
    return _loaded.get(name)


def _load_on_gpu(name: str) -> ForeignLibrary | None:
    """That library, if the program has begun to use the GPU with it."""
    library = _load(name)
    return _on_gpu.setdefault(name, library) if library and library.uses_gpu() else None


def library_of(array: Any) -> ForeignLibrary | None:
    libraries = filter(None, map(_load, _KINDS))
    return next((each for each in libraries if isinstance(array, each.array_type)), None)


def _stream_once_loaded(position: int, name: str, ordinal: int) -> int:
    """Stands in `_stream_getters` until the library's own function can."""
    if name not in sys.modules or not (library := _load_on_gpu(name)):
        return DEFAULT
    _stream_getters[position] = library.current_stream
    return library.current_stream(ordinal)


_stream_getters: list[Callable[[int], int]] = [
    partial(_stream_once_loaded, *each) for each in enumerate(_KINDS)
]


def ambient_stream(ordinal: int) -> int:
    """The stream for arrays that name none: one that any library has made current, if any has."""
    if stream := _own_stream.get():
        return stream
    for current in _stream_getters:  # every launch on our own arrays pays for this loop
        if (stream := current(ordinal)) > LEGACY:
            return stream
    return DEFAULT


def current_streams(ordinal: int) -> set[int]:
    """The default stream, and those that are current in any library."""
    libraries = filter(None, map(_load_on_gpu, _KINDS))
    streams = {_own_stream.get(), *(each.current_stream(ordinal) for each in libraries)}
    return streams - {LEGACY} | {DEFAULT}


@contextmanager
def all_on_stream(stream: int, ordinal: int) -> Iterator[None]:
    """Make `stream` current in every library."""
    with ExitStack() as stack:
        stack.callback(_own_stream.reset, _own_stream.set(stream))
        for library in filter(None, map(_load_on_gpu, _KINDS)) if stream else ():
            stack.enter_context(library.on_stream(stream, ordinal))
        yield
