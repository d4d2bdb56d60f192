"""Finds the operations that this folder defines, so that `tile` exports a new one unasked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tile.library.builtin import is_builtin
from tile.library.elementwise import arithmetic, bitwise, comparisons, mathematics, powers, special

OPERATIONS: dict[str, Callable[..., Any]] = {
    name: value
    for module in (arithmetic, bitwise, comparisons, mathematics, powers, special)
    for name, value in vars(module).items()
    if callable(value) and is_builtin(value) and value.__module__ == module.__name__
}
