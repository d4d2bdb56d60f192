"""Spells out products of small matrices, which gain nothing from rings or from shared operands.

    mma(a, b, acc)   ->   acc + sum(a[..., None] * b[..., None, :, :], -2)

The kernel then has no products, and its layouts are chosen as for any other arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import float32, float64
from tile.ir.builder import emit, new_region
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.engines import products_of
from tile.lowering.notes import Notes
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.pointwise import apply
from tile.ops.reductions import Reduce
from tile.ops.views import broadcast_together, reshaped
from tile.passes.simplify import simplify

_SMALL, _MEDIUM, _MOST_TERMS = 8, 32, 32768


def expand_small_products(function: Function, notes: Notes) -> None:
    if not (mmas := products_of(function)) or not all(map(_is_small, mmas)):
        return
    dependences = Dependences(function)
    loops = {loop for op in mmas for loop in dependences.loops(op)}
    if any(isinstance(op, Access) for loop in loops for op in loop.walk()):
        return  # its loads should run ahead

    def expand(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Mma):
            return None
        notes.add(op, "the matrices are small, so the product is a sum of broadcasts")
        left = reshaped(op.a, (*op.a.shape, 1))
        right = reshaped(op.b, (*op.b.shape[:-2], 1, *op.b.shape[-2:]))
        terms = apply("mul", *broadcast_together(left, right))
        with new_region(*(TileType(terms.dtype),) * 2) as combine:
            combine.yields = (apply("add", *combine.arguments),)
        zero, axis = literal(-0.0, terms.dtype), len(terms.shape) - 2
        total = emit(Reduce((terms,), (zero,), combine, axis, commutes=True, is_builtin=True))
        total, acc = broadcast_together(
            reshaped(total, (*terms.shape[:-2], terms.shape[-1])), op.acc
        )
        return [apply("add", acc, total)]

    rewrite(function.body, expand)
    simplify(function)


def _is_small(op: Mma) -> bool:
    least, middle, most = sorted((*op.a.shape[-2:], op.b.shape[-1]))
    is_thin = most <= _SMALL or (least < _SMALL and middle <= _MEDIUM)
    is_few = op.acc.tile_type.size * op.a.shape[-1] <= _MOST_TERMS
    return is_thin and is_few and op.a.dtype in (float32, float64)
