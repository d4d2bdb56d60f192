"""Atomic updates of array elements."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Protocol

from tile.builtin import builtin
from tile.dtypes import DType, bfloat16, float16, float32, float64, int32, int64, uint32, uint64
from tile.enums import MemoryOrder, MemoryScope
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.library.constants import describe
from tile.library.memory import options
from tile.library.memory.arrays import Array
from tile.library.memory.indexed import Lanes, select_lanes
from tile.library.memory.positions import Index
from tile.library.promotion import Operand, dtype_of
from tile.library.values import Tile
from tile.ops.memory import Atomic, AtomicKind

_INTEGERS = int32, int64, uint32, uint64
_WORDS = *_INTEGERS, float32, float64
_NUMBERS = *_WORDS, float16, bfloat16
_BITWISE = "and", "or", "xor"
_DTYPES: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "max", "min"), _NUMBERS),
    **dict.fromkeys(("exch", "cas"), _WORDS),
    **dict.fromkeys(_BITWISE, _INTEGERS),
}


def update_atomically(
    kind: AtomicKind, lanes: Lanes, operands: Sequence[Operand], order: object, scope: object
) -> Tile:
    array, dtype = lanes.array, lanes.array.dtype
    if dtype not in _DTYPES[kind]:
        raise TileTypeError(
            f"this atomic operation does not support {describe(array)}",
            hint=f"It takes {', '.join(map(str, _DTYPES[kind]))}.",
        )
    if kind in _BITWISE and dtype_of(operands[0]) is not dtype:
        raise TileTypeError(
            f"the update must have the array's dtype, {dtype}, but is {describe(operands[0])}"
        )
    inputs = tuple(lanes.operand(each, "the update")[0] for each in operands)
    ordering = options.ordering(order, scope, options.ATOMIC_ORDERS)
    op = Atomic(array.value, lanes.indices, lanes.mask, inputs, kind, lanes.check_bounds, *ordering)
    return Tile(emit(op))


@builtin
def atomic_cas(
    array: Array,
    indices: Index,
    expected: Operand,
    desired: Operand,
    /,
    *,
    mask: Operand | None = None,
    check_bounds: bool = True,
    memory_order: MemoryOrder | str = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope | str = MemoryScope.DEVICE,
) -> Tile:
    """Write `desired` where memory has the bits of `expected`, and return the old values.

    Elements are chosen as by `gather`. A lane that is masked off or outside gives `expected`.
    """
    lanes = select_lanes(array, indices, mask, check_bounds)
    return update_atomically("cas", lanes, [expected, desired], memory_order, memory_scope)


class AtomicUpdate(Protocol):
    def __call__(
        self,
        array: Array,
        indices: Index,
        update: Operand,
        /,
        *,
        mask: Operand | None = None,
        check_bounds: bool = True,
        memory_order: MemoryOrder | str = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope | str = MemoryScope.DEVICE,
    ) -> Tile: ...


def _define(name: str, kind: AtomicKind, summary: str) -> AtomicUpdate:
    def operation(
        array: Array,
        indices: Index,
        update: Operand,
        /,
        *,
        mask: Operand | None = None,
        check_bounds: bool = True,
        memory_order: MemoryOrder | str = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope | str = MemoryScope.DEVICE,
    ) -> Tile:
        """Elements are chosen as by `gather`, and each lane is atomic on its own. Returns the old
        values, with zero for lanes that are masked off or outside."""
        lanes = select_lanes(array, indices, mask, check_bounds)
        return update_atomically(kind, lanes, [update], memory_order, memory_scope)

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"{summary}\n\n{inspect.getdoc(operation)}"
    return builtin(operation)


atomic_xchg = _define("atomic_xchg", "exch", "Overwrite elements.")
atomic_add = _define("atomic_add", "add", "Add to elements.")
atomic_max = _define("atomic_max", "max", "Keep the greater value. A NaN loses.")
atomic_min = _define("atomic_min", "min", "Keep the lesser value. A NaN loses.")
atomic_and = _define("atomic_and", "and", "Apply `&` to elements.")
atomic_or = _define("atomic_or", "or", "Apply `|` to elements.")
atomic_xor = _define("atomic_xor", "xor", "Apply `^` to elements.")
