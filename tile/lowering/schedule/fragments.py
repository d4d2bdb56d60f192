"""Keeps a step of `mma.sync` in hand across the wait for the next slot.

A warp cannot multiply until it has read its first fragments from the slot, and after a barrier all
warps read at once. So a product leaves its last step of K in registers, to be done after the wait:

    for k:  receive                      for k:  receive
            acc = a @ b + acc     ->             acc = held_a @ held_b + acc
                                                 acc = all but the last step of a @ b + acc
                                                 held_a, held_b = the last step's fragments
                                         acc = held_a @ held_b + acc
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import all_regions
from tile.lowering.layouts import products
from tile.lowering.layouts.products import COLUMNS, ROWS
from tile.lowering.ops.products import Engine, Fragments, Product
from tile.lowering.ops.rings import Receive
from tile.lowering.ops.shared import SharedType, shape_of
from tile.lowering.passes.building import precedes, splat
from tile.lowering.schedule.graph import slot_of
from tile.lowering.schedule.slots import is_addressing
from tile.ops.control import For, If


def hold_last_steps(function: Function, spare_registers: float) -> None:
    """`spare_registers` are those that a thread has beside its tiles."""
    uses = use_counts(function.body)
    for region in list(all_regions(function)):
        for loop in [op for op in region.ops if isinstance(op, For)]:
            _hold_in(loop, region, uses, spare_registers)


def _hold_in(loop: For, outside: Region, uses: Counter[Value], spare_registers: float) -> None:
    ops = loop.body.ops
    steps = [op for op in ops if isinstance(op, Product | Receive)]
    for product, following in zip(steps, [*steps[1:], *steps[:1]], strict=True):
        if not isinstance(product, Product) or not isinstance(following, Receive):
            continue
        held = _last_step(product)
        # One step's fragments are read while another's are multiplied.
        if not held or 2 * sum(map(_registers, held)) > spare_registers or uses[product.result] > 1:
            continue
        is_carried = product.result in loop.updated
        total = loop.carried[loop.updated.index(product.result)] if is_carried else product.result
        taker = next((op for op in ops if isinstance(op, Product) and op.acc is total), None)
        if not taker or uses[total] > 1 or is_carried != (product is steps[-1]):
            continue
        if ops.index(taker) < ops.index(following):
            continue
        product.depth = held[0].start
        ops[ops.index(product) + 1 : ops.index(product) + 1] = held
        operands: Values = tuple(op.result for op in held)
        if is_carried:
            operands = _carry(loop, outside, product, operands)
        late = replace(product, a=operands[0], b=operands[1], acc=total, depth=0)
        late.loc, late.is_held_step, taker.acc = product.loc, True, late.result
        place = ops.index(following)
        while isinstance(ops[place], Receive) or is_addressing(ops[place]):
            place += 1
        ops.insert(place, late)


def _last_step(op: Product) -> list[Fragments]:
    """None unless there are several, and both operands lie in slots."""
    if op.engine is not Engine.WARP or op.is_held_step or op.sums_outside:
        return []
    if not all(isinstance(x.type, SharedType) and slot_of(x) for x in (op.a, op.b)):
        return []
    itemsize, (*_, k) = op.a.dtype.itemsize, shape_of(op.a)
    depth = products.depth(itemsize)
    if k % depth or k == depth:
        return []
    held = []
    for tile, axis, place in (
        (op.a, COLUMNS, products.left_operand),
        (op.b, ROWS, products.right_operand),
    ):
        shape = list(shape_of(tile))
        shape[axis] = depth
        held.append(
            Fragments(
                tile,
                axis,
                k - depth,
                place(op.layout, tuple(shape), itemsize),
                place(op.layout, shape_of(tile), itemsize),
            )
        )
        held[-1].loc = op.loc
    return held


def _registers(op: Fragments) -> int:
    return op.layout.registers * op.x.dtype.itemsize // 4


def _carry(loop: For, outside: Region, product: Product, held: Values) -> Values:
    """Carry the fragments into the next trip, starting from zeros. Give what holds them there."""
    total = loop.results[loop.updated.index(product.result)]
    with appending_to(before := list[Op](), product.loc):
        loop.initial += tuple(splat(0, x) for x in held)
    carried, left = (tuple(Value(x.type, op) for x in held) for op in (None, loop))
    loop.body.arguments += carried
    loop.body.yields += held
    loop.results += left
    with appending_to(after := list[Op](), product.loc):
        with new_region() as last:
            last.yields = (emit(replace(product, a=left[0], b=left[1], acc=total, depth=0)),)
        # With no trips, adding zeros would lose the sign of a zero.
        whole = append(If(precedes(*loop.steering()), last, Region(yields=(total,)))).result
    for region in outside, *(x for op in outside.walk() for x in op.regions):
        region.yields = tuple(whole if x is total else x for x in region.yields)
    for op in outside.walk():
        op.map_operands(lambda x: whole if x is total else x)
    place = outside.ops.index(loop)
    outside.ops[place : place + 1] = [*before, loop, *after]
    return carried
