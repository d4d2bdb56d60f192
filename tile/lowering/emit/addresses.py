"""The addresses and bounds checks of accesses to global memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tile.lowering.analysis.accesses import access_shape, is_inside
from tile.lowering.analysis.facts import REGULAR_EXTENTS
from tile.lowering.emit.context import Context
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.widening import Widening
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed
from tile.lowering.layouts.digits import Digits, along, without
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.rings import Copier, CopyTile
from tile.ops.control import For
from tile.ops.memory import Access, IndexedAccess, Load, Store


def narrow_offset(offset: Word) -> Word:
    """An offset into a regular array, in 32 bits. One that does not fit stays outside."""
    return offset.clamp(-REGULAR_EXTENTS, REGULAR_EXTENTS).to("i32")


class Vector(NamedTuple):
    """Registers that are neighbours in memory, from `address + offset` on."""

    registers: list[int]
    address: Word
    offset: int
    is_active: str


def vectors(
    context: Context, op: Access, layout: Layout, digits: Digits, is_whole: bool = False
) -> Iterator[Vector]:
    """An access cut into vectors of `digits`. Each is checked by its first element alone."""
    if isinstance(op, IndexedAccess):
        return indexed_vectors(context, op, Widening(context, layout), digits)
    assert isinstance(op, Load | Store)
    return _tile_vectors(context, op, layout, digits, is_whole)


def lies_inside(context: Context, op: Load | Store) -> str:
    """Whether a tile is wholly inside its array. If so, its `vectors` need no checks."""
    conditions = []
    for offset, size, extent in zip(
        op.offsets, access_shape(op), context.arrays[op.array].extents, strict=True
    ):
        conditions.append(context.word(offset) + size <= extent)
        conditions.append(context.word(offset) >= 0 if context.facts[offset].low < 0 else "true")
    return context.writer.all_of(*conditions)


def _tile_vectors(
    context: Context, op: Load | Store, layout: Layout, digits: Digits, is_whole: bool
) -> Iterator[Vector]:
    strides = context.arrays[op.array].strides
    contiguous = context.facts.array(op.array).contiguous_axis
    axes = range(len(layout.shape))
    own = [context.threads.sum(layout, along(axis)) for axis in axes]
    address = _first_address(context, op, own)
    checks = [
        _Bounds(context, op, axis, layout.shape[axis], own[axis]) for axis in axes if not is_whole
    ]
    across = [digit.axis for digit in without(layout.register, digits)]
    most_varied = max(axes, key=across.count, default=0)

    # Stepping from row to row keeps fewer multiples of the strides in registers.
    previous = (0,) * len(axes)
    rows = {previous: address}
    for group in layout.groups(digits):
        coordinates = layout.coordinates[group[0]]
        row = tuple(0 if axis == contiguous else coordinates[axis] for axis in axes)
        if row not in rows:
            rows[row] = sum((strides[a] * (row[a] - previous[a]) for a in axes), rows[previous])
            previous = row
        offset = 0 if contiguous is None else coordinates[contiguous] * op.array.dtype.itemsize
        inside = [check.holds(at) for check, at in zip(checks, coordinates, strict=False)]
        if checks and _is_among_products(op):
            others = context.writer.all_of(*inside[:most_varied], *inside[most_varied + 1 :])
            inside = [checks[most_varied].holds_if(others, coordinates[most_varied])]
        yield Vector(group, rows[row], offset, context.writer.all_of(*inside))


def _is_among_products(op: Access) -> bool:
    """Where every instruction and every register is taken from the tensor cores."""
    return isinstance(op, CopyTile) and bool(op.when)


def _first_address(context: Context, op: Load | Store, own: Sequence[Word]) -> Word:
    """Of the element at a thread's `own` coordinates in the tile."""
    (base, _, strides), writer = context.arrays[op.array], context.writer

    def distance(coordinates: Iterable[Word]) -> Word:
        return sum(
            (x * stride for x, stride in zip(coordinates, strides, strict=True)), base.like(0)
        )

    corner, inner = list(map(context.word, op.offsets)), [each.to("i64") for each in own]
    if _is_among_products(op):  # what changes from trip to trip is then the same in all threads
        apart = writer.apart(distance(inner).typed)
        address = base + distance(corner) + base.like(apart)
    else:
        address = base
        for start, at, stride in zip(corner, inner, strides, strict=True):
            address += (start + at) * stride
    if isinstance(op, CopyTile) and (op.copier is Copier.ASYNC or op.when):
        # Or LLVM would carry the address of each row from trip to trip, which would spill.
        return address.like(writer.hidden(address.typed))
    return address


class _Bounds:
    """Along one axis, the coordinates of a thread's elements that are inside the array."""

    def __init__(self, context: Context, op: Load | Store, axis: int, size: int, own: Word) -> None:
        self._writer = context.writer
        self._whole = "true"
        self._first: Word | None = None
        self._end: Word | None = None
        loops = [loop for loop in context.dependences.loops(op) if isinstance(loop, For)]
        if is_inside(op, axis, context.facts, loops):
            return
        offset, extent = context.word(op.offsets[axis]), context.arrays[op.array].extents[axis]
        if size == 1:  # as unsigned, a negative offset is too large
            self._whole = offset.test("ult", extent)
            return
        if context.facts.array(op.array).is_regular:
            offset, extent = narrow_offset(offset), extent.to("i32")
            before, remaining = offset.like(0) - offset, extent - offset
        else:
            before, remaining = (
                (n - offset).clamp(0, size).to("i32") for n in (offset.like(0), extent)
            )
        self._end = remaining - own
        known = context.facts[op.offsets[axis]]
        if known.low < 0 and known.divisor % size == 0:  # it cannot straddle the start
            self._whole = offset >= 0
        elif known.low < 0:
            self._first = before - own

    def holds(self, coordinate: int) -> str:
        from_start = self._first <= coordinate if self._first else "true"
        return self._writer.all_of(
            self._whole, from_start, self._end > coordinate if self._end else "true"
        )

    def holds_if(self, others: str, coordinate: int) -> str:
        """In one comparison. ptxas keeps few predicates, and would repeat those of `others`."""
        if not self._end or self._first or others == "true":
            return self._writer.all_of(others, self.holds(coordinate))
        is_open = Typed("i1", self._writer.all_of(others, self._whole))
        end = self._writer.pure_ptx("selp.b32 $0, $1, 0, $2;", "i32", self._end.typed, is_open)
        return self._end.like(end) > coordinate


def indexed_vectors(
    context: Context, op: IndexedAccess, widening: Widening, digits: Digits, is_cut: bool = False
) -> Iterator[Vector]:
    """If a vector `is_cut` by the mask, that is left to the caller."""
    base, axes = context.arrays[op.array].base, range(len(op.indices))
    for group in widening.layout.groups(digits):
        is_wanted = "true" if is_cut else widening.first(op.mask, group[0], False)
        address, is_inside = indexed_place(op, widening, group[0], axes, base)
        yield Vector(group, address, 0, context.writer.all_of(is_wanted, is_inside))


def indexed_place(
    op: IndexedAccess, widening: Widening, register: int, axes: Iterable[int], address: Word
) -> tuple[Word, str]:
    """An address moved by the indices of some axes, and whether those are inside the array."""
    context, conditions = widening.context, []
    _, extents, strides = context.arrays[op.array]
    for axis in axes:
        tile, rises = op.indices[axis], axis == context.facts.array(op.array).contiguous_axis
        index = context.threads.word(widening.first(tile, register, rises), llvm_type(tile.dtype))
        address += index.to("i64") * strides[axis]
        if op.check_bounds:  # as unsigned, a negative index is too large
            is_narrow = index.type == llvm_type(op.array.array_type.index_dtype)
            compared = index if is_narrow else index.to("i64")
            conditions.append(compared.test("ult", extents[axis].to(compared.type)))
    return address, context.writer.all_of(*conditions)
