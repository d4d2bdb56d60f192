"""How long an op keeps each unit of a multiprocessor busy, for one warpgroup's share of it."""

from __future__ import annotations

from typing import NamedTuple

from tile.ir.core import Op, Value
from tile.lowering.analysis.registers import GROUP_THREADS, RegisterModel
from tile.lowering.ops.products import Product, is_asynchronous
from tile.lowering.ops.rings import WriteSlot
from tile.lowering.ops.shared import FromShared, ToShared, shape_of
from tile.lowering.passes.building import is_call
from tile.lowering.target import Costs
from tile.ops.control import If
from tile.ops.memory import Store
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Fold

_SPECIAL_FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sigmoid", "rsqrt")


class Cycles(NamedTuple):
    tensor: float = 0
    arithmetic: float = 0  # and copies to and from shared memory, which the same warps issue
    special: float = 0


def is_special(op: Op) -> bool:
    return len(op.results) == 1 and is_call(op.result, *_SPECIAL_FUNCTIONS)


def cycles(op: Op, model: RegisterModel, costs: Costs) -> Cycles:
    def elements(tile: Value) -> float:
        return model.elements(tile.shape, tile.tile_type.size) * GROUP_THREADS

    if isinstance(op, Product) and is_asynchronous(op):
        size = op.layout.registers * GROUP_THREADS * shape_of(op.a)[-1] * op.a.dtype.itemsize
        return Cycles(tensor=size / costs.multiply_add_bytes)
    if isinstance(op, Pointwise) and model.holders(op.result):
        special = elements(op.result) / costs.special_lanes if is_special(op) else 0
        return Cycles(0, elements(op.result) / costs.arithmetic_lanes, special)
    if isinstance(op, Fold):
        return Cycles(0, sum(map(elements, op.tiles)) / costs.arithmetic_lanes)
    if isinstance(op, FromShared | ToShared | WriteSlot | Store):
        tile = (
            op.tile if isinstance(op, Store) else op.result if isinstance(op, FromShared) else op.x
        )
        return Cycles(0, elements(tile) * tile.dtype.itemsize / costs.shared_bytes)
    # A branch counts as its cheaper arm: the other is mostly a mask, for a few trips.
    arms = [total([cycles(x, model, costs) for x in region.ops]) for region in op.regions]
    return min(arms, key=sum) if isinstance(op, If) else total(arms)


def total(parts: list[Cycles]) -> Cycles:
    return Cycles(*map(sum, zip(*parts, strict=True)))
