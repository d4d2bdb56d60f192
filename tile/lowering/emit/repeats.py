"""Emits the choice among lanes that repeat an index, by rounds of a contest in shared memory.

In each round, every undecided lane claims the slot that its indices hash to. The last lane to claim
a slot has won, and posts its indices there. The lanes that find their own indices posted are
decided. The rest only shared a slot with other indices, and go again with another hash.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tile.dtypes import DType, int32
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.threads import Threads
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import row_major
from tile.lowering.target import WARP
from tile.ops.repeats import LastOfRepeats

_MOST_SLOTS = 2048
_GOLDEN_RATIO = 0x9E3779B1 - (1 << 32)  # of 2^32; its multiples lie evenly


class _Table(NamedTuple):
    threads: Threads
    dtype: DType
    buffer: Buffer

    @classmethod
    def of(cls, threads: Threads, dtype: DType, slots: int) -> _Table:
        return cls(threads, dtype, threads.memory.scratch(slots * dtype.itemsize, dtype.itemsize))

    def address(self, slot: Word) -> Word:
        return self.buffer.address.word + slot * self.dtype.itemsize

    def post(self, slots: Sequence[Word], words: Sequence[Word], when: Sequence[str]) -> None:
        self.threads.touch(self.buffer, writes=True)
        for slot, word, condition in zip(slots, words, when, strict=True):
            packing.store("shared", self.address(slot), 0, self.dtype, [word.name], condition)

    def holds(self, slots: Sequence[Word], words: Sequence[Word], when: Sequence[str]) -> list[str]:
        self.threads.touch(self.buffer, writes=False)
        matches = []
        for slot, word, condition in zip(slots, words, when, strict=True):
            (found,) = packing.load(
                "shared", self.address(slot), 0, self.dtype, 1, condition, ["0"]
            )
            matches.append(self.threads.writer.all_of(condition, word.equals(word.like(found))))
        return matches


@emit_op.register
def _last_of_repeats(op: LastOfRepeats, context: Context) -> None:
    threads, writer, layout = context.threads, context.writer, context.layouts[op.result]
    size = op.mask.tile_type.size
    slots = min(1 << (4 * size - 1).bit_length(), _MOST_SLOTS)
    first = threads.sum(layout, row_major(layout.shape))
    lanes = [first + int(offset) for offset in layout.elements[0]]
    keys = [
        [threads.word(x, llvm_type(index.dtype)) for x in context.tile(index, layout)]
        for index in op.indices
    ]
    claims, last_open = _Table.of(threads, int32, slots), _Table.of(threads, int32, 1)
    posted = [_Table.of(threads, index.dtype, slots) for index in op.indices]
    zero = threads.word(0)

    def contest(carried: list[str]) -> tuple[str, list[str]]:
        number = threads.word(carried[0])
        is_open, has_won = carried[1 : 1 + len(lanes)], carried[1 + len(lanes) :]
        places = [_hash([key[k] for key in keys], number, slots) for k in range(len(lanes))]
        tickets = [number * size + lane for lane in lanes]  # a later round outbids an earlier one
        threads.touch(claims.buffer, writes=True)
        for place, ticket, when in zip(places, tickets, is_open, strict=True):
            writer.ptx("red.shared.max.u32 [$0], $1;", claims.address(place), ticket, when=when)
        wins, is_decided = claims.holds(places, tickets, is_open), is_open
        for table, key in zip(posted, keys, strict=True):
            table.post(places, key, wins)
        for table, key in zip(posted, keys, strict=True):
            is_decided = table.holds(places, key, is_decided)
        is_open = [
            writer.pure(f"xor i1 {a}, {b}") for a, b in zip(is_open, is_decided, strict=True)
        ]
        last_open.post([zero], [number], [writer.any_of(*is_open)])
        (again,) = last_open.holds([zero], [number], ["true"])
        return again, [(number + 1).name, *is_open, *map(writer.any_of, has_won, wins)]

    flags = [*context.tile(op.mask, layout), *["false"] * len(lanes)]
    thread = threads.warp * WARP + threads.lane
    own = [thread + start for start in range(0, slots, threads.warps * WARP)]
    claims.post(own, [zero] * len(own), [slot < slots for slot in own])
    last_open.post([zero], [zero], [threads.is_first])
    with context.threads.loop():
        final = writer.repeat([Typed("i32", "1"), *(Typed("i1", x) for x in flags)], contest)
    context.define(op.result, final[1 + len(lanes) :])


def _hash(indices: Sequence[Word], seed: Word, slots: int) -> Word:
    mixed = seed * _GOLDEN_RATIO
    for index in indices:
        for part in [index] if index.type == "i32" else [index >> 32, index]:
            mixed = (mixed ^ part.to("i32")) * _GOLDEN_RATIO
            mixed ^= mixed >> 15
    return (mixed * _GOLDEN_RATIO) >> (33 - slots.bit_length())
