"""Has a cluster of blocks do the work of one, by sharing the trips of a loop of sums.

    for k in range(n):                      for k in its share of range(n):
        acc = mma(a, b, acc)         ->         acc = mma(a, b, acc)
    store(c, at, f(acc))                    parts = offer_parts(acc)
                                            store(c, at + p, f(sum_parts(parts)[p])), for its own p

The parts meet in shared memory, so a launch needs no memory of its own, and they are added in a
fixed order, so results repeat.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tile.dtypes import DType, bool_, int32, int64
from tile.enums import MemoryOrder
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.ir.uses import use_counts
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values, is_zero
from tile.lowering.layouts.digits import Digits, all_digits, minor_first, span
from tile.lowering.notes import Notes
from tile.lowering.ops.clusters import OfferParts, SumParts
from tile.lowering.ops.grid import LaunchRegister
from tile.lowering.ops.hints import InRange
from tile.lowering.ops.pieces import Piece
from tile.lowering.passes.building import is_call, precedes, splat
from tile.lowering.passes.slicing import Slicer, cuts, exclusive_makers, piece_corner, shifted
from tile.lowering.program import VECTOR_BYTES, Demands, Specialisation
from tile.lowering.schedule.demands import refusal
from tile.lowering.target import WARP
from tile.ops.control import For, If, LaunchDependents, Loop
from tile.ops.creation import literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Store
from tile.ops.pointwise import Cast, apply
from tile.ops.views import broadcast
from tile.passes.dead_code import remove_dead_code

_FAIR = 9 / 8  # the most pieces that a block may get, over the mean
_HOW = "A cluster shares the last loop of products, or else the last loop, if that only adds."


def share_sums(
    function: Function, specialisation: Specialisation, demands: Demands, warps: int, notes: Notes
) -> None:
    dependences, blocks = Dependences(function), demands.blocks_in_cluster
    loops = [op for op in dependences.region if isinstance(op, Loop) and not dependences.loops(op)]
    loops = [op for op in loops if any(isinstance(x, Mma) for x in op.walk())] or loops
    if not loops or not isinstance(loop := loops[-1], For):
        raise refusal("cluster", demands, "the kernel has no `for` loop to share", _HOW)
    if reason := _obstacle(function, loop, dependences):
        raise refusal("cluster", demands, reason, _HOW)
    region, facts = dependences.region[loop], Facts(function, specialisation)
    place = region.ops.index(loop)
    region.ops, ending = region.ops[:place], Region(ops=region.ops[place + 1 :])
    store = _lone_store(ending, facts)
    with appending_to(region.ops, loop.loc):
        rank = emit(Cast(emit(LaunchRegister("cluster.ctarank")), int32))
        rank = emit(InRange(rank, 0, blocks - 1))
        _take_share(loop, rank, blocks)
        offered = append(OfferParts(append(loop).results)).results
        sums = [
            SumParts(parts, (0,) * len(x.shape), x.shape, None if store else 0)
            for parts, x in zip(offered, loop.results, strict=True)
        ]
        totals = {x: op.result for x, op in zip(loop.results, sums, strict=True)}
        rewrite(ending, lambda _: None, totals)
        ending.ops[:0] = sums
        if store:
            region.ops += [op for op in ending.ops if op is not store]
            digits = _piece_digits(store, facts, blocks, warps)
            _store_in_pieces(function, ending, store, digits, rank, blocks)
        else:
            with _only_in(rank, 0) as own:
                own.ops += ending.ops
    finishers = "each stores some of the result" if store else "the first does the rest"
    notes.add(loop, f"a cluster of {blocks} blocks shares the trips, and {finishers}")
    remove_dead_code(function)


def _obstacle(function: Function, loop: For, dependences: Dependences) -> str | None:
    ops, uses = dependences.region[loop].ops, use_counts(function.body)
    later = {op for outer in ops[ops.index(loop) + 1 :] for op in outer.walk()}
    for op in dependences.region:
        if op.must_stay() and op not in later and not isinstance(op, LaunchDependents):
            return (
                f"line {op.loc.line if op.loc else 0} has an effect, and does not follow the loop"
            )
    if any(op.results for op in dependences.enclosing(loop)):
        return "the loop's results are used outside the branch that it is in"
    if any(isinstance(op, Mma) for op in later):
        return "a matrix product follows the loop"
    for place, carried in enumerate(loop.carried):
        if not _is_sum(loop, place, uses):
            return f"the loop does more than add to `{carried.name or 'a value'}`"
    return None


def _is_sum(loop: Loop, place: int, uses: Counter[Value]) -> bool:
    """Whether each trip only adds to a carried value, and nothing looks at it on the way."""
    carried, pending = loop.carried[place], [loop.updated[place]]
    if not isinstance(carried.type, TileType) or carried.dtype is bool_:
        return False
    while pending:
        if uses[value := pending.pop()] != 1:
            continue
        if value is carried:
            return True
        if isinstance(op := value.op, Mma):
            pending.append(op.acc)
        elif isinstance(op, For) and _is_sum(op, inner := op.results.index(value), uses):
            pending.append(op.initial[inner])
        elif op and is_call(value, "add"):
            pending += op.operands
        elif op and is_call(value, "sub", "fma"):
            pending.append(op.operands[0 if is_call(value, "sub") else -1])
    return False


def _take_share(loop: For, rank: Value, blocks: int) -> None:
    """Each block takes a run of the trips. Only the first starts from the sums so far."""
    start, stop, step = loop.steering()
    distance = apply("sub", _as(stop, int64), _as(start, int64))
    trips = apply("cdiv", distance, _as(step, int64))
    trips = apply("where", precedes(start, stop, step), trips, literal(0, int64))

    def first_index(block: Value) -> Value:
        before = apply("floordiv", apply("mul", trips, _as(block, int64)), literal(blocks, int64))
        return apply("add", start, apply("mul", _as(before, step.dtype), step))

    following = first_index(apply("add", rank, literal(1, int32)))
    loop.start = first_index(rank)
    loop.stop = apply("where", _is(rank, blocks - 1), stop, following)
    loop.initial = tuple(
        x if is_zero(x) else apply("where", broadcast(_is(rank, 0), x.shape), x, splat(-0.0, x))
        for x in loop.initial
    )


def _as(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else emit(Cast(x, dtype))


def _is(rank: Value, block: int) -> Value:
    return apply("equal", rank, literal(block, int32))


@contextmanager
def _only_in(rank: Value, block: int) -> Iterator[Region]:
    with new_region() as own:
        yield own
    append(If(_is(rank, block), own, Region()))


def _lone_store(ending: Region, facts: Facts) -> Store | None:
    """The only effect, if it is a store whose pieces no other block of the cluster could read."""
    effects = [op for op in ending.walk() if op.must_stay()]
    if len(effects) != 1 or type(store := effects[0]) is not Store or store not in ending.ops:
        return None
    reads = (op for op in ending.walk() if isinstance(op, Access) and op is not store)
    is_read = any(facts.groups(op.array) & facts.groups(store.array) for op in reads)
    is_plain = store.order is MemoryOrder.WEAK and store.tile.tile_type.size > 1
    return store if is_plain and not is_read else None


def _piece_digits(store: Store, facts: Facts, blocks: int, warps: int) -> Digits:
    """Enough for a fair share each, as long as every thread can still read whole vectors."""
    shape, minor = store.tile.shape, facts.array(store.array).contiguous_axis
    digits: Digits = ()
    for digit in reversed(all_digits(shape, minor_first(len(shape), minor))):
        pieces = span(digits)
        is_fair = -(-pieces // blocks) * blocks <= _FAIR * pieces
        is_small = math.prod(shape) < pieces * digit.radix * warps * WARP * VECTOR_BYTES // 4
        if is_fair or (is_small and pieces >= blocks):
            break
        digits += (digit,)
    return digits


def _store_in_pieces(
    function: Function, ending: Region, store: Store, digits: Digits, rank: Value, blocks: int
) -> None:
    makers = exclusive_makers(ending, store, [store.tile], use_counts(ending))
    free, every = free_values(function), list(cuts(digits))
    for block in range(min(blocks, len(every))):

        def sum_piece(op: Op, block: int = block) -> Sequence[Value] | None:
            if isinstance(op, Piece) and isinstance(whole := op.x.op, SumParts):
                return [emit(SumParts(whole.parts, op.corner, op.shape, block))]
            return None

        with _only_in(rank, block) as own:
            slicer = Slicer(lambda op: op in makers or not free.isdisjoint(op.results))
            # All are computed first, so that their reads wait together.
            pieces = {cut: slicer.piece(store.tile, cut) for cut in every[block::blocks]}
            for cut, piece in pieces.items():
                offsets = shifted(store.offsets, piece_corner(store.tile.shape, cut))
                append(replace(store, offsets=offsets, tile=piece)).loc = store.loc
        rewrite(own, sum_piece)
