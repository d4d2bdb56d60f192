"""Calls: operations run at once, and everything else is inlined."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import EnumType
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

from tile.dtypes import find_dtype
from tile.errors import Location, TileTypeError, TileValueError, UnsupportedCallError
from tile.frontend import classes, static, strings
from tile.frontend.containers import Dict, as_tuples, identities_in
from tile.frontend.functions import Choice, Direct, Partial
from tile.frontend.host import admit_defaults
from tile.frontend.limits import Budget
from tile.frontend.merging import choose
from tile.frontend.numpy_functions import numpy_meaning
from tile.frontend.objects import HostObject, target_of
from tile.frontend.operators import truth
from tile.frontend.paths import RESULT, Exit, Path
from tile.frontend.python import meaning_of
from tile.frontend.scopes import Closure, Frame, Unusable, Variables
from tile.frontend.source import capture_source, find_source
from tile.frontend.statements import ContextManager, OnYield, Statements
from tile.frontend.syntax import check_syntax
from tile.ir.builder import cursor, is_building
from tile.library.builtin import (
    Native,
    Proxy,
    bind_arguments,
    call,
    call_directly,
    is_builtin,
    permitting,
)
from tile.library.checks import ensure_elementwise
from tile.library.constants import describe, known
from tile.library.conversion import astype
from tile.library.memory.indexed import Slice
from tile.library.records.operations import form_for
from tile.records.dtypes import RecordType, find_record_dtype

F = TypeVar("F", bound=Callable[..., Any])

# The code that all functions under `@contextmanager` share.
_MANAGER_FACTORY = contextlib.contextmanager(iter).__code__


@overload
def function(func: F, /, *, host: bool = False, tile: bool = True) -> F: ...
@overload
def function(*, host: bool = False, tile: bool = True) -> Callable[[F], F]: ...
def function(func: Any = None, /, *, host: bool = False, tile: bool = True) -> Any:
    """Say who may call a function: kernels (`tile`), the host, or both.

    Kernels can call any Python function, so this is optional.
    """
    if func is None:
        return functools.partial(function, host=host, tile=tile)
    if not isinstance(func, FunctionType):
        raise TypeError(f"tile.function takes a Python function, not {func!r}")
    capture_source(func)

    @functools.wraps(func)
    def marked(*args: Any, **kwargs: Any) -> Any:
        if not host and not is_building():
            raise RuntimeError(f"{func.__name__}() can be called only inside a kernel")
        return func(*args, **kwargs)

    vars(marked)["_allowed_in_kernels"] = tile
    return marked


_MARKED_FUNCTION = function(lambda: None).__code__


class Inliner:
    """Makes the calls of one kernel."""

    def __init__(self) -> None:
        self.budget = Budget()
        self.admitted: dict[int, tuple[Any, Any]] = {}
        self._closures: dict[FunctionType, Closure] = {}

    def call(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if static.is_form(callee):
            raise static.misplaced(callee)
        match callee:
            case MethodType(__self__=Native()) if _is_member(callee):
                return _call_operation(callee, args, kwargs)
            case MethodType():
                return self.call(callee.__func__, (callee.__self__, *args), kwargs)
            case Closure():
                return self._inline(callee, args, kwargs)
            case Direct(function, name):
                return call_directly(function, args, kwargs, name)
            case Partial(function, given, keywords):
                return self.call(function, (*given, *args), {**keywords, **kwargs})
            case Choice(which, options):
                return self._call_one_of(which, options, args, kwargs)
        if method := classes.special_method(callee, "__call__"):
            return self.call(method, (callee, *args), kwargs)
        if isinstance(callee, HostObject) and hasattr(target_of(callee), "cache_info"):
            return self.call(target_of(callee).__wrapped__, args, kwargs)
        if not callable(callee):
            raise TileTypeError(f"{describe(callee)} cannot be called")
        if dtype := find_record_dtype(callee) or find_dtype(callee):
            return _call_operation(dtype, args, kwargs)
        if meaning := meaning_of(callee):
            return call_directly(meaning, args, kwargs, callee.__name__)
        if is_builtin(callee):
            return _call_operation(callee, args, kwargs)
        if meaning := numpy_meaning(callee):
            return call_directly(meaning, args, kwargs, callee.__name__)
        if isinstance(callee, FunctionType):
            return self._call_function(callee, args, kwargs)
        return _instantiate(callee, args, kwargs)

    def _call_one_of(
        self, which: Any, options: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        *others, last = options
        if not others:
            return self.call(last, args, kwargs)
        return choose(
            truth(which == len(others)),
            lambda: self.call(last, args, kwargs),
            lambda: self._call_one_of(which, others, args, kwargs),
        )

    def closure(self, function: FunctionType, *, is_manager: bool = False) -> Closure:
        if function not in self._closures:
            file, node = find_source(function)
            defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
            closure = Closure(node, file, function, None, defaults, keywords)
            check_syntax(closure, cursor().loc, is_manager=is_manager)
            if is_manager:
                return closure
            self._closures[function] = closure
        return self._closures[function]

    def run(
        self,
        function: Closure,
        variables: Variables,
        caller: Location | None,
        on_yield: OnYield | None = None,
    ) -> Any:
        """Compile a function's body at the cursor, and return its result."""
        ops = cursor().ops
        names = function.local_names
        frame = Frame(function, names, function.enclosing, variables, ops, caller, self.budget)
        path = Path(ops, variables)
        with self.budget.nested_call(), permitting(None), frame.running():
            Statements(frame, on_yield).compile(function.body, path)
            for end in path.ends(Exit.NEXT):
                end.variables[RESULT] = None
            frame.variables = path.join_as(Exit.RETURN)  # for the closures that outlive the call
        for name, loc in frame.unread.items():
            raise TileTypeError(
                f"this changes only the variable `{name}`, which is never read again",
                loc,
                hint=f"Tiles and records are values, so what `{name}` came from stays as it is. "
                "Return the new value, or assign it there.",
            )
        result = frame.variables[RESULT]
        if isinstance(result, Unusable):
            raise result.error(f"the result of {function.__name__}()")
        return result

    def _call_function(
        self, callee: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if callee.__code__ is _MARKED_FUNCTION:
            if not vars(callee)["_allowed_in_kernels"]:
                raise UnsupportedCallError(f"{callee.__name__}() is marked as only for the host")
            return self.call(vars(callee)["__wrapped__"], args, kwargs)
        if callee.__code__ is _MANAGER_FACTORY:
            generator = self.closure(vars(callee)["__wrapped__"], is_manager=True)
            variables, caller = _bind(generator, args, kwargs), cursor().loc
            return ContextManager(lambda body: self.run(generator, variables, caller, body))
        return self._inline(self.closure(callee), args, kwargs)

    def _inline(self, function: Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # The lists that it has captured may get versions, as those among its arguments may.
        lists = {name: x for name, x in function.captured()[0].items() if identities_in(x)}
        return self.run(function, lists | _bind(function, args, kwargs), cursor().loc)


def _call_operation(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Lists become tuples, unless the operation only passes its arguments on."""
    if operation not in (static.ensure_constant, strings.print, ensure_elementwise):
        args, kwargs = as_tuples(tuple(args)), {name: as_tuples(x) for name, x in kwargs.items()}
    if isinstance(operation, RecordType):
        if operation.is_complex and len(args) == 1 and not kwargs:
            return call(astype, args[0], operation)
        return call_directly(operation, args, kwargs, operation.label)
    form = form_for(operation, args, kwargs) if is_builtin(operation) else operation
    return call_directly(form, args, kwargs, operation.__name__)


def _is_member(method: MethodType) -> bool:
    """Whether a method is of its object's own class, and not one that a struct lends to a tile."""
    return getattr(type(method.__self__), method.__name__, None) is method.__func__


def _bind(function: Closure, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Variables:
    bound = bind_arguments(function.__name__, function.signature, args, kwargs)
    if not function.enclosing:  # the defaults of a nested function are the kernel's own values
        admit_defaults(bound)
    bound.apply_defaults()
    return {name: Dict(x) if type(x) is dict else x for name, x in bound.arguments.items()}


def _instantiate(cls: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(cls, EnumType):
        return call_directly(functools.partial(_enum_member, cls), args, kwargs, cls.__name__)
    if isinstance(cls, type):
        if cls is Slice:
            return call_directly(cls, args, kwargs)
        if hasattr(cls, "_fields"):  # a named tuple
            bound = bind_arguments(cls.__name__, inspect.signature(cls), args, kwargs)
            admit_defaults(bound)
            return cls(*bound.args, **bound.kwargs)
        if dataclasses.is_dataclass(cls) and not issubclass(cls, Native):
            return classes.construct(cls, *args, **kwargs)
    raise UnsupportedCallError(
        f"{cls.__name__}() cannot be called in a kernel",
        hint="It can be called on constants inside `tile.static_eval` or `tile.static_iter`.",
    )


def _enum_member(cls: EnumType, value: Any, /) -> Any:
    if isinstance(known(value), Proxy):
        raise TileTypeError(f"{cls.__name__}() needs a constant, not {describe(value)}")
    try:
        return cls(known(value))
    except ValueError as error:
        raise TileValueError(str(error)) from None
