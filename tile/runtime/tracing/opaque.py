"""Host functions that a tracer records as one operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import FunctionType
from typing import Any, TypeVar, cast

from tile.interop.results import items_of
from tile.interop.tracing import (
    is_symbolic,
    is_traced,
    is_tracing,
    require_graphs,
    traceable,
    under_dynamo,
)
from tile.runtime.binding.watching import watch
from tile.runtime.tracing.recording import has_traced
from tile.runtime.tracing.templates import leaves

F = TypeVar("F", bound=Callable[..., Any])


def opaque(result: Callable[..., Any]) -> Callable[[F], F]:
    """Have `torch.compile` run a host function as it is, as one operation of the graph.

    That suits one that plans its launches from sizes or addresses, since any size then shares one
    graph. `result` takes the same arguments, as tensors with no data, and launches nothing. It
    returns an empty tensor like the function's new one, or else the one argument that is written.
    For a tuple of new tensors, it returns such a tuple; both may have None after the first.
    """

    def decorate(function: F) -> F:
        if isinstance(function, FunctionType):
            traceable(function)  # Dynamo never starts in it

        @traceable
        @wraps(function)
        def whole(*args: Any, **kwargs: Any) -> Any:
            if under_dynamo():
                return _trace_whole(whole, args, kwargs)
            if is_tracing() and has_traced((args, kwargs)):
                return _record(function, result, args, kwargs)
            return function(*args, **kwargs)

        vars(whole)["_tile_opaque"] = whole, _trace_whole
        return cast(F, whole)

    return decorate


@traceable
def _trace_whole(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    if not under_dynamo():  # after a graph break
        return function(*args, **kwargs)
    require_graphs()
    from tile.runtime.tracing.dynamo import in_graph

    return in_graph(function, *args, **kwargs)


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def _record(function: Any, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from tile.runtime.tracing import operators

    like, call = result(*args, **kwargs), (function, args, kwargs)
    items = [x for x in items_of(like) if x is not None]
    if not items or not all(map(is_traced, items)):
        raise TypeError(f"PyTorch can trace {function.__name__}() only if its result is a tensor")
    constants = [x for x in leaves((args, kwargs)) if not is_traced(x) and not is_symbolic(x)]
    operators.depend_on((function, result, constants), watch((result, constants)))
    if not any(x is each for x in items for each in leaves(call)):
        return operators.record_result(function.__name__, _apply, call, like)
    if isinstance(like, tuple):
        raise TypeError(
            f"PyTorch cannot trace {function.__name__}() when it returns an argument in a tuple"
        )
    operators.record_writes(function.__name__, _apply, call, [like], "")
    return like
