"""What a host value holds now, in a form that can be compared with what it holds later."""

from __future__ import annotations

import array
import dataclasses
import functools
import marshal
import weakref
from collections import deque
from collections.abc import ItemsView, Iterable, KeysView, Mapping, ValuesView
from enum import Enum
from types import BuiltinMethodType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from tile.library.aggregates import is_dataclass_instance
from tile.records.structs import Struct
from tile.runtime.binding.constant_keys import Identity, constant_key

LARGEST_COPY = 1 << 16  # in bytes; of more, only a digest is kept

_PLAIN = {NoneType, bool, int, float, complex, str, bytes}
_COLLECTIONS = (list, set, deque, KeysView, ValuesView, ItemsView)


class State:
    """Containers and arrays are described by their contents, and other objects by identity.

    `objects` are those others, whose attributes `key` says nothing about. If `is_fixed`, the
    same value will always have the same key.
    """

    def __init__(self, value: Any) -> None:
        self.objects: list[Any] = []
        self.is_fixed = True
        self._seen: dict[int, tuple[int, Any]] = {}
        self.key = self._key(value)
        self.containers = set(self._seen)  # their ids
        self._seen.clear()

    def _key(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return marshal.dumps(value, 2)  # which tells 1 from True, and 0.0 from -0.0
        if isinstance(value, Struct | np.generic):
            self.is_fixed &= not isinstance(value, np.void)
            self.objects.append(kind if isinstance(value, Struct) else value.dtype)
            return constant_key(value)
        if isinstance(value, tuple | frozenset) and not value:
            return kind
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        parts = self._fixed_parts(value)
        if parts is not None:
            self.objects.append(kind)
            return kind, self._keys(parts)
        contents = self._contents(value)
        self.is_fixed &= contents is None
        if contents is not None and (kind.__module__ == "builtins" or _is_tensor(value)):
            return kind, contents
        self.objects.append(value)
        return Identity(value), contents

    def _keys(self, parts: Iterable[Any]) -> Any:
        parts = list(parts)
        if _PLAIN.issuperset(map(type, parts)):
            return marshal.dumps(parts, 2)
        return list(map(self._key, parts))

    def _fixed_parts(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, Enum):
            return value.name, value.value
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, range | slice):
            return value.start, value.stop, value.step
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            return value.__qualname__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if is_dataclass_instance(value) and value.__dataclass_params__.frozen:
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return (fields | getattr(value, "__dict__", {})).values()
        return None

    def _contents(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self._keys(value), self._keys(value.values())
        if isinstance(value, weakref.ref):
            return self._keys([value()])
        if isinstance(value, _COLLECTIONS):
            return self._keys(value)
        if isinstance(value, bytearray | memoryview | array.array):
            value = np.asarray(value)
        elif not _is_tensor(value):
            return None
        if not isinstance(value, np.ndarray):
            return str(value.dtype), self._key(_on_host(value))
        if value.dtype.hasobject or type(value) is not np.ndarray:
            return value.dtype, self._key(value.tolist())
        if value.dtype.names:
            self.objects.append(value.dtype)
        return value.dtype, value.shape, _digest(value)


def _is_tensor(value: Any) -> bool:
    kind = type(value)  # an object with a `__getattr__` may claim to have anything
    return hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")


def _on_host(tensor: Any) -> Any:
    for method in ("numpy", "to_numpy", "get", "copy_to_host", "__array__"):
        try:
            return getattr(tensor, method)()
        except (AttributeError, TypeError, RuntimeError):
            pass
    return tensor.tolist()


def _digest(data: np.ndarray[Any, Any]) -> bytes:
    if data.nbytes <= LARGEST_COPY:
        return data.tobytes()
    import hashlib

    return hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).digest()
