"""Launches, as the driver takes them."""

from __future__ import annotations

import ctypes
from typing import Any

from tile.runtime.cuda.calls import Calls
from tile.runtime.driver import Launch


def configuration(cu: Any, grid: tuple[int, int, int], threads: int, shared_bytes: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    return config


def _arguments(cu: Any, launch: Launch) -> tuple[Any, Any]:
    """The configuration, and the table of pointers to the parameters."""
    config = configuration(cu, launch.grid, launch.threads, launch.shared_bytes)
    config.hStream = launch.stream
    if launch.starts_early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    base = ctypes.addressof((ctypes.c_char * 0).from_buffer(launch.parameters))
    pointers = [base + offset for offset in launch.offsets]
    return config, (ctypes.c_void_p * len(pointers))(*pointers)


def launch_once(call: Calls, launch: Launch) -> None:
    config, table = _arguments(call.cu, launch)
    call(call.cu.cuLaunchKernelEx, config, launch.function, ctypes.addressof(table), 0)
