"""`breakpoint()` in a kernel."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile.errors import Location
from tile.frontend.scopes import Frame, Unusable, Variables, here
from tile.ir.builder import append
from tile.ir.types import TileType
from tile.library.aggregates import leaves, map_leaves
from tile.library.builtin import Proxy
from tile.ops.debug import Breakpoint


@dataclass(eq=False)
class _Scope:
    """The names that can be seen at a place in a kernel."""

    loc: Location
    variables: Variables
    host_names: Variables

    def __call__(self, values: Sequence[Any]) -> None:
        """Call Python's `breakpoint` from a frame that looks like the kernel's."""
        remaining = iter(values)

        def as_numpy(leaf: Any) -> Any:
            if not isinstance(leaf, Proxy):
                return leaf
            value = next(remaining)
            return np.array(value)[()] if isinstance(leaf.value.type, TileType) else value

        # The debugger stops on the line after the call.
        tree = ast.increment_lineno(ast.parse("breakpoint()\npass"), self.loc.line - 1)
        code = compile(tree, self.loc.file, "exec").replace(co_name=self.loc.function)
        exec(code, self.host_names, map_leaves(as_numpy, self.variables))

    def __repr__(self) -> str:
        return str(list(self.variables))


def emit_breakpoint(frame: Frame, /) -> None:
    variables = {
        name: value
        for each in reversed(list(frame.outwards()))
        for name, value in each.variables.items()
        if name.isidentifier() and not isinstance(value, Unusable)
    }
    values = tuple(leaf.value for leaf in leaves(variables) if isinstance(leaf, Proxy))
    append(Breakpoint(values, _Scope(here(), variables, frame.function.host.__globals__)))
