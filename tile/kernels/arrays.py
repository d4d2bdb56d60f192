"""What the host side of a ready kernel needs to know about arrays of any library."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

import tile

Shape = tuple[int, ...]

FLOATS = (tile.float16, tile.bfloat16, tile.float32, tile.float64)
PROCESSORS = 132  # an H100's. It is fixed, so that every device splits a sum the same way


def describe(array: Any, name: str) -> tile.DeviceArray:
    """A view to read its layout from. Launches take the array itself, which has its stream."""
    try:
        return tile.asarray(array)
    except TypeError as error:
        if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
            raise
        raise TypeError(f"{name} must be an array, not a {type(array).__name__}") from error


def dtype_of(view: tile.DeviceArray) -> tile.DType:
    return _known_dtype(view.dtype)


def chosen_dtype(dtype: Any) -> tile.DType:
    if (found := tile.find_dtype(dtype)) is None:
        raise TypeError(f"{dtype!r} is not a dtype of numbers that a kernel can use")
    return found


_known_dtype = cache(chosen_dtype)  # NumPy is slow to tell the name of a dtype


def require_floats(dtype: tile.DType, function: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{function} takes {', '.join(map(str, FLOATS))}, not {dtype}")


def wide_float(dtype: tile.DType) -> tile.DType:
    """The dtype in which floats of `dtype` are summed."""
    return tile.float64 if dtype is tile.float64 else tile.float32


def lowest(dtype: tile.DType) -> float:
    """Where a running maximum starts. It is finite, so that scores of -inf give no NaN."""
    return float(np.finfo(dtype.numpy).min)


def check_output(out: Any, shape: Shape) -> tile.DeviceArray:
    view = describe(out, "out")
    if view.shape != shape:
        raise ValueError(f"out has shape {view.shape}, but the result has shape {shape}")
    return view
