"""Atomic updates, one lane at a time."""

from __future__ import annotations

from tile.dtypes import Kind, bool_, float32, float64
from tile.lowering.cpu.buffers import Place, each_place, from_memory, to_memory
from tile.lowering.cpu.context import Context, emit_op
from tile.lowering.cpu.conversions import cast, flushed
from tile.lowering.cpu.counters import PrivateCounters
from tile.lowering.cpu.fusion import is_tile
from tile.lowering.cpu.lanes import address_of, in_order, locate
from tile.lowering.cpu.references import refer
from tile.lowering.cpu.vectors import Vector
from tile.lowering.cpu.waiting import observe
from tile.ops.memory import Atomic


@emit_op.register
def _atomic(op: Atomic, context: Context) -> None:
    with in_order(op, context):
        if context.is_aligned(op):
            context.state(PrivateCounters).update(op, lambda: _update_all(op, context))
        else:
            refer(op, context)


def _update_all(op: Atomic, context: Context) -> None:
    code = context.code
    is_used = context.fusion.readings[op.result] or not is_tile(op.result)
    home = context.home(op.result) if is_used else None

    def update(place: Place) -> None:
        indices, mask = locate(op, place, context)
        address = address_of(context.array(op.array).elements, indices)
        inputs = [to_memory(context.read(each, place)) for each in op.inputs]
        untouched = inputs[0] if op.kind == "cas" else inputs[0].like(0)
        (old,) = code.when(mask, lambda: [_update(op, address, *inputs)], lambda: [untouched])
        observe(old, context)
        if home:
            home.write(place, from_memory(old, op.array.dtype))

    each_place(code, op.result.shape, None, update)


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
        return address.modify("xchg", x)
    if dtype.kind in Kind.INTEGER:
        is_unsigned = dtype.kind is Kind.UNSIGNED and op.kind in ("min", "max")
        return address.modify(f"u{op.kind}" if is_unsigned else op.kind, x)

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
