"""Lets each thread leave a loop when its own elements are done.

    while tile.any(is_busy):  x = where(is_busy, f(x), x)

The block's vote takes a barrier on every trip, and keeps all its warps at work for the slowest
element. If further trips leave a finished element as it is, no thread needs another's vote. Threads
then part, so the body may hold nothing that they do together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tile.dtypes import bool_
from tile.enums import MemoryOrder
from tile.ir.builder import append, emit, new_region
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import append_clones, clone_function, clone_region, rewrite
from tile.ir.types import TileType
from tile.ir.uses import use_counts
from tile.lowering.analysis.accesses import pattern
from tile.lowering.analysis.dependence import Dependences, users
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values, is_zero
from tile.lowering.analysis.settling import settles
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.reductions import AnyOwn
from tile.lowering.passes.building import is_call
from tile.lowering.program import Specialisation
from tile.ops.control import If, Loop, Repeat
from tile.ops.creation import literal
from tile.ops.memory import Access, Gather
from tile.ops.pointwise import Bitcast, Cast, Elementwise, Pointwise, apply, cast
from tile.ops.reductions import Reduce
from tile.ops.tables import Lookup
from tile.ops.views import Broadcast, Reshape
from tile.passes.dead_code import remove_dead_code
from tile.passes.simplify import simplify

_SHORT_BODY = 24  # operations on tiles, beside which a trip's own moves and counting show
_UNROLLED_TRIPS = 4
_ANY, _ALL = ({"bitwise_or"}, {"maximum"}), ({"bitwise_and"}, {"minimum"})
_BLOCK_VOTES = "the whole block votes on every trip"
_SHARES_WORK = Obstacle("the loop has more than arithmetic and gathers on tiles of one shape")
_UNSETTLED = Obstacle(
    "further trips might change what is used of a finished element",
    "Update results by `tile.where(condition, new, old)`, and count trips in a tile.",
)


class _Vote(NamedTuple):
    """A scalar that tells only whether any of a tile's elements is true, or whether all are."""

    result: Value
    tile: Value
    is_all: bool


def part_threads(function: Function, specialisation: Specialisation, notes: Notes) -> None:
    voting = [
        place for place, loop in enumerate(_innermost_repeats(function)) if len(_votes(loop)) == 1
    ]
    for place in voting:
        attempt = clone_function(function)
        loop = _innermost_repeats(attempt)[place]
        vote = _vote_alone(loop)
        remove_dead_code(attempt)
        _hoist_invariants(attempt, loop)
        used = use_counts(attempt.body)
        if not _is_elementwise(attempt, specialisation, loop, vote):
            notes.decline(vote, _BLOCK_VOTES, _SHARES_WORK)
        elif not settles(loop, vote, [x in used for x in loop.results]):
            notes.decline(vote, _BLOCK_VOTES, _UNSETTLED)
        else:
            notes.add(vote, "each thread leaves the loop when its own elements are done")
            _unroll(loop)
            function.body = attempt.body
    if voting:
        simplify(function)


def _innermost_repeats(function: Function) -> list[Repeat]:
    loops = (op for op in function.body.walk() if isinstance(op, Repeat))
    return [op for op in loops if not any(isinstance(inner, Loop) for inner in op.body.walk())]


def _votes(loop: Repeat) -> list[_Vote]:
    found, users_of = list[_Vote](), users(loop.body)
    for op in loop.body.walk():
        if not isinstance(op, Reshape) or not op.result.is_scalar:
            continue
        tile, steps = op.x, set[str]()
        while (inner := tile.op) and (isinstance(inner, Reshape) or _step(inner)):
            tile = inner.operands[0]
            steps.update(_step(inner))
        if tile.dtype is bool_ and steps in (*_ANY, *_ALL):
            found.append(_Vote(op.result, tile, steps in _ALL))
        elif steps in ({"add"}, {"maximum"}) and isinstance(tile.op, Cast):
            is_count = tile.op.x.dtype is bool_ and tile.dtype.bitwidth >= 32
            if is_count and all(map(_tests_for_zero, users_of[op.result])):
                found.append(_Vote(op.result, tile.op.x, False))
    return found


def _step(op: Op) -> list[str]:
    """The name of the function that a built-in reduction applies, if the op is one."""
    name = op.step(0) if isinstance(op, Reduce) and op.is_builtin and len(op.tiles) == 1 else ""
    return [name] if name else []


def _tests_for_zero(op: Op | None) -> bool:
    is_test = isinstance(op, Elementwise) and is_call(op.result, "greater", "equal", "not_equal")
    return op is not None and is_test and is_zero(op.operands[1])


def _vote_alone(loop: Repeat) -> AnyOwn:
    """Replace the loop's vote, and drop the reductions that made it."""
    ((result, tile, is_all),) = _votes(loop)
    held = tuple(x for x in loop.carried if isinstance(x.type, TileType) and x.shape)

    def replace(op: Op) -> Sequence[Value] | None:
        if op is not result.op:
            return None
        is_busy = emit(AnyOwn(apply("bitwise_not", tile) if is_all else tile, held))
        return [apply("bitwise_not", is_busy) if is_all else cast(is_busy, result.dtype)]

    rewrite(loop.body, replace)
    return next(op for op in loop.body.walk() if isinstance(op, AnyOwn))


def _hoist_invariants(function: Function, loop: Repeat) -> None:
    """So that what spreads a row or a column over the threads is done before they part."""
    changing, hoisted = set(loop.carried), list[Op]()

    def sift(region: Region) -> None:
        for op in [*region.ops]:
            is_pure = not (op.regions or op.must_stay() or isinstance(op, Access | AnyOwn))
            if is_pure and changing.isdisjoint(op.operands):
                region.ops.remove(op)
                hoisted.append(op)
                continue
            changing.update(op.results)
            if isinstance(op, If):
                sift(op.then)
                sift(op.otherwise)

    sift(loop.body)
    around = Dependences(function).region[loop].ops
    around[around.index(loop) : around.index(loop)] = hoisted


def _is_elementwise(
    function: Function, specialisation: Specialisation, loop: Repeat, vote: AnyOwn
) -> bool:
    facts, free, ops = Facts(function, specialisation), free_values(function), [*loop.body.walk()]
    made = {*loop.carried, *(x for op in ops for x in op.results)}

    def is_private(op: Gather) -> bool:
        """Whether each thread reads its own elements, with no barrier before that."""
        is_quiet = op.order is MemoryOrder.WEAK and facts.written.isdisjoint(facts.groups(op.array))
        is_own = {*op.indices, op.mask} <= made | free and not free.issuperset(op.indices)
        return is_quiet and is_own and pattern(op, facts).axis is None

    def is_alone(op: Op) -> bool:
        if isinstance(op, Broadcast):
            return op.x.is_scalar
        is_arithmetic = isinstance(op, Elementwise | Cast | Bitcast | Lookup | If | AnyOwn)
        return is_arithmetic or (type(op) is Gather and is_private(op))

    shapes = {x.shape if isinstance(x.type, TileType) else None for x in made}
    return all(map(is_alone, ops)) and shapes <= {(), vote.busy.shape} and bool(vote.held)


def _unroll(loop: Repeat) -> None:
    """Only the last of a few trips votes, and each can use what the one before computed."""
    work = [op for op in loop.body.walk() if isinstance(op, Pointwise) and op.result.shape]
    is_long = len(work) > _SHORT_BODY or any(isinstance(x, Elementwise) and x.is_call for x in work)
    if is_long or any(isinstance(op, Gather) and not op.check_bounds for op in loop.body.walk()):
        return
    voting, unasked = loop.body, clone_region(loop.body, {})
    rewrite(unasked, lambda op: [literal(True, bool_)] if isinstance(op, AnyOwn) else None)

    def run(state: Values, count: int) -> Values:
        trip = voting if count == 1 else unasked
        copies = dict(zip(trip.arguments, state, strict=True))
        append_clones(trip.ops, copies)
        again, *updated = (copies.get(x, x) for x in trip.yields)
        if count == 1:
            return again, *updated
        stopped = Region(yields=(literal(False, bool_), *updated))
        with new_region() as rest:
            rest.yields = run(tuple(updated), count - 1)
        return append(If(again, rest, stopped)).results

    with new_region(*(x.type for x in loop.carried)) as loop.body:
        loop.body.yields = run(loop.body.arguments, _UNROLLED_TRIPS)
