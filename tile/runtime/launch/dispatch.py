"""The machine code that takes a launch from its Python arguments to the driver.

For one form of arguments, in Python it would read:

    def dispatcher(grid, stream, x, out):
        if (x, out) are not of the form: return other(grid, stream, x, out)
        for entry in entries[key]:
            if entry.is_current(): break
        else: return miss(key, grid, stream, x, out)
        note_writes(out)
        route = entry.routes[stream, current_streams()]
        if entry.start(words): return general(grid, stream, x, out)
        route.after(x, out)
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tile.interop.writes import note_writes, version_bumper
from tile.runtime.binding.facts import has_few_blocks, is_large_grid
from tile.runtime.binding.grid import MAX_BLOCKS
from tile.runtime.host.python import PythonWriter
from tile.runtime.host.writer import BYTES_OFFSET, WORD
from tile.runtime.launch.forms import Form, Reading, arrays_in
from tile.runtime.launch.general import Launched
from tile.runtime.launch.native import STREAM_WORD, words_of
from tile.runtime.launch.recipes import Inputs
from tile.runtime.launch.routes import Route, Routes
from tile.runtime.terms import Term, every, some, within


class Entry(NamedTuple):
    """A program, for one key and one state of the kernel's surroundings."""

    header: bytes  # the words of a `_Header`
    is_current: Callable[[], bool]
    routes: dict[Hashable, Route] | None
    add_route: Callable[..., Route] | None
    failed: Callable[[int], None] | None
    start: Any  # which keeps the code alive
    following: Entry | None = None  # under the same key


class _Header(NamedTuple):
    function: Any  # 0 for an empty grid
    table: Any
    written: Any  # a bit for each array
    written_tensors: Any  # how many


def entry_for(launched: Launched, forms: Sequence[Form]) -> Entry:
    if launched.start is None:
        return Entry(bytes(4 * WORD), launched.is_current, None, None, None, None)
    start, writes = launched.start(), launched.translation.written
    positions = [index for index, each in enumerate(launched.arguments) if each.views]
    is_tensor = [each.tensor is not None for each in arrays_in(forms)]
    bits = [1 << i for i, at in enumerate(positions) if at in writes and is_tensor[i]]
    header = struct.pack("4Q", *_Header(start.address, start.table, sum(bits), len(bits)))
    if launched.gpu is None or launched.program is None:
        return Entry(header, launched.is_current, None, None, start.failed, start)
    routes = Routes(launched.gpu, launched.program, start)
    return Entry(header, launched.is_current, routes.known, routes.add, start.failed, start)


class Fallbacks(NamedTuple):
    """Each takes the dispatcher's arguments."""

    other: Callable[..., None]  # for another form
    miss: Callable[..., None]  # for a key with no current entry, which it takes first
    general: Callable[..., bool]  # it says whether machine code could have made that launch


def dispatcher(
    forms: Sequence[Form],
    entries: dict[Hashable, Entry],
    streams: Callable[[], Hashable] | None,
    processors: int,
    fallbacks: Fallbacks,
) -> Callable[..., None]:
    """On the CPU, `streams` is None and `processors` is 0."""
    code = PythonWriter(2 + len(forms))
    code.on_error = unreadable = code.label()
    reading = Reading(code, forms, code.arguments[2:])
    grid = _read_grid(reading, code.arguments[0], processors)
    key, missing = reading.key(), code.label()
    first = code.api("PyDict_GetItemWithError", code.object(entries), key)
    with code.when(first == 0):
        code.jump(unreadable, code.api("PyErr_Occurred"))
        code.jump(missing)
    code.on_error = code.exit
    _Launch(reading, _current(code, code.kept(first), missing), grid).write(streams, fallbacks)

    code.place(reading.other_form)
    code.pass_on(fallbacks.other)
    code.place(missing)
    code.give(code.invoke(code.object(fallbacks.miss), key, *code.arguments))
    code.place(unreadable)
    explain_error(code, fallbacks.general)
    return code.finish()


def explain_error(code: PythonWriter, general: Callable[..., bool]) -> None:
    """Reading raised. The general path says what is wrong with the arguments. If it finds
    nothing, the fault is in our code, and the first error stands."""
    is_ordinary = code.api("PyErr_ExceptionMatches", code.object(Exception), size=4)
    code.jump(code.exit, is_ordinary == 0)
    error = [code.variable() for _ in range(3)]
    code.api("PyErr_Fetch", *error)
    answer = code.invoke_unowned(code.object(general), *code.arguments)
    code.api("Py_DecRef", answer)  # a bool, which lives on
    with code.when(answer == code.object(True)):
        code.api("PyErr_Restore", *map(code.load, error))
        code.jump(code.exit)
    for part in error:
        code.api("Py_DecRef", code.load(part))
    code.jump(code.exit, answer == 0)
    code.give(code.object(None))


def _read_grid(reading: Reading, grid: Term, processors: int) -> list[Term]:
    code, extents, end = reading.code, reading.code.array([1, 1, 1]), reading.code.label()
    kind = code.type_of(grid)
    with code.when(kind != code.object(int)):  # noqa: SIM117
        with code.when(code.api("PyType_IsSubtype", kind, code.object(tuple), size=4)):
            reading.require(code.length(grid) <= 3)
            with code.loop(code.length(grid)) as axis:
                extent = code.integer(code.item(grid, axis), reading.other_form)
                code.store(extents + WORD * axis, extent)
            code.jump(end)
    code.store(extents, code.integer(grid, reading.other_form))
    code.place(end)
    x, y, z = (code.load(extents + WORD * axis) for axis in range(3))
    reading.require(every(within(n, range(MAX_BLOCKS + 1)) for n in (x, y, z, x * y, x * y * z)))
    reading.note(x * y * z == 0, is_large_grid((x, y, z)), has_few_blocks((x, y, z), processors))
    return [x, y, z]


def _field(code: PythonWriter, record: Term, kind: Any, name: str) -> Term:
    return code.item(record, kind._fields.index(name))


def _current(code: PythonWriter, first: Term, missing: str) -> Term:
    """The first entry whose surroundings are as they were."""
    code.store(cursor := code.variable(), first)
    code.place(again := code.label())
    entry = code.load(cursor)
    code.jump(missing, code.is_none(entry))
    answer = code.invoke_unowned(_field(code, entry, Entry, "is_current"))
    code.jump(code.on_error, answer == 0)
    is_current = code.api("PyObject_IsTrue", answer, size=4)
    code.api("Py_DecRef", answer)
    code.jump(code.on_error, is_current < 0)
    code.store(cursor, _field(code, entry, Entry, "following"))
    code.jump(again, is_current == 0)
    return entry


class _Launch:
    """The code that follows once the entry has been found."""

    def __init__(self, reading: Reading, entry: Term, grid: list[Term]) -> None:
        self.code = code = reading.code
        self.reading, self.entry = reading, entry
        self.arrays = [value for _, value, _ in reading.arrays]
        header = _field(code, entry, Entry, "header") + BYTES_OFFSET
        self.header = _Header(*(code.load(header + WORD * index) for index in range(4)))
        self.words = code.array(words_of(Inputs(reading.operands, grid), 0))
        self.status = code.variable()

    def write(self, streams: Callable[[], Hashable] | None, fallbacks: Fallbacks) -> None:
        code = self.code
        with code.when(self.header.function):
            self._note_writes()
            if streams is None:
                self._start()
            else:
                self._start_on(self._route(streams))
        with code.when(status := code.load(self.status)):
            failed = _field(code, self.entry, Entry, "failed")
            with code.when(code.is_none(failed)):
                code.invoke(code.object(fallbacks.general), *code.arguments)
                code.give(code.object(None))
            code.invoke(failed, code.boxed(status))
        code.give(code.object(None))

    def _note_writes(self) -> None:
        code, arrays = self.code, self.reading.arrays
        if not some(form.tensor is not None for form, _, _ in arrays):
            return
        with code.when(self.header.written):
            tensors = code.owned(code.api("PyTuple_New", self.header.written_tensors))
            count, function = code.variable(), code.variable()
            code.store(function, code.object(version_bumper()))
            for index, (form, array, _) in enumerate(arrays):
                if form.tensor is None:
                    continue
                with code.when(self.header.written & (1 << index)):
                    code.put(tensors, code.load(count), tensor := code.follow(array, form.tensor))
                    code.store(count, code.load(count) + 1)
                    with code.when(code.follow(tensor, ["requires_grad"]) != code.object(False)):
                        code.store(function, code.object(note_writes))
            code.invoke(code.load(function), tensors)

    def _route(self, streams: Callable[[], Hashable]) -> Term:
        code, given = self.code, self.code.arguments[1]
        key, route = code.variable(), code.variable()
        code.store(key, current := code.invoke(code.object(streams)))
        with code.when((code.is_none(given) | (given == current)) == 0):
            code.store(key, code.tuple_of([code.object(None), given, current]))
        known = _field(code, self.entry, Entry, "routes")
        code.store(route, code.api("PyDict_GetItem", known, code.load(key)))
        with code.when(code.load(route) == 0):
            add = _field(code, self.entry, Entry, "add_route")
            code.store(route, code.invoke(add, code.load(key), given, *self.arrays))
        return code.kept(code.load(route))

    def _start_on(self, route: Term) -> None:
        code = self.code
        stream, after, instead, guards = (_field(code, route, Route, x) for x in Route._fields)
        code.store(self.words + WORD * STREAM_WORD, code.unsigned(stream))
        with code.when(code.is_none(instead) == 0):
            status = code.invoke(instead, code.boxed(self.words), *self.arrays)
            code.store(self.status, code.unsigned(status))
        with code.when(code.is_none(instead)):
            self._start()
        with code.when((code.is_none(after) | code.load(self.status)) == 0):
            code.invoke(after, *self.arrays)
        with code.when((code.is_none(guards) | code.load(self.status)) == 0):
            for index, array in enumerate(self.arrays):
                with code.when(code.is_none(guard := code.item(guards, index)) == 0):
                    code.invoke(guard, array)

    def _start(self) -> None:
        """Other threads run meanwhile: the driver may wait for room in its queue."""
        code, thread = self.code, self.code.api("PyEval_SaveThread")
        code.store(self.status, code.call(self.header.function, self.words, self.header.table))
        code.api("PyEval_RestoreThread", thread)
