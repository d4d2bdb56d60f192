"""Copies of arrays on the GPU, for the length of one launch or of one tuning run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tile.interop.streams import DEFAULT
from tile.interop.view import ArrayView, assign, overlapping_runs
from tile.lowering.program import VECTOR_BYTES
from tile.runtime.binding.arguments import Argument
from tile.runtime.driver import Bytes, Driver


def host_bytes(low: int, high: int) -> Bytes:
    return ArrayView(low, (high - low,), (1,), np.dtype(np.uint8), None, on_host=True).to_numpy()


def download(driver: Driver, source: ArrayView, stream: int) -> ArrayView:
    """A host copy of a device view's whole byte range, as a view with the same strides."""
    low, high = source.byte_range()
    memory = np.empty(high - low, np.uint8)
    if memory.size:
        driver.download(memory, low, stream)
    address = memory.ctypes.data + source.address - low
    return ArrayView(address, source.shape, source.strides, source.element, memory, on_host=True)


def _with_copies(
    arguments: Sequence[Argument], copies: Mapping[ArrayView, ArrayView]
) -> list[Argument]:
    return [replace(each, views=[copies.get(v, v) for v in each.views]) for each in arguments]


@contextmanager
def copied_to_host(
    driver: Driver, arguments: Sequence[Argument], written: Iterable[int]
) -> Iterator[list[Argument]]:
    """The arguments with host copies for their device arrays. The written ones are copied back."""
    views = [view for argument in arguments for view in argument.views if not view.on_host]
    copies = {view: replace(view, address=0, on_host=True) for view in views}
    driver.synchronize()
    for run in overlapping_runs(views):
        memory = np.empty(run.high - run.low, np.uint8)
        driver.download(memory, run.low, DEFAULT)
        for view in run.views:
            copies[view].address = memory.ctypes.data + view.address - run.low
            copies[view].owner = memory
    yield _with_copies(arguments, copies)
    for view in (view for position in written for view in arguments[position].views):
        if view in copies and view.size:
            driver.upload(view.byte_range()[0], host_bytes(*copies[view].byte_range()), DEFAULT)
    driver.synchronize()


class Staging:
    """The copies keep their strides, their overlaps and their addresses modulo 16."""

    def __init__(self, driver: Driver, stream: int) -> None:
        self.driver, self.stream = driver, stream
        self.copies: dict[ArrayView, ArrayView] = {}
        self._allocations: list[int] = []
        self._fills: list[Callable[[], None]] = []

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        for address in self._allocations:
            self.driver.free(address, self.stream)

    def duplicate(self, low: int, high: int, on_host: bool) -> int:
        """Copy a range of bytes, and return the copy's address."""
        misalignment = low % VECTOR_BYTES
        self._allocations.append(self.driver.allocate(misalignment + high - low, self.stream))
        address = self._allocations[-1] + misalignment
        if on_host:
            fill = partial(self.driver.upload, address, host_bytes(low, high), self.stream)
        else:
            fill = partial(self.driver.copy, address, low, high - low, self.stream)
        fill()
        self._fills.append(fill)
        return address

    def refresh(self) -> None:
        """Undo what kernels have done to the copies."""
        for fill in self._fills:
            fill()

    def staged(self, arguments: Sequence[Argument]) -> list[Argument]:
        return _with_copies(arguments, self.copies) if self.copies else list(arguments)

    def upload(self, views: Sequence[ArrayView]) -> None:
        """Copy views, all of the host or all of the GPU. A kernel may write only part of an
        output, so those are copied too.
        """
        self.copies |= {view: replace(view, address=0, on_host=False) for view in views}
        for run in overlapping_runs(views):
            shift = self.duplicate(run.low, run.high, run.views[0].on_host) - run.low
            for view in run.views:
                self.copies[view].address = view.address + shift

    def write_back(self, view: ArrayView) -> None:
        """Only the view's own bytes change: what lies between them may be in use."""
        copy = self.copies[view]
        if not view.size:
            return
        if view.is_dense():
            self.driver.download(host_bytes(*view.byte_range()), copy.byte_range()[0], self.stream)
            return
        assign(view, download(self.driver, copy, self.stream))
