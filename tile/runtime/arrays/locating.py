"""Where an array's elements lie, read quickly enough for host code that plans each launch."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from functools import cache
from operator import mul
from typing import Any

import numpy as np

from tile.dtypes import DType, find_dtype
from tile.interop.arrays import view_of
from tile.interop.libraries import torch_element
from tile.interop.tracing import is_traced, loaded_torch, untraced
from tile.interop.writes import is_tensor
from tile.runtime.driver import Card
from tile.runtime.gpu import find_gpu
from tile.runtime.host.python import PythonWriter
from tile.runtime.host.writer import WORD
from tile.runtime.launch.array_forms import exchange_function

MAX_LAYOUTS = 1024
MAX_QUICK_RANK = 8


class ArrayLayout:
    """All about an array but its address: `shape`, `strides` in bytes, `dtype`, `on_host`, `card`.

    Its bytes lie from `low` up to `high`, counted from the first element. Like arrays usually share
    one layout object, which is quick to use as the key of a cache.
    """

    __slots__ = "_ordinal", "_steps", "_unit", "dtype", "high", "low", "on_host", "shape"

    shape: tuple[int, ...]
    dtype: Any
    on_host: bool
    low: int
    high: int
    _steps: tuple[int, ...]
    _unit: int  # of `_steps`, in bytes
    _ordinal: int | None

    @property
    def card(self) -> Card | None:
        """The GPU that holds it, with `name`, `arch`, `processors`, `shared_bytes`, `cache_bytes`
        and `bytes_per_second`. None for a host array."""
        return None if self.on_host else find_gpu(self._ordinal).card_compiled_for()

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
_kinds: dict[bytes, tuple[Any, int, bool, int | None]] = {}  # a dtype, its size, and its device
_KIND_BYTES = 2 * WORD
_NUMBERS = [struct.Struct(f"{_KIND_BYTES}x{2 * rank}q") for rank in range(MAX_QUICK_RANK + 1)]


@untraced
def locate(array: Any) -> tuple[ArrayLayout, int]:
    """The layout of an array of any library, and the address of its first element.

    A tensor that PyTorch is tracing has no address, and its sizes may be symbols.
    """
    return _locate(array)


def _of_any_array(array: Any) -> tuple[ArrayLayout, int]:
    global _locate
    if is_traced(array):
        dtype = _known(torch_element(array))
        return _layout(tuple(array.shape), array.stride(), dtype.itemsize, dtype, array.is_cpu), 0
    view = view_of(array)
    if _locate is _of_any_array and is_tensor(array):
        _locate = _for_tensors(loaded_torch())
    key = view.shape, view.strides, view.element, view.on_host, view.ordinal
    if (layout := _layouts.get(key)) is None:
        layout = _layout(
            view.shape, view.strides, 1, _known(view.element), view.on_host, view.ordinal
        )
        layout.low, layout.high = (edge - view.address for edge in view.byte_range())
        _remember(key, layout)
    return layout, view.address


_locate: Callable[[Any], tuple[ArrayLayout, int]] = _of_any_array


@cache
def _for_tensors(torch: Any) -> Callable[[Any], tuple[ArrayLayout, int]]:
    """Machine code that has DLPack describe a tensor, since its attributes are slow to read.

    A layout's key is the words of the device, the dtype and rank, the extents and the strides.
    """
    if (
        not (describe := exchange_function(torch))
        or not getattr(sys, "_is_gil_enabled", lambda: True)()
    ):
        return _of_any_array
    code = PythonWriter(1)
    (array,), other = code.arguments, code.label()
    kind, plain = code.type_of(array), map(code.object, (torch.Tensor, torch.nn.Parameter))
    code.jump(other, (kind != next(plain)) & (kind != next(plain)))
    tensor, key = code.buffer(6 * WORD), code.buffer(_NUMBERS[-1].size)
    data, device, rank_and_dtype, shape, strides, offset = (tensor + WORD * i for i in range(6))
    with code.when(code.call(code.constant(describe), array, tensor, size=4)):
        code.api("PyErr_Clear")
        code.jump(other)
    code.jump(other, (rank := code.load(rank_and_dtype, 4)) > MAX_QUICK_RANK)
    code.store(key, code.load(device))
    code.store(key + WORD, code.load(rank_and_dtype))
    with code.loop(rank) as axis:
        for place, numbers in ((axis, shape), (axis + rank, strides)):
            code.store(
                key + _KIND_BYTES + WORD * place, code.load(code.load(numbers) + WORD * axis)
            )
    name = code.owned(code.api("PyBytes_FromStringAndSize", key, _KIND_BYTES + 2 * WORD * rank))
    address = code.boxed(code.load(data) + code.load(offset))
    known = code.api("PyDict_GetItem", code.object(_layouts), name)
    with code.when(known != 0):
        code.give(code.tuple_of([code.kept(known), address]))
    code.give(code.tuple_of([code.invoke(code.object(_of_tensor), name, array), address]))
    code.place(other)
    code.pass_on(_of_any_array)
    return code.finish()


def _of_tensor(key: bytes, tensor: Any) -> ArrayLayout:
    """No stride of a tensor is negative."""
    if (kind := _kinds.get(key[:_KIND_BYTES])) is None:
        first = _of_any_array(tensor)[0]
        kind = first.dtype, first.dtype.itemsize, first.on_host, first._ordinal
        _kinds[key[:_KIND_BYTES]] = kind
    (dtype, size, on_host, ordinal), rank = kind, (len(key) - _KIND_BYTES) // (2 * WORD)
    numbers = _NUMBERS[rank].unpack(key)
    shape, steps = numbers[:rank], numbers[rank:]
    layout = _layout(shape, steps, size, dtype, on_host, ordinal)
    if 0 not in shape:
        layout.high = size * (sum(map(mul, shape, steps)) - sum(steps) + 1)
    _remember(key, layout)
    return layout


@cache  # NumPy is slow to tell the name of a dtype
def _known(element: np.dtype[Any] | DType) -> DType | np.dtype[Any]:
    """A kernel sees the other byte order as the native dtype."""
    native = element.newbyteorder("=") if isinstance(element, np.dtype) else element
    return find_dtype(native) or element


def _layout(
    shape: Any, steps: Any, unit: int, dtype: Any, on_host: bool, ordinal: int | None = None
) -> ArrayLayout:
    new = ArrayLayout()
    new.shape, new._steps, new._unit, new._ordinal = shape, steps, unit, ordinal
    new.dtype, new.on_host, new.low, new.high = dtype, on_host, 0, 0
    return new


def _remember(key: Any, layout: ArrayLayout) -> None:
    if len(_layouts) >= MAX_LAYOUTS:
        _layouts.clear()
    _layouts[key] = layout
