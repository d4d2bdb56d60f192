"""Emits loads and stores of whole records.

The block copies the tile's bytes between global and shared memory in coalesced vectors. Each thread
moves its own records between shared memory and registers, and sorts the fields out with shifts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tile.dtypes import DType, bool_
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.hazards import Buffer
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Writer
from tile.lowering.layouts.digits import row_major, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.records import FieldLayout, LoadRecords, RecordAccess, Records, StoreRecords
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import SECTOR_BYTES, WARP, Feature


class _Bytes(NamedTuple):
    """An integer that holds some of a thread's bytes."""

    start: int
    size: int
    name: str


def _units(size: int) -> tuple[DType, int]:
    """An access of `size` bytes, as a dtype and a count."""
    return packing.UNSIGNED[min(size, 4)], max(1, size // 4)


def _splice(writer: Writer, owners: dict[int, _Bytes], start: int, size: int) -> str:
    """The integer made of `size` bytes from `start` on. `owners` says which piece has each byte."""
    pieces = dict.fromkeys(owners[at] for at in range(start, start + size) if at in owners)
    result = Word(writer, f"i{8 * size}", "0")
    for piece in pieces:
        part = Word(writer, f"i{8 * piece.size}", piece.name) >> (8 * max(0, start - piece.start))
        if piece.size != size:
            change = "zext" if piece.size < size else "trunc"
            part = result.like(writer.pure(f"{change} {part} to {result.type}"))
        result = part * (1 << (8 * max(0, piece.start - start))) | result
    return result.name


def _positions(records: Records, field: FieldLayout, layout: Layout) -> Iterator[int | None]:
    """Where each register of a field lies, from the thread's first record. Padding lies nowhere."""
    rank = len(records.shape)
    for at in layout.coordinates:
        record = int(np.ravel_multi_index(at[:rank], records.shape))
        within = sum(i * stride for i, stride in zip(at[rank:], field.strides, strict=True))
        is_real = all(i < extent for i, extent in zip(at[rank:], field.extents, strict=True))
        yield record * records.size + field.offset + within if is_real else None


def _own_records(context: Context, records: Records, buffer: Buffer) -> tuple[Word, int]:
    """The address of a thread's first record, and the widest access that is aligned in them."""
    layout = records.layout(context.threads.warps)
    together = span(layout.vector(len(records.shape) - 1, VECTOR_BYTES))
    first = context.threads.sum(layout, row_major(records.shape)) * records.size
    return buffer.address.word + first, math.gcd(together * records.size, VECTOR_BYTES)


def _edges(marks: ArrayLike) -> list[int]:
    """Where each run of true values starts and stops."""
    return list(map(int, np.flatnonzero(np.diff(marks, prepend=False, append=False))))


def _chunks(
    context: Context, op: RecordAccess, size: int, wanted: NDArray[np.bool_]
) -> Iterator[tuple[Word, Word, str]]:
    """This thread's chunks of the tile: their offsets in it, their addresses, and if they count.

    `wanted` marks bytes of a record. Unless it marks them all, `size` divides the record's size.
    """
    threads, records = context.threads, op.records
    base, _, strides = context.arrays[op.array]
    origin = sum(
        (context.word(at) * stride for at, stride in zip(op.offsets, strides, strict=False)), base
    )
    step, row_bytes = threads.warps * WARP * size, records.shape[-1] * records.size
    first = (threads.warp * WARP + threads.lane) * size
    edges = (
        [] if wanted.all() else [at * size for at in _edges(wanted.reshape(-1, size).any(axis=1))]
    )
    for start in range(0, records.bytes, step):
        offset = first + start
        conditions = [offset < records.bytes] if start + step > records.bytes else []
        if edges:
            within = offset % records.size
            ranges = [
                (within - low).test("ult", high - low)
                for low, high in zip(edges[::2], edges[1::2], strict=True)
            ]
            conditions.append(context.writer.any_of(*ranges))
        if row_bytes == records.bytes:
            address = origin + first.to("i64") + start
        else:
            address, row = origin + (offset % row_bytes).to("i64"), offset // row_bytes
            for axis in reversed(range(len(records.shape) - 1)):
                address += (row % records.shape[axis]).to("i64") * strides[axis]
                row //= records.shape[axis]
        yield offset, address, context.writer.all_of(*conditions)


@emit_op.register
def _load_records(op: LoadRecords, context: Context) -> None:
    threads, writer, records = context.threads, context.writer, op.records
    buffer = threads.memory.scratch(records.bytes, VECTOR_BYTES)
    wanted, size = records.coverage(), math.gcd(records.alignment, records.size)
    if size < 4 or (~wanted).sum() < SECTOR_BYTES:  # skipping the unread bytes saves no sector
        wanted, size = np.ones_like(wanted), records.alignment
    context.module.notes.add(
        op, f"records of {records.size} bytes are loaded whole, {size} bytes at a time"
    )
    threads.touch(context.facts.groups(op.array), writes=False)
    threads.touch(buffer, writes=True)
    chunks = _chunks(context, op, size, wanted)
    if context.target.has(Feature.ASYNC_COPY):
        for offset, address, when in chunks:
            text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size};"
            writer.ptx(text, buffer.address.word + offset, address, when=when)
        writer.ptx("cp.async.wait_all;")
    else:
        unit, count = _units(size)
        loaded = [
            (offset, packing.load("global", address, 0, unit, count, when, ["0"] * count), when)
            for offset, address, when in chunks
        ]
        for offset, words, when in loaded:
            packing.store("shared", buffer.address.word + offset, 0, unit, words, when)

    threads.touch(buffer, writes=False)
    own, width = _own_records(context, records, buffer)
    unit, count = _units(width)
    owners: dict[int, _Bytes] = {}

    def element(dtype: DType, start: int) -> str:
        for at in range(start - start % width, start + dtype.itemsize, width):
            for i, name in enumerate(
                [] if at in owners else packing.load("shared", own, at, unit, count)
            ):
                _note_owner(owners, _Bytes(at + i * unit.itemsize, unit.itemsize, name))
        bits = f"i{8 * dtype.itemsize} {_splice(writer, owners, start, dtype.itemsize)}"
        return writer.pure(
            f"icmp ne {bits}, 0" if dtype is bool_ else f"bitcast {bits} to {llvm_type(dtype)}"
        )

    for field, result in zip(records.fields, op.results, strict=True):
        layout = records.field_layout(result.shape, threads.warps)
        elements = [
            "zeroinitializer" if at is None else element(field.dtype, at)
            for at in _positions(records, field, layout)
        ]
        context.define(result, elements, layout)


def _note_owner(owners: dict[int, _Bytes], piece: _Bytes) -> None:
    owners.update(dict.fromkeys(range(piece.start, piece.start + piece.size), piece))


def _field_bytes(context: Context, op: StoreRecords) -> dict[int, _Bytes]:
    owners: dict[int, _Bytes] = {}
    for field, tile in zip(op.records.fields, op.tiles, strict=True):
        layout, dtype = op.records.field_layout(tile.shape, context.threads.warps), field.dtype
        for at, element in zip(
            _positions(op.records, field, layout), context.tile(tile, layout), strict=True
        ):
            if at is not None:
                change = "zext" if dtype is bool_ else "bitcast"
                bits = context.writer.pure(
                    f"{change} {llvm_type(dtype)} {element} to i{8 * dtype.itemsize}"
                )
                _note_owner(owners, _Bytes(at, dtype.itemsize, bits))
    return owners


@emit_op.register
def _store_records(op: StoreRecords, context: Context) -> None:
    threads, records = context.threads, op.records
    owners, buffer = _field_bytes(context, op), threads.memory.scratch(records.bytes, VECTOR_BYTES)
    own, width = _own_records(context, records, buffer)
    unit, count = _units(width)
    is_owner = threads.is_owner(records.layout(threads.warps))
    threads.touch(buffer, writes=True)
    for at in sorted({at - at % width for at in owners}):
        words = [
            _splice(context.writer, owners, at + i * unit.itemsize, unit.itemsize)
            for i in range(count)
        ]
        packing.store("shared", own, at, unit, words, is_owner)

    covered = records.coverage()
    size = (
        records.alignment
        if covered.all()
        else math.gcd(records.alignment, records.size, *_edges(covered))
    )
    context.module.notes.add(
        op, f"records of {records.size} bytes are stored whole, {size} bytes at a time"
    )
    unit, count = _units(size)
    with threads.touching(buffer, writes=False):
        threads.touch(context.facts.groups(op.array), writes=True)
        for offset, address, when in _chunks(context, op, size, covered):
            source = buffer.address.word + offset
            words = packing.load("shared", source, 0, unit, count, when, ["0"] * count)
            packing.store("global", address, 0, unit, words, when)
