"""Refusing the syntax that kernels cannot use, even where it would never be reached."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from tile.errors import Location, TileSyntaxError
from tile.frontend import static
from tile.frontend.scopes import Closure
from tile.library.printing import parse_spec

_USE_A_TUPLE = "Write a tuple, such as `(4, 4)`."
_USE_A_COMPREHENSION = "Write `tuple(... for item in tile.static_iter(...))`."

_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    ast.List: ("lists", _USE_A_TUPLE),
    ast.Set: ("sets", _USE_A_TUPLE),
    ast.Dict: ("dict displays", "Group values in a tuple or a frozen dataclass."),
    ast.ListComp: ("list comprehensions", _USE_A_COMPREHENSION),
    ast.SetComp: ("set comprehensions", _USE_A_COMPREHENSION),
    ast.DictComp: ("dict comprehensions", _USE_A_COMPREHENSION),
    ast.GeneratorExp: ("generators outside `tuple(...)`", _USE_A_COMPREHENSION),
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
        self.is_unrolled = False  # the nearest loop is over `static_iter`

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
            case ast.List(ctx=ast.Store()):
                self.check_children(node)
            case _ if type(node) in _UNSUPPORTED and node is not self.the_yield:
                what, hint = _UNSUPPORTED[type(node)]
                raise self.error(node, f"{what} are not supported in a kernel", hint)
            case ast.Starred(ctx=ast.Store()):
                raise self.error(
                    node, "a starred name cannot be assigned in a kernel", "Use a slice."
                )
            case ast.Attribute(ctx=ast.Store()):
                hint = "Values are immutable. `dataclasses.replace` makes a changed copy."
                raise self.error(node, "an attribute cannot be assigned in a kernel", hint)
            case ast.For(orelse=[first, *_]) | ast.While(orelse=[first, *_]):
                raise self.error(first, "`else` on a loop is not supported in a kernel")
            case ast.FunctionDef(decorator_list=[first, *_]):
                raise self.error(first, "a function defined in a kernel cannot have a decorator")
            case ast.Break() | ast.Continue() | ast.Return() if self.is_unrolled:
                message = f"`{type(node).__name__.lower()}` cannot leave a loop over static_iter"
                raise self.error(node, message, "Put the rest of the body under an `if`.")
            case ast.Return() if not self.may_return:
                raise self.error(node, "a context manager cannot `return`")
            case ast.For():
                self.check(node.target)
                self.check_nested(node.body, self.check_iterable(node.iter), self.may_return)
            case ast.While():
                self.check(node.test)
                self.check_nested(node.body, False, self.may_return)
            case ast.FunctionDef():
                self.check(node.args)
                self.check_nested(node.body, False, True)
            case ast.AnnAssign():
                for part in filter(None, (node.target, node.value)):
                    self.check(part)
            case ast.arg():
                pass  # all that it holds is an annotation
            case ast.Raise():
                self.check_raise(node)
            case ast.Call():
                self.check_call(node)
            case ast.FormattedValue():
                self.check_field(node)
            case _:
                self.check_children(node)

    def check_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self.check(child)

    def check_nested(self, body: list[ast.stmt], is_unrolled: bool, may_return: bool) -> None:
        outer = self.is_unrolled, self.may_return
        self.is_unrolled, self.may_return = is_unrolled, may_return
        for statement in body:
            self.check(statement)
        self.is_unrolled, self.may_return = outer

    def check_iterable(self, node: ast.expr) -> bool:
        """Check what a loop runs over, and tell whether it is a `static_iter`."""
        if static.form_of(node, self.function) is static.static_iter:
            self.check_static(node)
            return True
        self.check(node)
        return False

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
        match node:
            case _ if form in (static.static_eval, static.static_assert):
                self.check_static(node)
            case _ if form:
                raise self.error(node, static.misplaced(form).message)
            case ast.Call(args=[ast.GeneratorExp() as items], keywords=[]) if (
                self.function.spelled(node.func) is tuple
            ):
                self.check(items.elt)
                for clause in items.generators:
                    if not self.check_iterable(clause.iter):
                        message = "a comprehension in a kernel must run over static_iter"
                        raise self.error(clause.iter, message, _USE_A_COMPREHENSION)
                    for part in (clause.target, *clause.ifs):
                        self.check(part)
            case _:
                self.check_children(node)

    def check_static(self, node: ast.expr) -> None:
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

    def check_field(self, node: ast.FormattedValue) -> None:
        if node.conversion != -1:
            raise self.error(node, f"`!{chr(node.conversion)}` is not supported in a kernel")
        try:
            parse_spec(format_spec(node))
        except TileSyntaxError as error:
            raise self.error(node, error.message, error.hint) from None
        self.check(node.value)


def format_spec(node: ast.FormattedValue) -> str:
    """What follows the colon in a field of an f-string."""
    parts = node.format_spec.values if isinstance(node.format_spec, ast.JoinedStr) else []
    texts = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
    if len(texts) < len(parts):
        raise TileSyntaxError("a format in a kernel must be written out, not computed")
    return "".join(texts)
