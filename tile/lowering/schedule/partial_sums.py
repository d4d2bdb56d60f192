"""Lets each thread keep its own part of a running sum, until the loop has ended.

    for j:  total = total * k + sum(p)   ->   for j:  parts = parts * k + (each thread's sum of p)
                                              total = sum(parts)

That takes the shuffles and barriers out of the trip. The terms must not be negative, so that no
order of adding them can cancel, unless they come from a loop over pairs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tile.dtypes import Kind
from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import clone_region, rewrite
from tile.ir.types import Shape
from tile.ir.uses import use_counts
from tile.lowering.analysis.assignment import Layouts
from tile.lowering.analysis.facts import Facts
from tile.lowering.layouts.digits import axis_digits, span
from tile.lowering.layouts.registers import Layout
from tile.lowering.ops.reductions import JoinWays
from tile.lowering.passes.building import append_retyped, coordinates, is_call, splat
from tile.lowering.program import Specialisation
from tile.ops.control import For
from tile.ops.creation import literal
from tile.ops.pointwise import Cast, apply
from tile.ops.reductions import Reduce
from tile.ops.views import Reshape, View, broadcast, reshaped
from tile.passes.dead_code import remove_dead_code
from tile.passes.identities import uniform_literal


class _RunningSum(NamedTuple):
    place: int  # among the loop's carried values
    factor: Value | None
    fold: Reduce


def keep_partial_sums(function: Function, specialisation: Specialisation, warps: int) -> None:
    uses = use_counts(function.body)
    loops = (op for op in function.body.walk() if isinstance(op, For))
    found = {loop: sums for loop in loops if (sums := _running_sums(loop, uses))}
    if not found:
        return
    layouts = Layouts(function, Facts(function, specialisation), warps)
    held = {each.fold: layouts[each.fold.tiles[0]] for sums in found.values() for each in sums}

    def divide(loop: Op) -> Sequence[Value] | None:
        if not isinstance(loop, For) or loop not in found:
            return None
        originals = loop.initial
        sums = _running_sums(loop, uses)  # again, since operands may have been replaced
        sums = [each for each in sums if _carry_parts(loop, each, held[each.fold])]
        results = append_retyped(loop)
        for place, _, fold in sums:
            total = _summed(type(fold), fold, results[place], fold.axis)
            results[place] = reshaped(total, originals[place].shape)
        return results

    rewrite(function.body, divide)
    remove_dead_code(function)


def _running_sums(loop: For, uses: Counter[Value]) -> list[_RunningSum]:
    def source(x: Value) -> Op | None:
        return x.op if x.op in loop.body.ops and uses[x] == 1 else None

    found = []
    for place, (carried, updated) in enumerate(zip(loop.carried, loop.updated, strict=True)):
        step = source(updated)
        if not step or not is_call(updated, "add", "fma") or uses[carried] != 1:
            continue
        *earlier, added = step.operands[::-1] if step.operands[1:] == [carried] else step.operands
        while isinstance(fold := source(added), Reshape):
            added = fold.x
        factor = next((x for x in earlier if x is not carried), None)
        is_scaled_safely = carried in earlier and (factor is None or _is_never_infinite(factor))
        if is_scaled_safely and isinstance(fold, Reduce) and _may_be_parted(fold, factor):
            found.append(_RunningSum(place, factor, fold))
    return found


def _is_never_infinite(factor: Value) -> bool:
    """Or a thread's part, if that is zero, would become NaN."""
    known = uniform_literal(factor)
    return bool(np.isfinite(known.array)) if known else _is_fraction(factor)


def _is_fraction(x: Value) -> bool:
    """Whether it is `exp(top - maximum(top, ...))` or the like, which is at most 1."""
    operands = x.op.operands if x.op else []
    if isinstance(x.op, View) or (is_call(x, "mul") and len(set(operands)) == 1):
        return _is_fraction(operands[0])
    return is_call(x, "exp", "exp2") and _is_never_positive(operands[0])


def _is_never_positive(x: Value) -> bool:
    if not x.op or not is_call(x, "sub", "mul"):
        return False
    left, right = x.op.operands
    if is_call(x, "sub"):
        return bool(right.op and is_call(right, "maximum") and left in right.op.operands)
    return any(_is_size(a) and _is_never_positive(b) for a, b in ((left, right), (right, left)))


def _may_be_parted(fold: Reduce, factor: Value | None) -> bool:
    (tile, *others), result = fold.tiles, fold.combine.yields[0]
    is_sum = fold.is_builtin and not others and is_call(result, "add")
    is_of_pairs = isinstance(fold, JoinWays) and factor is None
    return is_sum and tile.dtype.kind in Kind.ANY_FLOAT and (is_of_pairs or _is_size(tile))


def _is_size(tile: Value, depth: int = 6) -> bool:
    """Whether no element is negative."""
    if known := uniform_literal(tile):
        return bool(known.array >= 0)
    if not tile.op or not depth:
        return False
    operands = tile.op.operands
    if is_call(tile, "exp", "exp2", "abs") or (is_call(tile, "mul") and len(set(operands)) == 1):
        return True
    is_float_cast = isinstance(tile.op, Cast) and tile.op.x.dtype.kind in Kind.ANY_FLOAT
    keeps_sign = is_float_cast or isinstance(tile.op, Reshape) or is_call(tile, "mul", "where")
    inputs = operands[1:] if is_call(tile, "where") else operands
    return keeps_sign and all(_is_size(x, depth - 1) for x in inputs)


def _summed(kind: type[Reduce], fold: Reduce, tile: Value, axis: int) -> Value:
    """A sum like `fold`, of another tile."""
    zero, combine = literal(0, tile.dtype), clone_region(fold.combine, {})
    return emit(kind((tile,), (zero,), combine, axis, commutes=True, is_builtin=True))


def _carry_parts(loop: For, running: _RunningSum, layout: Layout) -> bool:
    """Change the loop in place, unless each thread has the whole sum anyway."""
    place, factor, fold = running
    tile, axis = fold.tiles[0], fold.axis
    digits = reversed(axis_digits(tile.shape, axis))
    runs = [(is_own, span(run)) for is_own, run in groupby(digits, layout.register.__contains__)]
    parts = math.prod(size for is_own, size in runs if not is_own)
    if parts == 1:
        return False

    def with_axis(*sizes: int) -> Shape:
        return (*tile.shape[:axis], *sizes, *tile.shape[axis + 1 :])

    def for_each_part(x: Value) -> Value:
        return broadcast(reshaped(x, with_axis(1)), with_axis(parts))

    first = for_each_part(loop.initial[place])
    position = coordinates(first.shape, axis)
    first = apply("where", apply("equal", position, splat(0, position)), first, splat(-0.0, first))
    carried, body = loop.carried[place], loop.body
    parted = Value(first.type, name=carried.name)
    with appending_to(added := list[Op]()) as cursor:
        cursor.loc = fold.loc
        own = reshaped(tile, with_axis(*(size for _, size in runs)))
        for step in reversed([step for step, (is_own, _) in enumerate(runs) if is_own]):
            own = _summed(Reduce, fold, own, axis + step)
        own = reshaped(own, first.shape)
        total = (
            apply("fma", parted, for_each_part(factor), own)
            if factor
            else apply("add", parted, own)
        )
    after = next(i for i, op in enumerate(body.ops) if op is loop.updated[place].op)
    body.ops[after:after] = added
    # The old sum is left to die, with a value of its type in place of the one that it carried.
    rewrite(body, lambda _: None, {carried: loop.initial[place]})
    body.arguments = tuple(parted if x is carried else x for x in body.arguments)
    body.yields = (*body.yields[:place], total, *body.yields[place + 1 :])
    loop.initial = (*loop.initial[:place], first, *loop.initial[place + 1 :])
    return True
