"""The quick path of a kernel: machine code for each form of arguments that it has seen twice.

The first launch of a form takes the general path, and so does the first with each key. That path
reports errors, and leaves an entry for the next time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from tile.interop.streams import stream_handle
from tile.runtime.forks import delaying_forks
from tile.runtime.launch.general import Launched
from tile.runtime.launch.source import Signature

if TYPE_CHECKING:  # each is imported where it is first needed, which keeps start-up short
    from tile.runtime.launch.dispatch import Entry
    from tile.runtime.launch.forms import Form

# Per kernel. Past one of these, it forgets what it has and learns again.
MAX_FORMS, MAX_ENTRIES, MAX_PROGRAMS = 64, 4096, 128
MAX_PER_KEY = 16  # they differ in the values of globals

General = Callable[[Any, Any, Sequence[Any]], Launched | None]  # of grid, stream and values


class _Kind(NamedTuple):
    forms: tuple[Form, ...]
    ordinal: int | None  # of the GPU
    processors: int


class Launchers:
    """`entry(grid, *args, **kwargs)` launches one kernel. With `takes_stream`, a stream follows the
    grid, and `spread` takes the arguments as a tuple.

    Python binds the arguments, and passes them to the newest dispatcher.
    """

    def __init__(self, pyfunc: FunctionType, general: General, *, takes_stream: bool) -> None:
        self._general = general
        self._entries: dict[_Kind, dict[Hashable, Entry]] = {}
        self._waiting: dict[tuple[type, ...], _Kind] = {}  # seen once
        self._programs: set[int] = set()
        self._count, self._lock = 0, threading.RLock()

        self._signature = signature = Signature(pyfunc, ["grid", "stream"][: 1 + takes_stream])
        body = [f"if callable(grid): grid = grid({signature.by_name()})"]
        if takes_stream:
            body += ["if stream is not None and type(stream) is not int: stream = handle(stream)"]
        stream = "stream" if takes_stream else None
        body += [f"dispatch(grid, {stream}, {', '.join(signature.names)})"]
        self.entry = signature.define(body, {"handle": stream_handle, "dispatch": self._unknown})
        if takes_stream:
            self.spread = signature.spreading(self.entry, body)

    @delaying_forks()
    def _kind(self, launched: Launched | None, values: Sequence[Any]) -> _Kind | None:
        if launched is None:
            return None
        from tile.runtime.launch.forms import forms_of

        given = dict(zip(self._signature.names.values(), values, strict=True))
        forms = forms_of(given, launched.arguments)
        ordinal = None if launched.gpu is None else launched.gpu.ordinal
        views = (view for argument in launched.arguments for view in argument.views)
        are_there = all(x.on_host if ordinal is None else x.ordinal == ordinal for x in views)
        processors = 0 if launched.gpu is None else launched.gpu.card.processors
        return _Kind(forms, ordinal, processors) if forms and are_there else None

    def _unknown(self, grid: Any, stream: Any, *values: Any) -> None:
        """No dispatcher knows this form."""
        types = tuple(map(type, values))
        if kind := self._waiting.pop(types, None):
            self._install(kind)
            self.entry.__globals__["dispatch"](grid, stream, *values)
            return
        kind = self._kind(self._general(grid, stream, values), values)
        if kind and kind not in self._entries:
            if len(self._waiting) >= MAX_FORMS:
                self._waiting.clear()
            self._waiting[types] = kind

    @delaying_forks()
    def _install(self, kind: _Kind) -> None:
        from tile.runtime.launch.dispatch import Fallbacks, dispatcher
        from tile.runtime.launch.forms import arrays_in
        from tile.runtime.launch.routes import current_streams

        scope = self.entry.__globals__
        entries: dict[Hashable, Entry] = {}
        libraries = [each.library for each in arrays_in(kind.forms) if each.library]
        streams = None if kind.ordinal is None else current_streams(libraries, kind.ordinal)
        with self._lock:
            if len(self._entries) >= MAX_FORMS:
                self._entries, scope["dispatch"] = {}, self._unknown
            fallbacks = Fallbacks(
                scope["dispatch"], partial(self._miss, kind, entries), self._again
            )
            with suppress(PermissionError):  # a system that lets no process make code
                scope["dispatch"] = dispatcher(
                    kind.forms, entries, streams, kind.processors, fallbacks
                )
            self._entries[kind] = entries

    def _again(self, grid: Any, stream: Any, *values: Any) -> bool:
        return self._kind(self._general(grid, stream, values), values) in self._entries

    def _miss(
        self, kind: _Kind, entries: dict[Hashable, Entry], key: Hashable, *request: Any
    ) -> None:
        grid, stream, *values = request
        launched = self._general(grid, stream, values)
        if not launched or self._kind(launched, values) != kind:
            return
        with delaying_forks():
            from tile.runtime.launch.dispatch import entry_for

            entry = entry_for(launched, kind.forms)
        if self._count >= MAX_ENTRIES or len(self._programs) >= MAX_PROGRAMS:
            self._count, self._programs = 0, set()
            for each in list(self._entries.values()):
                each.clear()
        self._count += 1
        self._programs.add(id(launched.program or launched.translation))
        entries[key] = entry._replace(following=_first_few(entries.get(key), MAX_PER_KEY - 1))


def _first_few(entry: Entry | None, count: int) -> Entry | None:
    if entry is None or not count:
        return None
    return entry._replace(following=_first_few(entry.following, count - 1))
