"""Emits atomic updates. Of the threads that hold an element, only its owner makes one."""

from __future__ import annotations

from functools import partial

from tile.dtypes import DType, Kind, bfloat16, float16, float32, float64
from tile.enums import ACQUIRES
from tile.lowering.analysis.accesses import is_reduction, pattern
from tile.lowering.emit import packing
from tile.lowering.emit.addresses import indexed_vectors, vectors
from tile.lowering.emit.bins import copy_for, operation_name, update_copy
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import through_shared
from tile.lowering.emit.ordering import ordered, semantics
from tile.lowering.emit.reporting import report_atomic
from tile.lowering.emit.widening import side_by_side, widen
from tile.lowering.emit.writer import Typed, operand_list
from tile.lowering.program import VECTOR_BYTES
from tile.lowering.target import Feature, Target
from tile.ops.memory import Atomic

_FLOATS: dict[DType, str] = {float16: "f16", bfloat16: "bf16", float32: "f32", float64: "f64"}


def _operation(op: Atomic) -> str:
    dtype = op.array.dtype
    if dtype in (float16, bfloat16) and op.kind in ("add", "max", "min"):
        return f"{op.kind}.noftz.{_FLOATS[dtype]}"
    return operation_name(op.kind, dtype)


# From the 16 bits `x` to the float `y`, and back. A bfloat16 is rounded on its bit pattern.
_WIDENINGS: dict[DType, str] = {
    float16: "cvt.f32.f16 {y}, {x};",
    bfloat16: "cvt.u32.u16 {y}, {x}; shl.b32 {y}, {y}, 16;",
}
_NARROWINGS: dict[DType, str] = {
    float16: "cvt.rn.f16.f32 {x}, {y};",
    bfloat16: "setp.nan.f32 p, {y}, {y}; bfe.u32 t, {y}, 16, 1; add.u32 t, t, 32767; "
    "add.u32 t, t, {y}; shr.u32 t, t, 16; selp.b32 t, 32767, t, p; cvt.u16.u32 {x}, t;",
}


def _swap_loop(op: Atomic, target: Target) -> str:
    """A float update with no instruction. Operands: old value, address, update, is active."""
    dtype, space = op.array.dtype, semantics(op)
    bits, update = dtype.bitwidth, f"{op.kind}.{_FLOATS[dtype]} best, $0, $2;"
    if bits == 16 and (op.kind == "add" or not target.has(Feature.BFLOAT16)):
        widened = (_WIDENINGS[dtype].format(x=x, y=y) for x, y in (("$0", "a"), ("$2", "b")))
        narrowed = _NARROWINGS[dtype].format(x="best", y="a")
        update = f"{' '.join(widened)} {op.kind}.f32 a, a, b; {narrowed}"
    # A sum is written even if it is unchanged, since the write may be a release.
    skip = "" if op.kind == "add" else f"setp.eq.b{bits} p, best, $0; @p bra DONE; "
    return (
        f"{{ .reg .pred p; .reg .b{bits} seen, best; .reg .b32 a, b, t; @!$3 bra DONE; "
        f"ld.{space}.b{bits} $0, [$1]; AGAIN: {update} {skip}"
        f"atom.{space}.cas.b{bits} seen, [$1], $0, best; setp.ne.b{bits} p, seen, $0; "
        f"mov.b{bits} $0, seen; @p bra AGAIN; DONE: }}"
    )


# How a narrow element's `new` bits come from its `old` ones and the operands `x` and `y`.
_NARROW_UPDATES = {
    **{kind: f"{kind}.{{type}} new, old, x;" for kind in ("add", "max", "min")},
    **{kind: f"{kind}.b32 new, old, x;" for kind in ("and", "or", "xor")},
    "exch": "mov.b32 new, x;",
    "cas": "setp.eq.b32 p, old, x; selp.b32 new, y, old, p;",
}


def _narrow_loop(op: Atomic) -> str:
    """The only narrow atomic swaps 16 bits. A byte's neighbour is swapped for itself.

    Operands: old value, address, each input, is active. The first swap guesses that memory is zero.
    """
    bits, count = op.array.dtype.bitwidth, len(op.inputs)
    type = "s32" if op.array.dtype.kind is Kind.SIGNED else "u32"
    inputs = " ".join(
        f"cvt.u32.u16 {name}, ${2 + k}; bfe.{type} {name}, {name}, 0, {bits};"
        for k, name in enumerate("xy"[:count])
    )
    return (
        "{ .reg .pred p; .reg .b16 guess, seen, next; .reg .b32 at, pair, old, new, x, y; "
        f".reg .b64 base; @!${2 + count} bra DONE; and.b64 base, $1, -2; cvt.u32.u64 at, $1; "
        f"and.b32 at, at, 1; shl.b32 at, at, 3; {inputs} mov.b16 guess, 0; "
        f"AGAIN: cvt.u32.u16 pair, guess; bfe.{type} old, pair, at, {bits}; "
        f"{_NARROW_UPDATES[op.kind].format(type=type)} bfi.b32 pair, new, pair, at, {bits}; "
        f"cvt.u16.u32 next, pair; atom.{semantics(op)}.cas.b16 seen, [base], guess, next; "
        "setp.ne.b16 p, seen, guess; mov.b16 guess, seen; @p bra AGAIN; "
        "cvt.u16.u32 $0, old; DONE: }"
    )


def _loop_for(op: Atomic, target: Target) -> str:
    """The code of an update that has no instruction."""
    if op.array.dtype in _FLOATS and op.kind in ("add", "max", "min"):
        can_add = op.array.dtype is not bfloat16 or target.has(Feature.WIDE_ATOMICS)
        return "" if op.kind == "add" and can_add else _swap_loop(op, target)
    return _narrow_loop(op) if op.array.dtype.itemsize < 4 else ""


def _vector_bytes(op: Atomic, target: Target) -> int:
    """How much one instruction can update, if it returns nothing."""
    if op.kind != "add" or op.array.dtype not in (float16, bfloat16, float32):
        return 0
    return VECTOR_BYTES if target.has(Feature.WIDE_ATOMICS) else 4


def _reduce(op: Atomic, context: Context) -> None:
    """An update whose old values nothing needs."""
    writer, dtype, held = context.writer, op.array.dtype, context.layouts[op.result]
    access = pattern(op, context.facts, _vector_bytes(op, context.target))
    is_word = access.width == 1 and dtype.itemsize == 4
    if is_word and all(x in context.layouts.free for x in (*op.indices, op.mask)):
        widening = side_by_side(context, held, access.axis)
    else:
        widening = widen(context, held, access.axis, access.width, dtype)
    updates = widening.swapped(dtype, context.tile(op.inputs[0], held))
    digits, owner = (
        widening.layout.vector(access.axis, access.width),
        context.threads.is_owner(held),
    )
    operation, _, type = _operation(op).rpartition(".")
    type += "x2" if digits and dtype.itemsize == 2 else ""
    with ordered(context, op, held):
        for registers, address, _, is_active in indexed_vectors(context, op, widening, digits):
            words = packing.pack(writer, dtype, [updates[register] for register in registers])
            count = len(words)
            writer.require_ptx(81 if count > 1 else 0)
            vector, values = (f".v{count}", operand_list(1, count)) if count > 1 else ("", "$1")
            text = f"red.{semantics(op)}.{operation}{vector}.{type} [$0], {values};"
            writer.ptx(text, address, *words, when=writer.all_of(is_active, owner))


@emit_op.register
def _atomic(op: Atomic, context: Context) -> None:
    loop = _loop_for(op, context.target)
    report_atomic(op, bool(loop), context.module.notes)
    if is_reduction(op, context.uses) and not loop and op.order not in ACQUIRES:
        if copy := copy_for(op, context):
            arms = partial(update_copy, op, copy, context), partial(_reduce, op, context)
            context.branch(copy.is_used, *arms)
        else:
            _reduce(op, context)
        return
    writer, dtype, layout = context.writer, op.array.dtype, context.layouts[op.result]
    inputs = [context.tile(value, layout) for value in op.inputs]
    owner, is_used = context.threads.is_owner(layout), context.uses[op.result] > 0
    instruction = f"{semantics(op)}.{_operation(op)}"
    results: list[str] = []
    with ordered(context, op, layout):
        for (register,), address, _, is_active in vectors(context, op, layout, ()):
            words = [packing.pack(writer, dtype, [tile[register]])[0] for tile in inputs]
            when = writer.all_of(is_active, owner)
            missing = [words[0] if op.kind == "cas" else Typed(words[0].type, "0")]
            if loop:
                old = writer.ptx(loop, address, *words, Typed("i1", when), updates=missing)
            else:
                operands = ", ".join(f"${2 + i}" for i in range(len(words)))
                text = f"atom.{instruction} $0, [$1], {operands};"
                old = writer.ptx(text, address, *words, updates=missing, when=when)
            results += packing.unpack(writer, dtype, old, 1) if is_used else []
    if is_used and layout.has_copies:
        results = through_shared(context.threads, dtype, results, layout, layout)
    context.define(op.result, results)
