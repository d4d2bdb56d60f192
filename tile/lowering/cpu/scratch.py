"""Room for the buffers of one thread. A buffer gives way to others once its tile is dead."""

from __future__ import annotations

from typing import NamedTuple

from tile.lowering.cpu.vectors import Code, Vector

ALIGNMENT = 64  # a cache line, and the widest vector
REGISTER_VECTORS = 4  # a tile of so few vectors may stay in registers
_STACK_BYTES = 1 << 15


class _Lease(NamedTuple):
    start: int
    stop: int
    until: int


class Scratch:
    def __init__(self, code: Code, base: Vector) -> None:
        self.size = 0
        self._code, self._base = code, base
        self._leases: list[_Lease] = []
        self._on_stack = 0

    def take(self, size: int, now: int, until: int) -> Vector:
        """So many bytes, between two positions in the program. They come in the order of `now`."""
        is_small = size <= REGISTER_VECTORS * self._code.processor.lanes * 8
        if is_small and self._on_stack < _STACK_BYTES:
            self._on_stack += max(size, ALIGNMENT)
            return self._code.stack(size, ALIGNMENT)
        self._leases = sorted(each for each in self._leases if each.until >= now)
        start, size = 0, -(-size // ALIGNMENT) * ALIGNMENT
        for lease in self._leases:
            if start + size <= lease.start:
                break
            start = lease.stop
        self._leases.append(_Lease(start, start + size, until))
        self.size = max(self.size, start + size)
        return self._base + start
