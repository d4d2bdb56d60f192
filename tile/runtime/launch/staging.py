"""Copies of arrays on the GPU, for the length of one launch or of one tuning run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tile.interop.view import ArrayView, Run, host_bytes, overlapping_runs, view_of_numpy
from tile.lowering.program import VECTOR_BYTES
from tile.runtime.binding.arguments import Argument
from tile.runtime.driver import Bytes, Driver, DriverError
from tile.runtime.gpu import find_gpu
from tile.runtime.launch.changes import changed_ranges, copy_changes, word_bytes
from tile.runtime.launch.comparing import changed_parts

_LARGE_BYTES = 4 << 20  # from here on, a second copy is quicker to make on the GPU than on the host


def download(driver: Driver, source: ArrayView, stream: int) -> ArrayView:
    """A host copy of a device view's whole byte range, as a view with the same strides."""
    low, high = source.byte_range()
    memory = np.empty(high - low, np.uint8)
    if memory.size:
        driver.download(memory, low, stream)
    address = memory.ctypes.data + source.address - low
    return ArrayView(address, source.shape, source.strides, source.element, memory, on_host=True)


def with_copies(
    arguments: Sequence[Argument], copies: Mapping[ArrayView, ArrayView]
) -> list[Argument]:
    return [replace(each, views=[copies.get(v, v) for v in each.views]) for each in arguments]


@contextmanager
def copied_to_host(
    driver: Driver, arguments: Sequence[Argument], written: Collection[ArrayView], stream: int
) -> Iterator[list[Argument]]:
    """The arguments with host copies for their device arrays. What changes is copied back."""
    views = [view for argument in arguments for view in argument.views if not view.on_host]
    copies = {view: replace(view, address=0, on_host=True) for view in views}
    outputs = []
    for run in overlapping_runs(views):
        memory = np.empty(run.high - run.low, np.uint8)
        driver.download(memory, run.low, stream)
        for view in run.views:
            copies[view].address = memory.ctypes.data + view.address - run.low
            copies[view].owner = memory
        if any(view in written for view in run.views):
            outputs.append((run, memory, memory.copy()))
    yield with_copies(arguments, copies)
    for run, after, before in outputs:
        for start, stop in changed_ranges(after, before, word_bytes(run.views)):
            driver.upload(run.low + start, after[start:stop], stream)


class _Original(NamedTuple):
    """What a stretch of host memory held when it was copied."""

    low: int
    contents: Bytes | int  # or their address on the GPU
    word: int


class Staging:
    """The copies keep their strides, their overlaps and their addresses modulo 16.

    Only the views in `written` can be written back.
    """

    def __init__(self, driver: Driver, stream: int, written: Collection[ArrayView] = ()) -> None:
        self.driver, self.stream, self._written = driver, stream, written
        self.copies: dict[ArrayView, ArrayView] = {}
        self._originals: dict[ArrayView, _Original] = {}
        self._allocations: list[int] = []
        self._fills: list[Callable[[], None]] = []

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        for address in self._allocations:
            self.driver.free(address, self.stream)

    def duplicate(self, low: int, high: int, on_host: bool, like: int | None = None) -> int:
        """Copy a range of bytes, and return the copy's address, which is aligned `like` one."""
        misalignment = (low if like is None else like) % VECTOR_BYTES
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
        return with_copies(arguments, self.copies) if self.copies else list(arguments)

    def upload(self, views: Sequence[ArrayView]) -> None:
        """Copy views, all of the host or all of the GPU. A kernel may write only part of an
        output, so those are copied too.
        """
        self.copies |= {view: replace(view, address=0, on_host=False) for view in views}
        on_gpu: list[tuple[Run, int]] = []
        for run in overlapping_runs(views):
            is_written, low, high = any(v in self._written for v in run.views), run.low, run.high
            if is_written and high - low < _LARGE_BYTES:
                self._keep(run, before := host_bytes(low, high).copy())
                low, high = view_of_numpy(before).byte_range()
                is_written = False
            address = self.duplicate(low, high, run.views[0].on_host, like=run.low)
            if is_written:
                on_gpu.append((run, address))
            for view in run.views:
                self.copies[view].address = view.address + address - run.low
        for run, address in on_gpu:  # last, since these can do without the GPU's memory
            self._keep(run, self._second_copy(address, run.high - run.low))

    def _keep(self, run: Run, contents: Bytes | int) -> None:
        original = _Original(run.low, contents, word_bytes(run.views))
        self._originals |= dict.fromkeys(run.views, original)

    def _second_copy(self, address: int, size: int) -> Bytes | int:
        with suppress(DriverError):
            return self.duplicate(address, address + size, on_host=False)
        self.driver.download(contents := np.empty(size, np.uint8), address, self.stream)
        return contents

    def write_back(self, view: ArrayView) -> None:
        """Copy what the kernel changed. The rest may be another thread's by now."""
        if not view.size:
            return
        (low, high), (start, contents, word) = view.byte_range(), self._originals[view]
        target, after = host_bytes(low, high), self.copies[view].byte_range()[0]
        if not isinstance(contents, int):
            self.driver.download(result := np.empty_like(target), after, self.stream)
            copy_changes(target, result, contents[low - start : high - start], word)
            return

        def merge(part: Bytes, at: int, new: Bytes, old: Bytes) -> None:
            copy_changes(part[at : at + new.size], new, old, word)

        before = contents + low - start
        parts = changed_parts(find_gpu(), after, before, high - low, word, self.stream)
        for first, end, is_all_new in parts:
            if is_all_new:
                self.driver.download(target[first:end], after + first, self.stream)
            else:
                addresses, consume = (
                    (after + first, before + first),
                    partial(merge, target[first:end]),
                )
                self.driver.read(addresses, end - first, self.stream, consume)
