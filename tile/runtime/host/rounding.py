"""The C library's switches for how a thread rounds floats.

XLA has its threads take subnormals for zero, and a new thread inherits that from its maker.
"""

from __future__ import annotations

import ctypes
import sys

STATE_BYTES = 64  # at least those of an `fenv_t`


def address_of(name: str) -> int:
    """Of `fegetenv`, say. Python itself links the math library."""
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


def default_state() -> int:
    return address_of("_FE_DFL_ENV") if sys.platform == "darwin" else -1


def round_by_default() -> None:
    ctypes.CDLL(None).fesetenv(ctypes.c_void_p(default_state()))
