"""Generated Python that repeats a launch in little more time than the driver takes.

A *launcher* has its kernel's signature, and serves one combination of argument types. It reads a
key from the arguments, and tries the *plans* that it has under that key. Whatever none of them
recognises, or fails at, takes the general path, which reports errors and leaves a plan for the
next time. For `add[grid](x, out)` on tensors, a launcher and one of its plans come to this:

    def launcher(grid, x, out):
        if type(x) is not Tensor or type(out) is not Tensor:
            return launcher_for(type(x), type(out))(grid, x, out)
        p, q = x.data_ptr(), out.data_ptr()
        key = p & 15, x.nbytes, q & 15, out.nbytes, current_stream(), grid, thread(), settings()
        for plan in plans[key]:
            if not plan(p, q, x, out): return
        general(grid, x, out)

    def plan(p, q, x, out):
        if not have_the_layouts(x, out) or -512 < p - q < 512: return True
        parameters[0], parameters[2] = p, q
        return cuLaunchKernelEx()
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from tile.interop.streams import stream_handle
from tile.runtime.launch.general import Launched
from tile.runtime.launch.plans import Plan, make_plan
from tile.runtime.launch.reading import Reading
from tile.runtime.launch.source import Signature
from tile.runtime.settings import settings

MAX_KEYS = 1024  # per launcher
MAX_PLANS = 16  # per key; they differ in the arrays' layouts, or in which of them overlap

General = Callable[[Any, Any, Sequence[Any]], Launched | None]  # of grid, stream and values


class Launchers:
    """`entry(grid, *args, **kwargs)` launches one kernel.

    With `takes_stream`, a stream follows the grid. The entry is the newest launcher, which passes
    arguments of other types on.
    """

    def __init__(self, pyfunc: FunctionType, general: General, *, takes_stream: bool) -> None:
        self._general, self._takes_stream = general, takes_stream
        self._signature = signature = Signature(pyfunc, ["grid", "stream"][: 1 + takes_stream])
        self._by_types: dict[tuple[type, ...], FunctionType] = {}

        self._values = f"({''.join(f'{variable}, ' for variable in signature.names)})"
        self._request = f"grid, {'stream' if takes_stream else None}, {self._values}"
        types = "".join(f"type({variable}), " for variable in signature.names)
        self._passing_on = f"return launcher_for(({types}), first)({signature.forwarded()})"
        first = signature.define([f"first({self._request})"], {"first": self._first})
        self._names = {"launcher_for": self._by_types.get, "first": first}
        self.entry = signature.define([self._passing_on], self._names)

    def _first(self, grid: Any, stream: Any, values: Sequence[Any]) -> None:
        if launched := self._general(grid, stream, values):
            reading, arguments = Reading(), {each.name: each for each in launched.arguments}
            for (variable, name), value in zip(self._signature.names.items(), values, strict=True):
                reading.read(variable, name, value, arguments)
            if reading.covers(launched.arguments):
                types = tuple(map(type, values))
                self.entry = self._by_types[types] = self._launcher(types, reading)

    def _launcher(self, types: Sequence[type], reading: Reading) -> FunctionType:
        plans: dict[Hashable, tuple[Plan, ...]] = {}

        def miss(key: Hashable, arrays: Sequence[Any], grid: Any, *request: Any) -> None:
            launched = self._general(grid, *request)
            extents = grid if isinstance(grid, tuple) else (grid,)
            if key is None or not all(isinstance(each, int | np.integer) for each in extents):
                return  # a tensor, say, which may hold another number next time
            if launched and reading.covers(launched.arguments):
                if len(plans) >= MAX_KEYS:
                    plans.clear()
                plans[key] = (make_plan(launched, arrays), *plans.get(key, ()))[:MAX_PLANS]

        variables, arrays = self._signature.names, ", ".join(reading.arrays)
        key = [*reading.key, "grid", "thread()", "settings()"]
        body = [
            f"if {' or '.join(f'type({each}) is not type_{each}' for each in variables)}:",
            f"    {self._passing_on}",
            f"if callable(grid): grid = grid(dict(zip(parameters, {self._values})))",
        ]
        if self._takes_stream:
            key.append("stream")
            body.append("if stream is not None and type(stream) is not int:")
            body.append("    stream = stream_handle(stream)")
        body += [
            "try:",
            *(f"    {statement}" for statement in reading.statements),
            f"    key = {', '.join(key)}",
            "    candidates = find(key, ())",
            "except Exception:",
            "    candidates = None",
            f"if candidates is None: return miss(None, (), {self._request})",
            "for plan in candidates:",
            f"    if not plan({', '.join(reading.patches)}, {arrays}): return",
            f"miss(key, ({arrays},), {self._request})",
        ]
        names = {
            **{f"type_{variable}": kind for variable, kind in zip(variables, types, strict=True)},
            "parameters": tuple(variables.values()),
            "find": plans.get,
            "miss": miss,
            "stream_handle": stream_handle,
            "thread": threading.get_ident,  # each has its own parameter buffers
            "settings": settings.get,
        }
        return self._signature.define(body, self._names | reading.names | names)
