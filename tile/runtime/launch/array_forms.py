"""How machine code finds the address, the extents and the strides of each kind of array."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from tile.interop.arrays import OwnArray
from tile.interop.libraries import CuPy, Torch, library_of
from tile.interop.view import ArrayView
from tile.records.dtypes import is_record_layout, record_dtype
from tile.runtime.host.python import BODY, PythonWriter, Step
from tile.runtime.host.writer import WORD
from tile.runtime.terms import ArrayTerms, Term

Path = tuple[Step, ...]
Marks = tuple[tuple[Path, Any], ...]  # what each path must lead to


class Access(Protocol):
    """Arrays of one type that agree in their `marks` differ only in what `read` gives."""

    @property
    def marks(self) -> Marks: ...

    def read(
        self, code: PythonWriter, array: Term, rank: int, itemsize: int, no: str
    ) -> ArrayTerms:
        """It jumps to `no` if the array is of another kind."""


class _Attributes(NamedTuple):
    marks: Marks
    holder: Path  # the others start there
    address: Path
    shape: Path
    strides: Path
    counts_elements: bool = False  # in its strides

    def read(
        self, code: PythonWriter, array: Term, rank: int, itemsize: int, no: str
    ) -> ArrayTerms:
        holder = code.follow(array, self.holder)

        def numbers(path: Path) -> list[Term]:
            items = code.follow(holder, path)
            code.jump(no, code.api("PyTuple_Size", items) != rank)
            return [code.integer(code.item(items, axis), no) for axis in range(rank)]

        shape, unit = numbers(self.shape), itemsize if self.counts_elements else 1
        strides = [stride * unit for stride in numbers(self.strides)]
        return ArrayTerms(
            code.integer(code.follow(holder, self.address), no), shape, strides, itemsize
        )


def _words(code: PythonWriter, pointer: Term, count: int) -> list[Term]:
    start = code.load(pointer)
    return [code.load(start + WORD * index) for index in range(count)]


class _NumPy(NamedTuple):
    """The fields of a PyArrayObject, which are part of NumPy's binary interface."""

    marks: Marks
    is_writeable: bool

    def read(
        self, code: PythonWriter, array: Term, rank: int, itemsize: int, no: str
    ) -> ArrayTerms:
        data, ndim, shape, strides, _, _, flags = (array + BODY + WORD * i for i in range(7))
        is_writeable = (code.load(flags, 4) & 0x400) != 0
        code.jump(no, (code.load(ndim, 4) != rank) | (is_writeable != self.is_writeable))
        return ArrayTerms(
            code.load(data), _words(code, shape, rank), _words(code, strides, rank), itemsize
        )


class _Vectors(NamedTuple):
    """CuPy keeps extents and strides in C++ vectors. Its attributes make a new tuple of each."""

    marks: Marks
    offsets: tuple[int, ...]  # of the two, within an array

    def read(
        self, code: PythonWriter, array: Term, rank: int, itemsize: int, no: str
    ) -> ArrayTerms:
        address = code.integer(code.follow(array, ("data", "ptr")), no)
        vectors = [array + offset for offset in self.offsets]
        for vector in vectors:
            code.jump(no, code.load(vector + WORD) - code.load(vector) != WORD * rank)
        shape, strides = (_words(code, vector, rank) for vector in vectors)
        return ArrayTerms(address, shape, strides, itemsize)


@cache
def _vector_offsets(cupy: Any) -> tuple[int, ...] | None:
    """They are not public, so they are looked for in arrays that we know, which own no memory."""
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(256, 1 << 16, None, 0), 0)
    probes = [cupy.ndarray((*range(2, stop),), np.int16, memory) for stop in (5, 7)]
    fields = [
        (ctypes.c_int64 * (type(x).__basicsize__ // WORD)).from_address(id(x)) for x in probes
    ]
    pairs = list(zip(probes, fields, strict=True))
    found = [
        index
        for index in range(len(fields[0]) - 1)
        if all(words[index + 1] - words[index] == WORD * x.ndim for x, words in pairs)
    ]
    for x, words in pairs:
        contents = [tuple((ctypes.c_int64 * x.ndim).from_address(words[at])) for at in found]
        if contents != [x.shape, x.strides]:
            return None
    return tuple(WORD * index for index in found)


_TENSOR_BYTES = 176  # of a TensorImpl
_Tensor = ctypes.c_int64 * 6  # a DLTensor
_Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _Tensor)


class Laziness(NamedTuple):
    """Where the C++ object behind a tensor says that it is lazily negated or conjugated."""

    offset: int
    bits: int


@cache
def find_laziness(torch: Any) -> Laziness | None:
    """It is not public, so it is looked for in tensors that we know. `is_neg` is slow to call."""
    plain = torch.empty(2, dtype=torch.complex64, device="cpu")
    try:
        probes = [plain[:], torch._neg_view(plain), plain.conj(), torch.nn.Parameter(plain.real)]
        keys = [torch._C._dispatch_keys(x).raw_repr() for x in probes]
        objects = [x._cdata for x in probes]
    except AttributeError:
        return None

    def words(addresses: list[int], offset: int) -> list[int]:
        return [ctypes.c_uint64.from_address(each + offset).value for each in addresses]

    negated, conjugated = keys[0] ^ keys[1], keys[0] ^ keys[2]
    are_bits = negated.bit_count() == conjugated.bit_count() == 1
    if (
        not are_bits
        or keys[0] & (negated | conjugated)
        or words([*map(id, probes)], BODY) != objects
    ):
        return None
    offsets = (at for at in range(0, _TENSOR_BYTES, WORD) if words(objects, at) == keys)
    return next((Laziness(offset, negated | conjugated) for offset in offsets), None)


class _Exchange(NamedTuple):
    """DLPack's C function that describes a tensor, in a tenth of the time that attributes take."""

    marks: Marks
    function: int
    kind: tuple[int, int]  # the words of a DLTensor that hold its device, rank and dtype
    laziness: Laziness | None

    def read(
        self, code: PythonWriter, array: Term, rank: int, itemsize: int, no: str
    ) -> ArrayTerms:
        tensor = code.buffer(ctypes.sizeof(_Tensor))
        data, device, dtype, shape, strides, offset = (tensor + WORD * i for i in range(6))
        code.jump(code.on_error, code.call(code.constant(self.function), array, tensor, size=4))
        for field, known in zip((device, dtype), self.kind, strict=True):
            code.jump(no, code.load(field) != code.constant(known))
        if self.laziness:
            keys = code.load(code.load(array + BODY) + self.laziness.offset)
            code.jump(no, keys & code.constant(self.laziness.bits))
        in_bytes = [stride * itemsize for stride in _words(code, strides, rank)]
        address = code.load(data) + code.load(offset)
        return ArrayTerms(address, _words(code, shape, rank), in_bytes, itemsize)


def _described(function: int, tensor: Any) -> Any:
    _Describe(function)(tensor, fields := _Tensor())
    return fields


@cache
def exchange_function(torch: Any) -> int | None:
    """PyTorch has it from 2.10 on. It is trusted only if it leaves odd strides as they are."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    opening = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = opening(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    version, *_, function = (ctypes.c_uint64 * 6).from_address(address)
    if version % 2**32 != 1 or not function:
        return None
    whole = torch.empty((4, 6), dtype=torch.float32, device="cpu")
    for tensor in whole, whole[1:2, 1::2], whole[1:2, 2], whole[1:, 3:4]:
        data, _, _, _, strides, offset = _described(function, tensor)
        found = strides and tuple((ctypes.c_int64 * tensor.ndim).from_address(strides))
        if (data + offset, found) != (tensor.data_ptr(), tensor.stride()):
            return None
    return int(function)


def marks_of(array: Any, *paths: Path) -> Marks:
    def follow(path: Path) -> Any:
        value = array
        for step in path:
            value = getattr(value, step) if isinstance(step, str) else step(value)
        return value

    return tuple((path, follow(path)) for path in paths)


def _record_identity(dtype: np.dtype[Any]) -> int:
    """Two struct classes of one layout have equal dtypes, but their own methods."""
    return id(record_dtype(dtype)) if is_record_layout(dtype) else 0


def dtype_path(dtype: Any) -> Path:
    is_record = isinstance(dtype, np.dtype) and is_record_layout(dtype)
    return ("dtype", _record_identity) if is_record else ("dtype",)


def _tensor_access(torch: Any, tensor: Any) -> Access:
    kind = type(tensor)
    lazy: list[Path] = (
        [(kind.is_neg,), (kind.is_conj,)] if tensor.is_complex() else [(kind.is_neg,)]
    )
    # Any other subclass may answer for its attributes itself.
    if kind in (torch.Tensor, torch.nn.Parameter) and (function := exchange_function(torch)):
        laziness, words = find_laziness(torch), tuple(_described(function, tensor)[1:3])
        return _Exchange(() if laziness else marks_of(tensor, *lazy), function, words, laziness)
    marks = marks_of(tensor, ("dtype",), ("device",), ("layout",), *lazy)
    return _Attributes(marks, (), (kind.data_ptr,), ("shape",), (kind.stride,), True)


def access_to(array: Any, view: ArrayView) -> Access | None:
    """None if only the general path can read it, or can tell its stream."""
    if not (view.on_host or view.library) or type(array) is OwnArray:
        return None
    dtype = dtype_path(view.element)
    if isinstance(array, np.ndarray):
        return _NumPy(marks_of(array, dtype), not view.read_only)
    if isinstance(array, OwnArray):
        marks = marks_of(array, ("_kind",), *([dtype] if len(dtype) > 1 else []))
        return _Attributes(marks, ("_view",), ("address",), ("shape",), ("strides",))
    library = library_of(array)
    if isinstance(library, Torch):
        return _tensor_access(library.torch, array)
    if isinstance(library, CuPy) and view.ordinal is not None:
        marks = marks_of(array, dtype, ("data", "device_id"))
        if type(array) is library.array_type and (offsets := _vector_offsets(library.cupy)):
            return _Vectors(marks, offsets)
        return _Attributes(marks, (), ("data", "ptr"), ("shape",), ("strides",))
    return None
