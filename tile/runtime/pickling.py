"""Kernels for other processes: by name if they can import it, else by value, with its source."""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import pkgutil
from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING, Any

from tile.runtime.definition import Definition

if TYPE_CHECKING:
    from tile.runtime.kernel import kernel


def reduce_kernel(original: Definition, cls: type[kernel]) -> tuple[Any, ...]:
    function = original.function
    name = f"{function.__module__}:{function.__qualname__}"
    options = original.hints, original.rules
    is_importable = _function_named(name) is function
    if is_importable and function.__module__ != "__main__":
        return _by_name, (cls, name, *options)
    try:
        import cloudpickle
    except ImportError:
        if is_importable:  # multiprocessing runs the main script again in its workers
            return _by_name, (cls, name, *options)
        raise pickle.PicklingError(
            f"the kernel `{function.__qualname__}` is not at the top level of a module; move it "
            "there, or install cloudpickle"
        ) from None

    sources: dict[str, list[str]] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, CodeType):
                return super().reducer_override(value)
            sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # which keeps the file's name

    parts = io.BytesIO()
    Pickler(parts).dump((function, *options))
    return _by_value, (cls, parts.getvalue(), pickle.dumps(sources))


def _function_named(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
    return getattr(found, "_pyfunc", found)


def _by_name(cls: type[kernel], name: str, hints: dict[str, Any], rules: dict[str, Any]) -> kernel:
    found = pkgutil.resolve_name(name)
    if isinstance(found, cls) and found.definition.hints == hints:
        return found
    return cls.from_definition(Definition(getattr(found, "_pyfunc", found), hints, rules))


@lru_cache(maxsize=256)  # a worker gets the same kernel with every task
def _by_value(cls: type[kernel], parts: bytes, sources: bytes) -> kernel:
    for file, lines in pickle.loads(sources).items():
        if lines and linecache.getlines(file) != lines:
            # With no time of modification, linecache keeps the entry whatever is on disk.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return cls.from_definition(Definition(*pickle.loads(parts)))
