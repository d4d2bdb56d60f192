"""The graph that a stream is capturing, and when the last copy of it is destroyed."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_int, c_uint64, c_void_p, pythonapi
from functools import cache
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tile.runtime.cuda.calls import Calls, pointer

_ACTIVE = _NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


class Capture(NamedTuple):
    number: int  # no other capture has it
    graph: int


def capture_on(call: Calls, stream: int) -> Capture | None:
    status, number, graph = c_int(), c_uint64(), c_void_p()
    results = byref(status), byref(number), byref(graph), None, None
    if not stream or call.entry("cuStreamGetCaptureInfo")(pointer(stream), *results):
        return None
    return Capture(number.value, graph.value or 0) if status.value == _ACTIVE else None


@cache
def _lock_function(action: str, result: Any, *arguments: Any) -> Any:
    return CFUNCTYPE(result, *arguments)((f"PyThread_{action}_lock", pythonapi))


class _Lifetime:
    """Called, it says whether a graph, its copies and their running work are all gone.

    The driver tells that on a thread of its own, perhaps after Python has shut down, so it cannot
    call Python code. It calls the C function that releases a lock.
    """

    def __init__(self, call: Calls, graph: int) -> None:
        self._signal: int | None = _lock_function("allocate", c_void_p)()
        self._lock = Lock()
        self._try_to_take()
        release, handle = _lock_function("release", None, c_void_p), c_void_p()
        signal = c_void_p(self._signal)
        call.in_c("cuUserObjectCreate", byref(handle), signal, release, 1, _NO_DESTRUCTOR_SYNC)
        call.in_c("cuGraphRetainUserObject", pointer(graph), handle, 1, _MOVE_REFERENCE)

    def _try_to_take(self) -> bool:
        return bool(_lock_function("acquire", c_int, c_void_p, c_int)(self._signal, 0))

    def __call__(self) -> bool:
        with self._lock:
            if self._signal and self._try_to_take():
                _lock_function("free", None, c_void_p)(self._signal)
                self._signal = None
            return self._signal is None


class Lifetimes:
    def __init__(self, call: Calls) -> None:
        self._call = call
        self._known: WeakValueDictionary[int, _Lifetime] = WeakValueDictionary()

    def of(self, capture: Capture) -> Callable[[], bool]:
        """A test of whether the graph is gone. One capture always gives the same object."""
        known = self._known.get(capture.number)
        return known or self._known.setdefault(capture.number, _Lifetime(self._call, capture.graph))
