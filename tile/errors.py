"""The exceptions that compiling or running a kernel can raise, and the places they point at."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A span of the user's source, with the chain of calls that led to it."""

    file: str
    function: str
    line: int
    column: int = 0
    end_column: int = 0
    caller: Location | None = None


class TileError(Exception):
    """The base of every error about a kernel."""

    def __init__(self, message: str, loc: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc


class TileTypeError(TileError):
    """A value has the wrong dtype, shape or kind."""


class TileValueError(TileError):
    """A constant is outside what its use allows."""


class TileUnsupportedFeatureError(TileError):
    """The target lacks a feature, or a kernel is past one of the compiler's limits."""


class TileInternalError(TileError):
    """The compiler is at fault."""
