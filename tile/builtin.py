"""How the operations of the language meet the front end.

An operation is a Python function that the front end calls while it compiles a kernel. It gets
constants as they are and run-time values as proxies, checks them, and emits IR.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from tile.errors import StaticException
from tile.ir.builder import is_building
from tile.ir.core import Value

P = ParamSpec("P")
R = TypeVar("R")


class Native:
    """A class of the language. Kernels can use its public members; its methods are operations."""


class Proxy(Native):
    """What a kernel's variable holds at compile time in place of one run-time value."""

    value: Value


class Inlinable:
    """A function or context manager that was made inside a kernel."""


class Compiler(Protocol):
    """The front end, as the code that it calls sees it."""

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


active_compiler: ContextVar[Compiler] = ContextVar("active_compiler")
_permitted: ContextVar[Container[str] | None] = ContextVar("permitted", default=None)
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
        name = operation.__name__
        if not host and not is_building():
            raise RuntimeError(f"tile.{name}() can be called only inside a kernel")
        permitted = _permitted.get()
        if permitted is None:
            return function(*args, **kwargs)
        if not host and name not in permitted:
            raise StaticException(f"{name}() cannot be called at compile time")
        with permitting(None):
            return function(*args, **kwargs)

    _operations.add(operation)
    return operation


@contextmanager
def permitting(names: Container[str] | None) -> Iterator[None]:
    """Allow only the operations of these names, or with None all of them."""
    token = _permitted.set(names)
    try:
        yield
    finally:
        _permitted.reset(token)


def is_builtin(function: Callable[..., Any]) -> bool:
    return function in _operations


def call(function: Any, *args: Any) -> Any:
    """Call anything that a kernel could call. Its ops go to the region being built."""
    return active_compiler.get().call(function, args, {})
