"""Arrays that live only between the kernels of one operation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tile.interop.arrays import view_of
from tile.interop.libraries import ForeignLibrary
from tile.interop.tracing import is_traced, traceable, under_dynamo, untraced
from tile.interop.view import ArrayView, row_major_strides
from tile.runtime.arrays.device_array import (
    DeviceArray,
    ShapeLike,
    checked_shape,
    empty,
    empty_like,
    gpu_holding,
    numpy_dtype,
)
from tile.runtime.launch.ordering import choose_stream


@traceable
def scratch(like: Any, shape: ShapeLike, dtype: Any) -> AbstractContextManager[Any]:
    """An array with arbitrary contents, for launches on `like` inside the `with` block only.

    In a graph that captures those launches, later ones use its memory again, whatever the
    library of `like`. For a host array it is on the current device, so nothing is copied.
    """
    if under_dynamo() or is_traced(like):
        return _Given(empty_like(like, shape, dtype))
    return _scratch(like, shape, dtype)


class _Given(AbstractContextManager[Any]):
    """Dynamo cannot break a graph within a `nullcontext` that has a result."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __enter__(self) -> Any:
        return self.array

    def __exit__(self, *error: object) -> None:
        pass


@contextmanager
@untraced
def _scratch(like: Any, shape: ShapeLike, dtype: Any) -> Iterator[Any]:
    view = view_of(like)
    if view.on_host:
        yield empty(shape, dtype)
        return
    gpu = gpu_holding(view)
    stream = choose_stream(gpu, [view])
    with gpu.active():
        knows_graphs = isinstance(view.library, ForeignLibrary) and view.library.knows_graphs
        if knows_graphs or not gpu.driver.is_capturing(stream):
            yield empty_like(like, shape, dtype)
            return
        extents, item = checked_shape(shape), numpy_dtype(dtype)
        strides = row_major_strides(extents, item.itemsize)
        own = ArrayView(0, extents, strides, item, None, ordinal=gpu.ordinal, stream=stream)
        own.address = gpu.driver.allocate(max(1, own.size * own.itemsize), stream)
        try:
            yield DeviceArray(own, gpu)
        finally:
            gpu.driver.free(own.address, stream)
