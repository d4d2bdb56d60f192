"""Launches as JAX operations, which work inside `jax.jit`. This module imports JAX."""

from __future__ import annotations

import atexit
import operator
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np

from tile.dtypes import float4_e2m1fn
from tile.interop.arrays import OwnArray, is_array
from tile.interop.view import PACKED_FLOATS, ArrayView, row_major_strides
from tile.runtime.arrays.device_array import ShapeLike, checked_shape, numpy_dtype
from tile.runtime.tracing.configurations import grids_of
from tile.runtime.tracing.templates import substituted
from tile.runtime.xla.calls import Call, serve
from tile.runtime.xla.handler import Handler, Place

__all__ = ["InputOutput", "OutputPlaceholder", "cutile_call"]

_TARGET = "tile_launch"
_lock = threading.Lock()


class OutputPlaceholder:
    """An array that JAX allocates for the kernel to write. It starts with arbitrary contents."""

    def __init__(self, shape: ShapeLike, dtype: Any) -> None:
        self.shape = checked_shape(shape)
        self.dtype = jax.dtypes.canonicalize_dtype(numpy_dtype(dtype))


class InputOutput:
    """An array that the kernel updates. JAX copies it first only if its old value is needed."""

    def __init__(self, array: Any) -> None:
        if not isinstance(array, jax.Array | np.ndarray):
            raise TypeError(f"InputOutput takes a JAX array, not a {type(array).__name__}")
        self.array = array


def cutile_call(grid: Any, kernel: Any, args: tuple[Any, ...]) -> Any:
    """Launch `kernel` on XLA's stream, and return its output, or a tuple of them in their order.

    Among `args`, a plain array is only read, and outputs are an `OutputPlaceholder` or an
    `InputOutput`. Numbers and the grid are fixed when JAX traces the call.
    """
    if not hasattr(kernel, "presets"):
        raise TypeError(f"{kernel!r} is not a kernel; decorate it with @tile.kernel")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}")
    buffers = _Buffers()
    stand_ins = substituted(buffers.stand_in, tuple(args))
    grids = grids_of(kernel, grid, substituted(_described, stand_ins), {})
    key = Call(kernel, grids, stand_ins).register()
    with _lock:
        _register_handlers()
    results = jax.ffi.ffi_call(
        _TARGET,
        buffers.results,
        has_side_effect=not buffers.results,  # it can only be there to print or assert
        vmap_method="sequential",
        input_output_aliases=buffers.aliases,
    )(*buffers.operands, key=np.int64(key))
    return results[0] if len(results) == 1 else tuple(results)


class _Buffers:
    def __init__(self) -> None:
        self.operands: list[Any] = []
        self.results: list[Any] = []
        self.aliases: dict[int, int] = {}

    def stand_in(self, value: Any) -> Any:
        is_result = isinstance(value, OutputPlaceholder | InputOutput)
        if isinstance(value, InputOutput):
            self.aliases[len(self.operands)] = len(self.results)
            value = value.array
        if isinstance(value, jax.Array | np.ndarray):
            self.operands.append(value := jax.numpy.asarray(value))
        elif not is_result:
            if is_array(value) and not isinstance(value, np.generic):
                raise TypeError(f"cutile_call takes JAX's arrays, not a {type(value).__name__}")
            return value
        shape, dtype = tuple(map(operator.index, value.shape)), np.dtype(value.dtype)
        if dtype.name == float4_e2m1fn.name:
            raise TypeError(f"cutile_call cannot take an array of {dtype}: {PACKED_FLOATS}")
        if is_result:
            self.results.append(jax.ShapeDtypeStruct(shape, dtype))
        place = Place(is_result, len(self.results if is_result else self.operands) - 1)
        return OwnArray(ArrayView(0, shape, row_major_strides(shape, dtype.itemsize), dtype, place))


def _described(value: Any) -> Any:
    """As a grid's function sees it."""
    is_stand_in = isinstance(value, OwnArray)
    return jax.ShapeDtypeStruct(value._view.shape, value._view.dtype) if is_stand_in else value


@cache
def _register_handlers() -> Sequence[Handler]:
    handlers = {"cpu": Handler(serve, on_gpu=False), "CUDA": Handler(serve, on_gpu=True)}
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.address), platform=platform)
    return list(handlers.values())


@atexit.register
def _finish() -> None:
    """Results that anyone can still read are completed. Other pending launches may be refused."""
    if not _register_handlers.cache_info().currsize:
        return
    for array in jax.live_arrays():
        with suppress(Exception):
            array.block_until_ready()
    for handler in _register_handlers():
        handler.close()
