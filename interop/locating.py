"""Where an array's elements lie, read quickly enough for host code that plans each launch."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import DType, find_dtype
from tile.interop.arrays import view_of
from tile.interop.libraries import torch_element
from tile.interop.tracing import is_traced, loaded_torch, untraced

MAX_LAYOUTS = 4096


class ArrayLayout:
    """All about an array but its address: `shape`, `strides` in bytes, `dtype` and `on_host`.

    Its bytes lie from `low` up to `high`, counted from the first element. Like arrays usually share
    one layout object, which is quick to use as the key of a cache.
    """

    __slots__ = "dtype", "high", "low", "on_host", "shape", "strides"

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, on_host: bool):
        self.shape, self.strides, self.dtype, self.on_host = shape, strides, dtype, on_host
        self.low = self.high = 0

    def overlaps(self, other: ArrayLayout, distance: int) -> bool:
        """Whether its range of bytes meets that of an array which starts `distance` bytes later."""
        return (
            self.low - other.high < distance < self.high - other.low
            and self.on_host == other.on_host
            and self.high > 0 < other.high
        )


_layouts: dict[Any, ArrayLayout] = {}
_dtypes: dict[Any, DType | np.dtype[Any]] = {}  # by a library's own
_plain_tensors: set[type] = set()


@untraced
def locate(array: Any) -> tuple[ArrayLayout, int]:
    """The layout of an array of any library, and the address of its first element.

    A tensor that PyTorch is tracing has no address, and its sizes may be symbols.
    """
    if type(array) in _plain_tensors:
        try:
            key = array.shape, array.stride(), array.dtype, array.is_cpu
            return _layouts.get(key) or _of_tensor(key), array.data_ptr()
        except (KeyError, RuntimeError, TypeError):
            pass  # its dtype is new to us, or it is a kind of tensor that needs a closer look
    if is_traced(array):
        element = torch_element(array)
        strides = tuple(stride * element.itemsize for stride in array.stride())
        return ArrayLayout(tuple(array.shape), strides, _known(element), array.is_cpu), 0
    view = view_of(array)
    if (torch := loaded_torch()) and type(array) in (torch.Tensor, torch.nn.Parameter):
        _dtypes[array.dtype] = _known(view.element)
        _plain_tensors.add(type(array))
    key = view.shape, view.strides, view.element, view.on_host
    layout = _layouts.get(key) or _new(key, *key[:2], _known(view.element), view.on_host)
    return layout, view.address


def _known(element: np.dtype[Any] | DType) -> DType | np.dtype[Any]:
    if element not in _dtypes:  # NumPy is slow to tell the name of a dtype
        if (found := find_dtype(element)) is None:
            return element
        _dtypes[element] = found
    return _dtypes[element]


def _of_tensor(key: Any) -> ArrayLayout:
    shape, steps, own, on_host = key
    dtype = _dtypes[own]
    size = dtype.itemsize
    return _new(key, tuple(shape), tuple([step * size for step in steps]), dtype, on_host)


def _new(
    key: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, on_host: bool
) -> ArrayLayout:
    layout = ArrayLayout(shape, strides, dtype, on_host)
    if 0 not in shape:
        layout.high = dtype.itemsize
        for axis, stride in enumerate(strides):
            if stride < 0:
                layout.low += (shape[axis] - 1) * stride
            else:
                layout.high += (shape[axis] - 1) * stride
    if len(_layouts) >= MAX_LAYOUTS:
        _layouts.clear()
    _layouts[key] = layout
    return layout
