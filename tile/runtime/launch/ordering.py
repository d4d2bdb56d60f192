"""Putting a launch in order with the work of its arrays' producers."""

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
    library = next((view.library for view in views if view.library), None)
    return (library.current_stream if library else ambient_stream)(gpu.ordinal)


def producers(gpu: Gpu, views: Sequence[ArrayView]) -> set[int]:
    """The streams on which work on these arrays may be pending."""
    streams = {view.stream for view in views if view.stream is not None}
    libraries = {view.library for view in views if view.library}
    return streams.union(*(library.other_producers(gpu.ordinal) for library in libraries))


class Ordering:
    """What must happen around a launch on `stream` that uses some device arrays."""

    def __init__(self, gpu: Gpu, stream: int, views: Sequence[ArrayView]) -> None:
        self.gpu, self.stream = gpu, stream
        self._library = views[0].library if views else None
        self.others = producers(gpu, views) - {stream}
        self.guarded: list[tuple[int, Callable[[Any], None]]] = []
        self.held: list[int] = []
        self.held_in_graphs = [
            position
            for position, view in enumerate(views)
            if stream != DEFAULT and not (view.library and view.library.knows_graphs)
        ]
        # No event can hold back a stream that we do not know, so the host waits instead.
        self.waits = any(view.hides_stream for view in views)
        for position, view in enumerate(views):
            # A pool reuses memory in the order of the stream it was taken on, which we cannot see.
            # Only a library's array that is used on the default stream is taken to be safe.
            if view.library is not None and stream == DEFAULT:
                continue
            if guard := view.library and view.library.guard(stream, gpu.ordinal):
                self.guarded.append((position, guard))
            else:
                self.held.append(position)
        self.uses_driver = bool(self.others or self.held or self.held_in_graphs or self.waits)

    def around(self, start: Callable[[], T], owners: Sequence[Any]) -> T:
        """Call `start` and return its result. `owners` has one object for each view."""
        if self.uses_driver:
            with self.gpu.active():
                result = self._between_events(start, owners)
        else:
            result = start()
        for position, guard in self.guarded:
            guard(owners[position])
        return result

    def wait(self, is_capturing: bool) -> list[int]:
        """Make the stream wait for the producers', and return those. The GPU must be active."""
        driver = self.gpu.driver
        # A graph cannot wait for work outside it.
        others = [each for each in self.others if driver.is_capturing(each) == is_capturing]
        for other in others:
            driver.order(other, self.stream)
        return others

    def _between_events(self, start: Callable[[], T], owners: Sequence[Any]) -> T:
        driver, stream = self.gpu.driver, self.stream
        is_capturing = driver.is_capturing(stream)
        others = self.wait(is_capturing) if self.others else ()
        result = start()
        for other in others:
            driver.order(stream, other)
        self._keep(owners, is_capturing)
        return result

    def _keep(self, owners: Sequence[Any], is_capturing: bool, is_open: bool = False) -> None:
        gpu, stream = self.gpu, self.stream
        if is_capturing:
            if self.held_in_graphs:
                gpu.hold_for_graph([owners[each] for each in self.held_in_graphs], stream)
        elif self.waits:
            gpu.driver.wait(stream)
        elif self.held and is_open:
            keeper = self._library and self._library.stream_keeper(stream, gpu.ordinal)
            gpu.hold_openly([owners[each] for each in self.held], stream, keeper)
        elif self.held:
            gpu.hold([owners[each] for each in self.held], stream)

    def follower(self, *, may_capture: bool = True) -> Callable[..., None] | None:
        """What `around` does to hold the arrays that have no guard, as a function of the owners to
        call after each launch. None if there is nothing to do."""
        gpu, stream = self.gpu, self.stream
        keeps = bool(self.held or self.waits or (may_capture and self.held_in_graphs))
        may_batch = self.held and not self.waits

        def follow(*owners: Any) -> None:
            if not (may_batch and gpu.hold_more(stream, owners)):
                with gpu.active():
                    self._keep(owners, gpu.driver.is_capturing(stream), is_open=True)

        return follow if keeps else None

    def repeater(self) -> Callable[[Callable[[], T], Sequence[Any]], T]:
        """A quicker `around`, for many launches that wait for other streams."""
        gpu, stream, follow = self.gpu, self.stream, self.follower(may_capture=False)
        with gpu.active():
            waits = [gpu.driver.orderer(other, stream) for other in self.others]
            signals = {other: gpu.driver.orderer(stream, other) for other in self.others}

        def around(start: Callable[[], T], owners: Sequence[Any]) -> T:
            for wait in waits:
                if not wait():
                    return self.around(start, owners)
            result = start()
            for other, signal in signals.items():
                if not signal():
                    with gpu.active():
                        gpu.driver.order(stream, other)
            if follow:
                follow(*owners)
            for position, guard in self.guarded:
                guard(owners[position])
            return result

        return around if self.others else self.around
