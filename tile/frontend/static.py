"""The forms whose arguments are evaluated by ordinary Python, at compile time."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from tile.errors import (
    StaticException,
    TileError,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileSyntaxError,
    TileTypeError,
)
from tile.frontend.host import admit
from tile.frontend.limits import MAX_STATIC_ITEMS
from tile.frontend.objects import target_of
from tile.frontend.ranges import Range
from tile.frontend.scopes import Closure, Frame
from tile.library.aggregates import leaves
from tile.library.builtin import Proxy, builtin, permitting
from tile.library.constants import describe, known

T = TypeVar("T")

# The operations that compile-time code may apply to run-time values.
_PERMITTED = {
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "matmul"),
    *("negative", "positive", "abs", "minimum", "maximum", "reshape"),
    *(f"bitwise_{name}" for name in ("and", "or", "xor", "not", "lshift", "rshift")),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}


@builtin
def static_eval(expr: T, /) -> T:
    """Evaluate `expr` in ordinary Python while the kernel compiles.

    It may use any global and call any function. Tiles and arrays are seen as proxies with a
    `shape`, `dtype` and `ndim`.
    """
    raise misplaced(static_eval)


@builtin
def static_assert(condition: object, message: object = None, /) -> None:
    """Refuse to compile unless `condition` is true. Both are evaluated as by `static_eval`."""
    raise misplaced(static_assert)


@builtin(host=True)
def static_iter(iterable: Iterable[T]) -> Iterable[T]:
    """Unroll a `for` loop, or a comprehension, over up to 1000 items.

    `iterable` is evaluated as by `static_eval`.
    """
    return iterable


@builtin(host=True)
def static_exception(exc: T, /) -> T:
    """`raise static_exception(e)` fails the compilation if the compiler reaches it."""
    return exc


@builtin
def ensure_constant(value: T, /) -> T:
    """Return `value`, but refuse to compile unless it is known at compile time."""
    for leaf in leaves(value):
        if isinstance(known(leaf), Proxy):
            message = f"Static assertion failed: {describe(leaf)} is not a constant"
            raise TileStaticAssertionError(message)
    return value


_PLACES: dict[Callable[..., Any], str] = {
    static_eval: "anywhere",
    static_assert: "anywhere",
    static_iter: "as what a `for` runs over",
    static_exception: "right after `raise`",
}


def is_form(function: object) -> bool:
    return any(function is form for form in _PLACES)


def form_of(node: ast.expr, function: Closure) -> Any:
    """The compile-time form that `node` calls, going by its spelling, or None."""
    callee = function.spelled(node.func) if isinstance(node, ast.Call) else None
    return callee if is_form(callee) else None


def misplaced(form: Callable[..., Any]) -> TileSyntaxError:
    name = form.__name__
    return TileSyntaxError(
        f"{name}() must be spelled `tile.{name}(...)` or with a global name, {_PLACES[form]}"
    )


def run_eval(call: ast.Call, frame: Frame) -> Any:
    with _as_python():
        value = _evaluate(call.args[0], frame)
    return admit(frame.budget.check_group(value), "the result of static_eval", is_new=True)


def run_assert(call: ast.Call, frame: Frame) -> None:
    with _as_python():
        condition = _evaluate(call.args[0], frame)
    condition = admit(condition, "the condition")
    if not isinstance(known(condition), bool):
        raise TileTypeError(
            f"the condition of static_assert must be a constant bool, not {describe(condition)}",
            hint="For a check at run time, use `assert`." if isinstance(condition, Proxy) else "",
        )
    if not known(condition):
        with _as_python():
            message = _evaluate(call.args[1], frame) if call.args[1:] else None
            detail = "" if message is None else f": {message}"
        raise TileStaticAssertionError(f"Static assertion failed{detail}")


def run_iter(call: ast.Call, frame: Frame) -> list[Any]:
    with _as_python():
        iterable = _evaluate(call.args[0], frame)
        if not (hasattr(iterable, "__getitem__") or isinstance(iterable, Iterable)) or (
            isinstance(iterable, Proxy)
        ):
            raise TileTypeError(f"static_iter() cannot run over {describe(iterable)}")
        items = list(itertools.islice(iterable, MAX_STATIC_ITEMS + 1))
    if len(items) > MAX_STATIC_ITEMS:
        raise TileStaticEvalError(
            f"static_iter can unroll at most {MAX_STATIC_ITEMS} items, and this has more",
            hint="Loop over `range` without it.",
        )
    frame.budget.spend(len(items))
    try:
        return [admit(item, f"item {i} of static_iter") for i, item in enumerate(items)]
    except TileTypeError as error:
        raise TileStaticEvalError(error.message, hint=error.hint) from None


def run_raise(call: ast.Call, frame: Frame) -> NoReturn:
    with _as_python():
        raise _evaluate(call.args[0], frame)


@contextmanager
def _as_python() -> Iterator[None]:
    try:
        with permitting(_PERMITTED):
            yield
    except TileError:
        raise
    except Exception as error:
        message = f"{type(error).__name__} was raised at compile time: {error}"
        raise StaticException(message) from error


class _Namespace(dict[str, Any]):
    """The names that a kernel sees, as globals, so that comprehensions and lambdas see them too."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def __missing__(self, name: str) -> Any:
        if self.frame.owner(name):
            value = self.frame.read(name)
            if isinstance(value, Range) and (constant := value.constant()) is not None:
                return constant
            return target_of(value)
        try:
            return self.frame.function.host_value(name)
        except TileSyntaxError:
            raise KeyError(name) from None


def _evaluate(node: ast.expr, frame: Frame) -> Any:
    frame.budget.spend()
    return eval(frame.function.file.compile_expression(node), _Namespace(frame))
