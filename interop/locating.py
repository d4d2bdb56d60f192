"""Where an array's elements lie, read quickly enough for host code that plans each launch."""

from __future__ import annotations

from operator import mul
from typing import Any

import numpy as np

from tile.dtypes import DType, find_dtype
from tile.interop.arrays import view_of
from tile.interop.libraries import torch_element
from tile.interop.tracing import is_traced, loaded_torch, untraced

MAX_LAYOUTS = 1024


class ArrayLayout:
    """All about an array but its address: `shape`, `strides` in bytes, `dtype` and `on_host`.

    Its bytes lie from `low` up to `high`, counted from the first element. Like arrays usually share
    one layout object, which is quick to use as the key of a cache.
    """

    __slots__ = "_steps", "_unit", "dtype", "high", "low", "on_host", "shape"

    shape: tuple[int, ...]
    dtype: Any
    on_host: bool
    low: int
    high: int
    _steps: tuple[int, ...]
    _unit: int  # of `_steps`, in bytes

    @property
    def strides(self) -> tuple[int, ...]:
        unit = self._unit
        return tuple([step * unit for step in self._steps])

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
        dtype = _known(torch_element(array))
        return _layout(tuple(array.shape), array.stride(), dtype.itemsize, dtype, array.is_cpu), 0
    view = view_of(array)
    if (torch := loaded_torch()) and type(array) in (torch.Tensor, torch.nn.Parameter):
        _dtypes[array.dtype] = _known(view.element)
        _plain_tensors.add(type(array))
    key = view.shape, view.strides, view.element, view.on_host
    if (layout := _layouts.get(key)) is None:
        layout = _layout(view.shape, view.strides, 1, _known(view.element), view.on_host)
        layout.low, layout.high = (edge - view.address for edge in view.byte_range())
        _remember(key, layout)
    return layout, view.address


def _known(element: np.dtype[Any] | DType) -> DType | np.dtype[Any]:
    if element not in _dtypes:  # NumPy is slow to tell the name of a dtype
        if (found := find_dtype(element)) is None:
            return element
        _dtypes[element] = found
    return _dtypes[element]


def _of_tensor(key: Any) -> ArrayLayout:
    """No stride of a tensor is negative."""
    shape, steps, dtype, on_host = key
    shape, dtype = tuple(shape), _dtypes[dtype]
    layout = _layout(shape, steps, size := dtype.itemsize, dtype, on_host)
    if 0 not in shape:
        layout.high = size * (sum(map(mul, shape, steps)) - sum(steps) + 1)
    _remember(key, layout)
    return layout


def _layout(shape: Any, steps: Any, unit: int, dtype: Any, on_host: bool) -> ArrayLayout:
    new = ArrayLayout()
    new.shape, new._steps, new._unit = shape, steps, unit
    new.dtype, new.on_host, new.low, new.high = dtype, on_host, 0, 0
    return new


def _remember(key: Any, layout: ArrayLayout) -> None:
    if len(_layouts) >= MAX_LAYOUTS:
        _layouts.clear()
    _layouts[key] = layout
