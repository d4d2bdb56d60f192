"""Refusing the syntax that kernels cannot use, even where it would never be reached."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from tile.errors import Location, TileSyntaxError
from tile.frontend import static
from tile.frontend.scopes import Closure

_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    ast.NamedExpr: ("`:=` expressions", "Assign on a line of its own."),
    ast.Yield: (
        "generators",
        "A context manager must have one `yield`, outside any branch or loop.",
    ),
    ast.YieldFrom: ("generators", ""),
    ast.Try: ("`try` statements", ""),
    ast.TryStar: ("`try` statements", ""),
    ast.Delete: ("`del` statements", ""),
    ast.Import: ("imports", "Import at the top of the file."),
    ast.ImportFrom: ("imports", "Import at the top of the file."),
    ast.Global: ("`global` statements", "Store results in an array."),
    ast.Nonlocal: ("`nonlocal` statements", "Return the new value."),
    ast.ClassDef: ("class definitions", "Define the class outside the kernel."),
    ast.Match: ("`match` statements", "Use `if` and `elif`."),
    ast.AsyncFunctionDef: ("`async` functions", ""),
}


def check_syntax(function: Closure, caller: Location | None, *, is_manager: bool = False) -> None:
    """Check a function, with those nested in it. `is_manager` allows it one `yield`."""
    checker = _Checker(function, caller)
    if isinstance(function.node, ast.AsyncFunctionDef):
        checker.check(function.node)
    if is_manager:
        checker.allow_one_yield()
    for statement in function.body:
        checker.check(statement)


def _straight_line(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        if isinstance(statement, ast.With):
            yield from _straight_line(statement.body)


class _Checker:
    def __init__(self, function: Closure, caller: Location | None) -> None:
        self.function = function
        self.caller = caller
        self.the_yield: ast.expr | None = None
        self.may_return = True

    def error(self, node: ast.AST, message: str, hint: str = "") -> TileSyntaxError:
        assert isinstance(node, ast.expr | ast.stmt)
        loc = self.function.file.locate(node, self.function.__name__, self.caller)
        return TileSyntaxError(message, loc, hint=hint)

    def allow_one_yield(self) -> None:
        self.may_return = False
        for statement in _straight_line(self.function.body):
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield):
                self.the_yield = statement.value
                return
        raise self.error(self.function.node, _UNSUPPORTED[ast.Yield][1].lower().rstrip("."))

    def check(self, node: ast.AST) -> None:
        match node:
            case _ if type(node) in _UNSUPPORTED and node is not self.the_yield:
                what, hint = _UNSUPPORTED[type(node)]
                raise self.error(node, f"{what} are not supported in a kernel", hint)
            case ast.FunctionDef(decorator_list=[first, *_]):
                raise self.error(first, "a function defined in a kernel cannot have a decorator")
            case ast.Return() if not self.may_return:
                raise self.error(node, "a context manager cannot `return`")
            case ast.For() | ast.comprehension() if (
                static.form_of(node.iter, self.function) is static.static_iter
            ):
                for child in ast.iter_child_nodes(node):
                    (self.check_static if child is node.iter else self.check)(child)
            case ast.FunctionDef():
                self.check(node.args)
                self.check_nested(node.body)
            case ast.AnnAssign():
                for part in filter(None, (node.target, node.value)):
                    self.check(part)
            case ast.arg():
                pass  # all that it holds is an annotation
            case ast.Raise():
                self.check_raise(node)
            case ast.Call():
                self.check_call(node)
            case _:
                self.check_children(node)

    def check_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self.check(child)

    def check_nested(self, body: list[ast.stmt]) -> None:
        outer, self.may_return = self.may_return, True
        for statement in body:
            self.check(statement)
        self.may_return = outer

    def check_raise(self, node: ast.Raise) -> None:
        form = node.exc and static.form_of(node.exc, self.function)
        if not node.exc or form is not static.static_exception or node.cause:
            raise self.error(
                node,
                "the only `raise` that a kernel can have is `raise tile.static_exception(...)`",
                "For a check at run time, use `assert`.",
            )
        self.check_static(node.exc)

    def check_call(self, node: ast.Call) -> None:
        form = static.form_of(node, self.function)
        if form in (static.static_exception, static.static_iter):
            raise self.error(node, static.misplaced(form).message)
        if form:
            self.check_static(node)
        else:
            self.check_children(node)

    def check_static(self, node: ast.AST) -> None:
        """The arguments of a compile-time form may be any Python that binds no variable."""
        assert isinstance(node, ast.Call)
        form = static.form_of(node, self.function)
        assert form is not None
        counts = (1, 2) if form is static.static_assert else (1,)
        is_plain = not node.keywords and not any(isinstance(a, ast.Starred) for a in node.args)
        if not is_plain or len(node.args) not in counts:
            expected = "a condition and perhaps a message" if len(counts) > 1 else "one expression"
            raise self.error(node, f"{form.__name__}() takes {expected}, with no keyword or star")
        for part in ast.walk(node):
            if isinstance(part, ast.NamedExpr):
                raise self.error(part, f"{form.__name__}() cannot bind a variable")
