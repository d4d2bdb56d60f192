"""Compiling statements onto paths."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from tile.builtin import Inlinable
from tile.errors import TileSyntaxError, TileTypeError
from tile.frontend import operators, static
from tile.frontend.expressions import At, assign, condition, evaluate, make_closure
from tile.frontend.loops import compile_for, compile_while
from tile.frontend.merging import choose
from tile.frontend.paths import RESULT, Arrival, Exit, Path
from tile.frontend.ranges import Range
from tile.frontend.scopes import Frame, assigned_names
from tile.frontend.strings import print, to_str
from tile.ir.builder import appending_to, cursor
from tile.ir.core import Op
from tile.library.checks import all_true, assert_
from tile.library.constants import describe
from tile.library.values import Tile

OnYield = Callable[[Any], None]


class ContextManager(Inlinable):
    """A call of a `contextlib.contextmanager` function, which a `with` statement will inline."""

    def __init__(self, inline: Callable[[OnYield], None]) -> None:
        self._inline = inline
        self._home = cursor().ops
        self._was_entered = False

    def depends_on(self, ops: list[Op]) -> bool:
        return ops is self._home

    def __repr__(self) -> str:
        return "<context manager>"

    def run(self, body: OnYield) -> None:
        if self._was_entered:
            raise TileTypeError("a context manager can be entered only once")
        self._was_entered = True
        self._inline(body)


class Statements:
    """Compiles the statements of one call. A context manager's `yield` calls `on_yield`."""

    def __init__(self, frame: Frame, on_yield: OnYield | None = None) -> None:
        self.frame = frame
        self.on_yield = on_yield

    def compile(self, block: Sequence[ast.stmt], start: Path) -> None:
        path: Path | None = start
        for statement in block:
            path = path and path.onward()
            if path is None:
                return
            self.frame.variables = path.variables
            with appending_to(path.ops), At(self.frame.locate(statement)):
                self._statement(statement, path)

    def _statement(self, node: ast.stmt, path: Path) -> None:
        frame = self.frame
        match node:
            case ast.Assign():
                value = evaluate(node.value, frame)
                for target in node.targets:
                    assign(target, value, frame)
            case ast.AnnAssign():
                if node.value:
                    assign(node.target, evaluate(node.value, frame), frame)
            case ast.AugAssign():
                self._update(node)
            case ast.Expr(value=ast.Yield(value=yielded)) if self.on_yield:
                self.on_yield(yielded and evaluate(yielded, frame))
            case ast.Expr():
                evaluate(node.value, frame)
            case ast.If():
                self._if(node.test, node.body, node.orelse, path)
            case ast.For() if static.form_of(node.iter, frame.function):
                self._unrolled_for(node, path)
            case ast.For():
                self._for(node, path)
            case ast.While():
                self._while(node, path)
            case ast.With():
                self._with(node.items, node.body, path)
            case ast.Break():
                path.exit = Exit.BREAK
            case ast.Continue():
                path.exit = Exit.CONTINUE
            case ast.Return():
                self._return(node.value and evaluate(node.value, frame), path)
            case ast.FunctionDef():
                frame.variables[node.name] = make_closure(node, frame)
            case ast.Assert():
                self._assert(node)
            case ast.Raise(exc=ast.Call() as exception):
                static.run_raise(exception, frame)
            case ast.Pass():
                pass
            case _:
                raise TileSyntaxError("this statement is not supported in a kernel")

    def _update(self, node: ast.AugAssign) -> None:
        frame, op = self.frame, operators.BINARY[type(node.op)]
        if isinstance(node.target, ast.Subscript):
            container, key = evaluate(node.target.value, frame), evaluate(node.target.slice, frame)
            old = operators.get_item(container, key)
            operators.set_item(
                container, key, operators.binary(op, old, evaluate(node.value, frame))
            )
        else:
            old = evaluate(node.target, frame)
            assign(node.target, operators.binary(op, old, evaluate(node.value, frame)), frame)

    def _if(
        self, test: ast.expr, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt], path: Path
    ) -> None:
        holds = condition(test, self.frame)
        if isinstance(holds, bool):
            self.compile(then if holds else otherwise, path)
        else:
            first, second = path.fork(holds.value)
            self.compile(then, first)
            self.compile(otherwise, second)

    def _for(self, node: ast.For, path: Path) -> None:
        bounds = evaluate(node.iter, self.frame)
        if not isinstance(bounds, Range):
            raise TileTypeError(
                f"a loop must run over a range, not {describe(bounds)}",
                self.frame.locate(node.iter),
                hint="To unroll it, wrap that in `tile.static_iter(...)`."
                if isinstance(bounds, tuple | dict | str)
                else "",
            )

        def body(trip: Path, index: Tile) -> None:
            self._assign_on(trip, node.target, index)
            self.compile(node.body, trip)

        compile_for(path, _assigned_in(node), bounds, body)

    def _while(self, node: ast.While, path: Path) -> None:
        leave = ast.copy_location(ast.Break(), node.test)
        trip = ast.copy_location(ast.If(node.test, node.body, [leave]), node)
        compile_while(path, _assigned_in(node), lambda start: self.compile([trip], start))

    def _unrolled_for(self, node: ast.For, path: Path) -> None:
        assert isinstance(node.iter, ast.Call)
        with At(self.frame.locate(node.iter)):
            items = static.run_iter(node.iter, self.frame)
        for item in items:
            if onward := path.onward():
                self._assign_on(onward, node.target, item)
                self.compile(node.body, onward)

    def _assign_on(self, path: Path, target: ast.expr, value: Any) -> None:
        self.frame.variables = path.variables
        with appending_to(path.ops):
            assign(target, value, self.frame)

    def _with(self, items: list[ast.withitem], block: list[ast.stmt], path: Path) -> None:
        """Inline the manager around the block, whose jumps wait as flags until it has ended."""
        if not items:
            self.compile(block, path)
            return
        manager = evaluate(items[0].context_expr, self.frame)
        if not isinstance(manager, ContextManager):
            raise TileTypeError(
                f"`with` cannot enter {describe(manager)}",
                hint="It takes a call of a `@contextlib.contextmanager` function.",
            )
        arrivals: dict[Exit, Arrival] = {}

        def body(value: Any) -> None:
            inner = Path(path.ops, path.variables)
            if target := items[0].optional_vars:
                self._assign_on(inner, target, value)
            with appending_to(inner.ops):
                self._with(items[1:], block, inner)
            arrivals.update(inner.join())
            first, *others = (arrival.variables for arrival in arrivals.values())
            self.frame.variables = {
                name: value
                for name, value in first.items()
                if all(variables.get(name) is value for variables in others)
            }

        manager.run(body)
        path.reopen(arrivals)

    def _return(self, value: Any, path: Path) -> None:
        if self.frame.caller is None and value is not None:
            raise TileTypeError(
                f"a kernel cannot return {describe(value)}",
                hint="Store its results in an array that is passed to it.",
            )
        path.variables[RESULT] = value
        path.exit = Exit.RETURN

    def _assert(self, node: ast.Assert) -> None:
        value = evaluate(node.test, self.frame)
        holds = operators.truth(all_true(value) if isinstance(value, Tile) else value)
        message = ast.unparse(node.test)

        def explain() -> None:
            nonlocal message
            text = to_str(evaluate(node.msg, self.frame)) if node.msg else message
            if isinstance(text, str):
                message = text
            else:
                print(text)

        choose(holds, lambda: None, explain)
        if holds is not True:
            assert_(holds, message)


def _assigned_in(loop: ast.For | ast.While) -> list[str]:
    return list(dict.fromkeys(assigned_names([loop])))
