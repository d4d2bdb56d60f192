"""Emits matrix products by `mma.sync`, 16x8 results and 32 bytes of K at a time."""

from __future__ import annotations

import itertools

from tile.dtypes import Kind, float16, float64
from tile.lowering.emit import packing
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.operands import Operand, signed
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.unfinished import unfinished_copies
from tile.lowering.emit.wgmma import OPERAND_NAMES
from tile.lowering.emit.writer import Typed, Writer, operand_list
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Digits, binary_part
from tile.lowering.layouts.products import COLUMNS, ROWS
from tile.lowering.ops.products import Fragments, Product
from tile.lowering.ops.rings import CopyTile
from tile.lowering.ops.shared import shape_of
from tile.lowering.target import Feature
from tile.lowering.workarounds import UNSEEN_ZERO

_FLOAT8_PTX_VERSION = 84
_SUMS_IN_FLIGHT = 8
_LONG_STEP = 16  # instructions, half of which hide a read


def emit_mma_sync(op: Product, context: Context) -> list[str]:
    layout, itemsize = op.layout, op.a.dtype.itemsize
    a_shape, b_shape = shape_of(op.a), shape_of(op.b)
    acc = list(context.tile(op.acc, layout))
    left = Operand(context, op.a, products.left_operand(layout, a_shape, itemsize), COLUMNS)
    right = Operand(context, op.b, products.right_operand(layout, b_shape, itemsize), ROWS)
    a_digits = products.left_digits(a_shape, itemsize)
    b_digits = products.right_digits(b_shape, itemsize)
    groups = layout.groups(products.accumulator_digits(layout.shape))
    step = min(products.depth(itemsize), binary_part(a_shape[-1]))
    # Older cards lack the whole instruction. They do one half of K for all results, then the other.
    feature = Feature.WIDE_FLOAT64_MMA if op.a.dtype is float64 else Feature.DEEP_MMA
    halves = [None] if context.target.has(feature) else [0, 1]
    work = list(itertools.product(range(0, op.depth or a_shape[-1], step), halves, groups))
    per_step = len(halves) * len(groups)
    fences = _fences(op, context, len(work), per_step, len(halves) > 1)

    def fragments(k: int, group: list[int]) -> tuple[list[Typed], list[Typed]]:
        corner = layout.coordinates[group[0]]
        a = [signed(op, context.writer, x) for x in _fragment(left, corner, k, a_digits)]
        return a, _fragment(right, corner, k, b_digits)

    for done, (k, half, group) in enumerate(work, 1):
        old = [Typed(llvm_type(op.acc.dtype), acc[register]) for register in group]
        new = _multiply(op, context.writer, *fragments(k, group), old, half)
        for register, element in zip(group, new, strict=True):
            acc[register] = element
        if done in fences:
            for _, _, rest in work[done : done + (0 if op.sums_outside else -done % per_step)]:
                fragments(k, rest)  # or the rest of this step would wait for them
            context.writer.fence_schedule()
        unfinished_copies(context).advance(done / len(work))
    if not (op.depth or op.is_held_step):
        context.writer.fence_schedule()  # or the next product's operands are read early, and spill
    return acc


def _fences(op: Product, context: Context, count: int, per_step: int, is_halved: bool) -> range:
    """After which instructions to stop ptxas, which would spill in order to work further ahead."""
    if op.sums_outside:
        return range(_SUMS_IN_FLIGHT, count, _SUMS_IN_FLIGHT)
    if per_step < _LONG_STEP or op.b not in context.shared or context.target.has(Feature.WGMMA):
        return range(0)
    # With only 16 rows each instruction has a read of its own, and too many would be made early.
    has_few_rows = len({at[ROWS] for at in op.layout.coordinates}) <= 2
    if is_halved or (has_few_rows and op.a in context.shared):
        return range(per_step // 2, count, per_step)
    # A fence can cost a tenth, and keeps the making of an operand from mixing with steps.
    is_needed = op.a in context.shared and count > per_step and _is_crowded(context)
    return range(count // 2, count, count) if is_needed or has_few_rows else range(0)


def _is_crowded(context: Context) -> bool:
    """Whether copies are checked at both ends of an axis, which takes the last free registers."""
    copies = (op for op in context.dependences.region if isinstance(op, CopyTile))
    return any(context.facts[x].low < 0 for op in copies for x in op.offsets)


@emit_op.register
def _fragments(op: Fragments, context: Context) -> None:
    whole = Operand(context, op.x, op.whole, op.axis)
    elements = (whole.elements(at, op.start + at[op.axis])[0] for at in op.layout.coordinates)
    context.define(op.result, list(elements), op.layout)


def _fragment(operand: Operand, corner: tuple[int, ...], k: int, digits: Digits) -> list[Typed]:
    """An instruction's words. The last digit is the second half of K, which may be missing."""
    writer, elements = operand.writer, operand.elements(corner, k, digits)
    words = packing.pack(writer, operand.dtype, elements)
    whole = len(words) if digits[-1] in operand.layout.register else len(words) // 2
    words[whole:] = [Typed(words[0].type, "0")] * (len(words) - whole)
    if operand.dtype.itemsize == 1 and operand.dtype.kind not in Kind.INTEGER:
        first_constant = whole if all(x.startswith("%") for x in elements) else 0
        words[first_constant:] = [_hidden(writer, word) for word in words[first_constant:]]
    return words


def _hidden(writer: Writer, word: Typed) -> Typed:
    """Where ptxas has to widen float8 operands, it puts other numbers in place of constants."""
    zero = writer.pure_ptx(f"ld.const.b32 $0, [{UNSEEN_ZERO}];", "i32")
    return Typed("i32", writer.pure(f"or {word}, {zero}"))


def _multiply(
    op: Product, writer: Writer, a: list[Typed], b: list[Typed], acc: list[Typed], half: int | None
) -> list[str]:
    dtype = op.a.dtype
    depth, is_integer = products.depth(dtype.itemsize), dtype.kind in Kind.INTEGER
    if dtype is float64:
        types = "f64.f64.f64.f64"
    else:
        operands = f"{OPERAND_NAMES[dtype]}.{OPERAND_NAMES[op.b.dtype]}"
        types = f"satfinite.s32.{operands}.s32" if is_integer else f"f32.{operands}.f32"
    if dtype.itemsize == 1 and not is_integer:
        writer.require_ptx(_FLOAT8_PTX_VERSION)
    if op.sums_outside:
        part = _mma(writer, f"m16n8k{depth}", types, a, b, [Typed("float", "0.0")] * len(acc))
        # LLVM would sink its own additions below the next branch, and all the parts would spill.
        pairs = zip(acc, (Typed("float", name) for name in part), strict=True)
        return [writer.ptx("add.rn.f32 $0, $1, $2;", *x, outputs=["float"])[0] for x in pairs]
    if half is None:
        return _mma(writer, f"m16n8k{depth}", types, a, b, acc)
    a, b = a[2 * half : 2 * half + 2], [b[half]]
    if dtype is float16:
        return _mma(writer, f"m16n8k{depth // 2}", types, a, b, acc)
    upper = _mma(writer, f"m8n8k{depth // 2}", types, a[:1], b, acc[:2])
    return upper + _mma(writer, f"m8n8k{depth // 2}", types, a[1:], b, acc[2:])


def _mma(
    writer: Writer, shape: str, types: str, a: list[Typed], b: list[Typed], acc: list[Typed]
) -> list[str]:
    result, n = operand_list(0, len(acc)), len(acc)
    operands = f"{result}, {operand_list(n, len(a))}, {operand_list(n + len(a), len(b))}, {result}"
    return writer.ptx(f"mma.sync.aligned.{shape}.row.col.{types} {operands};", *a, *b, updates=acc)
