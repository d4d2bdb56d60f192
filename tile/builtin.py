"""How the operations of the language meet the front end.

An operation is a Python function that the front end calls while it compiles a kernel. It gets
constants as they are and run-time values as proxies, checks them, and emits IR.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from tile.ir.builder import is_building

P = ParamSpec("P")
R = TypeVar("R")


class Proxy:
    """What a kernel's variable holds at compile time in place of a run-time value.

    Kernels can use its public attributes, and its methods are operations.
    """


class Compiler(Protocol):
    """What an operation can ask of the front end that called it."""

    def call(self, function: Any, *args: Any) -> Any: ...


active_compiler: ContextVar[Compiler] = ContextVar("active_compiler")
_operations: set[Callable[..., Any]] = set()


@overload
def builtin(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def builtin(*, host: bool) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def builtin(function: Callable[..., Any] | None = None, /, *, host: bool = False) -> Any:
    """Mark an operation. With `host` it may also be called outside a kernel."""
    if function is None:
        return functools.partial(builtin, host=host)

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> Any:
        if not host and not is_building():
            raise RuntimeError(f"tile.{operation.__name__}() can be called only inside a kernel")
        return function(*args, **kwargs)

    _operations.add(operation)
    return operation


def is_builtin(function: Callable[..., Any]) -> bool:
    return function in _operations


def call(function: Any, *args: Any) -> Any:
    """Call anything that a kernel could call. Its ops go to the region being built."""
    return active_compiler.get().call(function, *args)
