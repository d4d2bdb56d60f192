"""`sum`, `any` and `all` of a generator expression, as the loops that they stand for.

In that form a filter, or the number of items, may be known only at run time.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any

_TEMPLATES: dict[Callable[..., Any], tuple[str, str]] = {
    sum: ("_tile_total = _tile_total + ELEMENT", "return _tile_total"),
    any: ("if ELEMENT: return True", "return False"),
    all: ("if not ELEMENT: return False", "return True"),
}


def consumes_generators(function: object) -> bool:
    return any(function is each for each in _TEMPLATES)


@lru_cache(maxsize=256)
def as_function(consumer: Callable[..., Any], generator: ast.GeneratorExp) -> ast.FunctionDef:
    """A function of the first iterable, and for `sum` of the start."""
    step, end = _TEMPLATES[consumer]
    parameters = "_tile_items, _tile_total=0" if consumer is sum else "_tile_items"
    text = f"def {consumer.__name__}({parameters}):\n {step}\n {end}"
    (function,) = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    for node in ast.walk(function):
        ast.copy_location(node, generator)
    _Filling(generator.elt).visit(function)

    body = function.body[0]
    for clause in reversed(generator.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        is_first = clause is generator.generators[0]
        body = ast.For(
            clause.target,
            ast.Name("_tile_items", ast.Load()) if is_first else clause.iter,
            [body],
            [],
        )
    function.body[0] = body
    return ast.fix_missing_locations(function)


class _Filling(ast.NodeTransformer):
    def __init__(self, element: ast.expr) -> None:
        self.element = element

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.element if node.id == "ELEMENT" else node
