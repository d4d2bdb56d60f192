"""The library's functions by name, for the methods of the classes that they are built on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tile.library.values import Tile

F = TypeVar("F", bound=Callable[..., Any])


class _Operations:
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tile]: ...


operations = _Operations()


def registered(function: F) -> F:
    """Make it an attribute of `operations`. `builtin` does this for the library's own."""
    setattr(operations, function.__name__, function)
    return function
