"""Stacks parts of K to give two warpgroups rows, where fewer warps would compute a thin operand.

    acc = mma(a, b, acc)   ->   both = mma([a0; a1], [b0 b1], both)     with halves of K
                                acc += the two diagonal blocks of both, after the loop

Half of that product is wasted, or more with more parts. But with few columns the tensor cores are
nearly idle, and the limit is how fast one warp on each scheduler can unpack weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import float32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import Dependences, viewed
from tile.lowering.analysis.engines import products_of, suits_warpgroups
from tile.lowering.layouts.digits import axis_digits, binary_part, leading
from tile.lowering.layouts.shared import BANK_BYTES
from tile.lowering.notes import Notes
from tile.lowering.ops.pieces import Join, Piece
from tile.lowering.passes.building import append_retyped
from tile.lowering.passes.slicing import Slicer, cuts, exclusive_makers
from tile.lowering.target import Target
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Load
from tile.ops.pointwise import Pointwise, apply
from tile.ops.views import broadcast, permuted, reshaped
from tile.passes.simplify import simplify

_ROWS, _MOST_COLUMNS = 128, 64  # once stacked


def stack_thin_products(function: Function, target: Target, notes: Notes) -> None:
    (product, *others), uses = products_of(function), use_counts(function.body)
    loop = next(Dependences(function).enclosing(product), None)
    if others or not isinstance(loop, For) or not _is_thin(product, target):
        return
    if (product.acc, product.result) not in zip(loop.carried, loop.updated, strict=True):
        return
    makers = exclusive_makers(loop.body, product, (product.a, product.b), uses)
    left, right = viewed(product.a).op, viewed(product.b).op
    is_suited = isinstance(left, Pointwise) and isinstance(right, Load) and {left, right} <= makers
    if not is_suited or uses[product.acc] > 1 or uses[product.result] > 1:
        return
    notes.add(product, "two warpgroups share the left operand's work, along K")
    place, (rows, columns) = loop.carried.index(product.acc), product.acc.shape
    parts = _ROWS // rows
    stacked = _ROWS, parts * columns

    def stack(op: Op) -> Sequence[Value] | None:
        if op is product:
            a = permuted(reshaped(product.a, (rows, parts, product.a.shape[1] // parts)), (1, 0, 2))
            slicer = Slicer(makers.__contains__)
            top = leading(reversed(axis_digits(product.b.shape, 0)), parts)
            b = emit(Join(tuple(slicer.piece(product.b, cut) for cut in cuts(top)), 1))
            a = reshaped(a, (_ROWS, a.shape[2]))
            return [emit(Mma(a, b, product.acc, product.fast_accumulation))]
        if op is not loop:
            return None
        total, both = loop.initial[place], broadcast(literal(0, float32), stacked)
        loop.initial = (*loop.initial[:place], both, *loop.initial[place + 1 :])
        results = append_retyped(loop)
        for corner in ((i * rows, i * columns) for i in range(parts)):
            total = apply("add", total, emit(Piece(results[place], corner, total.shape)))
        return [*results[:place], total, *results[place + 1 :]]

    product.acc.type = TileType(float32, stacked)
    rewrite(function.body, stack)
    simplify(function)


def _is_thin(op: Mma, target: Target) -> bool:
    if len(op.acc.shape) != 2 or op.acc.shape[0] not in (32, 64) or op.acc.dtype is not float32:
        return False
    (rows, columns), depth = op.acc.shape, op.a.shape[-1]
    parts = _ROWS // rows
    can_cut = depth == binary_part(depth) and depth * op.b.dtype.itemsize >= parts * BANK_BYTES
    is_narrow = columns in (8, 16, 32) and parts * columns <= _MOST_COLUMNS
    return can_cut and is_narrow and suits_warpgroups(op, target, rows=_ROWS)
