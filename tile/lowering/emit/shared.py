"""Moves tiles between registers and shared memory, with the widest instructions that fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tile.dtypes import DType
from tile.lowering.emit import packing
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import operand_list
from tile.lowering.layouts.digits import Digits, copies, leading, sums, without
from tile.lowering.layouts.registers import Layout
from tile.lowering.layouts.shared import SWIZZLE_PERIOD, SharedLayout
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import Feature


@dataclass(frozen=True)
class SharedTile:
    address: Word
    dtype: DType
    layout: SharedLayout
    buffer: Buffer | None = None
    chunk: Word | None = None  # the address over 16, where that is cheaper than a division

    def moved(self, offset: int, layout: SharedLayout) -> SharedTile:
        chunk = self.chunk and self.chunk + offset // VECTOR_BYTES
        return replace(self, address=self.address + offset, layout=layout, chunk=chunk)


def chunk_of(address: Word) -> Word:
    """An address as the tensor cores take it: within the block's own memory, in 16 bytes."""
    return (address & 0x3FFFF) // VECTOR_BYTES


def new_tile(
    threads: Threads, dtype: DType, layout: SharedLayout, for_hardware: bool = False
) -> SharedTile:
    buffer = threads.memory.scratch(layout.bytes, SWIZZLE_PERIOD if for_hardware else VECTOR_BYTES)
    return SharedTile(buffer.address.word, dtype, layout, buffer)


@dataclass(frozen=True)
class Transfer:
    """One instruction's share of a tile."""

    digits: Digits  # the registers that it moves
    addressing: Layout  # whose lanes say which address each thread gives
    matrices: str = ""  # for `ldmatrix` and `stmatrix`, their suffix


def vector_transfer(layout: Layout, shared: SharedLayout, limit: int = VECTOR_BYTES) -> Transfer:
    """As many of the lowest digits of the address as are in registers, and not swizzled."""
    unswizzled = min([limit, *(1 << target for _, target in shared.swizzle)])
    digits = leading(shared.digits, unswizzled // shared.itemsize)
    stops = (i for i, digit in enumerate(digits) if digit.radix > 2 or digit not in layout.register)
    return Transfer(digits[: next(stops, len(digits))], layout)


def _matrix_transfer(layout: Layout, shared: SharedLayout) -> Transfer | None:
    """Up to four 8x8 matrices of 16-bit pieces. Lane `8 * m + r` addresses row `r` of matrix `m`.

    A row is 16 bytes. It goes to four neighbouring lanes, or across the lanes if transposed.
    """
    row = leading(shared.digits, VECTOR_BYTES // shared.itemsize)
    if shared.itemsize > 4 or any(target < 4 for _, target in shared.swizzle):
        return None
    binary = tuple(digit for digit in layout.register if digit.radix == 2)
    word = row[:-2]
    if (
        row[-2:] == layout.lane[:2]
        and set(word) <= set(binary)
        and shared.itemsize << len(word) == 4
    ):
        rows, transposed = layout.lane[2:], ""
    elif shared.itemsize == 2 and row == layout.lane[2:] and binary:
        word = binary[:1]
        rows, transposed = word + layout.lane[:2], ".trans"
    else:
        return None
    matrices = without(binary, word)[:2]
    lanes = (rows + matrices + (copies(),) * 2)[:5]
    return Transfer(
        word + matrices, replace(layout, lane=lanes), f".x{1 << len(matrices)}{transposed}"
    )


class Addresses:
    """Where each of a thread's registers lies: a run-time word, plus a constant.

    The swizzle is linear, so it applies to the thread's part and the register's separately. Only
    the few bits that it flips need combining at run time.
    """

    def __init__(
        self, threads: Threads, tile: SharedTile, layout: Layout, shift: Word | int = 0
    ) -> None:
        self._tile = tile
        self._offsets = sums(layout.register, tile.layout.weight).tolist()
        self._flipped = sum(1 << target for _, target in tile.layout.swizzle)
        self._own = offset = threads.sum(layout, tile.layout.weight) + shift
        distances: dict[int, int] = {}
        for source, target in tile.layout.swizzle:
            distances[source - target] = distances.get(source - target, 0) | (1 << target)
        for distance, mask in distances.items():
            self._own ^= (offset >> distance) & mask

    def __getitem__(self, register: int) -> tuple[Word, int]:
        offset = self._tile.layout.swizzled(self._offsets[register])
        return self._tile.address + (self._own ^ offset & self._flipped), offset & ~self._flipped


class Reader:
    """Reads a shared tile in a layout, each register when it is first asked for."""

    def __init__(
        self, threads: Threads, tile: SharedTile, layout: Layout, shift: Word | int = 0
    ) -> None:
        self._dtype = tile.dtype
        self._transfer = _matrix_transfer(layout, tile.layout) or vector_transfer(
            layout, tile.layout
        )
        self._addresses = Addresses(threads, tile, self._transfer.addressing, shift)
        self._group_of = {r: group for group in layout.groups(self._transfer.digits) for r in group}
        self._elements: dict[int, str] = {}

    def __getitem__(self, register: int) -> str:
        if register not in self._elements:
            group = self._group_of[register]
            self._elements.update(zip(group, self._read(group[0], len(group)), strict=True))
        return self._elements[register]

    def _read(self, first: int, count: int) -> list[str]:
        (address, offset), dtype = self._addresses[first], self._dtype
        if not self._transfer.matrices:
            return packing.load("shared", address, offset, dtype, count)
        types = packing.word_types(dtype, count)
        instruction = f"ldmatrix.sync.aligned.m8n8{self._transfer.matrices}.shared.b16"
        text = f"{instruction} {operand_list(0, len(types))}, [${len(types)}+{offset}];"
        return packing.unpack(
            address.writer, dtype, address.writer.ptx(text, address, outputs=types), count
        )


def read(threads: Threads, tile: SharedTile, layout: Layout) -> list[str]:
    threads.touch(tile.buffer, writes=False)
    reader = Reader(threads, tile, layout)
    return [reader[register] for register in range(layout.registers)]


def write(
    threads: Threads, tile: SharedTile, layout: Layout, elements: Sequence[str], when: str
) -> None:
    """Write a tile from the threads for which `when` holds, which must include each owner."""
    threads.touch(tile.buffer, writes=True)
    has_stmatrix = threads.target.has(Feature.STMATRIX) and not any(
        digit.is_copy for digit in layout.lane
    )
    matrices = _matrix_transfer(layout, tile.layout) if has_stmatrix else None
    transfer = matrices or vector_transfer(layout, tile.layout)
    addresses = Addresses(threads, tile, transfer.addressing)
    for group in layout.groups(transfer.digits):
        (address, offset), values = addresses[group[0]], [elements[register] for register in group]
        if transfer.matrices:
            words = packing.pack(threads.writer, tile.dtype, values)
            instruction = f"stmatrix.sync.aligned.m8n8{transfer.matrices}.shared.b16"
            text = f"{instruction} [$0+{offset}], {operand_list(1, len(words))};"
            threads.writer.ptx(text, address, *words, when=when)
        else:
            packing.store("shared", address, offset, tile.dtype, values, when)
