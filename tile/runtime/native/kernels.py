"""A kernel's native code: how to start it, and the answers to what it asks while it runs."""

from __future__ import annotations

import ctypes
import os
import sys
from array import array
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tile.interop.view import ArrayView
from tile.ir.core import Function
from tile.lowering.cpu.program import FIRST_PARAMETER, Event
from tile.ops.debug import Print
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid
from tile.runtime.native.references import run_reference
from tile.runtime.native.teams import Team
from tile.runtime.native.threads import thread_limit

_Entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)

_teams: dict[int, Team] = {}  # of the launches under way, by the address of their state
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_teams.clear)


class NativeKernel:
    """It is itself the `runtime` that `lowering.cpu.program` describes."""

    def __init__(self, function: Function, library: Any) -> None:
        self.address: int = library["start"]
        self._start, self._join = _Entry(library["start"]), _Entry(library["join"])
        self._library = library  # the code lasts as long as this does
        self._ops = list(function.body.walk())
        self._prints = any(isinstance(op, Print) for op in self._ops)

    def run(self, arguments: Sequence[Argument], grid: Grid) -> None:
        thread_limit()  # so that a bad setting is refused before anything is written
        words, tables = array("q", [*grid, *[0] * (FIRST_PARAMETER - len(grid))]), []
        for argument in arguments:
            if argument.scalar is not None:
                words.append(int.from_bytes(argument.scalar.tobytes(), sys.byteorder, signed=True))
            elif argument.is_list:
                tables.append(np.array([_words(view) for view in argument.views], np.int64))
                words.extend([len(argument.views), tables[-1].ctypes.data])
            else:
                words.extend(_words(argument.views[0]))
        if error := self._start(words.buffer_info()[0], self):
            self.fail(error)

    def fail(self, error: int) -> NoReturn:
        """Raise the exception that an entry has returned."""
        exception = ctypes.cast(error, ctypes.py_object).value
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(error))
        try:
            raise exception
        finally:
            del exception  # or its traceback would hold it, and the arrays, in a cycle

    def __call__(self, state: int, event: int, a: int, b: int, c: int) -> int:
        team = _teams.get(state) or _teams.setdefault(state, self._new_team(state))
        if event == Event.PAUSE:
            return team.pause()
        if event == Event.WAIT:
            return team.wait(self._ops[a], b, c)
        if event == Event.REFER:
            return team.attempt(run_reference, self._ops[a], team.block(b), team.grid, c)
        if event == Event.NO_MEMORY:
            return team.stop(MemoryError(f"a thread found no room for {a} bytes of tiles"))
        team.finish(has_failed=bool(a))
        _teams.pop(state).close()
        return 0

    def _new_team(self, state: int) -> Team:
        def join() -> None:
            if error := self._join(state, self):
                self.fail(error)

        return Team(state, join, is_serial=self._prints)  # whose lines then come in order


def _words(view: ArrayView) -> tuple[int, ...]:
    return view.address, *view.shape, *view.strides
