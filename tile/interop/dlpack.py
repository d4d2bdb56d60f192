"""DLPack, old and versioned, in both directions."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as Pointer
from typing import Any

import numpy as np

from tile.interop.streams import LEGACY
from tile.interop.view import ArrayView, element_named, row_major_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPIED = 1, 2
VERSION = (1, 1)

_TYPES = {  # by type code and bits
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (5, 64): "complex64",
    (5, 128): "complex128",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
    (14, 8): "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _TYPES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", Pointer),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Managed(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", Pointer), ("deleter", Pointer))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", Pointer),
        ("deleter", Pointer),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_function("PyCapsule_GetName", c_char_p, ctypes.py_object)
_capsule_pointer = _python_function("PyCapsule_GetPointer", Pointer, ctypes.py_object, c_char_p)
_rename_capsule = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, Pointer)

# A capsule keeps only a pointer to its name, so these strings must never be freed.
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_USED))


def _contents(capsule: Any) -> Managed | Versioned:
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name not in _USED:
        raise TypeError("its __dlpack__ did not return an unused DLPack capsule")
    layout = Managed if name == b"dltensor" else Versioned
    return layout.from_address(_capsule_pointer(capsule, name))


class _Loan:
    """A tensor that we took over. Its deleter runs once, when the last user of this is gone."""

    def __init__(self, capsule: Any) -> None:
        self.managed = _contents(capsule)
        _rename_capsule(capsule, _USED[_capsule_name(capsule)])
        if self.managed.deleter:
            deleter = _Deleter(self.managed.deleter)
            weakref.finalize(self, deleter, ctypes.addressof(self.managed)).atexit = False


def gpu_of(producer: Any) -> int | None:
    """The ordinal of a producer's GPU, or None if its data is on the host."""
    device_type, ordinal = producer.__dlpack_device__()
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise ValueError(f"it is on DLPack device type {int(device_type)}, not CUDA or the host")
    return None if device_type in (CPU, CUDA_HOST) else int(ordinal)


def import_dlpack(producer: Any, stream: int | None) -> ArrayView:
    """Take a producer's tensor, which is then ready on `stream` (None for host data)."""
    consumer = None if stream is None else stream or LEGACY
    try:
        capsule = producer.__dlpack__(stream=consumer, max_version=VERSION)
    except TypeError:
        capsule = producer.__dlpack__(**({} if consumer is None else {"stream": consumer}))
    loan = _Loan(capsule)
    managed = loan.managed
    problem = None
    if isinstance(managed, Versioned) and managed.major != VERSION[0]:
        problem = f"DLPack version {managed.major}"
    elif managed.tensor.lanes != 1:
        problem = f"a DLPack type with {managed.tensor.lanes} lanes"
    elif (managed.tensor.code, managed.tensor.bits) not in _TYPES:
        problem = f"DLPack type code {managed.tensor.code} with {managed.tensor.bits} bits"
    if problem:
        del loan  # or the traceback would put off the deleter
        raise TypeError(f"{problem} is not supported")

    tensor = managed.tensor
    dtype = element_named(_TYPES[tensor.code, tensor.bits])
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = row_major_strides(shape, dtype.itemsize)
    if tensor.strides:
        # Some producers divide a negative stride as if unsigned. Wrapping undoes that.
        strides = tuple(c_int64(s * dtype.itemsize).value for s in tensor.strides[: tensor.ndim])
    return ArrayView(
        (tensor.data or 0) + tensor.byte_offset,
        shape,
        strides,
        dtype,
        loan,
        on_host=tensor.device_type in (CPU, CUDA_HOST),
        read_only=bool(getattr(managed, "flags", 0) & (READ_ONLY | IS_COPIED)),
        ordinal=tensor.device_id if tensor.device_type == CUDA else None,
    )


def export_dlpack(view: ArrayView, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    """A capsule that keeps `view` alive until its deleter runs.

    A deleter may run on any thread, without the GIL or after Python has shut down, so it cannot
    be Python code. NumPy's is C and allows for all that: we have NumPy export a stand-in with
    the same shape and strides, which it never reads, and correct the device and the type.
    """
    itemsize = view.itemsize
    if view.dtype.name not in _CODES or not view.dtype.isnative:
        raise BufferError(f"DLPack cannot describe {view.dtype}; export one field at a time")
    if any(s % itemsize for s, n in zip(view.strides, view.shape, strict=True) if n > 1):
        raise BufferError(f"DLPack cannot describe strides {view.strides} of {view.dtype} items")
    if view.read_only and (max_version is None or max_version[0] < 1):
        raise BufferError(
            "the array is read-only, which only DLPack 1.0 or later can say; ask for a copy"
        )

    # Older NumPy leaves out row-major strides, so the tensor gets ours.
    strides = (c_int64 * len(view.shape))(*(stride // itemsize for stride in view.strides))
    words = np.dtype(f"u{itemsize}" if itemsize <= 8 else "c16")
    stand_in = ArrayView(view.address, view.shape, view.strides, words, (view, strides))
    stand_in.read_only = view.read_only
    capsule = stand_in.to_numpy().__dlpack__(max_version=max_version)
    managed = _contents(capsule)
    tensor = managed.tensor
    tensor.code, tensor.bits = _CODES[view.dtype.name]
    tensor.device_type, tensor.device_id = dlpack_device(view)
    tensor.data = view.address if view.size else None
    tensor.strides = ctypes.cast(ctypes.addressof(strides), POINTER(c_int64))
    if is_copy and isinstance(managed, Versioned):
        managed.flags |= IS_COPIED
    return capsule


def dlpack_device(view: ArrayView) -> tuple[int, int]:
    return (CPU, 0) if view.on_host else (CUDA, view.ordinal or 0)
