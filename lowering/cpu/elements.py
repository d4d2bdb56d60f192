"""Accesses that find an address for each element: gathers, scatters, and all that is atomic.

Every one checks its bounds, whatever the kernel has promised.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile.dtypes import Kind, float32, float64
from tile.enums import ACQUIRES, RELEASES, MemoryOrder
from tile.lowering.analysis.accesses import access_shape
from tile.lowering.cpu.axes import last_long_axis
from tile.lowering.cpu.buffers import (
    Place,
    each_place,
    from_memory,
    read_lanes,
    stored_element,
    to_memory,
    write_lanes,
)
from tile.lowering.cpu.context import Array, Context, emit_op
from tile.lowering.cpu.conversions import cast, flushed
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Vector
from tile.lowering.cpu.waiting import observe
from tile.ops.memory import Access, Atomic, Gather, IndexedAccess, Load, Scatter, Store

_ANY_INT32 = 1 << 31


@emit_op.register
def access_elements(op: Gather | Scatter | Atomic | Load | Store, context: Context) -> None:
    code = context.code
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


def _locate(op: Access, array: Array, place: Place, context: Context) -> tuple[Vector, Vector]:
    """The address of each lane, or of the first if the others follow it; and the lanes to touch."""
    if isinstance(op, IndexedAccess):
        indices = [context.read(each, place) for each in op.indices]
        tests = [context.read(op.mask, place)]
    else:
        assert isinstance(op, Load | Store)
        pairs = zip(op.offsets, place.coordinates, strict=True)
        indices, tests = [context.scalar(offset) + at.first for offset, at in pairs], []
    for index, extent in zip(indices, array.extents, strict=True):
        limit = extent if index.bits == 64 else extent.call("umin", _ANY_INT32).resized("i32")
        tests.append(index.test("ult", limit))
    return _address(array, indices, place.lanes), context.code.every(*tests)


def _address(array: Array, indices: Sequence[Vector], lanes: int) -> Vector:
    elements, itemsize = array.elements, array.elements.dtype.itemsize
    pairs = sorted(zip(indices, elements.strides, strict=True), key=lambda pair: pair[0].lanes)
    address, is_run = elements.address, False
    for index, stride in pairs:
        if stride.number != itemsize:
            address += index.resized("i64") * stride
        elif index.ramp and index.ramp.step == 1 and sum(x.lanes > 1 for x in indices) == 1:
            address, is_run = address.indexed(f"i{8 * itemsize}", index.ramp.first), True
        else:
            address = address.indexed(f"i{8 * itemsize}", index)
    return address if is_run else address.spread(lanes)


def _read_all(op: Load | Gather, context: Context) -> None:
    code, dtype, array = context.code, op.array.dtype, context.array(op.array)
    element = stored_element(dtype)

    def read_one(address: Vector) -> list[Vector]:
        is_weak = op.order is MemoryOrder.WEAK
        return [address.load(element) if is_weak else address.load_atomically(element)]

    def read(place: Place) -> Vector:
        address, mask = _locate(op, array, place, context)
        padding = to_memory(context.read(op.padding, place))
        if place.lanes > 1:
            return from_memory(read_lanes(address, mask, padding.spread(place.lanes)), dtype)
        (x,) = code.when(mask, lambda: read_one(address), lambda: [padding])
        observe(x, context)
        return from_memory(x, dtype)

    if op.order is MemoryOrder.WEAK:
        context.define(op.result, read)
    else:
        home = context.home(op.result)
        each_place(code, op.result.shape, None, lambda place: home.write(place, read(place)))


def _write_all(op: Store | Scatter, context: Context) -> None:
    """In row-major order, so that the same lane wins in each field of a record."""
    code, array, is_weak = context.code, context.array(op.array), op.order is MemoryOrder.WEAK

    def write(place: Place) -> None:
        address, mask = _locate(op, array, place, context)
        x = to_memory(context.read(op.tile, place))
        if place.lanes > 1:
            write_lanes(address, mask, x.spread(place.lanes))
        elif is_weak:
            code.when(mask, lambda: address.store(x))
        else:
            text = f"store atomic {x}, {address} monotonic, align {op.array.dtype.itemsize}"
            code.when(mask, lambda: code.statement(text))

    each_place(code, access_shape(op), last_long_axis(op.tile) if is_weak else None, write)


def _update_all(op: Atomic, context: Context) -> None:
    code, is_used = context.code, bool(context.fusion.readings[op.result])
    home = context.home(op.result) if is_used else None

    def each_lane(array: Array, update: Callable[..., Vector]) -> None:
        def lane(place: Place) -> None:
            address, mask = _locate(op, array, place, context)
            inputs = [context.read(each, place) for each in op.inputs]
            untouched = inputs[0] if op.kind == "cas" else inputs[0].like(0)
            (old,) = code.when(mask, lambda: [update(address, *inputs)], lambda: [untouched])
            observe(old, context)
            if home:
                home.write(place, old)

        each_place(code, op.result.shape, None, lane)

    def shared() -> None:
        each_lane(context.array(op.array), lambda *operands: _update(op, *operands))

    def add_alone(address: Vector, x: Vector) -> Vector:
        address.store((old := address.load(x.element)) + x)
        return old

    if private := context.private.get(op.array):
        code.when(private[0], lambda: each_lane(private[1], add_alone), shared)
    else:
        shared()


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
