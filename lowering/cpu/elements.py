"""Accesses that find an address for each element: gathers, scatters, and all that is atomic.

Every one checks its bounds, whatever the kernel has promised.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile.dtypes import Kind, bool_, float32, float64, int32
from tile.enums import ACQUIRES, RELEASES, MemoryOrder
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.buffers import (
    Buffer,
    Place,
    each_index,
    each_place,
    from_memory,
    place_at,
    read_each,
    read_run,
    stored_element,
    to_memory,
    write_run,
)
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.conversions import cast, flushed
from tile.lowering.cpu.prefetching import next_move
from tile.lowering.cpu.program import WORD_BYTES
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Ramp, Vector
from tile.lowering.cpu.waiting import observe
from tile.ops.memory import Access, Atomic, Gather, IndexedAccess, Load, Scatter, Store

_ANY_INT32 = 1 << 31
_COUNTS_PER_TRIP = 16


@emit_op.register
def access_elements(op: Gather | Scatter | Atomic | Load | Store, context: Context) -> None:
    code = context.code
    if isinstance(op, IndexedAccess):  # which leaves what no lane changes outside the loops
        _locate(op, context.origin(op.mask), context)
    if op.order in RELEASES:
        code.statement("fence release")
    if op.order is not MemoryOrder.WEAK and not context.is_aligned(op):
        refer(op, context)
    elif isinstance(op, Atomic):
        _update_all(op, context)
    elif isinstance(op, Load | Gather):
        _read_all(op, context)
    else:
        _write_all(op, context)
    if op.order in ACQUIRES:
        code.statement("fence acquire")


def _locate(op: Access, place: Place, context: Context) -> tuple[list[Vector], Vector]:
    """The indices of some lanes along each axis, and which of the lanes touch the array."""
    if isinstance(op, IndexedAccess):
        indices = [context.read(each, place) for each in op.indices]
        tests = [context.read(op.mask, place)]
    else:
        assert isinstance(op, Load | Store)
        pairs = zip(op.offsets, place.coordinates, strict=True)
        indices, tests = [context.scalar(offset) + at.first for offset, at in pairs], []
    for index, extent in zip(indices, context.array(op.array).extents, strict=True):
        limit = extent if index.bits == 64 else extent.call("umin", _ANY_INT32).resized("i32")
        tests.append(index.test("ult", limit))
    return indices, context.code.every(*tests)


def _address(elements: Buffer, indices: Sequence[Vector]) -> Vector:
    return elements.address_of([each.resized("i64") for each in indices])


def _start_of_run(elements: Buffer, indices: Sequence[Vector], lanes: int) -> Vector | None:
    """The address of the first lane, if the others follow it in memory."""
    pairs = zip(indices, elements.strides, strict=True)
    varying = [(index.ramp, stride) for index, stride in pairs if index.lanes > 1]
    match varying:
        case [] if lanes == 1:
            return _address(elements, indices)
        case [(Ramp(step=1), stride)] if stride.number == elements.dtype.itemsize:
            return _address(elements, [x.ramp.first if x.ramp else x for x in indices])
    return None


def _read_apart(elements: Buffer, indices: Sequence[Vector], mask: Vector) -> Vector:
    """The lanes that must not touch the array read something else that exists."""
    code, element = mask.code, stored_element(elements.dtype)
    spare = code.variable(WORD_BYTES)
    varying = [axis for axis, index in enumerate(indices) if index.lanes > 1]
    if len(varying) != 1:
        return read_each(mask.select(_address(elements, indices), spare).split(), element)
    (axis,), zero = varying, code.constant(0)
    line = _address(elements, [zero if k == axis else x for k, x in enumerate(indices)])
    start, places = mask.anywhere().select(line, spare), mask.select(indices[axis], 0).split()
    offsets = (each.resized("i64", is_signed=False) * elements.strides[axis] for each in places)
    return read_each([start + offset for offset in offsets], element)


def _read_all(op: Load | Gather, context: Context) -> None:
    code, dtype, elements = context.code, op.array.dtype, context.array(op.array).elements
    element, is_weak = stored_element(dtype), op.order is MemoryOrder.WEAK
    first = _address(elements, _locate(op, context.origin(op.result), context)[0])
    move = next_move(first, op.result.tile_type.size * dtype.itemsize) if is_weak else 0

    def read_one(address: Vector) -> list[Vector]:
        return [address.load(element) if is_weak else address.load_atomically(element)]

    def read(place: Place) -> Vector:
        indices, mask = _locate(op, place, context)
        padding = to_memory(context.read(op.padding, place))
        address = _start_of_run(elements, indices, place.lanes)
        if address is None:
            x = mask.select(_read_apart(elements, indices, mask), padding)
        elif place.lanes > 1:
            (address + move).prefetch()
            x = read_run(address, mask, padding.spread(place.lanes))
        else:
            (x,) = code.when(mask, lambda: read_one(address), lambda: [padding])
            observe(x, context)
        return from_memory(x, dtype)

    if is_weak:
        context.define(op.result, read)
    else:
        home = context.home(op.result)
        each_place(code, op.result.shape, None, lambda place: home.write(place, read(place)))


def _write_all(op: Store | Scatter, context: Context) -> None:
    """In row-major order, so that the same lane wins in each field of a record."""
    code, elements = context.code, context.array(op.array).elements
    is_weak = op.order is MemoryOrder.WEAK

    def write(place: Place) -> None:
        indices, mask = _locate(op, place, context)
        x = to_memory(context.read(op.tile, place))
        address = _start_of_run(elements, indices, place.lanes)
        if address is None:
            targets = mask.select(_address(elements, indices), code.stack(WORD_BYTES))
            for target, lane in zip(targets.split(place.lanes), x.split(place.lanes), strict=True):
                target.store(lane)
        elif place.lanes > 1:
            write_run(address, mask, x.spread(place.lanes))
        elif is_weak:
            code.when(mask, lambda: address.store(x))
        else:
            text = f"store atomic {x}, {address} monotonic, align {op.array.dtype.itemsize}"
            code.when(mask, lambda: code.statement(text))

    each_place(code, access_shape(op), last_long_axis(op.tile) if is_weak else None, write)


def _update_all(op: Atomic, context: Context) -> None:
    code = context.code
    home = context.home(op.result) if context.fusion.readings[op.result] else None

    def update(place: Place) -> None:
        indices, mask = _locate(op, place, context)
        address = _address(context.array(op.array).elements, indices)
        inputs = [to_memory(context.read(each, place)) for each in op.inputs]
        untouched = inputs[0] if op.kind == "cas" else inputs[0].like(0)
        (old,) = code.when(mask, lambda: [_update(op, address, *inputs)], lambda: [untouched])
        observe(old, context)
        if home:
            home.write(place, from_memory(old, op.array.dtype))

    def update_all() -> None:
        each_place(code, op.result.shape, None, update)

    if op.array in context.private:
        is_private, copy = context.private[op.array]
        code.when(is_private, lambda: _count(op, copy, context), update_all)
    else:
        update_all()


def _count(op: Atomic, copy: Buffer, context: Context) -> None:
    """Add to a thread's own counters. Their places are found first, in vectors."""
    code, shape = context.code, op.result.shape
    offsets = context.allocate(int32, shape, last_long_axis(op.result))

    def offsets_at(place: Place) -> Vector:
        (indices, mask), offset = _locate(op, place, context), code.constant(0, "i32")
        for index, stride in zip(indices, copy.strides, strict=True):
            offset += index.resized("i32") * stride.resized("i32")
        return mask.select(offset, -WORD_BYTES)  # which is spare

    def add(place: Place) -> None:
        address, term = copy.address + offsets.read(place), context.read(op.inputs[0], place)
        address.store(address.load(term.element) + term)

    def add_some(indices: list[Vector]) -> None:
        for k in range(widths[-1]):
            add(place_at([*indices[:-1], indices[-1] + k]))

    context.fill(offsets, shape, offsets_at)
    widths = [*[1] * (len(shape) - 1), math.gcd(shape[-1], _COUNTS_PER_TRIP)]
    each_index(code, shape, widths, add_some)


def modify(instruction: str, address: Vector, x: Vector) -> Vector:
    return x.code.effect(x.element, 1, f"atomicrmw {instruction} {address}, {x} monotonic")


def _exchange_if(address: Vector, expected: Vector, desired: Vector) -> Vector:
    """The old bits."""
    code, old = address.code, expected.view()
    pair = code.value(f"cmpxchg {address}, {old}, {desired.view()} monotonic monotonic")
    return code.effect(old.element, 1, f"extractvalue {{{old.type}, i1}} {pair}, 0")


def _update(op: Atomic, address: Vector, x: Vector, desired: Vector | None = None) -> Vector:
    dtype, code = op.array.dtype, address.code
    if desired:
        return _exchange_if(address, x, desired).view(x.element)
    if op.kind == "exch":
        return modify("xchg", address, x)
    if dtype.kind in Kind.INTEGER:
        is_unsigned = dtype.kind is Kind.UNSIGNED and op.kind in ("min", "max")
        return modify(f"u{op.kind}" if is_unsigned else op.kind, address, x)

    def combined(old: Vector) -> Vector:
        if dtype is bool_:
            return to_memory(from_memory(old, dtype)).apply(op.kind, x)
        if op.kind == "add" and dtype is float32:
            return flushed(flushed(old) + flushed(x))
        wide = float64 if dtype is float64 else float32
        a, b = cast(old, dtype, wide), cast(x, dtype, wide)
        return cast(a + b if op.kind == "add" else a.call(f"{op.kind}imumnum", b), wide, dtype)

    def attempt(old: Vector) -> tuple[Vector, list[Vector]]:
        found = _exchange_if(address, old, combined(old.view(x.element)))
        return found.test("eq", old), [found]

    first = address.load_atomically(f"i{dtype.bitwidth}")
    return code.until([first], attempt)[0].view(x.element)
