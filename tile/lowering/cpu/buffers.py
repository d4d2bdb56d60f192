"""Strided memory, the places in a tile that a vector stands for, and the loops over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tile.dtypes import DType, bool_
from tile.ir.types import Shape
from tile.lowering.cpu.conversions import cast
from tile.lowering.cpu.vectors import Code, Vector, element_of

LINE_BYTES = 64
_SHORT_RUN = 16  # bytes that are too few to prefetch for


class Coordinate(NamedTuple):
    """Along one axis, lane `k` is at `first + k * step`."""

    first: Vector
    step: int = 0


class Place(NamedTuple):
    """The elements of a tile that are in the lanes of one vector."""

    coordinates: tuple[Coordinate, ...]
    lanes: int = 1

    def moved(self, axis: int, first: Vector, step: int = 0) -> Place:
        before, after = self.coordinates[:axis], self.coordinates[axis + 1 :]
        return Place((*before, Coordinate(first, step), *after), self.lanes)


def place_at(indices: Sequence[Vector], axis: int | None = None, lanes: int = 1) -> Place:
    """The `lanes` elements from `indices` on, along `axis`."""
    steps = (int(each == axis and lanes > 1) for each in range(len(indices)))
    return Place(tuple(map(Coordinate, indices, steps)), lanes)


def stored_element(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element_of(dtype)


def from_memory(x: Vector, dtype: DType) -> Vector:
    return x.test("ne", 0) if dtype is bool_ else x


def to_memory(x: Vector) -> Vector:
    return x.resized("i8", is_signed=False) if x.element == "i1" else x


def read_run(address: Vector, mask: Vector, padding: Vector) -> Vector:
    """The elements from an address on, where `mask` is true."""
    operands = f"ptr align 1 {address.name}, {mask.spread(padding.lanes)}, {padding}"
    text = f"call {padding.type} @llvm.masked.load({operands})"
    return address.code.effect(padding.element, padding.lanes, text)


def write_run(address: Vector, mask: Vector, x: Vector) -> None:
    operands = f"{x}, ptr align 1 {address.name}, {mask.spread(x.lanes)}"
    address.code.statement(f"call void @llvm.masked.store({operands})")


def read_each(addresses: Sequence[Vector], element: str) -> Vector:
    """A lane from each address. The gathers of most processors are slower than this."""
    return addresses[0].code.joined([each.load(element) for each in addresses])


def read_items(address: Vector, dtype: DType, index: Vector) -> Vector:
    """Items of a dense vector in memory."""
    element = stored_element(dtype)
    return from_memory(
        read_each([address.indexed(element, k) for k in index.split()], element), dtype
    )


@dataclass(frozen=True)
class Buffer:
    """Elements in memory, with a stride in bytes for each axis."""

    address: Vector
    strides: tuple[Vector, ...]
    dtype: DType
    ahead: Vector | None = None  # where the next tile is expected, in bytes from this one

    @classmethod
    def dense(cls, address: Vector, dtype: DType, shape: Shape, axis: int | None) -> Buffer:
        """In row-major order, except that `axis` comes last."""
        order = sorted(range(len(shape)), key=lambda each: each == axis)
        sizes = {each: math.prod(shape[k] for k in order[i + 1 :]) for i, each in enumerate(order)}
        strides = (sizes[each] * dtype.itemsize for each in range(len(shape)))
        return cls(address, tuple(map(address.code.constant, strides)), dtype)

    def contiguous_axis(self, shape: Shape) -> int | None:
        """The axis of a tile of `shape` along which neighbours are known to be neighbours here."""
        pairs = enumerate(zip(self.strides, shape, strict=True))
        return next((k for k, (x, n) in pairs if n > 1 and x.number == self.dtype.itemsize), None)

    def address_of(self, indices: Sequence[Vector]) -> Vector:
        address = self.address
        for index, stride in zip(indices, self.strides, strict=True):
            address += index * stride
        return address

    def moved(self, indices: Sequence[Vector]) -> Buffer:
        return replace(self, address=self.address_of(indices))

    def otherwise(self, condition: Vector, other: Buffer) -> Buffer:
        """This one if `condition` holds, and else the other."""
        pairs = zip(self.strides, other.strides, strict=True)
        strides = tuple(x if x == y else condition.select(x, y) for x, y in pairs)
        return replace(self, address=condition.select(self.address, other.address), strides=strides)

    def read(self, place: Place) -> Vector:
        (address, step), element = self._lanes(place), stored_element(self.dtype)
        lanes, itemsize = place.lanes, self.dtype.itemsize
        if step.number in (0, itemsize):
            x = address.load(element, lanes if step.number else 1)
        elif step.number == -itemsize:
            x = (address + (1 - lanes) * itemsize).load(element, lanes).shuffled(range(lanes)[::-1])
        else:
            x = read_each([address + step * lane for lane in range(lanes)], element)
        return from_memory(x, self.dtype)

    def read_where(self, place: Place, mask: Vector, padding: Vector) -> Vector:
        """Of lanes that follow each other in memory."""
        return read_run(self._lanes(place)[0], mask, padding.spread(place.lanes))

    def write(self, place: Place, x: Vector) -> None:
        address, step = self._lanes(place)
        x = to_memory(x).spread(place.lanes)
        if place.lanes == 1 or step.number == self.dtype.itemsize:
            address.store(x)
        else:
            for lane, element in enumerate(x.split()):
                (address + step * lane).store(element)

    def _lanes(self, place: Place) -> tuple[Vector, Vector]:
        """The address of the first lane, and the bytes to the next. A run of memory prefetches."""
        step = self.address.code.constant(0)
        for coordinate, stride in zip(place.coordinates, self.strides, strict=True):
            step += stride * coordinate.step
        address = self.address_of([each.first for each in place.coordinates])
        if self.ahead and step.number == self.dtype.itemsize:
            self._prefetch(address + self.ahead, place)
        return address, step

    def _prefetch(self, address: Vector, place: Place) -> None:
        """Once for all the slices of a row. If it straddles lines, it shares the first with a tile
        that is here already."""
        known, size = address.code.known, place.lanes * self.dtype.itemsize
        row = self.ahead, *(each.first for each in place.coordinates if not each.step)
        if size > _SHORT_RUN and row not in known:
            known[row] = True
            for offset in range(size - 1, -1, -LINE_BYTES):
                (address + offset).prefetch()


def lanes_within(extent: int, most: int) -> int:
    """The longest vector, of at most `most` lanes, that an axis holds."""
    return min(most, 1 << (extent.bit_length() - 1))


def vector_start(index: Vector, lanes: int, extent: int) -> Vector:
    """Where vector number `index` starts. The last overlaps the one before, so it needs no mask."""
    if index.number is not None:
        return index.like(min(index.number * lanes, extent - lanes))
    return (index * lanes).call("umin", extent - lanes) if extent % lanes else index * lanes


def each_index(
    code: Code,
    shape: Shape,
    widths: Sequence[int],
    body: Callable[[list[Vector]], None],
    unrolled: int = 1,
) -> None:
    """Loop over the parts of `widths` that cover `shape`, with the wide axes innermost.

    If there are at most `unrolled` parts, no loop is made, so that a tile can stay in registers.
    """
    counts = [-(-extent // width) for extent, width in zip(shape, widths, strict=True)]
    order = sorted(range(len(shape)), key=lambda axis: widths[axis] > 1)

    def nest(known: dict[int, Vector]) -> None:
        if len(known) == len(shape):
            body([vector_start(known[k], widths[k], shape[k]) for k in range(len(shape))])
        else:
            axis = order[len(known)]
            code.loop(counts[axis], lambda index: nest(known | {axis: index}))

    if math.prod(counts) > unrolled:
        nest({})
        return
    for numbers in itertools.product(*(range(counts[axis]) for axis in order)):
        nest(dict(zip(order, map(code.constant, numbers), strict=True)))


def each_place(
    code: Code, shape: Shape, axis: int | None, body: Callable[[Place], None], unrolled: int = 1
) -> None:
    """Loop over a tile in vectors along `axis`, or by elements if that is None."""
    most = code.processor.lanes
    if math.prod(shape) <= most * unrolled and math.prod(shape).bit_count() == 1:
        most *= unrolled  # LLVM keeps a buffer in registers more surely if it is used whole
    lanes = 1 if axis is None else lanes_within(shape[axis], most)
    widths = [lanes if each == axis else 1 for each in range(len(shape))]
    each_index(code, shape, widths, lambda at: body(place_at(at, axis, lanes)), unrolled)


def copy(source: Buffer, target: Buffer, shape: Shape, unrolled: int = 1) -> None:
    """Copy a whole tile, and convert it to the target's dtype."""
    along, across = source.contiguous_axis(shape), target.contiguous_axis(shape)

    def read(place: Place) -> Vector:
        return cast(source.read(place), source.dtype, target.dtype)

    def move(place: Place) -> None:
        target.write(place, read(place))

    if along is None or across is None or source.strides[across].number == 0 or along == across:
        each_place(source.address.code, shape, across, move, unrolled)
    else:
        _transpose(read, target, shape, along, across)


def _transpose(
    read: Callable[[Place], Vector], target: Buffer, shape: Shape, along: int, across: int
) -> None:
    """Copy by squares, which are read `along` one axis and written `across` it."""
    code = target.address.code
    side = lanes_within(min(shape[along], shape[across]), code.processor.lanes)

    def square(corner: list[Vector]) -> None:
        def line(axis: int, other: int, number: int) -> Place:
            return place_at(corner, axis, side).moved(other, corner[other] + number)

        rows = [read(line(along, across, k)).spread(side) for k in range(side)]
        for bit in (1 << k for k in range(side.bit_length() - 1)):
            # Swap this bit of a row's number with the same bit of a lane's.
            low = [lane - bit + side if lane & bit else lane for lane in range(side)]
            high = [lane + side if lane & bit else lane + bit for lane in range(side)]
            rows = [
                rows[k & ~bit].shuffled(high if k & bit else low, rows[k | bit])
                for k in range(side)
            ]
        for k, row in enumerate(rows):
            target.write(line(across, along, k), row)

    each_index(
        code, shape, [side if k in (along, across) else 1 for k in range(len(shape))], square
    )


def copy_box(source: Buffer, target: Buffer, shape: Shape, counts: Sequence[Vector]) -> None:
    """Copy a part of a tile of `shape`, whose extents are positive and known only at run time."""
    code, axis = source.address.code, source.contiguous_axis(shape)
    if axis != target.contiguous_axis(shape) or source.dtype is bool_:  # whose bytes become 0 or 1
        axis = None

    def nest(indices: list[Vector]) -> None:
        if len(indices) < len(shape):
            is_single = len(indices) == axis or shape[len(indices)] == 1
            code.loop(1 if is_single else counts[len(indices)], lambda k: nest([*indices, k]))
        elif axis is None:
            target.write(place_at(indices), source.read(place_at(indices)))
        else:
            ends = f"{target.address_of(indices)}, {source.address_of(indices)}"
            size = counts[axis] * source.dtype.itemsize
            code.statement(f"call void @llvm.memcpy({ends}, {size}, i1 false)")

    nest([])
