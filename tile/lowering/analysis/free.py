"""Tiles that need no registers of their own, such as indices and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tile.errors import TileInternalError
from tile.ir.core import Function, Op, Region, Value
from tile.lowering.layouts.views import operand_digits
from tile.lowering.ops.products import Product
from tile.ops.creation import Iota, Literal
from tile.ops.matmul import Mma
from tile.ops.pointwise import Pointwise
from tile.ops.views import Take, View
from tile.passes.identities import uniform_literal

_LONGEST_CHAIN = 48  # a longer computation is too dear to repeat
# But a free tile is computed an element at a time, so a random mask crowds no accumulator.
_LONGEST_BESIDE_PRODUCTS = 96


def free_values(function: Function) -> set[Value]:
    """The tiles made from scalars and ranges alone. Each use rebuilds them in its own layout."""
    depths, ops = dict[Value, int](), list(function.body.walk())
    multiplies = any(isinstance(op, Mma | Product) for op in ops)
    longest = _LONGEST_BESIDE_PRODUCTS if multiplies else _LONGEST_CHAIN
    for op in ops:
        is_cheap = isinstance(op, Iota | Pointwise | View) and not op.result.is_scalar
        if is_cheap and (not isinstance(op, View) or operand_digits(op) is not None):
            tiles = (depths.get(x, longest) for x in op.operands if not x.is_scalar)
            depth = 1 + max(tiles, default=0)
            if depth <= longest:
                depths[op.result] = depth
    # What is gathered from is built whole anyway, and should have a layout to pass on.
    if any(isinstance(op, Take) and depths.get(op.x, 0) > _LONGEST_CHAIN for op in ops):
        return {tile for tile, depth in depths.items() if depth <= _LONGEST_CHAIN}
    return set(depths)


class Constants:
    """Computes the tiles that depend on no argument, by the ops' own reference semantics."""

    block = grid = (0, 0, 0)

    def __init__(self) -> None:
        self._known: dict[Value, Any] = {}

    def __getitem__(self, value: Value) -> Any:
        """The tile as a NumPy array, or None if it is not known at compile time."""
        pending = [value]
        while pending:
            op = pending[-1].op
            if op is None or not isinstance(op, Literal | Iota | Pointwise | View):
                self._known[pending.pop()] = None
            elif missing := [x for x in op.operands if x not in self._known]:
                pending += missing
            elif (current := pending.pop()) not in self._known:
                self._known[current] = self._evaluate(op)
        return self._known[value]

    def _evaluate(self, op: Op) -> Any:
        is_opaque = isinstance(op, Pointwise) and not op.is_foldable
        if is_opaque or any(self._known[operand] is None for operand in op.operands):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(op.reference(self)[0])

    def call(self, region: Region, *arguments: Any) -> Sequence[Any]:
        raise TileInternalError("constants have no regions")


def is_zero(value: Value) -> bool:
    literal = uniform_literal(value)
    return literal is not None and literal.bits == 0
