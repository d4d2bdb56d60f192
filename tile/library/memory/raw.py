"""An array's memory, addressed by element offsets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tile.dtypes import DType
from tile.enums import MemoryOrder, MemoryScope
from tile.ir.builder import emit
from tile.library.builtin import Native
from tile.library.memory.arrays import Array, Geometry
from tile.library.memory.atomics import update_atomically
from tile.library.memory.indexed import gather, scatter, select_lanes
from tile.library.promotion import Operand
from tile.library.registry import registered
from tile.library.values import Tile
from tile.ops.arrays import RawArray
from tile.ops.memory import AtomicKind


def _atomic_method(name: str, kind: AtomicKind) -> Callable[..., Tile]:
    def method(
        self: RawArrayMemory,
        offset: Tile | int,
        update: Operand,
        /,
        *,
        mask: Operand | None = None,
        memory_order: MemoryOrder | str = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope | str = MemoryScope.DEVICE,
    ) -> Tile:
        lanes = select_lanes(self._vector, (offset,), mask, check_bounds=False)
        return update_atomically(kind, lanes, [update], memory_order, memory_scope)

    method.__name__ = f"{name}_offset"
    method.__doc__ = f"As `{name}`."
    return method


@dataclass(frozen=True)
class RawArrayMemory(Native):
    """What `Array.get_raw_memory` gives. Offsets count elements, and are never checked."""

    _vector: Array

    @property
    def dtype(self) -> DType:
        return self._vector.dtype

    def load_offset(
        self,
        offset: Tile | int,
        /,
        *,
        mask: Operand | None = None,
        padding_value: Operand = 0,
        latency: int | None = None,
    ) -> Tile:
        """As `gather`."""
        return gather(
            self._vector,
            (offset,),
            mask=mask,
            padding_value=padding_value,
            check_bounds=False,
            latency=latency,
        )

    def store_offset(
        self,
        offset: Tile | int,
        value: Operand,
        /,
        *,
        mask: Operand | None = None,
        latency: int | None = None,
    ) -> None:
        """As `scatter`."""
        scatter(self._vector, (offset,), value, mask=mask, check_bounds=False, latency=latency)

    def atomic_cas_offset(
        self,
        offset: Tile | int,
        expected: Operand,
        desired: Operand,
        /,
        *,
        mask: Operand | None = None,
        memory_order: MemoryOrder | str = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope | str = MemoryScope.DEVICE,
    ) -> Tile:
        """As `atomic_cas`."""
        lanes = select_lanes(self._vector, (offset,), mask, check_bounds=False)
        return update_atomically("cas", lanes, [expected, desired], memory_order, memory_scope)

    atomic_xchg_offset = _atomic_method("atomic_xchg", "exch")
    atomic_add_offset = _atomic_method("atomic_add", "add")
    atomic_max_offset = _atomic_method("atomic_max", "max")
    atomic_min_offset = _atomic_method("atomic_min", "min")
    atomic_and_offset = _atomic_method("atomic_and", "and")
    atomic_or_offset = _atomic_method("atomic_or", "or")
    atomic_xor_offset = _atomic_method("atomic_xor", "xor")


@registered
def raw_memory_of(array: Array) -> RawArrayMemory:
    geometry = Geometry(is_large=array.geometry.is_large)
    return RawArrayMemory(Array(emit(RawArray(array.value)), geometry))
