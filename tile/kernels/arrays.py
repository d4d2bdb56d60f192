"""What the host side of a ready kernel needs to know about arrays of any library."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import tile

Shape = tuple[int, ...]

FLOATS = (tile.float16, tile.bfloat16, tile.float32, tile.float64)
PLANS = 1024  # that a function remembers
PROCESSORS = 132  # an H100's. It is fixed, so that every device splits a sum the same way


def locate(array: Any, name: str) -> tuple[tile.ArrayLayout, int]:
    try:
        return tile.locate(array)
    except TypeError as error:
        if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
            raise
        raise TypeError(f"{name} must be an array, not a {type(array).__name__}") from error


def describe(array: Any, name: str) -> tile.ArrayLayout:
    return locate(array, name)[0]


def dtype_of(layout: tile.ArrayLayout) -> tile.DType:
    dtype = layout.dtype
    return dtype if isinstance(dtype, tile.DType) else chosen_dtype(dtype)


def chosen_dtype(dtype: Any) -> tile.DType:
    if (found := tile.find_dtype(dtype)) is None:
        raise TypeError(f"{dtype!r} is not a dtype of numbers that a kernel can use")
    return found


def require_floats(dtype: tile.DType, function: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{function} takes {', '.join(map(str, FLOATS))}, not {dtype}")


def wide_float(dtype: tile.DType) -> tile.DType:
    """The dtype in which floats of `dtype` are summed."""
    return tile.float64 if dtype is tile.float64 else tile.float32


def lowest(dtype: tile.DType) -> float:
    """Where a running maximum starts. It is finite, so that scores of -inf give no NaN."""
    return float(np.finfo(dtype.numpy).min)


def check_output(out: tile.ArrayLayout, shape: Shape) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")


def describe_if_given(array: Any, name: str) -> tile.ArrayLayout | None:
    return None if array is None else locate(array, name)[0]


def require_integers(layout: tile.ArrayLayout, name: str) -> None:
    if dtype_of(layout).numpy.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {layout.dtype}")


def host_values(array: Any) -> Any:
    """An array that is `on_host`, in NumPy. Values on a GPU are not checked, as that would wait."""
    return np.asarray(tile.asarray(array))


def order_like(layout: tile.ArrayLayout) -> Shape | None:
    """For `tile.empty_like`: the array's own order of axes, but with the last one innermost."""
    axes, strides = range(len(layout.shape) - 1), layout.strides
    moving = [axis for axis in axes if layout.shape[axis] != 1 and strides[axis] != 0]
    outer_first = sorted(moving, key=lambda axis: -abs(strides[axis]))
    if outer_first == moving:
        return None
    placed = iter(outer_first)
    return *(next(placed) if axis in moving else axis for axis in axes), len(axes)


def is_followed(*tensors: Any) -> bool:
    """Whether a backward pass is itself followed by autograd, or by a transform such as `vmap`."""
    torch = sys.modules["torch"]
    return bool(torch.is_grad_enabled()) or not all(map(torch._C._has_storage, tensors))
