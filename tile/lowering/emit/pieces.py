"""Emits the pieces of tiles, which are only a choice of registers."""

from __future__ import annotations

from tile.lowering.emit.context import Context, emit_op
from tile.lowering.layouts.digits import all_digits
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.pieces import Join, Piece, Piecewise
from tile.lowering.ops.rings import Publish
from tile.ops.memory import Store


def _registers(whole: Layout, piece: Layout, corner: tuple[int, ...]) -> list[int]:
    first = whole.coordinates.index(corner)
    return [first + offset for offset in whole.offsets(piece.register)]


def _around(piece: Layout, shape: tuple[int, ...]) -> Layout:
    """The layout of the whole in which each piece has this one."""
    return piece.renamed(shape, {digit: digit for digit in all_digits(piece.shape)})


@emit_op.register
def _piece(op: Piece, context: Context) -> None:
    layout = context.layouts[op.result]
    whole = _around(layout, op.x.shape)
    registers = _registers(whole, layout, op.corner)
    context.define(op.result, [context.element(op.x, whole, register) for register in registers])


@emit_op.register
def _join(op: Join, context: Context) -> None:
    layout = context.held_layout(op.pieces[0])
    whole = _around(layout, op.result.shape)
    elements = [""] * whole.registers
    for piece, corner in zip(op.pieces, op.corners(), strict=True):
        for register, element in zip(
            _registers(whole, layout, corner), context.tile(piece, layout), strict=True
        ):
            elements[register] = element
    context.define(op.result, elements, whole)


@emit_op.register
def _piecewise(op: Piecewise, context: Context) -> None:
    with context.threads.unordered(op):
        for each in op.body.ops:
            context.run_op(each)
            if isinstance(each, Store | Publish):
                context.writer.fence_schedule()  # or ptxas does all the arithmetic first
