"""Results that are kept for as long as what they were computed from stays the same."""

from __future__ import annotations

import builtins
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from tile.runtime.binding.surroundings import ROOT, Read, Surroundings
from tile.runtime.forks import delaying_forks

V = TypeVar("V")
Test = Callable[[], bool]

# Code that mentions none of these changes no container.
_MUTATION = {
    *("STORE_SUBSCR", "DELETE_SUBSCR", "append", "appendleft", "extend", "insert", "add"),
    *("update", "setdefault", "pop", "popleft", "popitem", "remove", "discard", "clear"),
}


@dataclass(slots=True)
class Variant(Generic[V]):
    value: V
    is_current: Test  # whether the surroundings are as they were
    last_use: int


class Variants(Generic[V]):
    """Values by key and by state of the surroundings. The least recently used make room.

    Each is computed once. Threads wait only for the key that they ask for.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_key: dict[Hashable, tuple[Variant[V], ...]] = {}
        self._locks: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._lock, self._clock = threading.RLock(), itertools.count()

    def __iter__(self) -> Iterator[V]:
        return (each.value for variants in list(self._by_key.values()) for each in variants)

    def under(self, key: Hashable) -> list[V]:
        return [each.value for each in self._by_key.get(key, ())]

    def find(self, key: Hashable) -> Variant[V] | None:
        for variant in self._by_key.get(key, ()):
            if variant.is_current():
                variant.last_use = next(self._clock)
                return variant
        return None

    def compute(self, key: Hashable, subject: Any, compute: Callable[[], V]) -> Variant[V]:
        """`subject` has the functions and constants from which `compute` reaches outside."""
        with self._lock:
            lock = self._locks.setdefault(key, threading.RLock())
        with delaying_forks(), lock:
            if variant := self.find(key):
                return variant
            variant = Variant(*_watched(subject, compute), next(self._clock))
            self._add(key, variant)
            return variant

    def _add(self, key: Hashable, variant: Variant[V]) -> None:
        with self._lock:
            by_key = self._by_key
            by_key[key] = variant, *by_key.get(key, ())
            if sum(map(len, by_key.values())) > self._limit:
                everything = ((key, each) for key in by_key for each in by_key[key])
                key, oldest = min(everything, key=lambda pair: pair[1].last_use)
                by_key[key] = tuple(each for each in by_key[key] if each is not oldest)
                if not by_key[key]:
                    del by_key[key]


def watch(subject: Any) -> Test:
    """A test that all which the functions and constants in `subject` may read is as it is now."""
    return _watched(subject, lambda: None)[1]


def _watched(subject: Any, compute: Callable[[], V]) -> tuple[V, Test]:
    before = Surroundings(subject)
    items = {at: dict(x.value) for at, x in before.reads.items() if isinstance(x.value, dict)}
    value = compute()
    changed = [read for read in before.reads.values() if not read.holds()]
    if not changed and not before.code.imports:
        return value, _test(before.reads.values(), before.scope)

    reads = Surroundings(subject).reads
    for read in changed:
        reads.pop(read.place, None)
        if read.name in before.code.assigned:
            continue  # a counter, say: the code's own output
        if read.state.is_fixed or not before.code.names & _MUTATION:
            reads[read.place] = read  # another thread did it, so the value may be stale already
        elif read.place in items:
            reads |= {each.place: each for each in _entries(read, items[read.place])}
    return value, _test(reads.values(), before.scope)


def _entries(table: Read, before: dict[Any, Any]) -> Iterator[Read]:
    """Of a dict that the code itself fills, the entries that it did not overwrite."""
    for key, value in list(table.value.items()):
        if before.get(key, value) is value:
            yield Read((table.root, key), f"{table.source.replace(ROOT, f'{ROOT}[0]')}[{ROOT}[1]]")


def _test(reads: Iterable[Read], scope: dict[str, Any]) -> Test:
    """Every launch calls it, so it is generated: `GAIN is value_0 and config.n is value_1`.

    Its globals are `scope`, which Python then reads faster than any other dict. States are
    compared only where it finds another object, or one that may have changed within.
    """
    cells = {"_tile_error": CellType(Exception)}

    def name(value: Any) -> str:
        cells[variable := f"_tile_{len(cells)}"] = CellType(value)
        return variable

    def term(read: Read) -> str:
        value, read.value = read.value, None  # a table that has been replaced can go
        if not read.state.is_fixed:
            return f"{name(read.holds)}()"
        variable = f"{ROOT}[{read.variable!r}]"
        if read.root is scope and read.source.startswith(variable):
            source = read.variable + read.source.removeprefix(variable)
        elif read.root is scope and read.variable in vars(builtins):  # and no global hides it
            return f"{read.variable} is {name(vars(builtins)[read.variable])}"
        elif (field := _unaudited(read)) is not None:
            source = f"{name(field)}.value"
        else:
            source = read.source.replace(ROOT, name(read.root))
        known = name(value)
        return f"(({source}) is {known} or {name(partial(_recheck, read, cells[known]))}())"

    condition = " and ".join(map(term, reads)) or "True"
    code = _compiled(", ".join(cells), condition).replace()  # Python tunes code to its globals
    return FunctionType(code, scope, closure=tuple(cells[each] for each in code.co_freevars))


def _unaudited(read: Read) -> ctypes.py_object[Any] | None:
    """A view of the field that holds a function's code or defaults. `read` keeps it alive.

    Reading the attribute would call every audit hook, and `torch.compile` installs one.
    """
    offset = _function_fields().get(read.source) if type(read.root) is FunctionType else None
    return None if offset is None else ctypes.py_object.from_address(id(read.root) + offset)


@cache
def _function_fields() -> dict[str, int]:
    """Their places are not public, so they are looked for in a function that we know."""

    def probe(x: int = 1) -> None:
        pass

    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # the view borrows a reference
        return {}
    size = ctypes.sizeof(ctypes.c_void_p)
    words = list((ctypes.c_void_p * (FunctionType.__basicsize__ // size)).from_address(id(probe)))
    fields = {name: id(getattr(probe, name)) for name in ("__code__", "__defaults__")}
    return {
        f"{ROOT}.{x}": size * words.index(at) for x, at in fields.items() if words.count(at) == 1
    }


def _recheck(read: Read, known: CellType) -> bool:
    value = read.fetch()
    if is_equal := read.describes(value):
        known.cell_contents = value  # which is then as quick to recognise
    return is_equal


@lru_cache(maxsize=256)
def _compiled(variables: str, condition: str) -> CodeType:
    lines = "def is_current():", f" try: return {condition}", " except _tile_error: return False"
    outer = compile("\n ".join([f"def outer({variables}):", *lines]), "<tile check>", "exec")
    return _inner(_inner(outer))


def _inner(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))
