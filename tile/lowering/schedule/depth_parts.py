"""Gives each warp a part of K, where a product is thin and its wide operand is computed.

    acc = mma(a, b, acc)   ->   parts = mma([a0, a1, ...], [b0, b1, ...], parts)     a batch
                                acc += the sum of parts, after the loop

With few columns the tensor cores are nearly idle, and the limit is how fast weights are unpacked.
Here no two warps need the same element, so both operands stay in registers. And since a sum may
take K in any order, each thread gets the weights that lie together in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from tile.dtypes import float32
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.dependence import Dependences, viewed
from tile.lowering.analysis.engines import products_of, suits_tensor_cores
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import Constants
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts import products
from tile.lowering.layouts.digits import Digits, Renaming, axis_digits, span, without
from tile.lowering.layouts.shared import panels
from tile.lowering.layouts.views import operand_digits, taken_digits
from tile.lowering.notes import Notes
from tile.lowering.ops.pieces import Piece
from tile.lowering.ops.products import Engine, Product
from tile.lowering.ops.shared import FromShared, ToShared
from tile.lowering.passes.building import append_retyped
from tile.lowering.program import VECTOR_BYTES, Specialisation
from tile.lowering.target import Target
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Load
from tile.ops.pointwise import Pointwise, apply
from tile.ops.views import Take, View, broadcast, permuted, reshaped

PARTS = 8  # two warps for each scheduler
_MOST_COLUMNS = 32
_LARGEST_RESULT, _LARGEST_PART = 2048, 8192  # in a warp: 64 and 128 registers a thread
_STEP = products.depth(2)


def thin_sum(function: Function, target: Target, parts: int = PARTS) -> For | None:
    """The loop that adds all the products to one sum, if `parts` warps can share their K."""
    mmas = products_of(function)
    if not all(_is_thin(op, parts, target) for op in mmas):
        return None
    loop, uses = next(Dependences(function).enclosing(mmas[0]), None), use_counts(function.body)
    if not isinstance(loop, For) or not all(_wide_maker(op) in loop.body.ops for op in mmas):
        return None
    sums = [mmas[0].acc, *(op.result for op in mmas)]
    is_chain = [op.acc for op in mmas] == sums[:-1] and all(uses[x] == 1 for x in sums)
    is_carried = (sums[0], sums[-1]) in zip(loop.carried, loop.updated, strict=True)
    return loop if is_chain and is_carried else None


def _is_thin(op: Mma, parts: int, target: Target) -> bool:
    if len(op.acc.shape) != 2 or op.a.dtype.itemsize != 2 or not suits_tensor_cores(op, target):
        return False
    (columns, rows), depth = sorted(op.acc.shape), op.a.shape[-1]
    can_cut = parts > 1 and (parts * depth).bit_count() == 1 and depth >= parts * _STEP
    fits = rows * max(columns, 8) <= _LARGEST_RESULT and rows * depth <= parts * _LARGEST_PART
    return can_cut and fits and columns <= _MOST_COLUMNS and rows % 16 == 0


def _is_wide_on_the_right(op: Mma) -> bool:
    return op.acc.shape[1] > op.acc.shape[0]


def _wide_maker(op: Mma) -> Pointwise | None:
    maker = viewed(op.b if _is_wide_on_the_right(op) else op.a).op
    return maker if isinstance(maker, Pointwise) else None


def share_depth(
    function: Function, specialisation: Specialisation, warps: int, target: Target, notes: Notes
) -> bool:
    if (loop := thin_sum(function, target, warps)) is None:
        return False
    mmas, facts = products_of(function), Facts(function, specialisation)
    place, is_turned = loop.carried.index(mmas[0].acc), _is_wide_on_the_right(mmas[0])
    axes = (1, 0) if is_turned else (0, 1)
    shape = warps, *(mmas[0].acc.shape[axis] for axis in axes)
    orders = {op: _order(*((op.b, 0) if is_turned else (op.a, 1)), facts, warps) for op in mmas}
    layout = products.accumulator(shape, axis_digits(shape, 0))

    def share(op: Op) -> Sequence[Value] | None:
        if isinstance(op, Mma):
            notes.add(op, f"product by mma.sync; each of {warps} warps takes a part of K")
            a, b = (_in_parts(x, orders[op], warps) for x in (op.a, permuted(op.b, (1, 0))))
            left, right = (b, a) if is_turned else (a, b)
            return [emit(Product(left, permuted(right, (0, 2, 1)), op.acc, Engine.WARP, layout))]
        if op is not loop:
            return None
        start, zeros = loop.initial[place], broadcast(literal(0, float32), shape)
        loop.initial = (*loop.initial[:place], zeros, *loop.initial[place + 1 :])
        results = append_retyped(loop)
        results[place] = apply("add", start, permuted(_summed(results[place]), axes))
        return results

    loop.carried[place].type = TileType(float32, shape)
    rewrite(function.body, share)
    return True


def _order(wide: Value, k_axis: int, facts: Facts, parts: int) -> list[int]:
    """The steps of K's digits, in the order that the tensor cores should count them.

    They take the first for the halves of a register, and the next two for lanes.
    """
    digits = axis_digits(wide.shape, k_axis)
    found = _sources(wide, dict(zip(digits, digits, strict=True)), set())
    load, names = max(found, key=lambda each: tile_bytes(each[0].result), default=(None, {}))
    own: Digits = ()
    half = 0
    if load is not None:
        own = without(digits, names)  # these pick a field of one loaded element
        bits, contiguous = load.result.dtype.bitwidth // span(own), pattern(load, facts).axis
        if 0 < bits < 16:
            along = [x for x in names if names[x].axis == contiguous]
            along.sort(key=lambda digit: names[digit].step)
            own += tuple(along[: (VECTOR_BYTES // load.result.dtype.itemsize).bit_length() - 1])
            own = own[: len(digits) - parts.bit_length() - 1]
            # Fields 16 bits apart are unpacked together. Bytes are converted with their neighbours.
            half = (16 // bits).bit_length() - 1 if bits < 8 else 0
    own = own or digits[:1]
    first, rest = own[half if half < len(own) else 0], without(digits, own)
    return [digit.step for digit in (first, *rest[:2], *without(own, [first]), *rest[2:])]


def _sources(tile: Value, names: Renaming, seen: set[Value]) -> Iterator[tuple[Load, Renaming]]:
    """The loads that a tile is computed from, each with its own names for some of the digits."""
    if tile in seen or len(seen) > 64:
        return
    seen.add(tile)
    match tile.op:
        case Load() as load:
            yield load, names
        case Pointwise() | Piece() as op:
            for x in op.operands:
                yield from _sources(x, names, seen)
        case View() | Take() as view if (renaming := _renaming(view)) is not None:
            kept = {digit: renaming[name] for digit, name in names.items() if name in renaming}
            yield from _sources(view.x, kept, seen)


def _renaming(op: View | Take) -> Renaming | None:
    if isinstance(op, View):
        return operand_digits(op)
    index = Constants()[op.index]
    return None if index is None else taken_digits(index, op.x.shape)


def _in_parts(x: Value, order: Sequence[int], parts: int) -> Value:
    """A matrix whose columns are K, as a batch of matrices, with K's digits in `order`."""
    (rows, depth), count = x.shape, len(order)
    axes = [count + 1 - step.bit_length() for step in reversed(order)]
    x = permuted(reshaped(x, (rows, *[2] * count)), (0, *axes))
    return permuted(reshaped(x, (rows, parts, depth // parts)), (1, 0, 2))


def _summed(parts: Value) -> Value:
    """By way of shared memory, so that each warp adds up only its share of the elements."""
    count, *matrix = parts.shape
    spread = emit(FromShared(emit(ToShared(parts, panels(parts.shape, float32.itemsize, 2)))))
    pieces = (emit(Piece(spread, (i, 0, 0), (1, *matrix))) for i in range(count))
    return reshaped(reduce(partial(apply, "add"), pieces), tuple(matrix))
