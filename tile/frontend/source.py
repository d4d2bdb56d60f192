"""Finding the source of a Python function, as it was when Python compiled it."""

from __future__ import annotations
import __future__

import ast
import contextlib
import inspect
import linecache
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType

from tile.errors import Location, TileSyntaxError

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IMPORT_TIME = time.time()
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag


@dataclass(eq=False)
class SourceFile:
    """One version of a file or of a notebook cell."""

    name: str
    lines: list[str]
    is_recent: bool  # written while this process ran, so perhaps after it was imported
    _codes: dict[int, set[CodeType]] = field(default_factory=dict)  # by the compiler's flags
    _expressions: set[CodeType] = field(default_factory=set)

    @cached_property
    def functions(self) -> dict[int, list[FunctionNode]]:
        """Its functions by their first line, which is that of the first decorator."""
        found = defaultdict(list)
        for node in ast.walk(ast.parse("".join(self.lines), self.name)):
            if isinstance(node, FunctionNode):
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
                found[first].append(node)
        return found

    def holds(self, code: CodeType) -> bool:
        """Whether this text compiles to `code`."""
        flags = code.co_flags & _POSTPONED_ANNOTATIONS  # `exec` inherits it from its caller
        if flags not in self._codes:
            self._codes[flags] = self._compile_module(flags)
        return code in self._codes[flags] or code in self._expressions

    def compile_expression(self, node: ast.expr) -> CodeType:
        """The code of one of its expressions on its own. It then holds the lambdas in that too."""
        code = compile(ast.Expression(node), self.name, "eval", dont_inherit=True)
        self._expressions.update(_nested_codes(code))
        return code

    def _compile_module(self, flags: int) -> set[CodeType]:
        try:
            with warnings.catch_warnings(action="ignore"):  # Python has given them once already
                module = compile("".join(self.lines), self.name, "exec", flags, dont_inherit=True)
        except SyntaxError:
            return set()
        return set(_nested_codes(module))

    def locate(self, node: ast.expr | ast.stmt, function: str, caller: Location | None) -> Location:
        text = self.lines[node.lineno - 1].rstrip()
        start = node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():  # the parser counts bytes
            start = len(text.encode()[:start].decode())
            end = len(text.encode()[:end].decode())
        return Location(self.name, function, node.lineno, start, end or len(text), caller, text)


_versions: dict[str, list[SourceFile]] = defaultdict(list)


def capture_source(function: FunctionType) -> None:
    """Keep the source of a function and of those that it names, in case the files change."""
    pending, seen = [function], {function}
    while pending:
        current = pending.pop()
        _capture_file(current)
        for name in current.__code__.co_names:
            callee = current.__globals__.get(name)
            if isinstance(callee, FunctionType) and callee not in seen:
                seen.add(callee)
                pending.append(callee)


def find_source(function: FunctionType) -> tuple[SourceFile, FunctionNode]:
    code = function.__code__
    _capture_file(function)
    versions = _versions[code.co_filename]
    if not versions:  # cloudpickle drops the file's name, but its kernel has brought the text
        versions = [each for file in list(_versions.values()) for each in file if each.holds(code)]
    if not versions:
        raise TileSyntaxError(
            f"Python did not keep the source of `{function.__name__}`, so it cannot be compiled",
            hint="Define it in a file, a notebook cell or IPython, or the REPL of Python 3.13 or "
            "later. For generated code, write the text to a file and import that.",
        )
    if len(versions) > 1 or versions[0].is_recent:
        # An import hook, such as pytest's, changes the code: then trust what predates us.
        exact = [version for version in versions if version.holds(code)]
        versions = exact or [version for version in reversed(versions) if not version.is_recent]
    for version in versions:
        with contextlib.suppress(SyntaxError):
            nodes = [n for n in version.functions[code.co_firstlineno] if _defines(n, code)]
            if nodes:
                return version, nodes[-1]  # the innermost, if lambdas are nested
    raise TileSyntaxError(
        f"{code.co_filename} has changed since `{function.__name__}` was imported from it",
        hint="Reload the module, or restart Python.",
    )


def _capture_file(function: FunctionType) -> None:
    name = function.__code__.co_filename
    try:
        lines, _ = inspect.findsource(function)
    except OSError:
        return
    if all(version.lines != lines for version in _versions[name]):
        entry = linecache.cache.get(name, ())
        modified = entry[1] if len(entry) > 1 else None
        _versions[name].append(SourceFile(name, lines, (modified or 0) > _IMPORT_TIME))


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_codes(constant)


def _defines(node: FunctionNode, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    # Several lambdas may share a line: take the one whose body holds the code's instructions.
    body = node.body
    return code.co_name == "<lambda>" and all(
        (body.lineno, body.col_offset) <= (line, column)
        and (end_line, end_column) <= (body.end_lineno, body.end_col_offset)
        for line, end_line, column, end_column in code.co_positions()
        if end_column and (column, end_column) != (node.col_offset, node.end_col_offset)
    )
