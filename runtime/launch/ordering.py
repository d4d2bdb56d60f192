"""Putting a launch in order with the work of its arrays' producers, with no wait on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tile.interop.libraries import ForeignLibrary, ambient_stream
from tile.interop.streams import DEFAULT
from tile.interop.view import ArrayView
from tile.runtime.gpu import Gpu

T = TypeVar("T")


def choose_stream(gpu: Gpu, views: Sequence[ArrayView]) -> int:
    """That of the first foreign array that names one."""
    for view in views:
        is_foreign = view.library is None or isinstance(view.library, ForeignLibrary)
        if is_foreign and view.stream is not None:
            return view.stream
    return ambient_stream(gpu.ordinal)


def producers(gpu: Gpu, views: Sequence[ArrayView]) -> set[int]:
    """The streams on which work on these arrays may be pending."""
    streams = {view.stream for view in views if view.stream is not None}
    libraries = {view.library for view in views if view.library}
    return streams.union(*(library.other_producers(gpu.ordinal) for library in libraries))


class Ordering:
    """What must happen around a launch on `stream` that uses some device arrays."""

    def __init__(self, gpu: Gpu, stream: int, views: Sequence[ArrayView]) -> None:
        self.gpu, self.stream = gpu, stream
        self.others = producers(gpu, views) - {stream}
        self.guarded: list[tuple[int, Callable[[Any], None]]] = []
        self.held: list[int] = []
        for position, view in enumerate(views):
            # A pool reuses memory in the order of the stream it was taken on, which we cannot see.
            # Only a library's array that is used on the default stream is taken to be safe.
            if view.library is not None and stream == DEFAULT:
                continue
            if guard := view.library and view.library.guard(stream, gpu.ordinal):
                self.guarded.append((position, guard))
            else:
                self.held.append(position)

    def is_needed(self) -> bool:
        return bool(self.others or self.guarded or self.held)

    def around(self, start: Callable[[], T], owners: Sequence[Any]) -> T:
        """Call `start` and return its result. `owners` has one object for each view."""
        if self.others or self.held:
            with self.gpu.active():
                result = self._between_events(start, owners)
        else:
            result = start()
        for position, guard in self.guarded:
            guard(owners[position])
        return result

    def wait(self) -> list[int]:
        """Make the stream wait for the producers', and return those. The GPU must be active."""
        driver = self.gpu.driver
        is_capturing = driver.is_capturing(self.stream)  # a graph cannot wait for work outside it
        others = [each for each in self.others if driver.is_capturing(each) == is_capturing]
        for other in others:
            driver.order(other, self.stream)
        return others

    def _between_events(self, start: Callable[[], T], owners: Sequence[Any]) -> T:
        driver, stream = self.gpu.driver, self.stream
        others = self.wait()
        result = start()
        for other in others:
            driver.order(stream, other)
        if self.held and not driver.is_capturing(stream):  # a graph's maker keeps its buffers
            self.gpu.hold([owners[position] for position in self.held], stream)
        return result
