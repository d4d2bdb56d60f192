"""Everything outside its arguments that compiling a kernel may read.

The search follows bytecode, so it covers what the front end inlines and what `static_eval` runs
alike. It errs on the side of too much, which costs a translation but never gives a stale result.
"""

from __future__ import annotations

import builtins
import importlib.util
import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache, cached_property, lru_cache
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from tile.interop.arrays import OwnArray
from tile.records.dtypes import RecordType, classes_of, find_record_dtype
from tile.records.structs import Struct
from tile.runtime.binding.paths import LENGTH, Paths, Steps, from_first_attribute, paths_of
from tile.runtime.binding.states import State

ROOT = "\0"  # stands for a read's root in its source, and is in no `repr`

# Like those of the standard library, their functions are taken to depend on their arguments alone.
_LIBRARIES = {"tile", "numpy", "ml_dtypes", "scipy", "sympy", "torch", "cupy", "jax"}
# Code that mentions one of these may read attributes that it does not name.
_REFLECTION = {
    *("getattr", "hasattr", "vars", "dir", "__dict__", "AttributeError", "attrgetter"),
    *("methodcaller", "getmembers", "format", "copy", "deepcopy", "dumps", "eval", "MATCH_CLASS"),
}


class Read:
    """A value that an expression on `root` gave."""

    def __init__(self, root: Any, source: str, variable: str = "", name: str = "") -> None:
        self.root, self.source = root, source
        self.variable = variable  # the global or cell that it starts with
        self.name = name  # the variable or attribute that it ends with
        self.value = self.fetch()
        self.state = State(self.value)

    @property
    def place(self) -> tuple[int, str]:
        return id(self.root), self.source

    def fetch(self) -> Any:
        return _getter(self.source)(self.root)

    def describes(self, value: Any) -> bool:
        return bool(State(value).key == self.state.key)

    def holds(self) -> bool:
        try:
            return self.describes(self.fetch())
        except Exception:
            return False


@lru_cache(maxsize=4096)
def _getter(source: str) -> Callable[[Any], Any]:
    return eval(f"lambda root: {source.replace(ROOT, 'root')}", {})  # type: ignore[no-any-return]


class Surroundings:
    """The `reads` that lead out of some functions and constants."""

    def __init__(self, subject: Any) -> None:
        self.reads: dict[tuple[int, str], Read] = {}
        self.code = Paths()  # of all the user's functions that were reached
        self.scope: dict[str, Any] = {}  # the globals of the first
        self._seen: dict[int, Any] = {}
        self._pending: deque[Any] = deque()
        self._owners: list[Any] = []  # objects that any of that code may get hold of
        self._reach(subject)
        tried: set[tuple[int, Steps]] = set()
        while self._pending:
            while self._pending:
                self._visit(self._pending.popleft())
            count = -1
            while count != len(self.code.from_anything):
                count = len(self.code.from_anything)
                for owner in self._owners:
                    for steps in self._steps_from(owner):
                        if (id(owner), steps) not in tried:
                            tried.add((id(owner), steps))
                            self._follow(owner, ROOT, steps)

    def objects(self) -> set[int]:
        """The ids of those that the reads lead through."""
        found = set(self._seen)
        for read in self.reads.values():
            found |= {id(read.root), *read.state.containers}
            for step in re.finditer(r"[.\[]", read.source):
                with suppress(Exception):  # the match lay within a step
                    found.add(id(_getter(read.source[: step.start()])(read.root)))
        return found

    def may_read(self, attributes: set[str]) -> bool:
        return bool(self.code.names & (attributes | _REFLECTION))

    def _reach(self, value: Any) -> None:
        self._pending += State(value).objects

    def _keep(self, read: Read) -> None:
        if self.reads.setdefault(read.place, read) is read:
            self._pending += read.state.objects

    def _follow(self, root: Any, source: str, steps: Steps, variable: str = "") -> None:
        """Keep the longest part of a path that gives the same whenever it is read."""
        sources, names = [source], [variable]
        with suppress(Exception):
            value = _getter(source)(root)
            for step in steps:
                if _is_ours(value) or not _can_take(value, step):
                    break
                owner, value = value, _getter(ROOT + step)(value)
                if isinstance(owner, Mapping) and isinstance(value, BuiltinMethodType):
                    break  # the dict itself, which `watching` may have to take apart
                sources.append(sources[-1] + step)
                names.append(step.removeprefix("."))
        for taken in reversed(range(source == ROOT, len(sources))):
            with suppress(Exception):
                read = Read(root, sources[taken], variable, names[taken])
                if read.holds():
                    self._keep(read)
                    if _is_ours(read.value):
                        return
                    break
        else:
            taken = 0
        for start in range(taken, len(steps)):
            self.code.from_anything.update(dict.fromkeys(from_first_attribute(steps[start:])))

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, RecordType):
            self._pending += [*classes_of(value), *(each.dtype for each in value.fields.values())]
        elif isinstance(value, np.dtype):
            with suppress(Exception):  # a layout that no kernel can use
                self._pending.append(find_record_dtype(value))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._owners.append(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, property):
            self._reach(value.fget)
        elif isinstance(value, cached_property):
            self._reach(value.func)
        elif not _is_ours(value):
            self._owners.append(value)
            self._pending.append(type(value))
            if callable(value):  # such as a cache, which wraps a function
                self._pending += filter(inspect.isfunction, _own_attributes(value).values())

    def _visit_class(self, cls: type) -> None:
        if _is_library(cls.__module__):
            return
        self._owners.append(cls)
        self._pending += [*cls.__bases__, type(cls)]
        if issubclass(cls, Struct):
            self._reach(getattr(cls, "dtype", None))
        for name, member in list(vars(cls).items()):  # operators, which no code names
            if _is_special(name) and _is_written_by_user(getattr(member, "__func__", member)):
                self._follow(cls, ROOT, (f".{name}",))

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if function is os.getenv:
            self._keep(Read(os.environ, ROOT))
        if _is_library(scope.get("__name__")):
            for cell in cells.values():  # it may wrap one of the user's
                with suppress(Exception):
                    self._reach(cell.cell_contents)
            return

        paths = paths_of(code)
        self.scope = self.scope or scope
        self._owners.append(function)
        self.code.from_anything |= paths.from_anything
        self.code.names |= paths.names | paths.operations
        self.code.assigned |= paths.assigned
        self.code.imports += paths.imports
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(function, ROOT, (f".{name}",))
        own_len = "len" in scope
        for name, steps in paths.from_cells:
            if name in cells:
                self._follow(cells[name], f"{ROOT}.cell_contents", _unless(own_len, steps), name)
        for name, steps in paths.from_globals:
            self._follow_global(scope, name, _unless(own_len, steps))
        if paths.names & {"globals", "eval", "exec"}:
            self._follow(scope, ROOT, (LENGTH,))
            for name in [name for name in scope if not _is_special(name)]:
                self._follow_global(scope, name, ())
        for name in paths.imports:
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, scope.get("__package__"))
                self._pending += map(sys.modules.get, (name, name.partition(".")[0]))

    def _follow_global(self, scope: dict[str, Any], name: str, steps: Steps) -> None:
        if name not in scope:
            self._keep(Read(scope, f"{name!r} in {ROOT}", name, name))
            scope = vars(builtins)
            if getattr(scope.get(name), "__module__", None) == "builtins":
                return
        self._follow(scope, f"{ROOT}[{name!r}]", steps, name)

    def _steps_from(self, owner: Any) -> Iterator[Steps]:
        """What code that has `owner` may read of it."""
        names = _attribute_names(owner)
        yield from [steps for steps in self.code.from_anything if steps[0][1:] in names]
        # An object that compares by value may be compared, printed or copied by a library.
        is_compared = any("__eq__" in vars(cls) for cls in type(owner).__mro__[:-1])
        if is_compared or (self.code.names & _REFLECTION and not isinstance(owner, FunctionType)):
            yield ".__dict__", LENGTH
            own = [*_own_attributes(owner), *_slots(type(owner))]
            yield from [(f".{name}",) for name in own if name in names and not _is_special(name)]


def _unless(is_len_hidden: bool, steps: Steps) -> Steps:
    return steps[:-1] if is_len_hidden and steps[-1:] == (LENGTH,) else steps


def _can_take(value: Any, step: str) -> bool:
    if step.startswith(".get("):
        return isinstance(value, Mapping | ContextVar)
    return not isinstance(value, Enum)  # which is fixed, and slow to ask


def _attribute_names(owner: Any) -> set[str]:
    """Those that can be read with no fear that a `__getattr__` makes them up."""
    own = _own_attributes(owner)
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    names = {*own, *_slots(type(owner))}
    for cls in classes:
        if not _is_library(cls.__module__):
            names.update(vars(cls))
    if hasattr(type(owner), "__getattr__") and not isinstance(owner, type):
        names.update(*(each for each in own.values() if isinstance(each, dict)))
    return {name for name in names if isinstance(name, str) and name.isidentifier()}


def _own_attributes(value: Any) -> Mapping[str, Any]:
    try:
        return dict(vars(value))
    except TypeError:
        return {}


def _slots(cls: type) -> Iterator[str]:
    for each in cls.__mro__:
        if "__slots__" in vars(each):
            members = vars(each).items()
            yield from (name for name, x in members if isinstance(x, MemberDescriptorType))


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or (name.startswith("__") and name.endswith("__"))


def _is_written_by_user(member: Any) -> bool:
    if not isinstance(member, FunctionType):
        return False
    code = inspect.unwrap(member).__code__
    return code.co_filename != "<string>" and not _is_library(member.__module__)


def _is_ours(value: Any) -> bool:
    """Whether it is a module, a dtype or another unchanging object of this package."""
    name = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return name.partition(".")[0] == "tile" and not isinstance(value, OwnArray)


@cache
def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    file = getattr(sys.modules.get(package), "__file__", None)  # the user's may have such a name
    return file is None or not file.endswith(".py") or file.startswith(os.path.dirname(os.__file__))
