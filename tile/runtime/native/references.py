"""Computes one op with NumPy, on the memory of a block that is running natively."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from tile.interop.view import ArrayView, row_major_strides
from tile.ir.core import Op, Value
from tile.ir.types import TileType
from tile.lowering.cpu.program import WORD_BYTES, framed_values
from tile.runtime.cpu.executor import Block, Triple


def run_reference(op: Op, block: Triple, grid: Triple, frame: int) -> None:
    words = (ctypes.c_int64.from_address(at).value for at in count(frame, WORD_BYTES))
    execution = Block(block, grid)
    execution.values = {value: _memory_of(value, words) for value in framed_values(op)}
    with np.errstate(all="ignore"):
        for value, result in zip(op.results, execution.step(op), strict=True):
            execution[value][...] = result


def _memory_of(value: Value, words: Iterator[int]) -> Any:
    address = next(words)
    if isinstance(value.type, TileType):
        shape, strides = value.shape, row_major_strides(value.shape, value.dtype.itemsize)
    else:
        shape, strides = (tuple(islice(words, value.array_type.rank)) for _ in range(2))
    return ArrayView(address, shape, strides, value.dtype, None, on_host=True).to_numpy()
