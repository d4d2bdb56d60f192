"""Generated Python that repeats a launch in little more time than the driver takes.

A kernel's *entry* has its signature, and picks a *launcher* by the types of the arguments. The
launcher reads from them everything that the general path would look at, except addresses and the
values of scalars, and looks that up to find a *plan*. The plan patches those into a packed
parameter buffer and calls the driver. Whatever any of them does not recognise, or fails at, takes
the general path, which reports errors and leaves a plan for the next time.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from tile.interop.arrays import OwnArray
from tile.interop.libraries import Library
from tile.interop.streams import stream_handle
from tile.interop.view import ArrayView
from tile.lowering.program import NO_COUNTER, AddressSlot, CounterSlot, ScalarSlot, TensorMapSlot
from tile.record_types import elements_of
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.constant_keys import constant_key, is_record
from tile.runtime.binding.facts import INTEGER_CLASS_CODE
from tile.runtime.gpu import Gpu
from tile.runtime.launch.general import Launched
from tile.runtime.launch.packing import tensor_map
from tile.runtime.settings import settings

MAX_KEYS = 1024  # per launcher
MAX_PLANS = 4  # per key; they differ in which arrays overlap
MAX_TENSOR_MAPS = 256  # per parameter of a plan

General = Callable[[Any, Any, Sequence[Any]], Launched | None]  # of grid, stream and values


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tile launcher>", "exec")


def _define(signature: str, body: Sequence[str], **names: Any) -> Any:
    exec(_compiled("\n    ".join([f"def function({signature}):", *body])), names)
    return names["function"]


class Launchers:
    """`entry(grid, stream, *args, **kwargs)` launches one kernel."""

    def __init__(self, pyfunc: Any, names: Sequence[str], general: General) -> None:
        self._names, self._general = names, general
        self._by_types: dict[tuple[type, ...], Callable[..., None]] = {}

        parameters = inspect.signature(pyfunc, follow_wrapped=False).parameters.values()
        bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
        own = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in ("_g_", "_s_")]
        body = []
        if not pyfunc.__code__.co_flags & inspect.CO_VARARGS:
            # Python's own message would count the grid and the stream.
            count = pyfunc.__code__.co_argcount
            bare.insert(count, inspect.Parameter("_more_", inspect.Parameter.VAR_POSITIONAL))
            message = f"{pyfunc.__name__}() takes {count} positional arguments, but was given more"
            body.append(f"if _more_: raise TypeError({message!r})")
        types = "".join(f"_type_({name}), " for name in names)
        self.entry: Callable[..., None] = _define(
            str(inspect.Signature(own + bare))[1:-1],
            [*body, f"_find_(({types}), _first_)(_g_, _s_, {', '.join(names)})"],
            _type_=type,
            _find_=self._by_types.get,
            _first_=self._first,
        )
        self.entry.__defaults__ = pyfunc.__defaults__
        self.entry.__kwdefaults__ = pyfunc.__kwdefaults__
        self.entry.__qualname__ = pyfunc.__name__

    def _first(self, grid: Any, stream: Any, *values: Any) -> None:
        launched = self._general(grid, stream, values)
        if launched and (launcher := self._launcher(values, launched)):
            self._by_types[tuple(map(type, values))] = launcher

    def _launcher(self, values: Sequence[Any], launched: Launched) -> Callable[..., None] | None:
        """None if these arguments always need the general path."""
        code = _ReadingCode(dict(zip(self._names, values, strict=True)), launched.arguments)
        if not code.streams or not code.covers(launched.arguments):
            return None
        plans: dict[Hashable, tuple[Callable[..., object], ...]] = {}

        def miss(key: Hashable, grid: Any, stream: Any, *values: Any) -> None:
            launched = self._general(grid, stream, values)
            extents = grid if isinstance(grid, tuple) else (grid,)
            if key is None or not all(isinstance(each, int | np.integer) for each in extents):
                return  # a tensor, say, which may hold another number next time
            if launched and code.covers(launched.arguments):
                if len(plans) >= MAX_KEYS:
                    plans.clear()
                plans[key] = (_plan(launched), *plans.get(key, ()))[:MAX_PLANS]

        listed = ", ".join(code.variables)
        key = ", ".join([*code.key, *code.streams.values(), "grid, stream, thread(), settings()"])
        body = [
            "if callable(grid):",
            f"    grid = grid(dict(zip(names, ({listed},))))",
            "if stream is not None and type(stream) is not int:",
            "    stream = stream_handle(stream)",
            "try:",
            *(f"    {statement}" for statement in code.statements),
            f"    key = {key}",
            "    candidates = find(key, ())",
            "except Exception:",
            "    key, candidates = None, ()",
            "for plan in candidates:",
            f"    if not plan({', '.join(code.patches + code.arrays)}):",
            "        return",
            f"miss(key, grid, stream, {listed})",
        ]
        launcher: Callable[..., None] = _define(
            f"grid, stream, {listed}",
            body,
            names=self._names,
            find=plans.get,
            miss=miss,
            constant_key=constant_key,
            elements_of=elements_of,
            stream_handle=stream_handle,
            thread=threading.get_ident,  # each has its own parameter buffers
            settings=settings.get,
            **code.names,
        )
        return launcher


class _ReadingCode:
    """The part of a launcher that reads arguments like those of one launch."""

    def __init__(self, values: Mapping[str, Any], arguments: Sequence[Argument]) -> None:
        self.statements: list[str] = []
        self.key: list[str] = []
        self.patches: list[str] = []  # an address or a scalar for each run-time argument
        self.arrays: list[str] = []
        self.streams: dict[Library, str] = {}
        self.names: dict[str, Any] = {}
        self.variables = [f"v{index}" for index in range(len(values))]
        self._arguments = {argument.name: argument for argument in arguments}
        for variable, (name, value) in zip(self.variables, values.items(), strict=True):
            self._read(name, variable, value)
        del self._arguments  # or they would live as long as the launcher

    def covers(self, arguments: Sequence[Argument]) -> bool:
        libraries = (view.library for argument in arguments for view in argument.views)
        return len(arguments) == len(self.patches) and all(libraries)

    def _read(self, name: str, variable: str, value: Any) -> None:
        argument = self._arguments.get(name)
        if argument is None:
            if any(each.startswith((f"{name}[", f"{name}.")) for each in self._arguments):
                self._read_parts(name, variable, value)
            elif type(value) in (int, bool, str, type(None)):
                self.key.append(variable)
            else:
                self.key.append(f"constant_key({variable})")
        elif not argument.views:
            self.patches.append(variable)
            if isinstance(argument.scalar, np.integer):
                number = variable if type(value) is int else f"int({variable})"
                self.key.append(INTEGER_CLASS_CODE.format(number))
        elif (library := argument.views[0].library) and type(value) not in (list, OwnArray):
            self._read_array(library, variable)

    def _read_parts(self, name: str, variable: str, value: Any) -> None:
        if is_record(value):
            self.key.append(f"{variable}.dtype, id({variable}.dtype)")
            self.statements.append(f"{variable}_elements = elements_of({variable})")
            self._read_parts(name, f"{variable}_elements", tuple(elements_of(value)))
            return
        if isinstance(value, tuple):
            self.statements.append(f"if len({variable}) != {len(value)}: raise TypeError")
            parts = {f"[{index}]": item for index, item in enumerate(value)}
        elif dataclasses.is_dataclass(value):
            parts = {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
        else:
            return
        for index, (access, item) in enumerate(parts.items()):
            part = f"{variable}_{index}"
            self.names[f"type_{part}"] = type(item)
            self.statements.append(f"{part} = {variable}{access}")
            self.statements.append(f"if type({part}) is not type_{part}: raise TypeError")
            self._read(name + access, part, item)

    def _read_array(self, library: Library, variable: str) -> None:
        address, ordinal = f"address_{variable}", f"ordinal_{variable}"
        self.statements.append(f"{address} = {library.address_code.format(variable)}")
        self.statements.append(f"{ordinal} = {library.ordinal_code.format(variable)}")
        self.key.append(f"{address} & 15, {ordinal}, {library.layout_code.format(variable)}")
        self.patches.append(address)
        self.arrays.append(variable)
        if library not in self.streams:
            self.names[f"stream_{variable}"] = library.current_stream
            self.streams[library] = f"stream_{variable}({ordinal})"


class _TensorMaps(dict[int, bytes]):
    """The encoded maps of one parameter, by address."""

    def __init__(self, gpu: Gpu, slot: TensorMapSlot, view: ArrayView) -> None:
        self.gpu, self.pattern = gpu, tensor_map(slot, view)

    def __missing__(self, address: int) -> bytes:
        if len(self) >= MAX_TENSOR_MAPS:
            self.clear()
        with self.gpu.active():
            self[address] = self.gpu.driver.encode(self.pattern._replace(address=address))
        return self[address]


def _plan(launched: Launched) -> Callable[..., object]:
    """A function of each argument's address or value, then of the arrays. True means no launch."""
    arguments, launch, ordering = launched.arguments, launched.launch, launched.ordering
    views = {i: argument.views[0] for i, argument in enumerate(arguments) if argument.views}
    memory = memoryview(launch.parameters)
    names: dict[str, Any] = {"memory": memory, "start": ordering.gpu.driver.prepare(launch)}
    body = []

    for (i, first), (j, second) in itertools.combinations(views.items(), 2):
        if first.size and second.size and launched.translation.written & {i, j}:
            (low, high), (other_low, other_high) = first.byte_range(), second.byte_range()
            distance = first.address - second.address
            least, most = distance + other_low - high, distance + other_high - low
            names |= {f"least{i}_{j}": least, f"most{i}_{j}": most}
            changed = "not " if least < distance < most else ""
            body.append(f"if {changed}least{i}_{j} < x{i} - x{j} < most{i}_{j}: return True")

    for slot, offset in zip(launched.program.slots, launch.offsets, strict=True):
        if isinstance(slot, TensorMapSlot):
            names[f"maps{offset}"] = _TensorMaps(ordering.gpu, slot, views[slot.parameter])
            body.append(f"memory[{offset}:{offset + 128}] = maps{offset}[x{slot.parameter}]")
        elif isinstance(slot, AddressSlot | ScalarSlot):
            dtype = slot.dtype.numpy if isinstance(slot, ScalarSlot) else np.dtype(np.uint64)
            field = np.frombuffer(memory, dtype, 1, offset)
            # A memoryview is the quicker to assign to, but knows no narrow floats.
            names[f"slot{offset}"] = field.data if dtype.char in "?iIlLd" else field
            body.append(f"slot{offset}[0] = x{slot.parameter}")
        elif isinstance(slot, CounterSlot):
            names["counter"] = np.frombuffer(memory, np.int32, 1, offset).data
            if names["counter"][0] != NO_COUNTER:  # the stream may start or stop capturing
                names["active"] = ordering.gpu.active
                names["choose"] = ordering.gpu.load(launched.program).counters.choose
                body.append(f"with active(): counter[0] = choose({launch.stream})")

    arrays = "".join(f"array{i}, " for i in views)
    if ordering.is_needed():
        names["around"] = ordering.around
        body.append(f"return around(start, ({arrays}))")
    else:
        body.append("return start()")
    values = "".join(f"x{i}, " for i in range(len(arguments)))
    plan: Callable[..., object] = _define(values + arrays, body, **names)
    return plan
