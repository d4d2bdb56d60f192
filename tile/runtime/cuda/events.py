"""Events, which are used again because making one costs as much as half a launch."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tile.runtime.cuda.calls import Calls


class Event:
    def __init__(self, handle: Any, spares: list[Any], query: Any) -> None:
        self.handle, self._spares, self._query = handle, spares, query

    def __call__(self) -> bool:
        """Whether the work before it has finished."""
        return not self._query(self.handle)[0]

    def __del__(self) -> None:
        self._spares.append(self.handle)


class Events:
    def __init__(self, call: Calls) -> None:
        self._call, self._cu = call, call.cu
        self._spares: dict[tuple[int, bool], list[Any]] = defaultdict(list)  # by context, timing

    def take(self, timing: bool = False) -> Event:
        call, cu = self._call, self._cu
        spares = self._spares[int(call(cu.cuCtxGetCurrent)), timing]
        try:
            handle = spares.pop()
        except IndexError:
            flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
            handle = call(cu.cuEventCreate, flags)
        return Event(handle, spares, cu.cuEventQuery)

    def record(self, stream: int, timing: bool = False) -> Event:
        event = self.take(timing)
        self._call(self._cu.cuEventRecord, event.handle, stream)
        return event
