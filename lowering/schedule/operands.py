"""Turns each `Mma` into a `Product`, with its operands where its engine wants them."""

from __future__ import annotations

from collections.abc import Sequence

from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import axis_digits, invert
from tile.lowering.layouts.shared import SharedLayout, panels
from tile.lowering.layouts.views import operand_digits
from tile.lowering.notes import Notes
from tile.lowering.ops.products import Engine, Product
from tile.lowering.ops.shared import FromShared, SharedView, ToShared, shared_layout
from tile.lowering.schedule.warps import choose_engine, engine_advice
from tile.lowering.target import Target
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.pointwise import Pointwise
from tile.ops.views import Permute, Reshape, View


def plan_products(
    function: Function, facts: Facts, warps: int, target: Target, notes: Notes
) -> None:
    dependences = Dependences(function)
    plans = {
        op: choose_engine(op, function, warps, target)
        for op in function.body.walk()
        if isinstance(op, Mma)
    }
    staged: dict[tuple[Value, SharedLayout], ToShared] = {}

    def place(mma: Mma, value: Value, is_left: bool) -> Value:
        engine = plans[mma][0]
        k_axis = len(value.shape) - (1 if is_left else 2)
        source, layout = _in_ring(value)
        if source and layout and _can_read(engine, layout, k_axis):
            return emit(SharedView(source, layout))
        is_invariant = value.op in dependences.region and (
            dependences.loops(value.op) != dependences.loops(mma)
        )
        if is_left and engine is not Engine.SCALAR and not is_invariant:
            return value
        layout = panels(value.shape, value.dtype.itemsize, _natural_axis(value, facts, k_axis))
        if not _can_read(engine, layout, k_axis):
            layout = panels(value.shape, value.dtype.itemsize, k_axis)
        notes.add(
            mma,
            f"the {'left' if is_left else 'right'} operand goes through registers to shared memory",
            "Pass it as it is loaded, or only transposed; unless it is 16-bit, keep K contiguous.",
        )
        if not is_invariant:
            return emit(ToShared(value, layout))
        return staged.setdefault((value, layout), ToShared(value, layout)).result

    def plan(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Mma):
            return None
        engine, layout = plans[op]
        text = f"product by {engine.value}; its result is spread over {layout}"
        notes.add(op, text, engine_advice(op, engine, target), layout)
        return [
            emit(Product(place(op, op.a, True), place(op, op.b, False), op.acc, engine, layout))
        ]

    rewrite(function.body, plan)
    # An operand that does not change in the loop is written once, where it is made.
    for (value, _), op in staged.items():
        assert value.op is not None
        ops, op.loc = dependences.region[value.op].ops, value.op.loc
        ops.insert(ops.index(value.op) + 1, op)


def _in_ring(value: Value) -> tuple[Value | None, SharedLayout | None]:
    """If a tile is a ring's member, or that transposed or reshaped: the member and the view."""
    match value.op:
        case FromShared(member):
            return member, shared_layout(member)
        case Permute() | Reshape() as view:
            (source, layout), renaming = _in_ring(view.x), operand_digits(view)
            if layout and renaming is not None:
                return source, layout.renamed(value.shape, invert(renaming))
    return None, None


def _can_read(engine: Engine, layout: SharedLayout, k_axis: int) -> bool:
    """`wgmma` needs swizzled panels of the matrix, contiguous along K unless the data is 16-bit."""
    if engine is not Engine.WARPGROUP:
        return True
    rank, minor = len(layout.shape), layout.minor_axis
    if not layout.swizzle or minor < rank - 2 or (minor != k_axis and layout.itemsize != 2):
        return False
    matrix = len(axis_digits(layout.shape, rank - 1) + axis_digits(layout.shape, rank - 2))
    expected = panels(layout.shape, layout.itemsize, minor)
    return (layout.digits[:matrix], layout.swizzle) == (expected.digits[:matrix], expected.swizzle)


def _natural_axis(value: Value, facts: Facts, default: int) -> int:
    """The axis of a computed tile along which its main source is contiguous."""
    renamings = []
    while isinstance(value.op, Pointwise | View):
        if isinstance(value.op, View):
            renamings.append(invert(operand_digits(value.op) or {}))
        value = max(value.op.operands, key=_is_full_size)
    axis = None
    if isinstance(value.op, FromShared):
        axis = shared_layout(value.op.x).minor_axis
    elif isinstance(value.op, Access):
        axis = pattern(value.op, facts).axis
    digits = () if axis is None or not value.shape else axis_digits(value.shape, axis)[:1]
    for renaming in reversed(renamings):
        digits = tuple(renaming[digit] for digit in digits if digit in renaming)
    return digits[0].axis if digits else default


def _is_full_size(value: Value) -> bool:
    return not isinstance(value.op, View) or value.op.x.tile_type.size == value.tile_type.size
