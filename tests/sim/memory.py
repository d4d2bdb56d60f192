"""Device memory: allocations far apart, poisoned at first, with every access checked."""

import numpy as np

from .errors import AccessError, UsageError

POISON = 0xFF  # a NaN in every float format

# The high bits of a generic address name its region, so a stray access never meets a neighbour.
REGION_BITS = 40
SHARED_WINDOW, LOCAL_WINDOW, PARAMETERS = (region << REGION_BITS for region in (1, 2, 3))
_FIRST_ALLOCATION = 4
_ROWS = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16, 32)}


class Buffer:
    """The bytes at addresses [base, base + size)."""

    def __init__(self, name, base, size, writable=True):
        self.name, self.base, self.size, self.writable = name, base, size, writable
        self.bytes = np.full(-(-size // 32) * 32, POISON, np.uint8)
        self._rows = {size: self.bytes.view(row) for size, row in _ROWS.items()}

    def offsets(self, addresses, size, threads, alignment=None):
        """Check accesses of `size` bytes, and give their offsets in this buffer."""
        offsets = addresses - self.base
        low_bits, unsigned = (alignment or size) - 1, offsets.view(np.uint64).ravel()
        if int(unsigned[unsigned.argmax()]) + size > self.size:  # quicker than `max`
            self._refuse((offsets < 0) | (offsets > self.size - size), offsets, size, threads)
        if low_bits and np.bitwise_or.reduce(addresses) & low_bits:
            self._refuse(addresses & low_bits != 0, offsets, size, threads, "misaligned")
        return offsets

    def _refuse(self, bad, offsets, size, threads, problem="out of bounds"):
        i = int(bad.argmax())
        thread = np.broadcast_to(threads, offsets.shape)[i]
        raise AccessError(
            f"{problem}: thread {thread} accesses {size} bytes at offset {offsets[i]} "
            f"of {self.name}, which has {self.size} bytes"
        )

    def read(self, offsets, size):
        """One row of `size` bytes for each offset, which must be a multiple of `size`."""
        return self._rows[size].take(offsets // size).view(np.uint8).reshape(-1, size)

    def write(self, offsets, rows):
        if not self.writable:
            raise AccessError(f"a store to {self.name}, which is read-only")
        size = rows.shape[1]
        self._rows[size][offsets // size] = rows.view(_ROWS[size])[:, 0]


class GlobalMemory:
    def __init__(self):
        self.buffers = {}
        self._next_region = _FIRST_ALLOCATION

    def allocate(self, size, name=None):
        # Aligned as the driver promises and no better; and the low 32 bits wrap within 4 KiB.
        base = (self._next_region << REGION_BITS) + (1 << 32) - 0xF00
        self.buffers[self._next_region] = Buffer(name or f"the allocation at {base:#x}", base, size)
        self._next_region += 1
        return base

    def free(self, address):
        buffer = self.buffers.get(address >> REGION_BITS)
        if buffer is None or buffer.base != address:
            raise UsageError(f"{address:#x} is not the start of a live allocation")
        del self.buffers[address >> REGION_BITS]

    def set_parameters(self, packed):
        buffer = Buffer("the kernel's parameters", PARAMETERS, len(packed), writable=False)
        buffer.bytes[: len(packed)] = np.frombuffer(packed, np.uint8)
        self.buffers[PARAMETERS >> REGION_BITS] = buffer

    def find(self, address):
        buffer = self.buffers.get(address >> REGION_BITS)
        if buffer is None:
            raise AccessError(f"out of bounds: address {address:#x} is in no live allocation")
        return buffer

    def view(self, address, size):
        """The bytes themselves, for the host to read or write."""
        buffer = self.find(address)
        start = address - buffer.base
        if not 0 <= start <= buffer.size - size:
            raise AccessError(
                f"out of bounds: {size} bytes at offset {start} of {buffer.name}, "
                f"which has {buffer.size} bytes"
            )
        return buffer.bytes[start : start + size]


def swizzled(addresses, span):
    """Shared addresses under a swizzle of `span` bytes (16 is none): bits 7-9 flip bits 4-6."""
    return addresses ^ (addresses >> 3 & span - 16)
