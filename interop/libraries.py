"""The array libraries whose attributes we read directly. None of them is imported for that."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from tile.dtypes import DType
from tile.interop.streams import DEFAULT, LEGACY
from tile.interop.view import ArrayView, element_named


class Library(ABC):
    """A library whose arrays are used on its current stream."""

    # Python expressions on an array `{0}`, for generated launchers. Two arrays with equal
    # layouts and ordinals differ in nothing but their addresses.
    address_code: ClassVar[str]
    layout_code: ClassVar[str]
    ordinal_code: ClassVar[str]

    current_stream: Callable[[int], int]  # from a GPU's ordinal

    def guard(self, stream: int, ordinal: int) -> Callable[[Any], None] | None:
        """A function that keeps the library from reusing an array that `stream` still needs."""
        return None


class ForeignLibrary(Library):
    name: ClassVar[str]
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
    name = "torch"
    address_code = "{0}.data_ptr()"
    layout_code = "{0}.dtype, {0}.shape, {0}.stride()"
    ordinal_code = "{0}.get_device()"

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
        if array.layout is not self.torch.strided or array.is_neg() or array.is_conj():
            raise TypeError("the tensor is sparse, or lazily negated or conjugated")
        dtype = _torch_dtype(array.dtype)
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        view = ArrayView(array.data_ptr(), tuple(array.shape), strides, dtype, array, on_host)
        if not on_host:
            view.library, view.ordinal = self, array.get_device()
            view.stream = self.current_stream(array.get_device())
        return view

    def empty(self, like: Any, pattern: ArrayView) -> Any:
        dtype = getattr(self.torch, pattern.element.name.rstrip("_"), None)
        if dtype is None:
            raise TypeError(f"PyTorch has no dtype {pattern.element}")
        return self.torch.empty(pattern.shape, dtype=dtype, device=like.device)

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
        return methodcaller("record_stream", current)


@cache
def _torch_dtype(dtype: Any) -> np.dtype[Any] | DType:
    return element_named(str(dtype).removeprefix("torch."))


class CuPy(ForeignLibrary):
    name = "cupy"
    address_code = "{0}.data.ptr"
    layout_code = "{0}.dtype, id({0}.dtype), {0}.shape, {0}.strides"  # the id tells structs apart
    ordinal_code = "{0}.data.device_id"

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


_KINDS: tuple[type[ForeignLibrary], ...] = (Torch, CuPy)
_loaded: dict[str, ForeignLibrary] = {}
_own_stream: ContextVar[int] = ContextVar("stream", default=DEFAULT)


def loaded_libraries() -> list[ForeignLibrary]:
    """Those that the program has imported."""
    for kind in _KINDS if len(_loaded) < len(_KINDS) else ():
        if kind.name not in _loaded and hasattr(sys.modules.get(kind.name), "__version__"):
            _loaded[kind.name] = kind(sys.modules[kind.name])
    return list(_loaded.values())


def library_of(array: Any) -> ForeignLibrary | None:
    return next((each for each in loaded_libraries() if isinstance(array, each.array_type)), None)


def ambient_stream(ordinal: int) -> int:
    """The stream for arrays that name none: one that any library has made current, if any has."""
    if stream := _own_stream.get():
        return stream
    for library in loaded_libraries():
        if library.uses_gpu() and (stream := library.current_stream(ordinal)) > LEGACY:
            return stream
    return DEFAULT


@contextmanager
def all_on_stream(stream: int, ordinal: int) -> Iterator[None]:
    """Make `stream` current in every library."""
    with ExitStack() as stack:
        stack.callback(_own_stream.reset, _own_stream.set(stream))
        for library in loaded_libraries() if stream else ():
            if library.uses_gpu():
                stack.enter_context(library.on_stream(stream, ordinal))
        yield
