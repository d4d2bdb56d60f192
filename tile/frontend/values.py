"""The run-time types of what variables hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Value
from tile.ir.types import ArrayType, TileType, Type
from tile.library.aggregates import leaves, split
from tile.library.builtin import Proxy
from tile.library.constants import describe, known, precisely_known
from tile.library.memory.arrays import rebound
from tile.library.promotion import as_value, dtype_of, fit
from tile.library.values import Tile
from tile.ops.arrays import EmptyArray
from tile.ops.creation import Literal
from tile.ops.views import broadcast


class Mismatch(Exception):
    """Two values that one variable cannot hold, described."""

    def __init__(self, first: object, second: object) -> None:
        self.first, self.second = _describe_type(first), _describe_type(second)
        # Those of dtype are left out, as they would unroll a loop of products by mistake.
        extents = [
            getattr(each, "shape", None) for each in (first, second) if isinstance(each, Tile)
        ]
        self.may_unroll = len(extents) < 2 or extents[0] != extents[1]
        self.is_of_length = type(first) is type(second) and isinstance(first, tuple | list | dict)


def type_of(leaf: object) -> Type | None:
    """The type that a value has at run time, or None if it exists only at compile time."""
    if isinstance(leaf, Proxy):
        return leaf.value.type
    return TileType(dtype_of(leaf)) if isinstance(leaf, int | float) else None


def value_of(leaf: Any) -> Value:
    if isinstance(leaf, Value):
        return leaf
    return leaf.value if isinstance(leaf, Proxy) else as_value(leaf)


def proxy_for(value: Value, *sources: Any) -> Proxy:
    """Wrap a value that may have come from any of `sources`."""
    return Tile(value) if isinstance(value.type, TileType) else rebound(value, *sources)


def is_constant(value: object) -> bool:
    return not any(isinstance(known(leaf), Proxy) for leaf in leaves(value))


def is_same_constant(first: object, second: object) -> bool:
    if isinstance(first, Proxy) or isinstance(second, Proxy):
        if isinstance(known(first), Proxy) or type_of(first) != type_of(second):
            return False
        first, second = precisely_known(first), precisely_known(second)
    # Comparing the text of floats tells -0.0 from 0.0, and lets NaN equal itself.
    same = repr(first) == repr(second) if isinstance(first, float) else first == second
    return type(first) is type(second) and bool(same)


def paired_leaves(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """The matching run-time leaves of two values. Raises `Mismatch` unless their types agree."""
    parts, others = split(first), split(second)
    if parts and others and parts.form == others.form:
        for item, other in zip(parts.items, others.items, strict=True):
            yield from paired_leaves(item, other)
    elif (
        parts
        or others
        or complex in (type(first), type(second))
        or type_of(first) != type_of(second)
    ):
        raise Mismatch(first, second)
    elif type_of(first):
        yield first, second
    elif not is_same_constant(first, second):
        raise Mismatch(first, second)


def have_one_type(first: Any, second: Any) -> bool:
    try:
        list(paired_leaves(first, second))
    except Mismatch:
        return False
    return True


def blank(type: Type) -> Value:
    """A value for paths on which it is never read."""
    if isinstance(type, TileType):
        return broadcast(fit(True, type.dtype), type.shape)
    if isinstance(type, ArrayType):
        return emit(EmptyArray(type))
    raise TileTypeError("a list that is chosen at run time cannot leave this branch or loop")


def copy_constant(constant: Any) -> Any:
    """The same constant, usable here even if it was made in an inner region."""
    if isinstance(constant, Tile) and isinstance(made := constant.value.op, Literal):
        return Tile(emit(replace(made)))
    return constant


def _describe_type(value: Any) -> str:
    type = None if split(value) else type_of(value)
    return str(type) if type else describe(value)
