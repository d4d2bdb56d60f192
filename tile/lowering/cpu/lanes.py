"""Where the lanes of an access are, if each has indices of its own.

Bounds are always checked, whatever the kernel has promised.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tile.enums import ACQUIRES, RELEASES
from tile.lowering.cpu.buffers import Buffer, Place
from tile.lowering.cpu.context import Context
from tile.lowering.cpu.vectors import Vector
from tile.ops.memory import Access, IndexedAccess, Load, Store

_ANY_INT32 = 1 << 31


@contextmanager
def in_order(op: Access, context: Context) -> Iterator[None]:
    """Around the code of an access. Its elements are then relaxed."""
    if isinstance(op, IndexedAccess):  # which leaves what no lane changes outside the loops
        locate(op, context.origin(op.mask), context)
    if op.order in RELEASES:
        context.code.statement("fence release")
    yield
    if op.order in ACQUIRES:
        context.code.statement("fence acquire")


def locate(op: Access, place: Place, context: Context) -> tuple[list[Vector], Vector]:
    """The indices of some lanes along each axis, and which of the lanes touch the array."""
    if isinstance(op, IndexedAccess):
        indices = [context.read(each, place) for each in op.indices]
        tests = [context.read(op.mask, place)]
    else:
        assert isinstance(op, Load | Store)
        pairs = zip(op.offsets, place.coordinates, strict=True)
        indices, tests = [context.scalar(offset) + at.first for offset, at in pairs], []
    for index, extent in zip(indices, context.array(op.array).extents, strict=True):
        limit = extent if index.bits == 64 else extent.call("umin", _ANY_INT32).resized("i32")
        tests.append(index.test("ult", limit))
    return indices, context.code.every(*tests)


def address_of(elements: Buffer, indices: Sequence[Vector]) -> Vector:
    return elements.address_of([each.resized("i64") for each in indices])
