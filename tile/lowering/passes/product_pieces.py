"""Cuts a product into several, within its trip, where it would not fit whole.

Operands too large for shared memory are cut along K, and their pieces take turns in one ring:

    acc = mma(a, b, acc)            ->   acc = mma(a[:, 64:], b[64:], mma(a[:, :64], b[:64], acc))

A result that only passes through registers on its way into a sum is cut in two:

    acc += mma(a, b, 0) * scale     ->   the same for each half of `acc`, one after the other
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tile.ir.builder import emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import Dependences, viewed
from tile.lowering.analysis.engines import suits_warpgroups
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.registers import GROUP_THREADS, is_matrix
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts.digits import Digits, axis_digits, span
from tile.lowering.layouts.products import depth, warpgroup_accumulator
from tile.lowering.layouts.shared import BANK_BYTES
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.pieces import Join
from tile.lowering.passes.slicing import Slicer, cuts, exclusive_makers
from tile.lowering.target import WARPGROUP, Target
from tile.ops.matmul import Mma
from tile.ops.memory import Gather, Load
from tile.ops.pointwise import Pointwise
from tile.passes.simplify import simplify

_LEAST_SLOTS = 3
_OPERAND_REGISTERS = 128


def _slicer(makers: set[Op], free: set[Value]) -> Slicer:
    return Slicer(lambda op: op in makers or not free.isdisjoint(op.results))


def split_deep_products(function: Function, target: Target, notes: Notes) -> bool:
    dependences, uses = Dependences(function), use_counts(function.body)
    plans: dict[Op, tuple[set[Op], Digits]] = {}
    for op, region in dependences.region.items():
        if isinstance(op, Mma) and op.a is not op.b:
            makers = exclusive_makers(region, op, (op.a, op.b), uses)
            slots = _LEAST_SLOTS if dependences.loops(op) else 1
            room = target.shared_bytes // slots
            # An operand that is loaded whole, for other ops too, would have to be cut in its slot.
            whole = _reads({viewed(x).op for x in (op.a, op.b)} - makers)
            by_memory = _depth_digits(op, _bytes(_reads(makers)), room)
            if not whole and (digits := max(by_memory, _register_digits(op, makers), key=len)):
                plans[op] = makers, digits
            elif whole and _bytes(_reads(makers) | whole.intersection(region.ops)) > room:
                obstacle = Obstacle("one of them has other uses", "Use a smaller tile along K.")
                notes.decline(op, "the operands are large, but are not taken in parts", obstacle)
    _split_along_k(function, plans, notes)
    return bool(plans)


def split_staged_products(function: Function, target: Target, notes: Notes) -> bool:
    """The last resort, which cuts even operands that stay whole in registers. Say if it cut any."""
    uses, room = use_counts(function.body), target.shared_bytes // 2
    plans: dict[Op, tuple[set[Op], Digits]] = {}
    for op, region in Dependences(function).region.items():
        if isinstance(op, Mma):
            size = sum(tile_bytes(x) for x in (op.a, op.b))
            # All of them, since an operand that is not cut may be staged for a whole loop.
            if digits := _depth_digits(op, size, min(room, size // 2), least=1):
                makers = (
                    exclusive_makers(region, op, (op.a, op.b), uses) if op.a is not op.b else set()
                )
                plans[op] = makers, digits
    _split_along_k(function, plans, notes)
    return bool(plans)


def _split_along_k(
    function: Function, plans: dict[Op, tuple[set[Op], Digits]], notes: Notes
) -> None:
    free = free_values(function)

    def split(op: Op) -> Sequence[Value] | None:
        if op not in plans or not isinstance(op, Mma):
            return None
        (makers, digits), acc = plans[op], op.acc
        notes.add(op, f"the operands are large: they are taken in {span(digits)} parts along K")
        for cut in cuts(digits):
            slicer, rows = (
                _slicer(makers, free),
                tuple((d._replace(axis=d.axis - 1), n) for d, n in cut),
            )
            acc = emit(
                Mma(slicer.piece(op.a, cut), slicer.piece(op.b, rows), acc, op.fast_accumulation)
            )
        return [acc]

    if plans:
        rewrite(function.body, split)
        simplify(function)


def _reads(ops: Iterable[Op | None]) -> set[Op]:
    return {op for op in ops if isinstance(op, Load | Gather)}


def _bytes(reads: set[Op]) -> int:
    return sum(tile_bytes(op.result) for op in reads)


def _depth_digits(op: Mma, size: int, room: int, least: int = 0) -> Digits:
    """The digits of K to cut, so that a piece of the `size` bytes that it loads fits in `room`."""
    if size <= room:
        return ()
    itemsize = op.a.dtype.itemsize
    digits: Digits = ()
    least = least or min(BANK_BYTES // itemsize, 2 * depth(itemsize))
    for digit in reversed(axis_digits(op.a.shape, len(op.a.shape) - 1)):
        if digit.step >= least and size > span(digits) * min(room, 64 << 10):
            digits += (digit,)
    return digits


def _register_digits(op: Mma, makers: set[Op]) -> Digits:
    """The same for a left operand that is computed. A warpgroup holds 64 of its rows."""
    is_computed = isinstance(source := viewed(op.a).op, Pointwise) and source in makers
    size = min(op.a.shape[-2], 64) * op.a.shape[-1] * op.a.dtype.itemsize
    return _depth_digits(op, size, _OPERAND_REGISTERS * 4 * GROUP_THREADS) if is_computed else ()


def split_passing_results(function: Function, target: Target, notes: Notes) -> bool:
    """Say whether there were any."""
    dependences, uses, free = (
        Dependences(function),
        use_counts(function.body),
        free_values(function),
    )
    plans = {
        op: makers
        for region in dependences.owner
        for op in _sums_of_products(region)
        if (makers := exclusive_makers(region, op, op.operands, uses, takes_products=True))
        if any(isinstance(x, Mma) and _can_halve(x, op.result, target) for x in makers)
    }

    def split(op: Op) -> Sequence[Value] | None:
        if op not in plans:
            return None
        notes.add(op, "the product is computed in halves, so that it fits beside the sum")
        digit = warpgroup_accumulator(op.result.shape, 2 * WARPGROUP).register[-1]
        slicer = _slicer(plans[op] | {op}, free)
        return [emit(Join(tuple(slicer.piece(op.result, x) for x in cuts((digit,))), digit.axis))]

    if plans:
        rewrite(function.body, split)
        simplify(function)
    return bool(plans)


def _sums_of_products(region: Region) -> list[Op]:
    """The elementwise ops that update a carried tile."""
    ops = (viewed(x).op for x in region.yields if is_matrix(x))
    return [op for op in ops if isinstance(op, Pointwise) and op in region.ops]


def _can_halve(product: Mma, total: Value, target: Target) -> bool:
    shape = product.acc.shape
    if len(shape) != 2 or shape != total.shape or not suits_warpgroups(product, target):
        return False
    digit = warpgroup_accumulator(shape, 2 * WARPGROUP).register[-1]
    return digit.radix == 2 and digit.step >= 64 and digit == axis_digits(shape, digit.axis)[-1]
