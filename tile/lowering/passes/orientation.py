"""Computes a product transposed, where that keeps tiles out of shared memory.

    mma(a, b, acc)   ->   mma(b.T, a.T, acc.T).T

Tensor cores take only their left operand from registers, and transposing what is loaded costs
nothing. So a computed right operand is best made the left one. Products that feed each other must
agree, so all are chosen together.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.dependence import Dependences, is_loaded
from tile.lowering.analysis.engines import suits_tensor_cores, suits_warpgroups
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.digits import Digit
from tile.lowering.layouts.views import operand_digits
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.passes.building import append_retyped
from tile.lowering.target import Target
from tile.ops.control import Control, Loop
from tile.ops.matmul import Mma
from tile.ops.pointwise import Pointwise
from tile.ops.reductions import Fold
from tile.ops.views import Broadcast, Permute, View
from tile.passes.simplify import simplify

_MOST_PRODUCTS = 8  # every choice is tried
_SWAP = (1, 0)


class _Origin(NamedTuple):
    """A tile comes element by element from a product, whose rows it has along `row_axis`."""

    product: Mma
    row_axis: int
    column_axis: int

    def warp_axis(self, swapped: Mapping[Mma, bool]) -> int:
        return self.column_axis if swapped.get(self.product) else self.row_axis


def orient_products(function: Function, target: Target, notes: Notes) -> None:
    dependences = Dependences(function)
    products = [op for op in dependences.region if isinstance(op, Mma) and dependences.loops(op)]
    obstacles = {op: _obstacle(op, target) for op in products if _could_gain(op, target)}
    choices = [op for op, obstacle in obstacles.items() if obstacle is None]
    if len(choices) > _MOST_PRODUCTS:
        reason = f"the loops have more than {_MOST_PRODUCTS} products"
        obstacles |= dict.fromkeys(
            choices, Obstacle(reason, "Write it as `mma(b.T, a.T, acc.T).T`.")
        )
    for op, obstacle in obstacles.items():
        if obstacle and is_loaded(op.a) and _is_computed_in_loop(op.b, op, dependences):
            what = "the product is not transposed to keep its right operand in registers"
            notes.decline(op, what, obstacle)
    if not choices or len(choices) > _MOST_PRODUCTS:
        return
    traffic = _Traffic(function, dependences)
    options = itertools.product((False, True), repeat=len(choices))
    best = min((dict(zip(choices, option, strict=True)) for option in options), key=traffic.bytes)
    made: set[Value] = set()

    def transposed(x: Value) -> Value:
        made.add(tile := emit(Permute(x, _SWAP)))
        return tile

    def swap(op: Op) -> Sequence[Value] | None:
        if isinstance(op, Mma) and best.get(op):
            notes.add(op, "the product is computed transposed, to keep an operand in registers")
            b, a, acc = (emit(Permute(x, _SWAP)) for x in op.operands)
            return [transposed(emit(Mma(a, b, acc, op.fast_accumulation)))]
        if isinstance(op, Loop) and (slots := [i for i, x in enumerate(op.updated) if x in made]):
            results = _carry_transposed(op, slots)
            return [transposed(x) if i in slots else x for i, x in enumerate(results)]
        return None

    if any(best.values()):
        rewrite(function.body, swap)
        simplify(function)


def _could_gain(op: Mma, target: Target) -> bool:
    return len(op.acc.shape) == 2 and suits_tensor_cores(op, target) and op.a.dtype.itemsize <= 2


def _obstacle(op: Mma, target: Target) -> Obstacle | None:
    (rows, columns), multiple = op.acc.shape, 64 if suits_warpgroups(op, target) else 16
    if columns % multiple or rows % 8:
        cure = f"Make its rows a multiple of 8, and its columns a multiple of {multiple}."
        return Obstacle(f"the result is {rows} by {columns}", cure)
    return None


def _is_computed_in_loop(tile: Value, user: Op, dependences: Dependences) -> bool:
    loops = dependences.loops
    return not is_loaded(tile) and (tile.op is None or loops(tile.op) == loops(user))


def _carry_transposed(loop: Loop, slots: Sequence[int]) -> Sequence[Value]:
    """Emit a loop that carries these values transposed, so that products can pass them on."""
    body, first_argument = loop.body, len(loop.body.arguments) - len(loop.initial)
    initial, arguments, yields = list(loop.initial), list(body.arguments), list(body.yields)
    restored: dict[Value, Value] = {}
    restoring: list[Op] = []
    for slot in slots:
        initial[slot] = emit(Permute(initial[slot], _SWAP))
        old, new = loop.carried[slot], Value(initial[slot].type, name=loop.carried[slot].name)
        arguments[first_argument + slot] = new
        with appending_to(restoring):
            restored[old] = emit(Permute(new, _SWAP))
        with appending_to(body.ops):
            yields[slot - len(initial)] = emit(Permute(loop.updated[slot], _SWAP))
    loop.initial, body.arguments, body.yields = tuple(initial), tuple(arguments), tuple(yields)
    rewrite(body, lambda _: None, restored)
    body.ops[:0] = restoring
    return append_retyped(loop)


class _Traffic:
    """The bytes that loops move through shared memory, as products are swapped or not."""

    def __init__(self, function: Function, dependences: Dependences) -> None:
        self._dependences = dependences
        self._origins: dict[Value, set[_Origin]] = defaultdict(set)
        ops = list(dependences.region)
        while any([self._follow(op) for op in ops]):  # noqa: C419  (every op, in each round)
            pass
        self._looped = [op for op in ops if dependences.loops(op)]

    def _follow(self, op: Op) -> bool:
        is_news = False
        for tile, origins in self._passed_on(op):
            is_news |= not origins <= self._origins[tile]
            self._origins[tile] |= origins
        return is_news

    def _passed_on(self, op: Op) -> Iterator[tuple[Value, set[_Origin]]]:
        def together(values: Sequence[Value]) -> set[_Origin]:
            return {origin for x in values for origin in self._origins[x]}

        if isinstance(op, Mma) and is_matrix(op.result):
            rank = len(op.result.shape)
            yield op.result, {_Origin(op, rank - 2, rank - 1)}
        elif isinstance(op, Pointwise):
            yield op.result, together(op.operands)
        elif isinstance(op, Control):
            yield from ((x, together(sources)) for held, sources in op.merges() for x in held)
        elif isinstance(op, View) and not isinstance(op, Broadcast):
            axis_of = {old: new.axis for new, old in (operand_digits(op) or {}).items()}
            for product, *axes in list(self._origins[op.x]):
                row_axis, column_axis = (axis_of.get(Digit(axis, 1)) for axis in axes)
                if row_axis is not None and column_axis is not None:
                    yield op.result, {_Origin(product, row_axis, column_axis)}

    def bytes(self, swapped: Mapping[Mma, bool]) -> int:
        return sum(self._bytes(op, swapped) for op in self._looped)

    def _bytes(self, op: Op, swapped: Mapping[Mma, bool]) -> int:
        def warp_axes(tile: Value) -> set[int]:
            return {origin.warp_axis(swapped) for origin in self._origins[tile]}

        if isinstance(op, Pointwise) and len(warp_axes(op.result)) > 1:
            return 2 * tile_bytes(op.result)
        if isinstance(op, Fold) and op.axis in warp_axes(op.tiles[0]):
            return 2 * tile_bytes(op.tiles[0])  # no bytes, but a barrier and many shuffles
        if not isinstance(op, Mma):
            return 0
        is_swapped = swapped.get(op, False)
        left, right = (op.b, op.a) if is_swapped else (op.a, op.b)
        wanted = {len(op.acc.shape) - 2 + is_swapped}
        total = int(is_swapped)  # so that a tie leaves it as it is
        total += 2 * tile_bytes(op.acc) * bool(warp_axes(op.acc) - wanted)
        total += tile_bytes(left) * bool(warp_axes(left) - wanted)
        return total + tile_bytes(right) * _is_computed_in_loop(right, op, self._dependences)
