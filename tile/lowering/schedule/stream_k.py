"""Evens out the last waves: a launched block starts one of the user's, and the next finishes it.

The trips of those blocks are laid end to end, and dealt out in equal runs. Each run is done from
its last block back to its first. Here three launched blocks do four of the user's:

    0:  B0 | A0 A1 A2
    1:  C0 C1 | B1 B2          B0 is suspended long before B1 resumes it, so nothing waits
    2:  D0 D1 D2 | C2

The second part goes on from the first one's sums, so they are added in the same order as ever. And
most blocks are at the same trip, counted from the start or the end, so they still share loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tile.dtypes import int32, int64, uint32
from tile.ir.builder import append, appending_to, emit, new_region
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.ops.grid import Cut, LaunchRegister, Resume, Suspend
from tile.lowering.passes.building import all_of
from tile.lowering.program import VECTOR_BYTES
from tile.ops.arrays import Extent
from tile.ops.control import BlockId, For, If, LaunchDependents, Loop, StreamK
from tile.ops.creation import Literal, literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access
from tile.ops.pointwise import apply, cast

_MOST_TRIPS = 1 << 18  # so that those of two waves are counted in 32 bits
_DECLINED = "the last waves are not streamed"


def take_workspace(function: Function, notes: Notes) -> int | None:
    """Remove the advice, which no other pass need know. Give the position of its parameter."""
    advice = [op for op in function.body.walk() if isinstance(op, StreamK)]
    if not advice:
        return None
    is_certain = advice[0] in function.body.ops  # or the workspace might not be ours to write
    rewrite(function.body, lambda op: [] if op in advice else None)
    if is_certain and advice[0].array in function.parameters:
        return function.parameters.index(advice[0].array)
    reason = "the workspace is not a whole argument" if is_certain else "it is in a branch or loop"
    notes.decline(advice[0], _DECLINED, Obstacle(reason))
    return None


def slot_offsets(tiles: Sequence[Value]) -> list[int]:
    """Where each tile lies in a block's slot of the workspace, and then the slot's size."""
    return [0, *accumulate(-(-tile_bytes(x) // VECTOR_BYTES) * VECTOR_BYTES for x in tiles)]


def let_loop_be_cut(function: Function, facts: Facts, position: int, notes: Notes) -> bool:
    """Have the last loop of products run only the trips that the walk gives it, if it can."""
    ops, workspace = function.body.ops, function.parameters[position]
    loops = [op for op in ops if isinstance(op, For) and any(isinstance(x, Mma) for x in op.walk())]
    if not loops:
        reason = "the products are not in a `for` loop that lies in no other loop or branch"
        notes.decline(None, _DECLINED, Obstacle(reason))
        return False
    if obstacle := _obstacle(function, loop := loops[-1], workspace, facts):
        notes.decline(loop, _DECLINED, obstacle)
        return False
    place, size = ops.index(loop), slot_offsets(loop.results)[-1]
    function.body.ops, ending = ops[:place], Region(ops=ops[place + 1 :])
    with appending_to(function.body.ops, loop.loc):
        trips = apply("sub", cast(loop.stop, int64), cast(loop.start, int64))
        each = literal(-(-size // workspace.dtype.itemsize), int64)
        cut = emit(Cut(trips, apply("floordiv", cast(emit(Extent(workspace, 0)), int64), each)))
        resumes, suspends = (apply(name, cut, literal(0, int32)) for name in ("less", "greater"))
        at = apply("add", loop.start, cast(apply("abs", cut), loop.start.dtype))
        loop.start = apply("where", resumes, at, loop.start)
        loop.stop = apply("where", suspends, at, loop.stop)
        with new_region() as resumed:
            types = tuple(x.tile_type for x in loop.initial)
            resumed.yields = append(Resume(workspace, types)).results
        loop.initial = append(If(resumes, resumed, Region(yields=loop.initial))).results
        with new_region() as suspended:
            append(Suspend(workspace, loop.results))
        append(loop)
        append(If(suspends, suspended, ending))
    notes.add(loop, f"the last waves are streamed, if the workspace has {size} bytes a block")
    return True


def _obstacle(function: Function, loop: For, workspace: Value, facts: Facts) -> Obstacle | None:
    dependences, known = Dependences(function), facts.array(workspace)
    accesses = [op for op in dependences.region if isinstance(op, Access)]
    is_used = any(facts.groups(op.array) & facts.groups(workspace) for op in accesses)
    if is_used or known.contiguous_axis is None or known.base_divisor < VECTOR_BYTES:
        return Obstacle(
            "the workspace is not contiguous, aligned to 16 bytes, and otherwise unused"
        )
    steering = dependences.needed_for(loop.steering())
    is_counted = isinstance(loop.step.op, Literal) and loop.step.op.number == 1
    if not is_counted or any(isinstance(op, BlockId | Access) or op.regions for op in steering):
        return Obstacle("the loop does not count up in ones, as far in every block")
    ops = function.body.ops[: function.body.ops.index(loop) + 1]
    early = [op for outer in ops for op in outer.walk()]
    if any(op.must_stay() and not isinstance(op, LaunchDependents) for op in early):
        return Obstacle("something before the loop's end has an effect")
    if any(
        isinstance(op, Loop) and op not in early and op.must_stay() for op in dependences.region
    ):
        return Obstacle("a later loop has an effect, and might wait for another block")
    addressing = [x for op in loop.walk() if isinstance(op, Access) for x in op.operands]
    needed = dependences.slice(addressing)[1]
    if not all(isinstance(x.type, TileType) and x.shape and x not in needed for x in loop.carried):
        return Obstacle("the loop carries more than tiles of results")
    return None


def emit_piece(position: Value, total: Value, resident: Value, cut: Cut) -> tuple[Value, Value]:
    """The position of the user's block that is due, or `total` at the end; and its `Cut`."""
    zero, one = literal(0, uint32), literal(1, uint32)
    waves, spare = apply("floordiv", total, resident), apply("mod", total, resident)
    turn, own = apply("floordiv", position, resident), apply("mod", position, resident)
    is_streamed = all_of(
        [
            apply("greater", cut.trips, literal(0, int64)),
            apply("less", cut.trips, literal(_MOST_TRIPS, int64)),
            apply("less_equal", cast(emit(LaunchRegister("nctaid.x")), int64), cut.slots),
            apply("greater", apply("minimum", waves, spare), zero),
            apply("greater_equal", apply("add", turn, one), waves),
        ]
    )
    trips = apply("where", is_streamed, cast(cut.trips, uint32), one)
    work = apply("mul", apply("add", resident, spare), trips)
    share, rest = apply("floordiv", work, resident), apply("mod", work, resident)
    start, end = (
        apply("add", apply("mul", block, share), apply("minimum", block, rest))
        for block in (own, apply("add", own, one))
    )
    # The run's block that is due, counted from 1 so that none is below zero.
    due = apply("sub", apply("add", apply("cdiv", end, trips), waves), apply("add", turn, one))
    after = apply("mul", due, trips)
    before = apply("sub", after, trips)
    first, last = (cast(apply("sub", x, before), int32) for x in (start, end))
    part = apply(
        "where", apply("greater", start, before), apply("negative", first), literal(0, int32)
    )
    part = apply("where", apply("less", end, after), last, part)
    whole_waves = apply("mul", apply("sub", waves, one), resident)
    streamed = apply("add", whole_waves, apply("sub", due, one))
    streamed = apply("where", apply("greater", after, start), streamed, total)
    return (
        apply("where", is_streamed, streamed, position),
        apply("where", is_streamed, part, literal(0, int32)),
    )


def hoist_cut(function: Function) -> tuple[Cut | None, list[Op]]:
    """A role's `Cut`, and the ops that make its operands, which leave the function."""
    cut = next((op for op in function.body.ops if isinstance(op, Cut)), None)
    needed = Dependences(function).needed_for(cut.operands) if cut else set()
    makers = [op for op in function.body.ops if op in needed]
    function.body.ops = [op for op in function.body.ops if op not in needed]
    return cut, makers
