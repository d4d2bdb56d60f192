"""Atomic updates of array elements."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Protocol

from tile.dtypes import DTYPES, DType, Kind, bool_
from tile.enums import MemoryOrder, MemoryScope
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.library.builtin import builtin
from tile.library.constants import describe
from tile.library.memory import options
from tile.library.memory.arrays import Array, leaf_arrays
from tile.library.memory.indexed import Lanes, select_lanes
from tile.library.memory.positions import Index
from tile.library.promotion import Operand, convert, dtype_of
from tile.library.records.tiles import from_leaves
from tile.library.values import Tile
from tile.ops.memory import Atomic, AtomicKind
from tile.ops.provisional import is_wide_by_default
from tile.records.dtypes import RecordType

_BITWISE = "and", "or", "xor"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("add", "max", "min"), Kind.NUMBER),
    **dict.fromkeys(("exch", "cas"), Kind.NUMBER | Kind.BOOL),
    **dict.fromkeys(_BITWISE, Kind.INTEGER | Kind.BOOL),
}


def update_atomically(
    kind: AtomicKind, lanes: Lanes, operands: Sequence[Operand], order: object, scope: object
) -> Tile:
    array, dtype = lanes.array, lanes.array.dtype
    ordering = options.ordering(order, scope, options.ATOMIC_ORDERS)
    is_complex_sum = kind == "add" and isinstance(dtype, RecordType) and dtype.is_complex
    if dtype.kind not in _KINDS[kind] and not is_complex_sum:
        dtypes = (str(each) for each in DTYPES if each.kind in _KINDS[kind])
        raise TileTypeError(
            f"this atomic operation does not support {describe(array)}",
            hint=f"It takes {', '.join(dtypes)}.",
        )
    if kind in _BITWISE:
        operands = [_as_bits(operands[0], dtype)]
    inputs = zip(*(lanes.operand(each, "the update") for each in operands), strict=True)
    old = [
        emit(Atomic(view, lanes.indices, lanes.mask, parts, kind, lanes.check_bounds, *ordering))
        for view, parts in zip(leaf_arrays(array), inputs, strict=True)
    ]
    return from_leaves(dtype, lanes.mask.shape, old)


def _as_bits(update: Operand, dtype: DType) -> Operand:
    """A constant may have any pattern of the dtype's bits."""
    if type(update) is int and dtype is not bool_ and abs(update) < 1 << dtype.bitwidth:
        return Tile(convert(update, dtype))
    is_widened = isinstance(update, Tile) and is_wide_by_default(update.value, dtype)
    if dtype_of(update) is not dtype and not is_widened:
        raise TileTypeError(
            f"the update must have the array's dtype, {dtype}, but is {describe(update)}"
        )
    return update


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
atomic_add = _define(
    "atomic_add", "add", "Add to elements. Each part of a complex number is atomic on its own."
)
atomic_max = _define("atomic_max", "max", "Keep the greater value. A NaN loses.")
atomic_min = _define("atomic_min", "min", "Keep the lesser value. A NaN loses.")
atomic_and = _define("atomic_and", "and", "Apply `&` to elements.")
atomic_or = _define("atomic_or", "or", "Apply `|` to elements.")
atomic_xor = _define("atomic_xor", "xor", "Apply `^` to elements.")
