"""The programs that are loaded on a GPU. Each is unloaded once nothing can run it any more."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tile.interop.streams import DEFAULT
from tile.lowering.program import Program
from tile.runtime.driver import Driver

RECENT = 32  # stay loaded with no user, for a kernel that is defined anew at each call
MAX_PERMANENT = 128


@dataclass(eq=False)
class Loaded:
    """Whatever may launch it must hold it, and so must a graph or a stream that has it queued.

    Only the default stream need not: it cannot be captured or destroyed, so we can ask it later.
    """

    function: int
    resident_blocks: int  # how many the whole card holds at once
    is_permanent: bool = False


class Modules:
    """The GPU must be active. The garbage collector only ever adds to a list here."""

    def __init__(self, driver: Driver, processors: int) -> None:
        self._driver, self._processors = driver, processors
        self._by_code = weakref.WeakValueDictionary[tuple[str, int], Loaded]()
        self._by_program: dict[int, Loaded] = {}  # by id, for as long as the program lives
        self._recent: deque[Loaded] = deque(maxlen=RECENT)
        self._permanent: list[Loaded] = []
        self._unused: list[int] = []
        self._leaving: deque[tuple[Callable[[], bool], list[int]]] = deque()
        self._lock = threading.Lock()

    def load(self, program: Program) -> Loaded:
        if loaded := self._by_program.get(id(program)):
            return loaded
        loaded = self._by_code.get((program.ptx, program.shared_bytes)) or self._assemble(program)
        weakref.finalize(program, self._by_program.pop, id(program), None).atexit = False
        self._recent.append(loaded)
        return self._by_program.setdefault(id(program), loaded)

    def _assemble(self, program: Program) -> Loaded:
        function = self._driver.load(program.ptx, program.entry, program.shared_bytes)
        needs, size = (function, program.threads, program.shared_bytes), program.blocks_in_cluster
        if program.neighbours:
            loaded = Loaded(function, max(self._driver.resident_clusters(*needs, size), 1) * size)
        else:
            loaded = Loaded(function, max(self._driver.occupancy(*needs), 1) * self._processors)
        weakref.finalize(loaded, self._unused.append, function).atexit = False
        return self._by_code.setdefault((program.ptx, program.shared_bytes), loaded)

    def make_permanent(self, loaded: Loaded) -> None:
        """If there is room. Its launches then need not be followed, which makes them cheaper."""
        if len(self._permanent) < MAX_PERMANENT and not loaded.is_permanent:
            self._permanent.append(loaded)
            loaded.is_permanent = True

    def unload_unused(self) -> None:
        """It waits for nothing: what the default stream may still be running goes next time."""
        if not (self._unused or self._leaving) or self._driver.usable(DEFAULT) != DEFAULT:
            return
        with self._lock:
            if functions := [self._unused.pop() for _ in range(len(self._unused))]:
                self._leaving.append((self._driver.mark(DEFAULT), functions))
            while self._leaving and self._leaving[0][0]():
                for function in self._leaving.popleft()[1]:
                    self._driver.unload(function)
