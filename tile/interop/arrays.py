"""Any array to an `ArrayView`, by the best way that it offers."""

from __future__ import annotations

from array import array as TypedArray
from mmap import mmap
from typing import Any

import numpy as np

from tile.dtypes import float4_e2m1fn
from tile.interop.array_interface import import_interface, is_opaque
from tile.interop.dlpack import gpu_of, import_dlpack
from tile.interop.libraries import ambient_stream, library_of
from tile.interop.view import PACKED_FLOATS, ArrayView, view_of_numpy


class OwnArray:
    """An array that carries its own description."""

    def __init__(self, view: ArrayView) -> None:
        self._view = view


def is_jax(array: Any) -> bool:
    return type(array).__module__.startswith(("jax.", "jaxlib."))


def is_array(value: Any) -> bool:
    """Without reading the interface, which may raise or wait."""
    if isinstance(value, type | OwnArray):
        return isinstance(value, OwnArray)
    return _exports_itself(value) or _converts_to_numpy(value)


def _exports_itself(value: Any) -> bool:
    names = ("__dlpack__", "__cuda_array_interface__")
    return any(hasattr(type(value), name) for name in names) or any(
        hasattr(value, name) for name in names
    )


def _converts_to_numpy(value: Any) -> bool:
    """Such as a pandas Series or a buffer. Scalars and records convert too, but are no arrays."""
    if isinstance(value, np.generic | tuple):
        return False
    protocols = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return protocols or isinstance(value, memoryview | bytearray | TypedArray | mmap)


def _through_numpy(array: Any, stream: int | None) -> ArrayView:
    if type(array).__module__.startswith("xarray.") and _exports_itself(array.data):
        return view_of(array.data, stream)
    view = view_of_numpy(np.asarray(array))
    # A conversion that makes a new copy each time would lose what a kernel writes.
    view.read_only = view.read_only or np.asarray(array).ctypes.data != view.address
    return view


def view_of(array: Any, stream: int | None = None) -> ArrayView:
    """Describe an array. `stream` is where it will be used, if that is known."""
    if isinstance(array, np.ndarray):
        if type(array).__name__ == "MaskedArray":
            raise TypeError(
                "masked arrays are not supported; pass the data and the mask separately"
            )
        return view_of_numpy(array)
    if isinstance(array, OwnArray):
        return array._view
    if library := library_of(array):
        return library.view(array)
    if not is_array(array):
        raise TypeError(f"a {type(array).__name__} is not an array")
    if not _exports_itself(array):
        return _through_numpy(array, stream)
    if str(getattr(array, "dtype", "")) == float4_e2m1fn.name:  # only NumPy gives each a byte
        raise TypeError(PACKED_FLOATS)
    if is_jax(array):
        view = _through_dlpack(array, stream)
        view.read_only, view.hides_stream = True, False  # JAX never changes it either
        return view

    # The array interface can name the producer's stream and describe records. DLPack is better
    # when the interface does not speak of streams, or has lost the dtype.
    has_dlpack = hasattr(array, "__dlpack__")
    interface = getattr(array, "__cuda_array_interface__", None)
    read_only = False
    if interface is not None:
        view = import_interface(interface, array)
        is_complete = interface.get("version", 0) >= 3 and not is_opaque(view.dtype)
        if is_complete or view.dtype.names or not has_dlpack:
            return view
        read_only = view.read_only  # which old DLPack cannot say
    if not has_dlpack:
        raise TypeError(f"this {type(array).__name__} exports neither DLPack nor GPU memory")
    view = _through_dlpack(array, stream)
    view.read_only |= read_only
    return view


def _through_dlpack(array: Any, stream: int | None) -> ArrayView:
    ordinal = gpu_of(array)
    if ordinal is None:
        return import_dlpack(array, None)
    # DLPack does not tell the producer's stream. The current one is the best guess.
    ambient = ambient_stream(ordinal)
    view = import_dlpack(array, ambient if stream is None else stream)
    view.stream, view.hides_stream = ambient, True
    return view
