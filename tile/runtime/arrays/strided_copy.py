"""Copies and fills of any strided view on a GPU. They are kernels, and so are ordered like any."""

from __future__ import annotations

from typing import Any

import numpy as np

from tile.dtypes import int64
from tile.interop.arrays import OwnArray
from tile.interop.view import ArrayView
from tile.library.constructors import arange
from tile.library.grid import bid
from tile.library.memory.indexed import gather, scatter
from tile.runtime.kernel import kernel

BLOCK = 1024


def _unravel(position: Any, shape: Any) -> Any:
    """Positions past the end leave the first axis, and so are dropped."""
    if len(shape) == 1:
        return (position,)
    return _unravel(position // shape[-1], shape[:-1]) + (position % shape[-1],)  # noqa: RUF005


def _block_indices(array: Any) -> Any:
    first = bid(0).astype(int64) * BLOCK
    return _unravel(first + arange(BLOCK, dtype=int64), array.shape)


@kernel
def _copy(target: Any, source: Any) -> None:
    indices = _block_indices(target)
    scatter(target, indices, gather(source, indices))


@kernel
def _fill(target: Any, value: Any) -> None:
    scatter(target, _block_indices(target), value)


def _as_words(view: ArrayView) -> ArrayView:
    """The same bytes as unsigned integers, with at least one axis."""
    size = view.dtype.itemsize
    if size in (1, 2, 4, 8):
        return view.derive(lambda array: np.atleast_1d(array.view(f"u{size}")))
    return view.derive(lambda array: array[..., None].view(np.uint8))


def copy(target: ArrayView, source: ArrayView) -> None:
    """The views have one shape and dtype, and do not overlap. `source` may be on the host."""
    for leaves in zip(target.leaves(), source.leaves(), strict=True):
        to, words = map(_as_words, leaves)
        blocks = -(-to.size // BLOCK)
        if words.on_host and words.size and not any(words.strides):
            _fill[blocks](OwnArray(to), words.to_numpy().flat[0])
        else:
            _copy[blocks](OwnArray(to), OwnArray(words))
