"""Checked calls of the CUDA driver."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from tile.runtime.driver import DriverError

OLDEST_VERSION = 12000  # CUDA 12.0, of driver release 525, is the first to read our Hopper PTX


class Calls:
    def __init__(self, bindings: Any) -> None:
        self.cu = bindings
        self._entries: dict[str, Any] = {}

    def __call__(self, function: Any, *arguments: Any, detail: Callable[[], str] = str) -> Any:
        """Call a function of the bindings, and return its results."""
        status, *results = function(*arguments)
        if status:
            raise self._error(function.__name__, status, detail())
        return results[0] if len(results) == 1 else results

    def _error(self, name: str, status: Any, detail: str = "") -> DriverError:
        meaning = (self.cu.cuGetErrorString(status)[1] or b"unknown error").decode()
        return DriverError(f"{name} failed: {meaning} ({status.name}){detail}")

    def entry(self, name: str) -> Any:
        """A C function as it was in `OLDEST_VERSION`. It returns its status.

        The bindings know only the newest form of each, which an older driver may not have.
        """
        if name not in self._entries:
            self._entries[name] = ctypes.CFUNCTYPE(ctypes.c_int)(self.address(name))
        return self._entries[name]

    def address(self, name: str) -> int:
        """That of the `entry`."""
        address, _ = self(self.cu.cuGetProcAddress, name.encode(), OLDEST_VERSION, 0)
        if not address:
            raise DriverError(f"the NVIDIA driver has no {name}")
        return int(address)

    def in_c(self, name: str, *arguments: Any, detail: Callable[[], str] = str) -> None:
        if status := self.entry(name)(*arguments):
            raise self._error(name, self.cu.CUresult(status), detail())


def pointer(handle: Any) -> Any:
    """A handle as an argument of a C function."""
    return ctypes.c_void_p.from_param(int(handle))
