"""Moves a tile from one register layout to another, by the cheapest means that serves.

1. Each thread has its new elements already: registers are renamed, at no cost.
2. Each warp has them, and all lanes want the same register: one shuffle each.
3. Otherwise the tile goes through shared memory, in rounds if it is large. If no element leaves
   its warp, the warps do not wait for each other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tile.dtypes import DType
from tile.lowering.emit import packing, shared
from tile.lowering.emit.hazards import Move
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.windows import flat_indices, needs_windows, pick_in_windows
from tile.lowering.emit.words import Word
from tile.lowering.layouts.digits import Digits, place_values, row_major, span, sums
from tile.lowering.layouts.registers import LANE_DIGITS, Layout
from tile.lowering.layouts.shared import exchange
from tile.lowering.target import WARP

_SCRATCH_BYTES = 32 * 1024
_MOST_LOOKUPS = 4  # each costs a register and a dozen instructions
Table = NDArray[np.int64]


def convert(
    threads: Threads, dtype: DType, elements: Sequence[str], source: Layout, target: Layout
) -> list[str]:
    if source.thread == target.thread:
        return [elements[register] for register in source.offsets(target.register)]
    moved = move_within_warps(threads, dtype, elements, source, target.elements)
    return moved or through_shared(threads, dtype, elements, source, target)


def move_within_warps(
    threads: Threads, dtype: DType, elements: Sequence[str], source: Layout, wanted: Table
) -> list[str] | None:
    """Give each thread (row) and register (column) the element that `wanted` names, if cheap."""
    flat = row_major(source.shape)

    def holder(digits: Digits) -> Table:
        place = place_values(digits)
        parts = (wanted // flat(d) % d.radix * place(d) for d in digits if not d.is_copy)
        return sum(parts, np.zeros_like(wanted))

    own_warp = np.repeat(sums(source.warp, place_values(source.warp)), WARP)[:, None]
    if (holder(source.warp) != own_warp).any():
        return None
    registers, lanes = holder(source.register), holder(source.lane)
    if (registers != registers[0]).any() or (
        lanes != np.tile(lanes[:WARP], (threads.warps, 1))
    ).any():
        return None
    own_lane = sums(source.lane, place_values(source.lane))
    columns = [None if (column == own_lane).all() else column for column in lanes[:WARP].T]
    if len({tuple(x) for x in columns if x is not None and not _is_affine(x)}) > _MOST_LOOKUPS:
        return None
    if any(column is not None for column in columns):
        threads.record(Move(is_by_shuffles=True))
    return [
        elements[register]
        if column is None
        else packing.shuffle(
            threads.writer, dtype, elements[register], "idx", _lane(threads, column)
        )
        for register, column in zip(registers[0], columns, strict=True)
    ]


def _bases(lanes: Table) -> list[int]:
    return [int(lanes[1 << bit] ^ lanes[0]) for bit in range(LANE_DIGITS)]


def _is_affine(lanes: Table) -> bool:
    """Whether each bit of a lane's own number flips fixed bits of the lane that it reads."""
    flips = [((np.arange(WARP) >> bit) & 1) * basis for bit, basis in enumerate(_bases(lanes))]
    return bool((np.bitwise_xor.reduce(flips) ^ lanes[0] == lanes).all())


def _lane(threads: Threads, lanes: Table) -> Word:
    if not _is_affine(lanes):  # as in a roll. A constant holds one bit of every lane's source
        source = threads.lane.like(0)
        for bit in range(LANE_DIGITS):
            bits = ((lanes >> bit & 1) << np.arange(WARP)).sum().astype(np.int32)
            source |= ((source.like(int(bits)) >> threads.lane) & 1) * (1 << bit)
        return source
    bases = list(enumerate(_bases(lanes)))
    source = threads.lane & sum(basis for bit, basis in bases if basis == 1 << bit)
    for bit, basis in bases:
        if basis not in (0, 1 << bit):
            source ^= ((threads.lane >> bit) & 1) * basis
    return source ^ int(lanes[0])


def through_shared(
    threads: Threads, dtype: DType, elements: Sequence[str], source: Layout, target: Layout
) -> list[str]:
    """Only the owners' elements count, so this also hands an owner's value to its copies."""
    threads.record(Move())
    rounds: Digits = ()
    size = exchange(source, target, dtype.itemsize, rounds).bytes
    for digit in reversed(source.register):
        if digit in target.register and size // span(rounds) > _SCRATCH_BYTES:
            rounds += (digit,)
    if needs_windows(threads, size // span(rounds)):
        return pick_in_windows(threads, dtype, elements, source, flat_indices(threads, target))
    tile = shared.new_tile(threads, dtype, exchange(source, target, dtype.itemsize, rounds))
    stays = source.warp == target.warp and not any(digit.is_copy for digit in source.warp)
    if stays and tile.buffer and threads.warps > 1:
        threads.divide_among_warps(tile.buffer)
    writers, readers = source.dropping(rounds), target.dropping(rounds)
    written, received = source.offsets(writers.register), target.offsets(readers.register)
    result = [""] * target.registers
    for old, new in zip(source.offsets(rounds), target.offsets(rounds), strict=True):
        shared.write(
            threads, tile, writers, [elements[old + r] for r in written], threads.is_owner(source)
        )
        for register, element in zip(received, shared.read(threads, tile, readers), strict=True):
            result[new + register] = element
    return result
