"""Second names of modules. A pickle names the module of each class and function that it holds."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# Stored kernels, arrays, timings and errors use the names on the left.
ALIASES = {
    "autotuning": "tuning.autotuning",
    "compiled": "compiling.compiled",
    "device_array": "arrays.device_array",
    "grid": "binding.grid",
    "parameters": "binding.parameters",
    "sampling": "tuning.sampling",
    "search": "tuning.search",
    "timing": "tuning.timing",
}


class _Alias(ModuleType):
    """Loads the real module only when a pickle asks for something in it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as tools that look through `sys.modules` ask
            raise AttributeError(name)
        home = ALIASES[self.__name__.rpartition(".")[2]]
        return getattr(importlib.import_module(f"tile.runtime.{home}"), name)


def install_aliases() -> None:
    for name in (f"tile.runtime.{alias}" for alias in ALIASES):
        sys.modules[name] = _Alias(name)
