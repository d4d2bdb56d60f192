"""Compiling statements onto paths."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tile.dtypes import Kind
from tile.errors import EmptySliceError, TileSyntaxError, TileTypeError
from tile.frontend import operators, static
from tile.frontend.expressions import At, assign, condition, evaluate, make_closure, place_of
from tile.frontend.iteration import walk_of
from tile.frontend.limits import MAX_STATIC_ITEMS
from tile.frontend.loops import compile_for, compile_while
from tile.frontend.merging import choose
from tile.frontend.paths import RESULT, Arrival, Exit, Path
from tile.frontend.places import Place, update, update_part
from tile.frontend.ranges import Range, make_range
from tile.frontend.scopes import Frame, assigned_names, here
from tile.frontend.sequences import is_run_time
from tile.frontend.strings import print, to_str
from tile.frontend.unrolling import MAX_TRIPS, unrolling
from tile.ir.builder import appending_to, cursor
from tile.ir.core import Op
from tile.library.builtin import Inlinable
from tile.library.checks import all_true, assert_
from tile.library.constants import describe
from tile.library.records.tiles import RecordTile, is_complex
from tile.library.subscripts import selects_nothing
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
            self.frame.variables, self.frame.ops = path.variables, path.ops
            with appending_to(path.ops), At(self.frame.locate(statement)):
                self._statement(statement, path)

    def _statement(self, node: ast.stmt, path: Path) -> None:
        frame = self.frame
        match node:
            case ast.Assign():
                with self._unless_empty(node.targets):
                    value = evaluate(node.value, frame)
                    for target in node.targets:
                        assign(target, value, frame)
            case ast.AnnAssign():
                if node.value:
                    assign(node.target, evaluate(node.value, frame), frame)
            case ast.AugAssign():
                with self._unless_empty([node.target]):
                    self._update(node)
            case ast.Expr(value=ast.Yield(value=yielded)) if self.on_yield:
                self.on_yield(yielded and evaluate(yielded, frame))
            case ast.Expr():
                evaluate(node.value, frame)
            case ast.If():
                self._if(node.test, node.body, node.orelse, path)
            case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                self.compile(_without_else(node), path)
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

    @contextmanager
    def _unless_empty(self, targets: Sequence[ast.expr]) -> Iterator[None]:
        """No tile is empty, but an assignment to an empty part has no need of its value."""

        def is_empty(target: ast.expr) -> bool:
            if not isinstance(target, ast.Subscript):
                return False
            owner, key = evaluate(target.value, self.frame), evaluate(target.slice, self.frame)
            is_part = isinstance(owner, Tile | RecordTile) and not isinstance(key, str)
            return is_part and selects_nothing(owner.shape, key)

        try:
            yield
        except EmptySliceError:
            if not all(map(is_empty, targets)):
                raise

    def _update(self, node: ast.AugAssign) -> None:
        frame, target, op = self.frame, node.target, operators.BINARY[type(node.op)]
        if isinstance(target, ast.Subscript):
            owner, key = place_of(target.value, frame), evaluate(target.slice, frame)
            if isinstance(owner.value, Tile) or (
                is_complex(owner.value) and not isinstance(key, str)
            ):
                update_part(owner, key, op, evaluate(node.value, frame))
                return
            place = Place(
                owner.item(key).value, lambda new: owner.set_item(key, new), is_run_time(key)
            )
        elif isinstance(target, ast.Attribute):
            place = place_of(target, frame)
        else:
            place = Place(evaluate(target, frame), lambda new: assign(target, new, frame))
        update(place, op, evaluate(node.value, frame))
        is_tile = isinstance(place.value, Tile | RecordTile) and place.value.shape
        # Offsets are often advanced once more than they are read.
        is_data = is_tile and not (
            isinstance(place.value, Tile) and place.value.dtype.kind in Kind.INTEGER
        )
        if is_data and isinstance(target, ast.Name) and frame.function.loses(target.id, node):
            frame.unread[target.id] = here()  # NumPy would have changed the original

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
        source, is_chosen = evaluate(node.iter, self.frame), unrolling.get().is_chosen()
        if isinstance(source, Range) and not (is_chosen and source.constant() is not None):
            self._loop(node, path, source, lambda index: index)
            return
        with At(self.frame.locate(node.iter)):
            walk = walk_of(source)
        count = walk.length
        if not isinstance(count, int) or not (
            count <= (MAX_STATIC_ITEMS if walk.unrolls else MAX_TRIPS * is_chosen)
        ):
            self._loop(node, path, make_range(count), walk.item)
            return
        for index in range(count):
            if trip := self._next_trip(path):
                self._start_trip(trip, node, partial(walk.item, index))
        _end_unrolled(path)

    def _loop(self, node: ast.For, path: Path, bounds: Range, item: Callable[[Tile], Any]) -> None:
        def body(trip: Path, index: Tile) -> None:
            self._start_trip(trip, node, partial(item, index))

        compile_for(path, _changed_in(node, path), bounds, body)

    def _start_trip(self, trip: Path, node: ast.For, item: Callable[[], Any]) -> None:
        self._assign_on(trip, node.target, item)
        self.compile(node.body, trip)

    def _next_trip(self, loop: Path) -> Path | None:
        """Where the next trip of an unrolled loop goes."""
        self.frame.budget.spend()
        for end in loop.ends(Exit.CONTINUE):
            end.exit = Exit.NEXT
        if any(loop.ends(Exit.BREAK, Exit.RETURN)) and any(loop.ends(Exit.NEXT)):
            loop.reopen(loop.join())  # or each trip would be nested in the one before
        return loop.onward()

    def _while(self, node: ast.While, path: Path) -> None:
        leave = ast.copy_location(ast.Break(), node.test)
        trip = ast.copy_location(ast.If(node.test, node.body, [leave]), node)
        rest: Path | None = path
        for _ in range(MAX_TRIPS + 1 if unrolling.get().is_chosen() else 0):
            if rest and not any(path.ends(Exit.BREAK)):  # a run-time `break` ends the unrolling
                self.compile([trip], rest)
                rest = self._next_trip(path)
        if rest:
            with appending_to(rest.ops):
                compile_while(rest, _changed_in(node, rest), partial(self.compile, [trip]))
        _end_unrolled(path)

    def _assign_on(self, path: Path, target: ast.expr, value: Callable[[], Any]) -> None:
        self.frame.variables, self.frame.ops = path.variables, path.ops
        with appending_to(path.ops):
            assign(target, value(), self.frame)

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
        shared: dict[str, Any] = {}

        def body(value: Any) -> None:
            inner = Path(path.ops, path.variables)
            if target := items[0].optional_vars:
                self._assign_on(inner, target, lambda: value)
            with appending_to(inner.ops):
                self._with(items[1:], block, inner)
            arrivals.update(inner.join())
            first, *others = (arrival.variables for arrival in arrivals.values())
            self.frame.variables = {
                name: value
                for name, value in first.items()
                if all(variables.get(name) is value for variables in others)
            }
            self.frame.ops = path.ops
            shared.update(self.frame.variables)

        manager.run(body)
        changed = {name: x for name, x in self.frame.variables.items() if x is not shared.get(name)}
        for arrival in arrivals.values():  # the manager may have changed a list on its way out
            arrival.variables.update(changed)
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


def _end_unrolled(loop: Path) -> None:
    for end in loop.ends(Exit.BREAK, Exit.CONTINUE):
        end.exit = Exit.NEXT


def _changed_in(loop: ast.For | ast.While, path: Path) -> list[str]:
    """The variables that a loop assigns, or assigns items of. It finds any others by itself."""
    names = list(assigned_names([loop]))
    for node in ast.walk(loop):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            value = path.variables.get(node.id) if isinstance(node, ast.Name) else None
            if isinstance(node, ast.Name) and isinstance(value, Tile | RecordTile):
                names.append(node.id)
    return list(dict.fromkeys(names))


def _without_else(loop: ast.For | ast.While) -> list[ast.stmt]:
    """A flag that each `break` clears stands in for the `else`."""
    flag = f"<finished {loop.lineno}>"

    def setting(value: bool) -> ast.stmt:
        return ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value))

    def marked(block: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in map(copy.copy, block):
            if isinstance(statement, ast.Break):
                yield setting(False)
            if isinstance(statement, ast.If | ast.With):
                statement.body = list(marked(statement.body))
            if isinstance(statement, ast.If | ast.For | ast.While):
                statement.orelse = list(marked(statement.orelse))
            yield statement

    plain = copy.copy(loop)
    plain.body, plain.orelse = list(marked(loop.body)), []
    block = [setting(True), plain, ast.If(ast.Name(flag, ast.Load()), loop.orelse, [])]
    return [ast.fix_missing_locations(ast.copy_location(each, loop)) for each in block]
