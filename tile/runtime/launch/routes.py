"""The streams of a repeated launch, and what must happen around it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tile.interop.arrays import view_of
from tile.interop.libraries import Library
from tile.interop.streams import DEFAULT, stream_handle
from tile.interop.tracing import untraced
from tile.lowering.program import Program
from tile.runtime.gpu import Gpu
from tile.runtime.launch.native import Start
from tile.runtime.launch.ordering import Ordering, choose_stream

MAX_ROUTES = 256  # per program and form

_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Route(NamedTuple):
    stream: int
    after: Callable[..., None] | None  # of the arrays
    instead: Callable[..., int] | None  # of the words' address and the arrays; it starts the launch
    guards: tuple[Callable[[Any], None] | None, ...] | None = None  # one for each array


def current_streams(libraries: Sequence[Library], ordinal: int) -> Callable[[], Hashable]:
    """With the stream that the caller gives, its result decides the route."""
    getters = [partial(each.current_stream, ordinal) for each in dict.fromkeys(libraries)]
    return getters[0] if len(getters) == 1 else lambda: tuple([each() for each in getters])


@untraced
class Routes:
    """Machine code looks in `known`, and calls `add` for what it does not find."""

    def __init__(self, gpu: Gpu, program: Program, start: Start) -> None:
        self.known: dict[Hashable, Route] = {}
        self._gpu, self._program, self._start = gpu, program, start

    def add(self, key: Hashable, given: int | None, *arrays: Any) -> Route:
        gpu, program, views = self._gpu, self._program, list(map(view_of, arrays))
        stream = choose_stream(gpu, views) if given is None else stream_handle(given)
        ordering, loaded = Ordering(gpu, stream, views), gpu.load(program)
        if stream != DEFAULT:
            gpu.modules.make_permanent(loaded)
        around: Callable[..., Any] = ordering.repeater()
        call = partial(_call, _Function(self._start.address), self._start)

        def between_events(words: int, *arrays: Any) -> int:
            status: int = around(partial(call, words), arrays)
            if not (stream == DEFAULT or loaded.is_permanent):
                with gpu.active():
                    gpu.hold_program(loaded, stream)
            return status

        if ordering.others or not (stream == DEFAULT or loaded.is_permanent):
            route = Route(stream, None, between_events)
        else:
            guards = tuple(map(dict(ordering.guarded).get, range(len(arrays))))
            route = Route(stream, ordering.follower(), None, guards if ordering.guarded else None)
        if len(self.known) >= MAX_ROUTES:
            self.known.clear()
        self.known[key] = route
        return route


def _call(function: Any, start: Start, words: int) -> int:
    return int(function(words, start.table))
