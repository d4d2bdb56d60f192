"""What a function's bytecode may read, as paths such as `config.sizes[0]`.

An instruction that is not known here ends a path, and then all of the value counts as read. So a
new version of Python can only make the answer less exact.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Steps = tuple[str, ...]  # each is source that follows a value: ".sizes", "[0]", ".get('a')"
LENGTH = ".__len__()"

_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELLS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_ASSIGNMENTS = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}


class Paths:
    """Those of a function and of the functions within it. Dicts keep their order."""

    def __init__(self) -> None:
        self.from_globals: dict[tuple[str, Steps], None] = {}
        self.from_cells: dict[tuple[str, Steps], None] = {}
        self.from_anything: dict[Steps, None] = {}  # a local, a call's result
        self.imports: list[str] = []  # a relative one starts with dots
        self.names: set[str] = set()  # of globals and attributes
        self.assigned: set[str] = set()  # globals, cells and attributes
        self.operations: set[str] = set()


class _Instruction(NamedTuple):
    name: str
    value: Any = None
    is_join: bool = True  # a jump leads here, so its operands may come from elsewhere


_END = _Instruction("")


@lru_cache(maxsize=1024)
def paths_of(code: CodeType) -> Paths:
    paths, codes = Paths(), list(_nested(code))
    own_cells = {name for each in codes for name in each.co_cellvars}
    for each in codes:
        paths.names.update(each.co_names)
        _scan([_END, _END, *_instructions(each), *[_END] * 4], own_cells, paths)
    return paths


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    is_join = False
    for each in dis.get_instructions(code):
        is_join |= each.is_jump_target
        if each.opname not in _PADDING:
            is_index = each.opname == "BINARY_OP" and each.argrepr == "[]"
            yield _Instruction("BINARY_SUBSCR" if is_index else each.opname, each.argval, is_join)
            is_join = False


def _scan(code: list[_Instruction], own_cells: set[str], paths: Paths) -> None:
    at = 0
    while at < len(code):
        (name, value, is_join), start = code[at], at
        at += 1
        paths.operations.add(name)
        if name in _ASSIGNMENTS:
            paths.assigned.add(value)
        elif name == "IMPORT_NAME":
            paths.imports.append("." * code[start - 2].value + value)
        is_named = name in _GLOBALS | _CELLS | _ATTRIBUTES and value.isidentifier()
        if not (is_named or name.startswith("LOAD_FAST")):
            continue

        steps: Steps = (f".{value}",) if name in _ATTRIBUTES else ()
        while name != "IMPORT_FROM" and (found := _step(code[at : at + 4])):
            steps, at = (*steps, found[0]), at + found[1]
        is_measured = code[start - 1][:2] == ("LOAD_GLOBAL", "len") and name not in _ATTRIBUTES
        if is_measured and not is_join and code[at] == ("CALL", 1, False):
            steps += (LENGTH,)

        if name in _GLOBALS:
            paths.from_globals[value, steps] = None
        elif name in _CELLS:
            paths.from_cells[value, steps] = None
        if name not in _GLOBALS and (name not in _CELLS or value in own_cells):
            paths.from_anything.update(dict.fromkeys(from_first_attribute(steps)))


def from_first_attribute(steps: Steps) -> Iterator[Steps]:
    """What they read of an object that is reached in a way that we cannot follow."""
    for start, step in enumerate(steps):
        if step.startswith("."):
            yield (step.partition("(")[0], *(() if "(" in step else steps[start + 1 :]))
            if "(" not in step:
                return


def _step(code: list[_Instruction]) -> tuple[str, int] | None:
    """The step that these instructions start with, and how many of them it takes."""
    first, second = code[:2]
    if first.is_join:
        return None
    if _is_plain(first) and second.name == "BINARY_SUBSCR" and not second.is_join:
        return f"[{first.value!r}]", 2
    if first.name not in ("LOAD_ATTR", "LOAD_METHOD") or not first.value.isidentifier():
        return None
    for count in range(3 * (first.value == "get")):
        given = code[1 : 1 + count]
        if all(map(_is_plain, given)) and code[1 + count] == ("CALL", count, False):
            return f".get({', '.join(repr(each.value) for each in given)})", 2 + count
    return f".{first.value}", 1


def _is_plain(instruction: _Instruction) -> bool:
    """Whether it loads a constant whose `repr` is its source."""
    if instruction.name not in _CONSTANTS or instruction.is_join:
        return False
    value = instruction.value
    return all(
        each is None
        or isinstance(each, str)
        or (isinstance(each, int | float) and abs(each) < 1e99)
        for each in (value if isinstance(value, tuple) else (value,))
    )
