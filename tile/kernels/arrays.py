"""What the host side of a ready kernel needs to know and do, for arrays of any library."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tile
from tile.dtypes import find_dtype
from tile.interop.arrays import OwnArray, is_array, view_of
from tile.interop.libraries import Torch
from tile.interop.view import ArrayView, row_major_strides
from tile.runtime.gpu import find_gpu
from tile.runtime.launch.ordering import choose_stream

Shape = tuple[int, ...]

FLOATS = (tile.float16, tile.bfloat16, tile.float32, tile.float64)
PROCESSORS = 132  # an H100's. It is fixed, so that every device splits a sum the same way


def describe(array: Any, name: str) -> ArrayView:
    if not is_array(array):
        raise TypeError(f"{name} must be an array, not a {type(array).__name__}")
    return view_of(array)


def dtype_of(view: ArrayView) -> tile.DType:
    return chosen_dtype(view.element)


def chosen_dtype(dtype: Any) -> tile.DType:
    if (found := find_dtype(dtype)) is None:
        raise TypeError(f"{dtype!r} is not a dtype of numbers that a kernel can use")
    return found


def require_floats(dtype: tile.DType, function: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{function} takes {', '.join(map(str, FLOATS))}, not {dtype}")


def wide_float(dtype: tile.DType) -> tile.DType:
    """The dtype in which floats of `dtype` are summed."""
    return tile.float64 if dtype is tile.float64 else tile.float32


def check_output(out: Any, shape: Shape) -> ArrayView:
    view = describe(out, "out")
    if view.shape != shape:
        raise ValueError(f"out has shape {view.shape}, but the result has shape {shape}")
    return view


def may_overlap(a: ArrayView, b: ArrayView) -> bool:
    (a_low, a_high), (b_low, b_high) = a.byte_range(), b.byte_range()
    return a.on_host == b.on_host and max(a_low, b_low) < min(a_high, b_high)


@contextmanager
def scratch(like: Any, shape: Shape, dtype: tile.DType) -> Iterator[Any]:
    """An array for the launches inside the `with`. A graph that captures them gets its own."""
    view = view_of(like)
    if view.on_host:
        yield tile.empty(shape, dtype)
        return
    gpu = find_gpu(view.ordinal)
    stream = choose_stream(gpu, [view])
    with gpu.active():
        # Only PyTorch's allocator knows of graphs. Another would lend the memory out again.
        if isinstance(view.library, Torch) or not gpu.driver.is_capturing(stream):
            yield tile.empty_like(like, shape, dtype)
            return
        address = gpu.driver.allocate(max(1, math.prod(shape) * dtype.itemsize), stream)
        strides = row_major_strides(shape, dtype.itemsize)
        try:
            yield OwnArray(
                ArrayView(address, shape, strides, dtype, None, ordinal=gpu.ordinal, stream=stream)
            )
        finally:
            gpu.driver.free(address, stream)
