"""Functions being inlined, and what the names in them mean."""

from __future__ import annotations

import ast
import builtins
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from inspect import Parameter, Signature
from types import FunctionType, ModuleType
from typing import Any

from tile.errors import Location, TileSyntaxError, TileTypeError
from tile.frontend.containers import OF_THE_HOST, Container
from tile.frontend.host import admit
from tile.frontend.limits import Budget
from tile.frontend.source import FunctionNode, SourceFile
from tile.ir.builder import cursor
from tile.ir.core import Op, Values
from tile.library.aggregates import STATIC, Group, Parts, leaves, split
from tile.library.builtin import Inlinable, Proxy, active_compiler

Variables = dict[str, Any]

_MISSING = object()
_NESTED_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


def here() -> Location:
    """The place in the source that is being compiled."""
    loc = cursor().loc
    assert loc is not None
    return loc


class Unusable:
    """What a variable holds when it has no one type. That is an error only if it is read."""

    def __init__(self, reason: str, hint: str = "", unknowns: Values = ()) -> None:
        self.reason, self.hint = reason, hint
        self.unknowns = unknowns  # it would have one if these were constants

    def error(self, subject: str) -> TileTypeError:
        error = TileTypeError(f"{subject} {self.reason}", hint=self.hint)
        error.unknowns = self.unknowns
        return error


@dataclass(frozen=True)
class ForClosures:
    """A variable that only one side of a branch sets, for a function that the same side makes."""

    value: Any
    reason: str = field(metadata=STATIC)


def assigned_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The names that `nodes` bind in their own scope, in source order and with repeats."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, _NESTED_SCOPES):
            yield from assigned_names(ast.iter_child_nodes(node))


_NEVER_SET = Unusable("is read before it is assigned")


@lru_cache(maxsize=1024)
def _names_in(function: FunctionNode) -> frozenset[str]:
    return frozenset(each.id for each in ast.walk(function) if isinstance(each, ast.Name))


@lru_cache(maxsize=1024)
def _names_assigned_in(function: FunctionNode) -> frozenset[str]:
    body = [function.body] if isinstance(function, ast.Lambda) else function.body
    return frozenset(assigned_names(body))


def _used_beyond_themselves(node: ast.AST) -> set[str]:
    """The names in `node`, but for `t` in an assignment such as `t[i] = t[i - 1]`."""
    if isinstance(node, ast.Name):
        return {node.id}
    used = set().union(*map(_used_beyond_themselves, ast.iter_child_nodes(node)))
    if isinstance(node, ast.Assign | ast.AugAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            used -= {root_name(each) for each in parts}
    return used


def _end(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0


def root_name(target: ast.expr) -> str | None:
    """The variable that an assignment to `target` changes: `p` for `p.pos[0]`."""
    while isinstance(target, ast.Subscript | ast.Attribute):
        target = target.value
    return target.id if isinstance(target, ast.Name) else None


def names_used_by_functions(value: Any) -> set[str]:
    used = set(_names_in(value.node)) if isinstance(value, Closure) else set()
    parts = (
        None if isinstance(value, Container) and OF_THE_HOST in value.identities else split(value)
    )
    return used.union(*map(names_used_by_functions, parts.items if parts else ()))


class Closure(Inlinable, Group):
    """A function that can be inlined: a Python function, or a `def` or `lambda` within one."""

    def __init__(
        self,
        node: FunctionNode,
        file: SourceFile,
        host: FunctionType,  # the outermost function around it, which Python has compiled
        enclosing: Frame | None,
        defaults: Sequence[Any],
        keyword_defaults: dict[str, Any],
    ) -> None:
        self.node, self.file, self.host, self.enclosing = node, file, host, enclosing
        self.__name__: str = getattr(node, "name", "<lambda>")
        self.defaults = tuple(defaults), keyword_defaults
        self.signature = _signature(node.args, list(defaults), keyword_defaults)
        self._homes = [frame.home for frame in enclosing.outwards()] if enclosing else []
        if any(isinstance(leaf, Proxy) for leaf in leaves(self.defaults)):
            self._homes.append(cursor().ops)

    @cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @cached_property
    def local_names(self) -> frozenset[str]:
        return frozenset([*self.signature.parameters, *_names_assigned_in(self.node)])

    @cached_property
    def borrowed_names(self) -> frozenset[str]:
        """Those whose values something else holds too: parameters, and the targets of loops."""
        loops = [each for each in ast.walk(self.node) if isinstance(each, ast.For | ast.While)]
        targets = assigned_names(each.target for each in loops if isinstance(each, ast.For))
        # A later trip of a loop may read what the last lines of this one change.
        read_again = {name for loop in loops for name in _used_beyond_themselves(loop)}
        return frozenset(self.signature.parameters.keys() - read_again | set(targets))

    def loses(self, name: str, update: ast.AugAssign) -> bool:
        """Whether `name` is borrowed, and no line that might run after `update` reads it."""

        def may_read(node: ast.AST) -> bool:
            if isinstance(node, ast.Name):
                is_later = (node.lineno, node.col_offset) >= _end(update)
                return node.id == name and is_later and isinstance(node.ctx, ast.Load)
            if isinstance(node, ast.FunctionDef | ast.Lambda) and node is not self.node:
                return name in _names_in(node)
            if isinstance(node, ast.For | ast.While) and node.lineno <= update.lineno:
                is_afresh = isinstance(node, ast.For) and name in assigned_names([node.target])
                goes_round = _end(update) <= _end(node) and not is_afresh
                if goes_round and name in _used_beyond_themselves(node):
                    return True
            return any(map(may_read, ast.iter_child_nodes(node)))

        return name in self.borrowed_names and not may_read(self.node)

    def captured(self) -> tuple[Variables, Frame | None]:
        """The variables that it uses of calls that have returned, and the first that has not."""
        variables: Variables = {}
        frame = self.enclosing
        while frame and not frame.is_running:
            own = frame.local_names | frame.variables.keys()
            for name in sorted(_names_in(self.node) & own - self.local_names):
                variables.setdefault(name, frame.variables.get(name, _NEVER_SET))
            frame = frame.enclosing
        return variables, frame

    def parts(self) -> Parts | None:
        """It is a group of what it has captured, so that branches and loops can carry it."""
        variables, running = self.captured()
        names = tuple(name for name, x in variables.items() if not isinstance(x, Unusable))
        if self._captures_itself(variables):
            return None

        def rebuild(items: Sequence[Any]) -> Closure:
            enclosing = running
            if variables:
                assert self.enclosing is not None
                enclosing = replace(
                    self.enclosing,
                    local_names=frozenset(variables),
                    enclosing=running,
                    variables=variables | dict(zip(names, items[1:], strict=True)),
                    home=cursor().ops,
                )
            return Closure(self.node, self.file, self.host, enclosing, *items[0])

        items = [self.defaults, *(variables[name] for name in names)]
        return Parts((self.node, self.host, running, names), items, rebuild)

    def _captures_itself(self, variables: Variables) -> bool:
        pending, seen = list(variables.values()), set()
        while pending:
            if (value := pending.pop()) is self:
                return True
            if isinstance(value, Closure):
                pending += () if value in seen else value.captured()[0].values()
                seen.add(value)
            elif parts := split(value):
                pending += parts.items
        return False

    def host_value(self, name: str, default: object = _MISSING) -> Any:
        """What a name that is not local means to Python."""
        cells = dict(zip(self.host.__code__.co_freevars, self.host.__closure__ or (), strict=True))
        with contextlib.suppress(KeyError, ValueError):  # the latter is from an empty cell
            return cells[name].cell_contents if name in cells else self.host.__globals__[name]
        value = vars(builtins).get(name, default)
        if value is _MISSING:
            raise TileSyntaxError(f"the name `{name}` is not defined")
        return value

    def spelled(self, node: ast.expr) -> object:
        """What a global name, or a path through modules from one, refers to. Otherwise None."""
        if isinstance(node, ast.Name) and node.id not in self.local_names:
            return self.host_value(node.id, None)
        if isinstance(node, ast.Attribute):
            module = self.spelled(node.value)
            return vars(module).get(node.attr) if isinstance(module, ModuleType) else None
        return None

    def depends_on(self, ops: list[Op]) -> bool:
        return any(home is ops for home in self._homes)

    def __repr__(self) -> str:
        return f"<function from line {self.node.lineno}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return active_compiler.get().call(self, args, kwargs)


@dataclass(eq=False)
class Frame:
    """One inlined call, or one comprehension within it."""

    function: Closure
    local_names: frozenset[str]
    enclosing: Frame | None
    variables: Variables  # on the path that is being compiled
    home: list[Op]  # where its code starts
    caller: Location | None
    budget: Budget
    ops: list[Op] | None = None  # of that path
    is_running: bool = False
    # The borrowed names that were changed as if in place and have not been read since, and where.
    unread: dict[str, Location] = field(default_factory=dict)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        frames = _running.get(None) or []
        token, self.is_running = _running.set(frames), True
        frames.append(self)
        try:
            yield
        finally:
            frames.pop()
            self.is_running = False
            _running.reset(token)

    def comprehension(self, names: frozenset[str]) -> Frame:
        """The scope of a comprehension that starts at the cursor and binds `names`."""
        ops = cursor().ops
        return Frame(self.function, names, self, {}, ops, self.caller, self.budget, ops)

    def outwards(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.enclosing

    def locate(self, node: ast.expr | ast.stmt) -> Location:
        return self.function.file.locate(node, self.function.__name__, self.caller)

    def owner(self, name: str) -> Frame | None:
        owners = (x for x in self.outwards() if name in x.local_names or name in x.variables)
        return next(owners, None)

    def read(self, name: str) -> Any:
        owner = self.owner(name)
        if owner is None:
            return admit(self.function.host_value(name), f"`{name}`")
        if name not in owner.variables:
            raise TileSyntaxError(f"`{name}` is read before it is assigned")
        owner.unread.pop(name, None)
        value = owner.variables[name]
        if isinstance(value, ForClosures):
            hint = "Give it a value before the `if`, or in both branches."
            value = Unusable(value.reason, hint) if owner.function is self.function else value.value
        if isinstance(value, Unusable):
            raise value.error(f"`{name}`")
        return value


_running: ContextVar[list[Frame]] = ContextVar("running")


def running_frames() -> list[Frame]:
    """From the kernel's own to the innermost."""
    return _running.get()


def _signature(spec: ast.arguments, defaults: list[Any], by_keyword: dict[str, Any]) -> Signature:
    positional = [each.arg for each in spec.posonlyargs + spec.args]
    default_of = dict(zip(reversed(positional), reversed(defaults), strict=False)) | by_keyword
    groups = {
        Parameter.POSITIONAL_ONLY: spec.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: spec.args,
        Parameter.VAR_POSITIONAL: [spec.vararg] if spec.vararg else [],
        Parameter.KEYWORD_ONLY: spec.kwonlyargs,
        Parameter.VAR_KEYWORD: [spec.kwarg] if spec.kwarg else [],
    }
    return Signature(
        [
            Parameter(each.arg, kind, default=default_of.get(each.arg, Parameter.empty))
            for kind, group in groups.items()
            for each in group
        ]
    )
