"""Kernels for other processes: by name if they can import it, else by value, with its source."""

from __future__ import annotations

import io
import linecache
import pickle
import pkgutil
from types import FunctionType
from typing import Any

from tile.runtime.kernel import kernel


def reduce_kernel(original: kernel) -> tuple[Any, ...]:
    function = original._pyfunc
    name = f"{function.__module__}:{function.__qualname__}"
    options = original._hints, original._rules
    is_importable = _function_named(name) is function
    if is_importable and function.__module__ != "__main__":
        return _by_name, (name, *options)
    try:
        import cloudpickle
    except ImportError:
        if is_importable:  # multiprocessing runs the main script again in its workers
            return _by_name, (name, *options)
        raise pickle.PicklingError(
            f"{original} is not at the top level of a module; move it there, or install cloudpickle"
        ) from None

    sources: dict[str, list[str]] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if isinstance(value, FunctionType) and reduced is not NotImplemented:
                file = value.__code__.co_filename
                sources[file] = linecache.getlines(file)
            return reduced

    stream = io.BytesIO()
    Pickler(stream).dump(function)
    return _by_value, (stream.getvalue(), sources, *options)


def _function_named(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
    return getattr(found, "_pyfunc", found)


def _by_name(name: str, hints: dict[str, Any], rules: dict[str, Any]) -> kernel:
    found = pkgutil.resolve_name(name)
    if isinstance(found, kernel) and found._hints == hints:
        return found
    return kernel._restore(getattr(found, "_pyfunc", found), hints, rules)


def _by_value(
    function: bytes, sources: dict[str, list[str]], hints: dict[str, Any], rules: dict[str, Any]
) -> kernel:
    for file, lines in sources.items():
        if lines and linecache.getlines(file) != lines:
            # With no time of modification, linecache keeps the entry whatever is on disk.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return kernel._restore(pickle.loads(function), hints, rules)
