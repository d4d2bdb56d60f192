"""Host arrays in another byte order. A kernel gets copies, and what it changes is written back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tile.interop.view import ArrayView, assign, overlapping_runs, view_of_numpy


@dataclass(frozen=True)
class NativeCopy:
    """The owner of a view that stands in for `original`."""

    original: ArrayView
    memory: np.ndarray[Any, Any]
    before: np.ndarray[Any, Any]  # the view's elements as they were copied


def is_swapped(view: ArrayView) -> bool:
    return view.on_host and isinstance(view.element, np.dtype) and not _is_native(view.element)


def _is_native(dtype: np.dtype[Any]) -> bool:
    if dtype.names is None:
        return dtype.isnative if dtype.base is dtype else _is_native(dtype.base)
    return all(_is_native(dtype[name]) for name in dtype.names)


def native_element(view: ArrayView) -> Any:
    return view.dtype.newbyteorder("=") if is_swapped(view) else view.element


def use_native_copies(views: list[ArrayView]) -> None:
    """Point the swapped views at copies, which overlap as they do."""
    if not any(map(is_swapped, views)):
        return
    for run in overlapping_runs(view for view in views if view.on_host):
        if not any(map(is_swapped, run.views)):
            continue
        if len({view.dtype for view in run.views}) > 1:
            raise TypeError("arrays that overlap must have one dtype if its byte order is foreign")
        memory = np.zeros(run.high - run.low, np.uint8)
        for view in run.views:
            original = replace(view)
            view.address += memory.ctypes.data - run.low
            view.element = native_element(view)
            assign(replace(view, read_only=False), original)
            view.owner = NativeCopy(original, memory, view.to_numpy().copy())
    for view in views:  # the empty ones are left
        view.element = native_element(view)


def write_back(written: Iterable[ArrayView]) -> None:
    """Only what has changed: the rest may be another thread's by now."""
    for view in written:
        if isinstance(view.owner, NativeCopy):
            versions = view.owner.original, view, view_of_numpy(view.owner.before)
            for leaves in zip(*(each.leaves() for each in versions), strict=True):
                target, after, before = (each.to_numpy() for each in leaves)
                bits = f"V{after.itemsize}"
                np.copyto(target, after, where=after.view(bits) != before.view(bits))
