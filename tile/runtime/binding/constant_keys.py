"""Cache keys for constants: equal only if a kernel cannot tell the values apart."""

from __future__ import annotations

import dataclasses
import functools
import struct
from enum import Enum
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.interop.arrays import is_array
from tile.library.builtin import is_builtin
from tile.library.tables import MAX_TABLE_BYTES
from tile.records.dtypes import RecordType, classes_of, elements_of, is_record_layout, record_dtype
from tile.records.structs import Struct


class Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def is_record(value: object) -> bool:
    return (
        is_record_layout(value.dtype)
        if isinstance(value, np.generic)
        else isinstance(value, Struct)
    )


def dtype_key(dtype: DType) -> Any:
    """Two struct classes of one layout have equal dtypes, but their own methods."""
    return (dtype.name, *classes_of(dtype)) if isinstance(dtype, RecordType) else dtype


def constant_key(value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """1, 1.0 and True get three keys, 0.0 and -0.0 two, and a NaN is equal to itself."""
    kind: Any = type(value)
    if kind is FunctionType and not (
        value.__closure__
        or value.__defaults__
        or value.__kwdefaults__
        or vars(value)
        or is_builtin(value)
    ):
        return value.__code__, Identity(value.__globals__), ()  # as most are, so this comes first
    if is_record(value):
        layout = dtype_key(record_dtype(np.asarray(value).dtype))
        return kind, layout, b"".join(element.tobytes() for element in elements_of(value))
    if isinstance(value, DType):
        return DType, dtype_key(value)
    if isinstance(value, np.dtype) and is_record_layout(value):
        return np.dtype, dtype_key(record_dtype(value))
    if isinstance(value, np.generic):
        return kind, value.dtype, value.tobytes()  # the dtype alone may equal `float`
    if isinstance(value, float):
        return kind, struct.pack("d", value)
    if isinstance(value, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if value is None or isinstance(value, int | str | bytes | Enum | type | ModuleType | np.dtype):
        return kind, value
    if id(value) in enclosing:
        return enclosing.index(id(value))
    if enclosing and _is_table(value):
        return kind, value.dtype, value.shape, value.tobytes()
    parts = parts_of(value)
    if parts is None:
        return Identity(value)
    within = (*enclosing, id(value))
    keys = tuple(constant_key(part, within) for part in parts)
    if isinstance(value, FunctionType):
        return value.__code__, Identity(value.__globals__), keys
    return kind, keys


def _is_table(value: Any) -> bool:
    """Whether it is an array that a kernel would compile in, if a function captured it."""
    is_plain = type(value) is np.ndarray and not value.dtype.hasobject
    return is_plain and value.nbytes <= MAX_TABLE_BYTES


def parts_of(value: Any) -> list[Any] | None:
    """What a compound value is made of."""
    if isinstance(value, FunctionType):
        cells = map(_contents, value.__closure__ or ())
        parts = [value.__defaults__, value.__kwdefaults__, vars(value) or None, *cells]
        return None if is_builtin(value) else parts
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, range | slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if is_array(value):
        raise TypeError(
            "a constant cannot be or capture an array, other than a small one of NumPy's; pass "
            "the array as an argument"
        )
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if type(value).__module__ != "builtins" and (attributes := _attributes(value)):
        return [attributes]
    return None


def _attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__`, and those in its slots."""
    classes = (vars(each) for each in type(value).__mro__ if "__slots__" in vars(each))
    slots = (n for each in classes for n, x in each.items() if isinstance(x, MemberDescriptorType))
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return CellType
