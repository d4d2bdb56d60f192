"""Loads, stores, gathers, scatters and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from tile.enums import MemoryOrder, MemoryScope
from tile.ir.core import Op, Value, Values, op
from tile.ir.types import Shape, TileType, Type


class Access(Op):
    """An op that touches global memory. Elements outside the array are never touched."""

    array: Value
    check_bounds: bool
    order: MemoryOrder
    scope: MemoryScope

    reads: ClassVar[bool] = False
    writes: ClassVar[bool] = False

    def must_stay(self) -> bool:
        return self.writes or self.order is not MemoryOrder.WEAK


@op
class Load(Access):
    """The tile whose first element is at `offsets`: an int64 scalar per axis, within +-2^62.

    `shape` has the array's rank. `padding` is a scalar of the array's dtype.
    """

    array: Value
    offsets: Values
    padding: Value
    shape: Shape
    check_bounds: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE

    reads = True

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.array.dtype, self.shape)]


@op
class Store(Access):
    """The reverse of `Load`. The tile has the array's rank and dtype."""

    array: Value
    offsets: Values
    tile: Value
    check_bounds: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE

    writes = True

    def result_types(self) -> Sequence[Type]:
        return []


class IndexedAccess(Access):
    """An access with an int32 or int64 tile of indices per axis, and a bool mask.

    All of its tiles have the mask's shape, and its data has the array's dtype.
    """

    indices: Values
    mask: Value


@op
class Gather(IndexedAccess):
    array: Value
    indices: Values
    mask: Value
    padding: Value
    check_bounds: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE

    reads = True

    def result_types(self) -> Sequence[Type]:
        return [self.padding.type]


@op
class Scatter(IndexedAccess):
    array: Value
    indices: Values
    mask: Value
    tile: Value
    check_bounds: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE

    writes = True

    def result_types(self) -> Sequence[Type]:
        return []


AtomicKind = Literal["add", "max", "min", "and", "or", "xor", "exch", "cas"]


@op
class Atomic(IndexedAccess):
    """Update elements one by one and give their old values.

    `inputs` is the update, or for "cas" the expected and the desired value. A lane that is
    masked off or outside gives `expected` for "cas", and zero otherwise. Floats are compared by
    their bits in "cas"; in "max" and "min" a NaN loses and -0 is less than +0.
    """

    array: Value
    indices: Values
    mask: Value
    inputs: Values
    kind: AtomicKind
    check_bounds: bool = True
    order: MemoryOrder = MemoryOrder.ACQ_REL
    scope: MemoryScope = MemoryScope.DEVICE

    reads = writes = True

    def result_types(self) -> Sequence[Type]:
        return [self.inputs[0].type]
