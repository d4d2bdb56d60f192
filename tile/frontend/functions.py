"""Functions that hold values: partial applications, and those that are chosen at run time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tile.library.aggregates import STATIC
from tile.library.builtin import Native


@dataclass(frozen=True, repr=False)
class Direct(Native):
    """A function of ours that takes a kernel's values as they are, such as a list's `append`."""

    function: Callable[..., Any] = field(metadata=STATIC)
    name: str = field(metadata=STATIC)

    def __repr__(self) -> str:
        return f"<method {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Partial(Native):
    """What `functools.partial` gives in a kernel."""

    func: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __repr__(self) -> str:
        return "<partial function>"


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Native):
    """Function number `which` of `options`. A call of it is a branch."""

    which: Any
    options: tuple[Any, ...]

    def __repr__(self) -> str:
        return "<function that is chosen at run time>"


def is_function(value: object) -> bool:
    is_host_function = callable(value) and not isinstance(value, type)
    return is_host_function or isinstance(value, Direct | Partial | Choice)
