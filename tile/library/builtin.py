"""How the operations of the language meet the front end.

An operation is a Python function that the front end calls while it compiles a kernel. It gets
constants as they are and run-time values as proxies, checks them, and emits IR.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from tile.errors import StaticException, TileTypeError, TooManyArgumentsError
from tile.ir.builder import is_building
from tile.ir.core import Op, Value
from tile.library.hints import for_call, on_the_host
from tile.library.registry import registered

P = ParamSpec("P")
R = TypeVar("R")


class Native:
    """A class of the language. Kernels can use its public members; its methods are operations."""


class Proxy(Native):
    """What a kernel's variable holds at compile time in place of one run-time value."""

    value: Value


class Opaque:
    """What stands for one of the host's objects. Its `repr` names that for messages."""


class Inlinable:
    """A function or context manager that was made inside a kernel."""

    def depends_on(self, ops: list[Op]) -> bool:
        """Whether it may hold values that `ops` compute, and so cannot leave their region."""
        raise NotImplementedError


class Compiler(Protocol):
    """The front end, as the code that it calls sees it."""

    admitted: dict[int, tuple[Any, Any]]  # by identity: a table of the host's, and what it became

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
        if not is_building():
            if not host:
                raise RuntimeError(
                    f"tile.{name}() can be called only inside a kernel{on_the_host(name)}"
                )
            return function(*args, **kwargs)
        permitted = _permitted.get()
        if permitted is None:
            return call_directly(function, args, kwargs)
        if not host and name not in permitted:
            raise StaticException(f"{name}() cannot be called at compile time")
        with permitting(None):
            return call_directly(function, args, kwargs)

    _operations.add(operation)
    if function.__module__.startswith(f"{__package__}.") and "." not in function.__qualname__:
        registered(operation)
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


def call_directly(
    callee: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: str = ""
) -> Any:
    """Let Python run `callee` on a kernel's arguments, which may not match its parameters."""
    try:
        return callee(*args, **kwargs)
    except TypeError:
        bind_arguments(name or callee.__name__, inspect.signature(callee), args, kwargs)
        raise


def bind_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        shown = [
            each.replace(annotation=each.empty, default=each.empty)
            for each in signature.parameters.values()
        ]
        hint = for_call(name, len(args), kwargs.keys() - signature.parameters.keys())
        hint = hint or f"Its parameters are {inspect.Signature(shown)}."
        kinds = [each.kind for each in shown if each.kind <= each.VAR_POSITIONAL]
        is_excess = len(args) > len(kinds) and inspect.Parameter.VAR_POSITIONAL not in kinds
        refusal = TooManyArgumentsError if is_excess else TileTypeError
        raise refusal(f"{name}(): {error}", hint=hint) from None
