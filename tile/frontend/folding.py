"""Letting Python or NumPy itself compute a function of constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.errors import TileTypeError, TileValueError
from tile.frontend.host import admit
from tile.frontend.iteration import Walk
from tile.frontend.objects import HostObject, target_of
from tile.frontend.ranges import Range
from tile.library.aggregates import split
from tile.library.builtin import Native, Proxy
from tile.library.constants import describe, known, needs_constant, precisely_known
from tile.library.tables import constants_in
from tile.library.values import Tile
from tile.ops.creation import Literal
from tile.ops.provisional import ProvisionalCast, ProvisionalLiteral

Meaning = Callable[..., Any]


class _NotConstant(Exception):
    pass


def _on_host(value: Any, keeps_dtypes: bool) -> Any:
    """A constant as the host's functions take it."""
    if isinstance(value, Tile):
        made = value.value.op
        table = constants_in(made.x if isinstance(made, ProvisionalCast) else value.value)
        if keeps_dtypes and isinstance(made, Literal) and not isinstance(made, ProvisionalLiteral):
            return made.array[()]
        if known(value) is not value:
            return precisely_known(value)
        if keeps_dtypes and table is not None:
            return table
    elif isinstance(value, DType):
        return value.numpy if keeps_dtypes else value
    elif isinstance(value, Range):
        return range(*(_on_host(x, False) for x in (value.start, value.stop, value.step)))
    elif isinstance(value, Walk) and isinstance(value.length, int):
        return _on_host(tuple(value), keeps_dtypes)
    elif isinstance(value, HostObject):
        return target_of(value)
    if isinstance(value, Native | Walk):
        raise _NotConstant(value)
    if isinstance(value, list):
        return [_on_host(each, keeps_dtypes) for each in value]
    if isinstance(value, tuple | dict) and (parts := split(value)):
        return parts.rebuild([_on_host(each, keeps_dtypes) for each in parts.items])
    return value


def folding(function: Meaning, on_tiles: Meaning | None, *, is_numpy: bool = False) -> Meaning:
    """Let the host call `function` on constants, and call `on_tiles` on anything else."""
    name = function.__name__

    def meaning(*args: Any, **kwargs: Any) -> Any:
        try:
            constants, keywords = _on_host((args, kwargs), is_numpy)
        except _NotConstant as unknown:
            (culprit,) = unknown.args
        else:
            return _run(function, constants, keywords)
        if on_tiles is None:
            message = f"{name}() needs constants here, not {describe(culprit)}"
            hint = (
                "The page on the language lists what works on tiles, under NumPy."
                if isinstance(culprit, Proxy)
                else ""
            )
            raise needs_constant(message, hint, culprit)
        try:
            return on_tiles(*args, **kwargs)
        except (TypeError, AttributeError):
            raise TileTypeError(f"{name}() cannot take these arguments at run time") from None

    return meaning


def _run(function: Meaning, args: Any, kwargs: Any) -> Any:
    name = function.__name__
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
    except (ValueError, ArithmeticError, LookupError, MemoryError) as error:
        raise TileValueError(f"{name}(): {error}") from None
    except (TypeError, AttributeError) as error:
        raise TileTypeError(f"{name}(): {error}") from None
    is_loose = not kwargs and all(type(each) in (bool, int, float, complex) for each in args)
    if is_loose and isinstance(result, np.generic):  # so that `x / np.sqrt(2)` has the dtype of `x`
        result = result.item()
    return admit(result, f"the result of {name}()", is_new=True)
