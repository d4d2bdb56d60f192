"""Copying back only what a kernel changed. Other threads may be using the rest of its arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tile.interop.view import ArrayView
from tile.runtime.driver import Bytes

_SLICE_BYTES = 1 << 20  # what is compared is then still in the cache when it is copied


def word_bytes(views: Iterable[ArrayView]) -> int:
    """The size of an aligned word that a kernel on these views writes whole or not at all."""
    sizes = [8]
    for view in views:
        sizes += view.address, view.itemsize
        for leaf in view.leaves():
            # A complex number or a string has parts, whose size is its alignment.
            sizes += leaf.address, leaf.dtype.alignment, *leaf.strides
    return math.gcd(*sizes)


def copy_changes(target: Bytes, after: Bytes, before: Bytes, word: int) -> None:
    for start in range(0, target.size, _SLICE_BYTES):
        part = slice(start, start + _SLICE_BYTES)
        to, new, old = (each[part].view(f"u{word}") for each in (target, after, before))
        differs = new != old
        count = np.count_nonzero(differs)
        if count == differs.size:
            to[...] = new
        elif count:
            np.copyto(to, new, where=differs)


def changed_ranges(after: Bytes, before: Bytes, word: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each stretch of bytes whose words differ."""
    differs = after.view(f"u{word}") != before.view(f"u{word}")
    edges = (np.flatnonzero(np.diff(differs, prepend=False, append=False)) * word).tolist()
    return zip(edges[::2], edges[1::2], strict=True)
