"""Where new ops go. The front end and the passes both build IR through `emit`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tile.errors import Location
from tile.ir.core import Op, OpT, Region, Value
from tile.ir.types import Type


@dataclass
class Cursor:
    """The list that new ops are appended to, and the location that they get."""

    ops: list[Op]
    loc: Location | None = None


_cursor: ContextVar[Cursor | None] = ContextVar("cursor", default=None)


def is_building() -> bool:
    return _cursor.get() is not None


def cursor() -> Cursor:
    current = _cursor.get()
    if current is None:
        raise RuntimeError("tile operations work only inside a kernel")
    return current


@contextmanager
def appending_to(ops: list[Op], loc: Location | None = None) -> Iterator[Cursor]:
    outer = _cursor.get()
    current = Cursor(ops, loc or (outer.loc if outer else None))
    token = _cursor.set(current)
    try:
        yield current
    finally:
        _cursor.reset(token)


@contextmanager
def new_region(*argument_types: Type) -> Iterator[Region]:
    """Build a region. The caller sets its `yields`."""
    region = Region(tuple(Value(type) for type in argument_types))
    with appending_to(region.ops):
        yield region


def append(op: OpT) -> OpT:
    current = cursor()
    op.loc = op.loc or current.loc
    current.ops.append(op)
    return op


def emit(op: Op) -> Value:
    """Append an op that has one result, and return that."""
    return append(op).result
