"""The exceptions that compiling or running a kernel can raise, and the places they point at."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

_MOST_CALLERS_SHOWN = 8


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slow to make
class Location:
    """A span of the user's source, with the chain of calls that led to it."""

    file: str
    function: str
    line: int
    column: int = 0
    end_column: int = 0
    caller: Location | None = field(default=None, repr=False, compare=False)
    text: str = field(default="", repr=False, compare=False)  # the whole source line

    def chain(self) -> Iterator[Location]:
        """This place, then each call that led to it, out to the kernel."""
        place: Location | None = self
        while place is not None:
            yield place
            place = place.caller

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}, in {self.function}"

    def excerpt(self) -> str:
        """The source line with the span underlined, indented to stand under a heading."""
        code = self.text.strip()
        if not code:
            return ""
        indent = len(self.text) - len(self.text.lstrip())
        carets = " " * (self.column - indent) + "^" * max(1, self.end_column - self.column)
        return f"\n    {code}\n    {carets}"


class TileError(Exception):
    """The base of every error about a kernel. `hint` suggests a way out."""

    # While a kernel compiles: IR values that had to be constants, or had no common dtype.
    unknowns: tuple[Any, ...] = ()
    clashing: tuple[Any, ...] = ()

    def __init_subclass__(cls, cutile_name: str = "") -> None:
        """cuTile exports most of its exceptions under an alias, so their `__name__` differs."""
        cls.__name__ = cutile_name or cls.__name__

    def __init__(self, message: str, loc: Location | None = None, *, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc
        self.hint = hint

    def __str__(self) -> str:
        places = [place for place, _ in groupby(self.loc.chain())] if self.loc else []
        lines = [self.message]
        for depth, place in enumerate(places):
            if depth < _MOST_CALLERS_SHOWN or place is places[-1]:
                lines.append(f"  {'called from ' if depth else ''}{place}{place.excerpt()}")
        if self.hint:
            lines.append(f"  {self.hint}")
        return "\n".join(lines)


class TileSyntaxError(TileError, cutile_name="UnsupportedSyntaxError"):
    """The source is outside the subset of Python that kernels may use."""


class TileTypeError(TileError, cutile_name="TypeCheckingError"):
    """A value has the wrong dtype, shape or kind."""


class KindOfTypeError(TileTypeError):
    """One that the front end tells apart. It leaves there as a plain `TileTypeError`."""


class EmptySliceError(KindOfTypeError):
    """A slice of a tile selects nothing."""


class TooManyArgumentsError(KindOfTypeError):
    """A call has more positional arguments than the function takes."""


class MissingAttributeError(KindOfTypeError):
    """A value has no attribute of the name."""


class TileValueError(TileError, cutile_name="InvalidValueError"):
    """A constant is outside what its use allows."""


class TileRecursionError(TileError, cutile_name="RecursionLimitError"):
    """Calls are nested too deeply to inline."""


class TileUnsupportedFeatureError(TileError, cutile_name="UnsupportedFeatureError"):
    """The target lacks a feature, or a kernel is past one of the compiler's limits."""


class UnsupportedCallError(TileError):
    """A kernel calls something that has a meaning only on the host."""


class TileStaticAssertionError(TileError, cutile_name="StaticAssertionError"):
    """A `static_assert` or `ensure_constant` failed."""


class TileStaticEvalError(TileError, cutile_name="StaticEvalError"):
    """An expression cannot be evaluated at compile time."""


class StaticException(TileStaticEvalError):
    """Python code that ran at compile time raised an exception."""


class TileInternalError(TileError, cutile_name="InternalError"):
    """The compiler is at fault."""


class InternalCompilerError(TileInternalError):
    """The code generator or the assembler is at fault."""

    compiler_flags: str = ""
    compiler_version: str | None = None


class TileCompilerExecutionError(InternalCompilerError, cutile_name="CompilerExecutionError"):
    """The code generator or the assembler failed."""


class TileCompilerTimeoutError(InternalCompilerError, cutile_name="CompilerTimeoutError"):
    """Compiling took longer than `compiler_timeout` allows."""


class TileAssertionError(TileError, AssertionError):
    """An `assert` failed while a kernel ran on the CPU."""


class TileBoundsError(TileError):
    """A kernel broke a promise such as `check_bounds=False`."""


class TileRaceError(TileError):
    """Two blocks touched one element with nothing to order them, and one of them wrote it."""


class TileDeadlockError(TileError):
    """On the CPU, every block that has not finished is in a loop that cannot end."""
