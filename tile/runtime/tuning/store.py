"""Tuning choices on disk.

An entry is named after what the user wrote and passed, and not after anything that the compiler
makes of it, so it outlives an upgrade. At worst an old choice is slow: it is compiled afresh.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.frontend import Placeholder
from tile.interop.arrays import is_array
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.constant_keys import Identity, parts_of
from tile.runtime.binding.facts import specialise
from tile.runtime.compiling import disk_cache

FORMAT = 1


class Entry:
    """The choice among `configs` for one problem of one kernel, on one kind of GPU or CPU."""

    def __init__(
        self,
        function: FunctionType,
        configs: Sequence[Mapping[str, Any]],
        binding: Binding,
        problem: Any,
        machine: str,
    ) -> None:
        self._kernel, self._configs = function.__name__, configs
        self._machine = machine
        kinds = [
            (each.views[0].dtype, len(each.views[0].shape)) if each.views else type(each.scalar)
            for each in binding.arguments
        ]
        subject = function, configs, binding.template, kinds, problem
        self._name = disk_cache.entry_name("tuning", self._machine, _describe(subject))

    def read(self) -> int | None:
        """The position of the chosen configuration."""
        saved = disk_cache.read(self._name)
        return int(saved["choice"]) if saved and saved["format"] == FORMAT else None

    def write(self, choice: int, microseconds: Mapping[int, float]) -> None:
        record = {
            "format": FORMAT,
            "kernel": self._kernel,
            "gpu": self._machine,
            "choice": choice,
            "config": repr(self._configs[choice]),
            "microseconds": {repr(self._configs[i]): time for i, time in microseconds.items()},
        }
        disk_cache.write(self._name, record)


def named_facts(binding: Binding) -> tuple[object, bool]:
    """The facts in a stored choice's name, which stays as it is when the compiler learns more."""
    facts = specialise(binding.arguments)
    return facts.arguments, facts.large_grid


def _describe(value: Any, enclosing: tuple[int, ...] = ()) -> str:
    """Text that is the same in every process, and differs for values that may differ in speed."""
    if isinstance(value, np.generic | int | float | str | Enum | np.dtype):
        return str(value)
    if isinstance(value, DType | type | ModuleType):
        return value.__name__
    if isinstance(value, Placeholder):
        return f"?{value.static_extents}{value.static_strides}"
    if isinstance(value, Identity | CodeType) or is_array(value) or id(value) in enclosing:
        return "_"
    if isinstance(value, FunctionType) and str(value.__module__).startswith("tile."):
        return value.__name__
    parts = parts_of(value)
    if parts is None:
        return type(value).__name__ if " at 0x" in repr(value) else repr(value)
    if isinstance(value, FunctionType):
        names = sorted(set(_globals_read(value.__code__)))
        parts += _source(value), [value.__globals__.get(name) for name in names]
    texts = [_describe(part, (*enclosing, id(value))) for part in parts]
    return f"({', '.join(sorted(texts) if isinstance(value, set | frozenset) else texts)})"


def _source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function.__code__)
    except OSError:
        return function.__qualname__


def _globals_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read(instruction.argval)
